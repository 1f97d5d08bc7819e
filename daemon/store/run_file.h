/* A run's file: its name, owner and policy, the highest id that it has given out, and its record of
 * its mirror. */
#pragma once

#include "daemon/store/store.h"
#include "proto/limits.h"

#include <jansson.h>

struct run {
	uint64_t number;
	uid_t uid;
	char name[RUN_NAME_BYTES_MAX + 1];
	int64_t last_id;
	json_t *policy; /* NULL if none is set */
	json_t *mirror; /* the record that docs/format.md describes; NULL without a mirror */
};

/* Whether the id is in the ranges that the record of the run's mirror has under `name`. */
bool run_ranges_have(const struct run *run, const char *name, int64_t id);

/* Whether the mirror had a sound copy when its agent last looked. */
static inline bool run_has_copied(const struct run *run, int64_t id)
{
	return run_ranges_have(run, "copied", id);
}

/* Accepts a zeroed run, and leaves one. */
void run_free(struct run *run);

int run_file_write(struct store *store, const struct run *run, struct error *err);
int run_file_read(struct store *store, uint64_t number, struct run *run, struct error *err);
