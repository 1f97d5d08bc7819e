/* Thinning: drops matching files, or keys of a tree, from a checkpoint. It writes new manifests
 * that cite the same chunks, so nothing that stays is rewritten. */
#pragma once

#include "daemon/jobs/usage.h"

struct thinning {
	const json_t *rules; /* the policy's "thin" */
	uint32_t chosen;     /* bit i: rule i applies */
	bool dry_run;
	struct tally *tally; /* learns what is dropped; may be NULL */
};

/* Needs service->changing, unless it is a dry run. */
int thin_checkpoint(struct service *service, uint64_t run, int64_t id, struct thinning thinning,
		    bool *dropped, struct error *err);
