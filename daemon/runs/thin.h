/* Thinning: drops matching files, or keys of a tree, from a checkpoint. It writes new manifests
 * that cite the same chunks, so nothing that stays is rewritten. */
#pragma once

#include "daemon/core/usage.h"

struct thinning {
	const json_t *rules; /* the policy's "thin" */
	uint32_t chosen;     /* bit i: rule i applies */
	bool dry_run;
	struct tally *tally; /* learns what is dropped; may be NULL */
};

struct thinned {
	bool dropped;	  /* anything, this time */
	uint32_t matched; /* bit i: rule i matches, or did when it was applied */
	bool lacks_parts; /* which other nodes have, and in which a rule may match */
};

/* Needs service->changing, unless it is a dry run. */
int thin_checkpoint(struct service *service, uint64_t run, int64_t id, struct thinning thinning,
		    struct thinned *thinned, struct error *err);
