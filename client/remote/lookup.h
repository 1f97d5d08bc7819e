/* Lists and finds checkpoints on a remote, in the shapes that the daemon gives for a store. */
#pragma once

#include "client/remote/objects.h"

/* [RUN] */
int lookup_runs(struct remote *remote, json_t **runs, struct error *err);

/* [CHECKPOINT], oldest first; ERROR_NOT_FOUND rather than none. */
int lookup_checkpoints(const struct remote_run *run, json_t **checkpoints, struct error *err);

/* The commit that `which` names; NULL is "latest". ERROR_DAMAGED if it cannot be read whole. */
int lookup_commit(const struct remote_run *run, const char *which, bool unthinned, json_t **commit,
		  struct error *err);
