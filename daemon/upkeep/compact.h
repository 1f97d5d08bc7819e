/* Compaction: stores older chunks as deltas on newer ones, and undoes that where a base is no
 * longer wanted. A chunk keeps its hash, so no manifest changes. A new record is checked and
 * durable before the old one goes, so a crash loses only work. docs/history.md has the rules. */
#pragma once

#include "daemon/upkeep/gc.h"

struct compact_result {
	uint64_t deltas, roundings, wholes; /* chunks that were stored anew, by how */
	uint64_t unchanged;		    /* chunks that were tried, and would not shrink */
	uint64_t written_bytes;
	struct gc_result collected; /* its warning is the compaction's too */
};

/* What the store has shrunk by, or 0. */
static inline uint64_t compact_freed_bytes(const struct compact_result *result)
{
	uint64_t freed = result->collected.freed_bytes;
	return freed > result->written_bytes ? freed - result->written_bytes : 0;
}

/* Compacts these runs (u64 numbers) and collects; with `all`, their newest checkpoints too. */
int compact_runs(struct service *service, const struct caller *caller, const struct buffer *runs,
		 bool all, struct compact_result *result, struct error *err);

/* A thorough GC, which also frees what deleted checkpoints have left behind as bases. */
int compact_collect(struct service *service, const struct caller *caller, struct gc_result *result,
		    struct error *err);

/* For the event loop, about once a second. Starts background work if there is any and the store
 * has been quiet for a while, or `at_once`. True while some is running or left. Never waits. */
bool compact_poll(struct service *service, bool at_once);
