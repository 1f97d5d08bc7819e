/* Applies retention policies. proto/rules/retention.h decides; this deletes and thins. */
#pragma once

#include "daemon/core/service.h"

/* Applies `policy` to a run, or with NULL its own. Fails, and logs that, if a rule could not be
 * applied or a cap not met. Takes service->changing itself. */
int prune_by_policy(struct service *service, uint64_t run, const json_t *policy, struct error *err);

/* ERROR_INVALID if `policy` ranks by a metric that no checkpoint of the run has. */
int prune_check_metrics(struct service *service, uint64_t run, const json_t *policy,
			struct error *err);

struct prune_request {
	const json_t *policy; /* NULL: each run's own */
	bool dry_run;
	bool expire; /* also delete runs that have been idle for longer than the operator allows */
};

/* Prunes these runs (u64 numbers), collects, and gives the reply to "prune". */
int prune_runs(struct service *service, const struct caller *caller, const struct buffer *runs,
	       struct prune_request request, json_t **reply, struct error *err);
