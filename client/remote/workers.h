/* Threads that share out numbered pieces of work which wait on a network. The first failure, or the
 * starter's deadline or interrupt, makes every deadline pass for all of them. */
#pragma once

#include "proto/deadline.h"
#include "proto/error.h"

#include <stddef.h>

/* `thread` numbers the thread. Indexes are taken in rising order. */
typedef int workers_work(void *context, uint32_t thread, size_t index, struct error *err);

struct workers;

int workers_start(uint32_t threads, size_t count, workers_work *work, void *context,
		  struct workers **workers, struct error *err);

/* Ends the work that is left, waits for the threads, and frees the workers. Accepts NULL. */
void workers_stop(struct workers *workers);

/* Does all the work, or gives the first failure. */
int workers_run(uint32_t threads, size_t count, workers_work *work, void *context,
		struct deadline deadline, struct error *err);
