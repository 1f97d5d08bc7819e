/* Lists and finds checkpoints on a remote, in the shapes that the daemon gives for a store. */
#pragma once

#include "client/remote/survey.h"

/* [RUN] */
int lookup_runs(struct remote *remote, json_t **runs, struct error *err);

/* [CHECKPOINT], oldest first; ERROR_NOT_FOUND rather than none. */
int lookup_checkpoints(const struct remote_run *run, json_t **checkpoints, struct error *err);

/* The commit that `which` names; NULL is "latest". ERROR_DAMAGED if it cannot be read whole. */
int lookup_commit(const struct remote_run *run, const char *which, bool unthinned, json_t **commit,
		  struct error *err);

/* The newest healthy one on the line before `place`; ERROR_NOT_FOUND if there is none. */
int lookup_healthy_before(const struct remote_run *run, struct place place, json_t **commit,
			  struct error *err);

/* As lookup_commit, whole or not, as a place in a new survey. The caller frees that, on success. */
int lookup_in_survey(const struct remote_run *run, const char *which, bool unthinned,
		     struct survey *survey, size_t *index, struct error *err);
