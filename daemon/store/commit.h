/* A commit file: all that this node knows of one checkpoint, and which manifests are its parts.
 * Writing the file commits, and unlinking it deletes. */
#pragma once

#include "daemon/store/store.h"
#include "proto/rules/lineage.h"

#include <jansson.h>

#define UUID_LENGTH 36

struct commit_part {
	uint32_t rank;
	uint64_t manifest;
	uint64_t logical_bytes;
	uint64_t nan_count; /* of NaNs and infinities that mean divergence */
};

struct commit {
	uint64_t run;
	int64_t id;
	uid_t uid;
	char uuid[UUID_LENGTH + 1];
	int64_t step;
	double time_s;
	uint32_t ranks;
	bool complete;
	bool nan_elsewhere; /* in a part on another node */

	json_t *facts; /* as they were saved; docs/format.md lists them */
	json_t *tags;  /* {TAG: N}; of checkpoints with one tag, the highest N was tagged last */
	json_t *thin_globs;  /* {GLOB: whether it dropped anything}, for each that was applied */
	struct buffer parts; /* struct commit_part, by rank */

	/* Known to the index, and not in the file. */
	bool unreadable; /* the file cannot be read; only run and id are set */
	bool damaged;
	bool superseded;
	bool abandoned;
};

/* With no parts, tags or facts yet. */
int commit_init(struct commit *commit, uint64_t run, int64_t id, struct error *err);

/* Accepts a zeroed commit, and leaves one. */
void commit_free(struct commit *commit);

static inline struct store_key commit_key(uint64_t run, int64_t id)
{
	return (struct store_key){ SECTION_COMMITS, run, id };
}

static inline struct place commit_place(const struct commit *commit)
{
	return lineage_place(json_object_get(commit->facts, "lineage"), commit->step, commit->id);
}

static inline size_t commit_part_count(const struct commit *commit)
{
	return BUFFER_COUNT(&commit->parts, struct commit_part);
}

static inline struct commit_part *commit_part_at(const struct commit *commit, size_t index)
{
	return &BUFFER_ITEMS(&commit->parts, struct commit_part)[index];
}

/* NULL if that rank's part is not on this node. */
struct commit_part *commit_find_part(const struct commit *commit, uint32_t rank);

/* Adds a part whose rank is not there yet. The last rank's part makes the checkpoint complete. */
int commit_add_part(struct commit *commit, struct commit_part part, struct error *err);

/* For what a client gives. `field` is "metrics", "meta" or "versions", and may be absent. */
int commit_check_uuid(const char *uuid, struct error *err);
int commit_check_pairs(const json_t *given, const char *field, struct error *err);

/* Checks the limits on tags, metrics and metadata, which other ranks and later requests add to. */
int commit_check_limits(const struct commit *commit, struct error *err);

uint64_t commit_logical_bytes(const struct commit *commit);
uint64_t commit_nan_count(const struct commit *commit);
bool commit_is_thinned(const struct commit *commit);
bool commit_is_healthy(const struct commit *commit);

json_t *commit_to_json(const struct commit *commit);
int commit_from_json(json_t *object, uint64_t run, int64_t id, struct commit *commit,
		     struct error *err);

/* Durable on success. After a failure the file is the old one or the new. */
int commit_write(struct store *store, const struct commit *commit, struct error *err);
int commit_read(struct store *store, uint64_t run, int64_t id, struct commit *commit,
		struct error *err);
