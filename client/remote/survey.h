/* What a remote holds of a run. A checkpoint counts only if its commit object and every object that
 * it names are there, so no race or crash can make a listing promise what is missing. */
#pragma once

#include "client/remote/commit.h"
#include "proto/rules/retention.h"

struct survey {
	/* In the run's order. One that cannot be read is {checkpoint, problem}. Each checkpoint is
	 * described as it stands: incomplete if it lacks a part, unless it is the newest, which is
	 * then damaged.
	 */
	json_t *commits;
	struct retention_item *items; /* one for each commit */
	size_t count;
	long long stored_bytes; /* of all the objects that the commits name */
	json_t *objects;	/* in the section of parts, listed after the commits were read */
	json_t *held;		/* as holds_find gives it */
};

int survey_take(const struct remote_run *run, struct survey *survey, struct error *err);
void survey_free(struct survey *survey);

/* Appends to `commits` those from that id on, as they are now, and by id. */
int survey_reread(const struct remote_run *run, int64_t first_id, json_t *commits,
		  struct error *err);

/* Adds `change` to the count in `users`, which is {NAME: count}, of each object that the commit at
 * `index` names. Gives the bytes of those whose count was 0, or is 0 now. */
long long survey_count_users(const struct survey *survey, size_t index, int change, json_t *users);

/* Sources may outlive their own checkpoints. If the run then takes more than whole copies of all
 * its checkpoints and one more, gives the oldest that would take less as a whole copy; else NULL.
 */
json_t *survey_find_burden(const struct survey *survey);

static inline json_t *survey_checkpoint(const struct survey *survey, size_t index)
{
	return json_object_get(json_array_get(survey->commits, index), "checkpoint");
}

/* Of the newest commit, or NULL. */
json_t *survey_policy(const struct survey *survey);

/* [CHECKPOINT] of those that count, in the run's order. NULL if memory runs out. */
json_t *survey_listed(const struct survey *survey);

/* Reads only the commit with the highest id, and gives its checkpoint, or NULL if there is none
 * that can be read. ERROR_UNSUPPORTED if a newer release wrote it. */
int survey_newest(const struct remote_run *run, json_t **checkpoint, struct error *err);

/* ERROR_NOT_FOUND, saying that the remote lacks the run. */
int survey_absent(const struct remote_run *run, struct error *err);

/* Calls `visit` for each run that has a commit, in order of folder. A run of which no commit can be
 * read has no name, and is left out unless `visits_garbled`. */
int survey_each_run(struct remote *remote, bool visits_garbled,
		    int (*visit)(const struct remote_run *run, struct survey *survey, void *context,
				 struct error *err),
		    void *context, struct error *err);
