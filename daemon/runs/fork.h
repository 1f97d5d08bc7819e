/* Copies a checkpoint into another run, and renames a run. Neither touches a chunk, so both stay
 * within one owner's runs. Each is durable on return, and a crash leaves it done or not done. */
#pragma once

#include "daemon/runs/amend.h"

struct fork_target {
	const struct caller *caller;
	const char *run;
	const char *uuid;	 /* for the copy */
	const json_t *elsewhere; /* the newest checkpoint on the target's mirror, or NULL */
};

/* Gives the description of the copy. If the target has that very copy already, it gives that. */
int fork_copy(struct service *service, struct reference source, struct fork_target target,
	      json_t **description, struct error *err);

/* Gives {mirror, warning}: the address that has the run under its old name, and anything that could
 * not be done after the rename. */
int fork_rename(struct service *service, const struct caller *caller, struct reference source,
		const char *name, json_t **result, struct error *err);
