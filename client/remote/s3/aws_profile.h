/* Settings as AWS's tools have them: in variables, and in a profile of the two shared files. A
 * variable wins over the credentials file, and that over the config file. An empty value counts as
 * none, so every text that these functions give is NULL or not empty. */
#pragma once

#include "proto/error.h"

#include <jansson.h>
#include <linux/limits.h>
#include <stdbool.h>

struct aws_file {
	char path[PATH_MAX];
	json_t *sections;  /* {SECTION: {KEY: VALUE}}; a nested key is "s3.addressing_style" */
	const json_t *own; /* the profile's section, or NULL */
};

struct aws_profile {
	const char *name;
	struct aws_file credentials, config;

	/* A file that cannot be read counts as empty, since a container often has another user's
	 * home. This then says why, to end a message about what is missing. Otherwise it is "". */
	char unreadable[512];
};

/* Reads the files, and selects the profile that AWS_PROFILE names. The caller closes the profile
 * whatever this gives. */
int aws_profile_open(struct aws_profile *profile, struct error *err);
void aws_profile_close(struct aws_profile *profile);

/* Turns to another profile of the same files. `name` must outlive the selection. */
int aws_profile_select(struct aws_profile *profile, const char *name, struct error *err);

const char *aws_variable(const char *name);
const char *aws_file_setting(const struct aws_file *file, const char *key);

/* `variable` may be NULL. */
const char *aws_setting(const struct aws_profile *profile, const char *variable, const char *key);

/* The URL that is set for a service, such as "s3", whose own variable is `variable`. */
const char *aws_endpoint(const struct aws_profile *profile, const char *service,
			 const char *variable);
