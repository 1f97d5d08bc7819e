/* A view is what one place holds of a run, as JSON, so that ranks can exchange it and the rules of
 * the mirror can be pure functions of it.
 *
 *   of a store    {checkpoints, owner, policy, default_policy, mirror, held, agent}
 *   of a remote   {checkpoints, address, policy, marks, uploaded: {UUID: [RANK]}, last_id, missing,
 *                 burden, held}
 *
 * `checkpoints` are in the run's order. `mirror` is the run's record of its mirror, as
 * docs/format.md has it, and `marks` are as marks_list gives them. `uploaded` has the parts that
 * have arrived, committed or not, and `last_id` is their highest id. `missing` says that the remote
 * is a folder that does not exist, `burden` is as survey_find_burden finds it, and `held` as
 * holds_find. A place without the run has a view with no checkpoints. */
#pragma once

#include "client/lib/core/client.h"
#include "client/remote/objects.h"
#include "proto/field.h"

/* With `settle`, it first waits for the run's acknowledged saves. */
int view_store(ckpt_client *client, const char *run, bool settle, struct deadline deadline,
	       json_t **view, struct error *err);

int view_remote(const struct remote_run *run, json_t **view, struct error *err);

/* ERROR_UNREACHABLE if the store has written to a remote that now has nothing of the run,
 * as when a share is no longer mounted. `record` is the run's record of its mirror. */
int view_check_intact(const json_t *record, const json_t *remote, const char *run,
		      struct error *err);

/* Whether a remote has nothing of the run, not even a mark. */
bool view_is_empty(const json_t *remote);

/* A remote's newest checkpoint that can be read, or NULL. */
json_t *view_newest(const json_t *remote);

/* The highest generation that the place knows of. The view may be NULL. */
int64_t view_generation(const json_t *view);

/* Whether an array of integers has that one. */
bool ranks_have(const json_t *ranks, int64_t rank);

/* 0 for no checkpoints. */
int64_t highest_id(const json_t *checkpoints);

/* Makes a "mirror" request that changes the run's record, and takes its further `fields`. */
int record_amend(ckpt_client *client, const char *run, const char *address, json_t *fields,
		 struct deadline deadline, struct error *err);

static inline json_t *view_checkpoints(const json_t *view)
{
	return json_object_get(view, "checkpoints");
}

/* Whether a store lacks parts of one of its checkpoints. */
static inline bool view_is_partial(const json_t *checkpoint)
{
	return (long long)json_array_size(json_object_get(checkpoint, "parts")) <
	       field_integer(checkpoint, "ranks");
}

/* The last of an array, or NULL. */
static inline json_t *last_of(const json_t *array)
{
	return json_array_get(array, json_array_size(array) - 1);
}
