/* A group of threads that share out numbered pieces of work, such as the parts of an upload. After
 * the first failure, or the caller's deadline or interrupt, every thread's waits time out at once.
 */
#pragma once

#include "proto/deadline.h"
#include "proto/error.h"

#include <stddef.h>

/* Does piece `index`. `thread` counts the threads from 0. Indexes are taken in rising order. */
typedef int workers_work(void *context, uint32_t thread, size_t index, struct error *err);

struct workers;

int workers_start(uint32_t threads, size_t count, workers_work *work, void *context,
		  struct workers **workers, struct error *err);

/* Ends the work that is left, waits for the threads, and frees the workers. Accepts NULL. */
void workers_stop(struct workers *workers);

/* Does all the work, or gives the first failure. */
int workers_run(uint32_t threads, size_t count, workers_work *work, void *context,
		struct deadline deadline, struct error *err);
