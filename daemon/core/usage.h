/* How much disk checkpoints hold, and how much deleting them would give back. Chunks are shared,
 * so this reads manifests. */
#pragma once

#include "daemon/core/digest_map.h"
#include "daemon/core/service.h"

/* Adds up the disk space that checkpoints hold, and what deleting them in turn would free. Nothing
 * is deleted. Set `service`, `uid` and `view`, and zero the rest. */
struct tally {
	struct service *service;
	uid_t uid;
	enum {
		TALLY_DELETING,	 /* freed_bytes allows for deltas that would be stored anew */
		TALLY_ALONE,	 /* held_bytes is what it would be with no other checkpoint */
		TALLY_AS_STORED, /* both count records as they are */
	} view;
	uint64_t held_bytes;	   /* of every chunk that was met, each once */
	uint64_t freed_bytes;	   /* of the chunks that would lose their last reference */
	struct digest_map dropped; /* references so far, of chunks that have several or a base */

	/* struct indexed_chunk: chunks that would lose their last reference, and are not yet in
	 * freed_bytes. What each frees depends on the deltas that have it as their base. */
	struct buffer unused;

	/* How much the remaining deltas would grow by being stored whole. It is subtracted from
	 * the next bytes that are freed. */
	uint64_t growth_bytes;

	/* For TALLY_ALONE: the whole chunks that end the chains met so far. The first chunk met of
	 * a chain is counted as whole, so its stored size is kept here, to be counted in place of
	 * the whole chunk's if that is met later. */
	struct digest_map roots;
};

void tally_free(struct tally *tally);

/* Adds a checkpoint's manifests and all their chunks. An unreadable manifest counts for nothing. */
int tally_checkpoint(struct tally *tally, uint64_t run, int64_t id, struct error *err);

/* Call this before tallying the checkpoints `ids` (u64, in the run's order). Their deletion may
 * bring older checkpoints among the run's newest, which are then made whole; this counts that
 * growth. */
int tally_exposure(struct tally *tally, uint64_t run, const struct buffer *ids, struct error *err);

/* Runs tally_exposure and tally_checkpoint for one checkpoint. */
int tally_deletion_alone(struct tally *tally, uint64_t run, int64_t id, struct error *err);

/* Visits the chunks of every part that can be read. Adds to `manifest_bytes` unless it is NULL. */
int checkpoint_each_chunk(struct service *service, uint64_t run, int64_t id,
			  int (*visit)(const struct chunk_place *, void *, struct error *),
			  void *context, uint64_t *manifest_bytes, struct error *err);

/* Adds the chunks in bytes [from, to) of a part's stream. */
int tally_range(struct tally *tally, struct manifest *manifest, uint64_t from, uint64_t to,
		struct error *err);

/* Appends the body of the reply to "usage". */
int usage_of_blobs(struct service *service, uid_t uid, struct manifest *manifest,
		   struct buffer *out, struct error *err);
