/* How much disk checkpoints hold, and how much deleting them would give back. Chunks are shared,
 * so this reads manifests. */
#pragma once

#include "daemon/jobs/digest_map.h"
#include "daemon/jobs/service.h"

/* Pretends to drop references, one part after another. Zero all but the first two to begin. */
struct tally {
	struct service *service;
	uid_t uid;
	uint64_t held_bytes;	   /* of every chunk that was met, each once */
	uint64_t freed_bytes;	   /* of those that lost their last reference */
	struct digest_map dropped; /* references so far, of the chunks that have several */
};

void tally_free(struct tally *tally);

/* A checkpoint's manifests and all their chunks. One that cannot be read counts for nothing. */
int tally_checkpoint(struct tally *tally, uint64_t run, int64_t id, struct error *err);

/* The chunks that lie in bytes [from, to) of a part's stream. */
int tally_range(struct tally *tally, struct manifest *manifest, uint64_t from, uint64_t to,
		struct error *err);

/* Of the whole run; remembered until the run changes. */
int usage_of_run(struct service *service, const struct run *run, struct run_totals *totals,
		 struct error *err);

/* Appends the body of the reply to "usage". */
int usage_of_blobs(struct service *service, uid_t uid, struct manifest *manifest,
		   struct buffer *out, struct error *err);
