/* Clocks and deadlines. */
#include "proto/deadline.h"

#include <errno.h>
#include <limits.h>
#include <time.h>

int64_t clock_monotonic_ms(void)
{
	struct timespec now;
	clock_gettime(CLOCK_MONOTONIC, &now);
	return (int64_t)now.tv_sec * 1000 + now.tv_nsec / 1000000;
}

double clock_wall_s(void)
{
	struct timespec now;
	clock_gettime(CLOCK_REALTIME, &now);
	return (double)now.tv_sec + (double)now.tv_nsec / 1e9;
}

struct deadline deadline_in(int64_t timeout_ms)
{
	if (timeout_ms < 0 || timeout_ms > INT64_MAX / 2)
		return DEADLINE_NEVER;
	return (struct deadline){ clock_monotonic_ms() + timeout_ms };
}

bool deadline_passed(struct deadline deadline)
{
	return deadline_left_ms(deadline) == 0;
}

int deadline_left_ms(struct deadline deadline)
{
	if (deadline.at_ms == INT64_MAX)
		return -1;
	int64_t left_ms = deadline.at_ms - clock_monotonic_ms();
	if (left_ms <= 0)
		return 0;
	return left_ms > INT_MAX ? INT_MAX : (int)left_ms;
}

bool deadline_wait(struct deadline deadline, pthread_cond_t *cond, pthread_mutex_t *mutex)
{
	if (deadline.at_ms == INT64_MAX)
		return pthread_cond_wait(cond, mutex) == 0;
	struct timespec at = { deadline.at_ms / 1000, deadline.at_ms % 1000 * 1000000 };
	return pthread_cond_clockwait(cond, mutex, CLOCK_MONOTONIC, &at) != ETIMEDOUT;
}
