/* A bucket's endpoint, region and credentials, from the environment and AWS's shared files. No
 * metadata service is asked, and no credential program is run. */
#pragma once

#include "proto/arena.h"
#include "proto/error.h"

#include <stdbool.h>

struct s3_credentials {
	const char *key_id, *secret;
	const char *token;  /* or NULL */
	const char *origin; /* where they were found, for messages */
};

struct s3_settings {
	struct arena arena; /* owns every string */
	const char *bucket;
	const char *prefix; /* "", or ends in '/' */
	const char *region;

	const char *scheme;
	const char *host; /* with any port; NULL: AWS's own for the region */
	const char *base; /* the endpoint's path, without a '/' at its end */
	bool virtual_host;

	const char *ca_bundle; /* or NULL */
	int attempts;
	struct s3_credentials credentials;
};

/* Fills zeroed settings, whose arena the caller frees whatever this gives. */
int s3_settings_load(struct s3_settings *settings, const char *bucket_and_prefix,
		     struct error *err);

/* Reads the credentials again, as a tool may have renewed them. True if they have changed. */
bool s3_settings_renew(struct s3_settings *settings);

bool s3_region_is_valid(const char *region);
