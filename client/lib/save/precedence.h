/* A save goes before this process's pushes, which would take cores and memory bandwidth from its
 * copy. Pushes pause instead of running at a low priority: a thread cannot get its priority back,
 * so they would crawl beside a trainer that uses every core, and while it waits for them.
 *
 * They are paused for two seconds at a time at most, and for no longer in all than they have run.
 * Nothing here takes a lock, so a save never waits for a push. */
#pragma once

#include "proto/deadline.h"

/* From the building of a state until it is staged. Calls need not pair up; the last one counts. */
void precedence_take(void);
void precedence_drop(void);

/* Whether this process has ever taken it. A push should then work in small steps, since what it has
 * asked of the daemon cannot be paused. */
bool precedence_is_used(void);

/* For a push, between steps. Returns early at the deadline. */
void precedence_yield(struct deadline deadline);
