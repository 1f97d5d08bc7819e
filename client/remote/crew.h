/* Threads that share out numbered pieces of work which wait on a network. The first failure, or the
 * starter's deadline or interrupt, makes every deadline pass for all of them. */
#pragma once

#include "proto/deadline.h"
#include "proto/error.h"

#include <stddef.h>

/* `lane` numbers the thread. Indexes are taken in rising order. */
typedef int crew_work(void *context, uint32_t lane, size_t index, struct error *err);

struct crew;

int crew_start(uint32_t lanes, size_t count, crew_work *work, void *context, struct crew **crew,
	       struct error *err);

/* Ends the work that is left, waits for the threads, and frees the crew. Accepts NULL. */
void crew_stop(struct crew *crew);

/* Does all the work, or gives the first failure. */
int crew_run(uint32_t lanes, size_t count, crew_work *work, void *context, struct deadline deadline,
	     struct error *err);
