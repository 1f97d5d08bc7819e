/* A bucket's endpoint and region, from the environment and AWS's shared files. */
#pragma once

#include "proto/arena.h"
#include "proto/error.h"

#include <stdbool.h>

struct s3_settings {
	struct arena arena;  /* owns every string */
	const char *service; /* "s3", or "sts", which gives credentials and has no bucket */
	const char *bucket;
	const char *prefix; /* "", or ends in '/' */
	const char *region;

	const char *scheme;
	const char *host; /* with any port; NULL: AWS's own for the region */
	const char *base; /* the endpoint's path, without a '/' at its end */
	bool virtual_host;

	const char *ca_bundle; /* or NULL */
	int attempts;
	int cold_attempts; /* while the endpoint has never answered */
};

/* Fills zeroed settings, whose arena the caller frees whatever this gives. */
int s3_settings_load(struct s3_settings *settings, const char *bucket_and_prefix,
		     struct error *err);

/* Sets the scheme, the host and the base. A NULL `url` means AWS's own endpoint. */
int s3_endpoint_parse(struct s3_settings *settings, const char *url, struct error *err);

bool s3_region_is_valid(const char *region);
