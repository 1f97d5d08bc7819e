/* Threads for jobs that block, such as a request, a commit or a GC. Each job has a thread to
 * itself, so none queues behind another. An idle thread is kept a while for the next job. */
#pragma once

#include "proto/error.h"

#include <sys/queue.h>

struct blocking_job {
	void (*run)(void *context); /* may free the job */
	void *context;
	TAILQ_ENTRY(blocking_job) link;
};

struct thread_cache;

int thread_cache_new(struct thread_cache **threads, struct error *err);

/* Waits for every job, including the jobs that those start, and frees the cache. */
void thread_cache_free(struct thread_cache *threads);

/* Never waits. If no thread can be made, the job takes the next one that comes free. */
void thread_cache_run(struct thread_cache *threads, struct blocking_job *job);
