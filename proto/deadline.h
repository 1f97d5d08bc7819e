/* A point on the monotonic clock by which something must be over. */
#pragma once

#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>

struct deadline {
	int64_t at_ms;
};

#define DEADLINE_NEVER ((struct deadline){ INT64_MAX })

int64_t clock_monotonic_ms(void);
double clock_wall_s(void);

/* A negative timeout never expires. */
struct deadline deadline_in(int64_t timeout_ms);
bool deadline_passed(struct deadline deadline);

/* As poll(2) takes it: -1 for never, 0 once passed. With an interrupt check it is at most the time
 * between checks, so ask deadline_passed after a poll that saw nothing. */
int deadline_left_ms(struct deadline deadline);

/* pthread_cond_wait; false if the deadline passed instead. */
bool deadline_wait(struct deadline deadline, pthread_cond_t *cond, pthread_mutex_t *mutex);

/* Has this thread's waits call `check` now and then, or with NULL stop doing so. Once it gives
 * true, every deadline has passed for this thread. Gives whether the previous check did. */
bool deadline_set_interrupt(bool (*check)(void));
