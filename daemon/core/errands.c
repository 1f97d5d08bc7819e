/* A set of threads that grows with demand and shrinks to one. */
#include "daemon/core/errands.h"

#include "daemon/io_priority.h"
#include "proto/deadline.h"

#include <stdlib.h>

#define LINGER_MS 10000

struct errands {
	pthread_mutex_t lock;
	pthread_cond_t changed;
	TAILQ_HEAD(, errand) queue;
	size_t queued, threads, idle_threads;
	bool closing;
	pthread_t leaver; /* the last thread to end; the next to end joins it */
	bool has_leaver;
};

static void *serve(void *argument)
{
	struct errands *errands = argument;
	pthread_mutex_lock(&errands->lock);
	for (bool wanted = true; wanted || errands->queued > 0;) {
		struct errand *errand = TAILQ_FIRST(&errands->queue);
		if (!errand) {
			errands->idle_threads++;
			wanted = !errands->closing &&
				 (deadline_wait(deadline_in(LINGER_MS), &errands->changed,
						&errands->lock) ||
				  errands->threads == 1);
			errands->idle_threads--;
			continue;
		}
		TAILQ_REMOVE(&errands->queue, errand, link);
		errands->queued--;
		pthread_mutex_unlock(&errands->lock);
		errand->run(errand->context);
		pthread_mutex_lock(&errands->lock);
	}

	pthread_t previous = errands->leaver;
	bool has_previous = errands->has_leaver;
	errands->leaver = pthread_self();
	errands->has_leaver = true;
	if (--errands->threads == 0)
		pthread_cond_broadcast(&errands->changed);
	pthread_mutex_unlock(&errands->lock);
	if (has_previous)
		pthread_join(previous, NULL);
	return NULL;
}

static int add_thread(struct errands *errands)
{
	pthread_t thread;
	io_priority_raise(); /* or the thread would inherit a background job's */
	int rc = -pthread_create(&thread, NULL, serve, errands);
	io_priority_restore();
	errands->threads += rc == 0;
	return rc;
}

int errands_new(struct errands **errands, struct error *err)
{
	struct errands *made = calloc(1, sizeof(*made));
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
	*errands = made;
	return 0;
}

void errands_free(struct errands *errands)
{
	if (!errands)
		return;
	pthread_mutex_lock(&errands->lock);
	errands->closing = true;
	pthread_cond_broadcast(&errands->changed);
	while (errands->threads > 0)
		pthread_cond_wait(&errands->changed, &errands->lock);
	pthread_mutex_unlock(&errands->lock);
	pthread_join(errands->leaver, NULL);
	free(errands);
}

void errands_start(struct errands *errands, struct errand *errand)
{
	pthread_mutex_lock(&errands->lock);
	TAILQ_INSERT_TAIL(&errands->queue, errand, link);
	if (++errands->queued > errands->idle_threads)
		add_thread(errands);
	else
		pthread_cond_signal(&errands->changed);
	pthread_mutex_unlock(&errands->lock);
}
