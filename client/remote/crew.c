/* A crew stops its threads through the interrupt check that every wait already honours. */
#include "client/remote/crew.h"

#include "proto/thread.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <sys/param.h>

struct crew {
	crew_work *work;
	void *context;
	size_t count;
	atomic_size_t next;
	atomic_uint next_lane;
	atomic_bool stopping;

	pthread_mutex_t mutex; /* guards `ended` and `failure` */
	pthread_cond_t changed;
	uint32_t ended;
	struct error failure;

	uint32_t started;
	pthread_t threads[];
};

static _Thread_local const struct crew *own_crew;

static bool own_crew_is_stopping(void)
{
	return own_crew->stopping;
}

static void *crew_member(void *context)
{
	struct crew *crew = context;
	own_crew = crew;
	deadline_set_interrupt(own_crew_is_stopping);
	uint32_t lane = crew->next_lane++;
	struct error err;
	int rc = 0;
	for (size_t index; rc == 0 && !crew->stopping && (index = crew->next++) < crew->count;)
		rc = crew->work(crew->context, lane, index, &err);

	pthread_mutex_lock(&crew->mutex);
	if (rc < 0 && !atomic_exchange(&crew->stopping, true))
		crew->failure = err;
	crew->ended++;
	pthread_cond_signal(&crew->changed);
	pthread_mutex_unlock(&crew->mutex);
	return NULL;
}

int crew_start(uint32_t lanes, size_t count, crew_work *work, void *context, struct crew **crew,
	       struct error *err)
{
	struct crew *made = calloc(1, sizeof(*made) + lanes * sizeof(pthread_t));
	if (!made)
		return error_memory(err);
	made->work = work;
	made->context = context;
	made->count = count;
	pthread_mutex_init(&made->mutex, NULL);
	pthread_cond_init(&made->changed, NULL);

	/* A thread that cannot start leaves its share to the others. */
	int rc = 0;
	while (made->started < MIN(lanes, count) &&
	       (rc = thread_start(&made->threads[made->started], crew_member, made)) == 0)
		made->started++;
	if (rc < 0 && made->started == 0) {
		crew_stop(made);
		return error_errno(err, rc, "start a thread");
	}
	*crew = made;
	return 0;
}

void crew_stop(struct crew *crew)
{
	if (!crew)
		return;
	crew->stopping = true;
	while (crew->started)
		pthread_join(crew->threads[--crew->started], NULL);
	pthread_cond_destroy(&crew->changed);
	pthread_mutex_destroy(&crew->mutex);
	free(crew);
}

int crew_run(uint32_t lanes, size_t count, crew_work *work, void *context, struct deadline deadline,
	     struct error *err)
{
	struct crew *crew;
	int rc = crew_start(lanes, count, work, context, &crew, err);
	if (rc < 0)
		return rc;
	pthread_mutex_lock(&crew->mutex);
	while (crew->ended < crew->started && deadline_wait(deadline, &crew->changed, &crew->mutex))
		continue;
	if (crew->failure.code < 0) {
		*err = crew->failure;
		rc = error_code(err);
	} else if (crew->ended < crew->started) {
		rc = error_set(err, ERROR_TIMEOUT, "timed out waiting for the remote");
	}
	pthread_mutex_unlock(&crew->mutex);
	crew_stop(crew);
	return rc;
}
