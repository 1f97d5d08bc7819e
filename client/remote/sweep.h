/* Retention on a remote. Any number may run at once, beside any number of pushes; attempt.h says
 * why. One that is killed leaves parts without a commit, which the next sweeps. */
#pragma once

#include "client/remote/objects.h"

struct sweep_plan {
	const char *run; /* NULL: every run */
	json_t *policy;	 /* NULL: the one that each run's newest checkpoint was pushed with */
	bool dry_run;
	const json_t *spared;  /* [ID] whose parts are still arriving, however old; may be NULL */
	struct error *failure; /* gets what the report marks as `failed`; may be NULL */
};

/* `report` is as the daemon's reply to "prune". */
int sweep_remote(struct remote *remote, struct sweep_plan plan, json_t **report, struct error *err);

/* Deletes `parts`, which is {NAME: size}, unless a commit names them after all. Those are taken out
 * of it. */
int sweep_parts(const struct remote_run *run, json_t *parts, struct error *err);

/* Takes out of `objects`, a listing, those that a commit needs. */
void sweep_spare(json_t *objects, const json_t *commit);
