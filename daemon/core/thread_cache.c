/* Starts a thread when a job finds none idle, and lets all but one end once they have been idle. */
#include "daemon/core/thread_cache.h"

#include "daemon/io_priority.h"
#include "proto/deadline.h"

#include <stdlib.h>

#define LINGER_MS 10000

struct thread_cache {
	pthread_mutex_t lock;
	pthread_cond_t changed;
	TAILQ_HEAD(, blocking_job) queue;
	size_t queued, threads, idle_threads;
	bool closing;
	pthread_t leaver; /* the last thread to end; the next to end joins it */
	bool has_leaver;
};

static void *serve(void *argument)
{
	struct thread_cache *threads = argument;
	pthread_mutex_lock(&threads->lock);
	for (bool wanted = true; wanted || threads->queued > 0;) {
		struct blocking_job *job = TAILQ_FIRST(&threads->queue);
		if (!job) {
			threads->idle_threads++;
			wanted = !threads->closing &&
				 (deadline_wait(deadline_in(LINGER_MS), &threads->changed,
						&threads->lock) ||
				  threads->threads == 1);
			threads->idle_threads--;
			continue;
		}
		TAILQ_REMOVE(&threads->queue, job, link);
		threads->queued--;
		pthread_mutex_unlock(&threads->lock);
		job->run(job->context);
		pthread_mutex_lock(&threads->lock);
	}

	pthread_t previous = threads->leaver;
	bool has_previous = threads->has_leaver;
	threads->leaver = pthread_self();
	threads->has_leaver = true;
	if (--threads->threads == 0)
		pthread_cond_broadcast(&threads->changed);
	pthread_mutex_unlock(&threads->lock);
	if (has_previous)
		pthread_join(previous, NULL);
	return NULL;
}

static int add_thread(struct thread_cache *threads)
{
	pthread_t thread;
	io_priority_raise(); /* or the thread would inherit a background job's */
	int rc = -pthread_create(&thread, NULL, serve, threads);
	io_priority_restore();
	threads->threads += rc == 0;
	return rc;
}

int thread_cache_new(struct thread_cache **threads, struct error *err)
{
	struct thread_cache *made = calloc(1, sizeof(*made));
	if (!made)
		return error_memory(err);
	pthread_mutex_init(&made->lock, NULL);
	pthread_cond_init(&made->changed, NULL);
	TAILQ_INIT(&made->queue);

	pthread_mutex_lock(&made->lock);
	int rc = add_thread(made);
	pthread_mutex_unlock(&made->lock);
	if (rc < 0) {
		free(made);
		return error_errno(err, rc, "start a thread");
	}
	*threads = made;
	return 0;
}

void thread_cache_free(struct thread_cache *threads)
{
	if (!threads)
		return;
	pthread_mutex_lock(&threads->lock);
	threads->closing = true;
	pthread_cond_broadcast(&threads->changed);
	while (threads->threads > 0)
		pthread_cond_wait(&threads->changed, &threads->lock);
	pthread_mutex_unlock(&threads->lock);
	pthread_join(threads->leaver, NULL);
	free(threads);
}

void thread_cache_run(struct thread_cache *threads, struct blocking_job *job)
{
	pthread_mutex_lock(&threads->lock);
	TAILQ_INSERT_TAIL(&threads->queue, job, link);
	if (++threads->queued > threads->idle_threads)
		add_thread(threads);
	else
		pthread_cond_signal(&threads->changed);
	pthread_mutex_unlock(&threads->lock);
}
