/* Retention on a remote. Any number may run at once, beside any number of pushes; attempt.h says
 * why. One that is killed leaves parts without a commit, which the next sweeps. */
#pragma once

#include "client/remote/remote.h"

struct sweep_plan {
	const char *run; /* NULL: every run */
	json_t *policy;	 /* NULL: the one that each run's newest checkpoint was pushed with */
	bool dry_run;
};

/* `report` is as the daemon's reply to "prune". */
int sweep_remote(struct remote *remote, struct sweep_plan plan, json_t **report, struct error *err);
