/* A queue of tasks, served in rotation. */
#include "daemon/core/pool.h"

#include "daemon/io_priority.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#define HUGE_PAGE_BYTES (2 * MIB)
#define SPAN(bytes) (((bytes) + HUGE_PAGE_BYTES - 1) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES)
#define SCRATCH_BYTES (SPAN(PACK_BLOCK_BYTES) + SPAN(PACK_READ_BYTES) + 3 * SPAN(CHUNK_BYTES_MAX))

int worker_open(struct worker *worker, struct store *store, struct error *err)
{
	uint8_t *scratch = aligned_alloc(HUGE_PAGE_BYTES, SCRATCH_BYTES);
	struct codec *codec = codec_new();
	if (!scratch || !codec) {
		free(scratch);
		codec_free(codec);
		return error_memory(err);
	}
	/* Direct I/O pins its pages, and a few large ones cost much less than many small. */
	madvise(scratch, SCRATCH_BYTES, MADV_HUGEPAGE);

	*worker = (struct worker){ .codec = codec, .block = scratch, .packs.store = store };
	worker->packs.block = worker->block + SPAN(PACK_BLOCK_BYTES);
	worker->plain = worker->packs.block + SPAN(PACK_READ_BYTES);
	worker->spare[0] = worker->plain + SPAN(CHUNK_BYTES_MAX);
	worker->spare[1] = worker->spare[0] + SPAN(CHUNK_BYTES_MAX);
	return 0;
}

void worker_close(struct worker *worker)
{
	pack_reader_rest(&worker->packs);
	codec_free(worker->codec);
	free(worker->block);
}

struct pool_thread {
	struct pool *pool;
	pthread_t thread;
	struct worker worker;
};

struct pool {
	pthread_mutex_t lock;
	pthread_cond_t woken, drained;
	TAILQ_HEAD(, task) queue;
	bool idle, closing;
	size_t thread_count;
	struct pool_thread threads[];
};

static void set_priority(bool idle)
{
	/* A batch thread does not preempt on waking, so the trainer that woke it returns first. */
	pthread_setschedparam(pthread_self(), SCHED_BATCH, &(struct sched_param){ 0 });
	pthread_setname_np(pthread_self(), idle ? "ckptd-idle" : "ckptd-worker");
	if (idle) {
		setpriority(PRIO_PROCESS, (id_t)gettid(), 19);
		io_priority_set_idle(true);
	}
}

static void *serve(void *argument)
{
	struct pool_thread *self = argument;
	struct pool *pool = self->pool;
	set_priority(pool->idle);

	pthread_mutex_lock(&pool->lock);
	while (!pool->closing) {
		struct task *task = TAILQ_FIRST(&pool->queue);
		if (!task) {
			pthread_cond_wait(&pool->woken, &pool->lock);
			continue;
		}
		TAILQ_REMOVE(&pool->queue, task, link);
		task->queued = false;
		task->running++;
		pthread_mutex_unlock(&pool->lock);

		task->turn(task, &self->worker);
		pack_reader_rest(&self->worker.packs);

		pthread_mutex_lock(&pool->lock);
		if (--task->running == 0 && !task->queued)
			pthread_cond_broadcast(&pool->drained);
	}
	pthread_mutex_unlock(&pool->lock);
	io_priority_set_idle(false);
	return NULL;
}

static int add_thread(struct pool *pool, struct store *store, struct error *err)
{
	struct pool_thread *thread = &pool->threads[pool->thread_count];
	thread->pool = pool;
	int rc = worker_open(&thread->worker, store, err);
	if (rc < 0)
		return rc;
	rc = -pthread_create(&thread->thread, NULL, serve, thread);
	if (rc < 0) {
		worker_close(&thread->worker);
		return error_errno(err, rc, "start a worker");
	}
	pool->thread_count++;
	return 0;
}

int pool_new(struct store *store, size_t threads, bool idle, struct pool **pool, struct error *err)
{
	struct pool *made = calloc(1, sizeof(*made) + threads * sizeof(*made->threads));
	if (!made)
		return error_memory(err);
	pthread_mutex_init(&made->lock, NULL);
	pthread_cond_init(&made->woken, NULL);
	pthread_cond_init(&made->drained, NULL);
	TAILQ_INIT(&made->queue);
	made->idle = idle;

	int rc = 0;
	while (rc == 0 && made->thread_count < threads)
		rc = add_thread(made, store, err);
	if (rc < 0)
		pool_free(made);
	else
		*pool = made;
	return rc;
}

void pool_free(struct pool *pool)
{
	if (!pool)
		return;
	pthread_mutex_lock(&pool->lock);
	pool->closing = true;
	pthread_cond_broadcast(&pool->woken);
	pthread_mutex_unlock(&pool->lock);
	for (size_t i = 0; i < pool->thread_count; i++) {
		pthread_join(pool->threads[i].thread, NULL);
		worker_close(&pool->threads[i].worker);
	}
	free(pool);
}

void pool_wake(struct pool *pool, struct task *task)
{
	pthread_mutex_lock(&pool->lock);
	if (!task->queued) {
		task->queued = true;
		TAILQ_INSERT_TAIL(&pool->queue, task, link);
		pthread_cond_signal(&pool->woken);
	}
	pthread_mutex_unlock(&pool->lock);
}

void pool_drain(struct pool *pool, struct task *task)
{
	pthread_mutex_lock(&pool->lock);
	while (task->queued || task->running > 0)
		pthread_cond_wait(&pool->drained, &pool->lock);
	pthread_mutex_unlock(&pool->lock);
}

struct loop {
	struct task task;
	struct pool *pool;
	atomic_size_t next;
	size_t count;
	void (*work)(void *context, size_t index, struct worker *worker);
	void *context;
};

static void loop_turn(struct task *task, struct worker *worker)
{
	struct loop *loop = (struct loop *)task;
	size_t index = loop->next++;
	if (index + 1 < loop->count)
		pool_wake(loop->pool, task);
	if (index < loop->count)
		loop->work(loop->context, index, worker);
}

void pool_for(struct pool *pool, size_t count,
	      void (*work)(void *context, size_t index, struct worker *worker), void *context)
{
	struct loop loop = { { .turn = loop_turn }, pool, 0, count, work, context };
	pool_wake(pool, &loop.task);
	pool_drain(pool, &loop.task);
}
