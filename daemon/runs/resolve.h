/* Finds what a user named, or says what there is instead. */
#pragma once

#include "daemon/core/service.h"

/* `owner` is NULL for the caller, a user, or "*": the caller's if there is one, and else the only
 * run of that name that the caller sees. */
int resolve_owner(struct service *service, const struct caller *caller, const char *owner,
		  const char *name, uid_t *uid, struct error *err);
int resolve_run(struct service *service, uid_t uid, const char *name, struct run *run,
		struct error *err);

/* `which` may be NULL. */
int resolve_checkpoint(struct service *service, const struct run *run, const char *which,
		       bool unthinned, struct commit *commit, struct error *err);

/* The run's own, else the operator's default, else NULL. */
static inline json_t *resolve_policy(const struct service *service, const struct run *run)
{
	return run->policy ? run->policy : service->config->default_policy;
}
