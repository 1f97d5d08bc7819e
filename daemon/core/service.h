/* One open store, and all that the jobs share.
 *
 * Locks are taken in this order, and none by the event loop:
 *   collecting   one GC, or other rewriter of packs, at a time; by io_priority_lock
 *   changing     one change to commit and run files at a time, with its syncs
 *   the index's  also guards the lists and counts here; held for no chunk's work, and for no sync
 *                but SQLite's own and those of a rebuild
 *   a save's or a restore's own, or that of the agents */
#pragma once

#include "daemon/config.h"
#include "daemon/core/agents.h"
#include "daemon/core/caller.h"
#include "daemon/core/pool.h"
#include "daemon/core/thread_cache.h"
#include "daemon/index/index.h"

#include <pthread.h>

struct service {
	const struct config *config;
	struct store store;
	struct index *index;
	struct pool *pool;
	struct pool *idle_pool;
	struct thread_cache *threads;
	struct caller self; /* `gone` once the daemon is stopping */
	int64_t started_ms;

	pthread_mutex_t collecting;
	pthread_mutex_t changing;

	LIST_HEAD(, save) saves;
	LIST_HEAD(, claim) claims;
	LIST_HEAD(, pin) pins;
	LIST_HEAD(, window) windows;
	struct agents agents;
	uint64_t saves_done, saves_failed, checkpoints_removed;
	struct buffer failures; /* struct owner_failures */

	/* For the event loop, which must not exit while either is above 0. */
	atomic_uint saves_open;
	atomic_uint upkeep_wanted;
	struct blocking_job upkeep;

	/* Background compaction waits for quiet, and makes way for saves, restores and tending. */
	atomic_bool compaction_wanted, compacting;
	struct blocking_job compaction;
	atomic_int_fast64_t transfer_ms; /* when a save last ended or a restore last moved */
	atomic_uint tending;		 /* GCs and compactions that a client waits for */

	atomic_bool orphans_possible; /* a crash may have left manifests that nothing cites */
	atomic_bool pack_unread;      /* the next start is to try it again */
	atomic_bool stale;	      /* a file changed and the index could not follow */
};

/* Takes the store's lock. */
int service_open(struct service *service, const struct config *config, int64_t lock_patience_ms,
		 struct error *err);

/* Recovers, and starts the threads. */
int service_start(struct service *service, struct error *err);

/* Waits for work in progress, and releases the store's lock. */
void service_close(struct service *service);

/* Has space reclaimed in the background, soon. Never waits. */
void service_want_upkeep(struct service *service);

static inline void service_lock(struct service *service)
{
	index_lock(service->index);
}

static inline void service_unlock(struct service *service)
{
	index_unlock(service->index);
}
