/* Worker threads, which take turns among tasks so that a large one delays no other. */
#pragma once

#include "daemon/store/pack.h"

#include <sys/queue.h>

/* One thread's scratch memory. Only the pages that are used are resident. */
struct worker {
	struct codec *codec;
	struct pack_reader packs;
	uint8_t *block;	   /* PACK_BLOCK_BYTES, to lend to a pack writer */
	uint8_t *plain;	   /* CHUNK_BYTES_MAX */
	uint8_t *spare[2]; /* CHUNK_BYTES_MAX each; chunk_decode keeps bases in them */
};

int worker_open(struct worker *worker, struct store *store, struct error *err);
void worker_close(struct worker *worker);

struct task {
	/* Does a few milliseconds of the work, perhaps on several threads at once. It wakes the
	 * task again if there is more. */
	void (*turn)(struct task *task, struct worker *worker);

	/* Only the pool uses these. */
	TAILQ_ENTRY(task) link;
	bool queued;
	unsigned running;
};

struct pool;

/* The threads of an `idle` pool run only on spare CPU and disk time, so their turns must take no
 * lock that a save needs. */
int pool_new(struct store *store, size_t threads, bool idle, struct pool **pool, struct error *err);
void pool_free(struct pool *pool);

void pool_wake(struct pool *pool, struct task *task);

/* Returns once the task is neither queued nor running. */
void pool_drain(struct pool *pool, struct task *task);

/* Calls `work` on the pool's threads for each index below `count`, and waits for them. */
void pool_for(struct pool *pool, size_t count,
	      void (*work)(void *context, size_t index, struct worker *worker), void *context);
