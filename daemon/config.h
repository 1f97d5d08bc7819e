/* The daemon's settings: `key = value` lines in a file, or --key VALUE on the command line. */
#pragma once

#include "proto/error.h"

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

#define GID_NONE ((gid_t)-1)
#define MIN_FREE_DEFAULT UINT64_MAX /* it depends on the size of the disk */

/* A limit of 0 is none. */
struct config {
	char *store;
	char *socket;
	uint64_t max_size_bytes;
	uint64_t min_free_bytes;
	uint64_t user_quota_bytes;
	uint64_t staging_bytes;
	uint64_t user_staging_bytes; /* 0: half of staging, for all but the daemon's own user */
	uint64_t workers;
	bool background_idle;
	bool compaction;
	gid_t operators;
	json_t *default_policy;
	uint64_t expire_idle_runs_s;
	uint64_t idle_exit_s;
	bool allow_network_store;
};

void config_init(struct config *config);
void config_free(struct config *config);

/* In a key, case does not matter and '-' may stand for '_'. */
bool config_keys_equal(const char *a, const char *b);
int config_set(struct config *config, const char *key, const char *value, struct error *err);

/* A mistake names its line. */
int config_read(struct config *config, const char *path, struct error *err);
