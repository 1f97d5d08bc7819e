/* Applies retention policies. proto/retention.h decides; this deletes and thins. */
#pragma once

#include "daemon/jobs/service.h"

/* Applies the run's stored policy, and only logs a failure: the save itself has succeeded. Takes
 * service->changing itself. */
void prune_after_commit(struct service *service, uint64_t run);

struct prune_request {
	const json_t *policy; /* NULL: each run's own */
	bool dry_run;
	bool expire; /* also delete runs that have been idle for longer than the operator allows */
};

/* Prunes these runs (u64 numbers), collects, and gives the reply to "prune". */
int prune_runs(struct service *service, const struct caller *caller, const struct buffer *runs,
	       struct prune_request request, json_t **reply, struct error *err);
