/* Each worker thread installs an interrupt check that reads `stopping`. Every wait with a deadline
 * honours that check, so setting the flag ends the waits of all the threads. */
#include "client/remote/workers.h"

#include "proto/thread.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/param.h>

struct workers {
	workers_work *work;
	void *context;
	size_t count;
	atomic_size_t next;
	atomic_uint next_thread;
	atomic_bool stopping;

	pthread_mutex_t mutex; /* guards `ended` and `failure` */
	pthread_cond_t changed;
	uint32_t ended;
	struct error failure;

	uint32_t started;
	pthread_t threads[];
};

static _Thread_local const struct workers *own_workers;

static bool is_stopping(void)
{
	return own_workers->stopping;
}

static void *workers_thread(void *context)
{
	struct workers *workers = context;
	own_workers = workers;
	deadline_set_interrupt(is_stopping);
	uint32_t thread = workers->next_thread++;
	struct error err;
	int rc = 0;
	for (size_t index;
	     rc == 0 && !workers->stopping && (index = workers->next++) < workers->count;)
		rc = workers->work(workers->context, thread, index, &err);

	pthread_mutex_lock(&workers->mutex);
	if (rc < 0 && !atomic_exchange(&workers->stopping, true))
		workers->failure = err;
	workers->ended++;
	pthread_cond_signal(&workers->changed);
	pthread_mutex_unlock(&workers->mutex);
	return NULL;
}

int workers_start(uint32_t threads, size_t count, workers_work *work, void *context,
		  struct workers **workers, struct error *err)
{
	struct workers *made = calloc(1, sizeof(*made) + threads * sizeof(pthread_t));
	if (!made)
		return error_memory(err);
	made->work = work;
	made->context = context;
	made->count = count;
	pthread_mutex_init(&made->mutex, NULL);
	pthread_cond_init(&made->changed, NULL);

	/* A thread that cannot start leaves its share to the others. */
	int rc = 0;
	while (made->started < MIN(threads, count) &&
	       (rc = thread_start(&made->threads[made->started], workers_thread, made)) == 0)
		made->started++;
	if (rc < 0 && made->started == 0) {
		workers_stop(made);
		return error_errno(err, rc, "start a thread");
	}
	*workers = made;
	return 0;
}

void workers_stop(struct workers *workers)
{
	if (!workers)
		return;
	workers->stopping = true;
	while (workers->started)
		pthread_join(workers->threads[--workers->started], NULL);
	pthread_cond_destroy(&workers->changed);
	pthread_mutex_destroy(&workers->mutex);
	free(workers);
}

int workers_run(uint32_t threads, size_t count, workers_work *work, void *context,
		struct deadline deadline, struct error *err)
{
	struct workers *workers;
	int rc = workers_start(threads, count, work, context, &workers, err);
	if (rc < 0)
		return rc;
	pthread_mutex_lock(&workers->mutex);
	while (workers->ended < workers->started &&
	       deadline_wait(deadline, &workers->changed, &workers->mutex))
		continue;
	if (workers->failure.code < 0) {
		*err = workers->failure;
		rc = error_code(err);
	} else if (workers->ended < workers->started) {
		rc = error_set(err, ERROR_TIMEOUT, "timed out waiting for the remote");
	}
	pthread_mutex_unlock(&workers->mutex);
	workers_stop(workers);
	return rc;
}
