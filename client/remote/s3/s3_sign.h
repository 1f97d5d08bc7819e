/* Turns a request into a URL and headers signed with AWS Signature Version 4. Does no I/O. */
#pragma once

#include "client/remote/s3/s3_settings.h"
#include "proto/buffer.h"

#include <jansson.h>
#include <time.h>

#define S3_QUERY_MAX 5

struct s3_query {
	const char *name, *value; /* one without a value is left out */
};

struct s3_target {
	const char *method;
	const char *key;		     /* under the prefix; NULL: the bucket */
	struct s3_query query[S3_QUERY_MAX]; /* sorted by name */
	char range[64];			     /* "bytes=0-9", or "" */
	bool exclusive;
	const char *content_type; /* or NULL */
	char content_md5[25];	  /* or "" */
	char payload_sha256[65];  /* or "UNSIGNED-PAYLOAD"; "" without a body */
};

/* The host that requests go to, with any port. */
void s3_host_append(const struct s3_settings *settings, struct buffer *out);

/* Appends text as it stands in a query or a form. */
void s3_value_append(struct buffer *out, const char *text);

/* Appends the URL, and the headers as "name:value" lines. `keys` are as credential_source.h has
 * them; with NULL, the request stays unsigned. */
int s3_sign(const struct s3_settings *settings, const json_t *keys, const struct s3_target *target,
	    time_t now, struct buffer *url, struct buffer *headers, struct error *err);
