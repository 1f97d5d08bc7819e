/* Garbage collection, beside saves and restores: forget the chunks that nothing uses, unlink the
 * packs that are wholly dead, then rewrite the others one at a time. A new pack is durable before
 * its old one goes, so a crash leaves at worst two records of a chunk. */
#pragma once

#include "daemon/core/service.h"

enum gc_effort {
	GC_ROUTINE,  /* rewrites a pack once a third of it is dead */
	GC_THOROUGH, /* rewrites any that is worth the I/O at all */
};

struct gc_result {
	uint64_t freed_bytes;
	uint64_t packs_removed, packs_rewritten;
	struct error warning; /* its code is 0 if all could be done */
};

/* Runs one whole collection, and adds what it freed to `result`. */
int gc_run(struct service *service, const struct caller *caller, enum gc_effort effort,
	   struct gc_result *result, struct error *err);

/* Removes or rewrites one pack if that is worth it, and adds to `result`. */
int gc_reclaim_pack(struct service *service, const struct caller *caller, uint64_t number,
		    struct gc_result *result, struct error *err);

/* Fails, saying what is in the way, while unreadable files keep chunks from being proved dead. */
int gc_check_unhindered(struct service *service, const struct caller *caller, struct error *err);

/* Copies the live records of a pack into a new one. Needs service->collecting. */
int gc_rewrite_pack(struct service *service, struct worker *worker, uint64_t number,
		    uint64_t *written_bytes, struct error *err);

/* `allows` is called under the service's lock, and gives 1, 0 or a failure. */
struct gc_veto {
	int (*allows)(void *context, const struct record *record, struct error *err);
	void *context;
};

/* Points the index at the records of a newly published pack. `origins` has a struct indexed_chunk
 * for each record, saying where it was copied from. A record is adopted only if its chunk is still
 * read from there, and `veto`, unless NULL, allows it. Needs service->collecting. */
int gc_adopt_moved(struct service *service, const struct pack_contents *contents,
		   const struct buffer *origins, const struct gc_veto *veto, uint64_t *file_bytes,
		   struct error *err);
