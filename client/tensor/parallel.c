/* Threads last for one call. Starting them costs microseconds beside a copy of milliseconds, and
 * leaves no pool for a fork to break. */
#include "client/tensor/parallel.h"

#include <sched.h>
#include <stdatomic.h>

#define THREADS_DEFAULT_MAX 8
#define THREADS_MAX 256

struct batch {
	atomic_size_t next;
	size_t count;
	void (*work)(void *context, size_t index);
	void *context;
};

uint32_t parallel_default_threads(void)
{
	/* This fails only on a machine with more cores than the set has bits. */
	cpu_set_t cores;
	if (sched_getaffinity(0, sizeof(cores), &cores) < 0)
		return THREADS_DEFAULT_MAX;
	int count = CPU_COUNT(&cores);
	return count < THREADS_DEFAULT_MAX ? count : THREADS_DEFAULT_MAX;
}

static void *drain(void *context)
{
	struct batch *batch = context;
	for (size_t index; (index = atomic_fetch_add(&batch->next, 1)) < batch->count;)
		batch->work(batch->context, index);
	return NULL;
}

void parallel_for(uint32_t threads, size_t count, void (*work)(void *context, size_t index),
		  void *context)
{
	struct batch batch = { .count = count, .work = work, .context = context };
	pthread_t helpers[THREADS_MAX];
	size_t started = 0;

	/* A thread that cannot start leaves its share to the others. */
	while (started + 1 < threads && started + 1 < count && started < THREADS_MAX &&
	       thread_start(&helpers[started], drain, &batch) == 0)
		started++;
	drain(&batch);
	while (started)
		pthread_join(helpers[--started], NULL);
}
