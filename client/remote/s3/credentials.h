/* The keys that sign a remote's requests: fetched at the first request, and renewed before they
 * expire. Any number of threads may share one `struct credentials`. */
#pragma once

#include "client/remote/s3/credential_source.h"
#include "client/remote/s3/s3_settings.h"

struct credentials;

/* Fails if the settings name no usable source, and reaches nothing yet. `http` must outlive the
 * credentials. */
int credentials_open(const struct s3_settings *settings, struct http *http,
		     struct credentials **credentials, struct error *err);
void credentials_close(struct credentials *credentials);

/* Gives a reference to the keys for one request. If a renewal fails, the old keys stay in use. */
int credentials_get(struct credentials *credentials, struct deadline deadline, json_t **keys,
		    struct error *err);

/* Looks for other keys than those that S3 has rejected. True if credentials_get now gives others.
 * Sets `trouble` only if the search itself has failed. */
bool credentials_replace(struct credentials *credentials, const json_t *rejected, bool has_expired,
			 struct deadline deadline, struct error *trouble);
