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

/* Compacts `runs` (u64 numbers), then runs GC. With `all`, their newest checkpoints may become
 * deltas too. */
int compact_runs(struct service *service, const struct caller *caller, const struct buffer *runs,
		 bool all, struct compact_result *result, struct error *err);

/* A thorough GC, which also frees what deleted checkpoints have left behind as bases. */
int compact_collect(struct service *service, const struct caller *caller, struct gc_result *result,
		    struct error *err);

/* The event loop calls this about once a second, and it never waits. It starts background
 * compaction if there is work and the store has been quiet for a while, or with `at_once` even if
 * it has not. Returns whether work is running or remains. */
bool compact_poll(struct service *service, bool at_once);
