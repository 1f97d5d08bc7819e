/* Clocks and deadlines. */
#include "proto/deadline.h"

#include <errno.h>
#include <limits.h>
#include <time.h>

#define INTERRUPT_CHECK_MS 100

static _Thread_local struct {
	bool (*check)(void);
	int64_t due_ms;
	bool fired;
} interrupt;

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

bool deadline_set_interrupt(bool (*check)(void))
{
	bool fired = interrupt.fired;
	interrupt.check = check;
	interrupt.due_ms = clock_monotonic_ms() + INTERRUPT_CHECK_MS;
	interrupt.fired = false;
	return fired;
}

static bool interrupted(void)
{
	if (interrupt.check && !interrupt.fired && clock_monotonic_ms() >= interrupt.due_ms) {
		interrupt.fired = interrupt.check();
		interrupt.due_ms = clock_monotonic_ms() + INTERRUPT_CHECK_MS;
	}
	return interrupt.fired;
}

int deadline_left_ms(struct deadline deadline)
{
	if (interrupted())
		return 0;
	if (deadline.at_ms == INT64_MAX && !interrupt.check)
		return -1;
	int64_t left_ms = deadline.at_ms - clock_monotonic_ms();
	int most_ms = interrupt.check ? INTERRUPT_CHECK_MS : INT_MAX;
	if (left_ms <= 0)
		return 0;
	return left_ms > most_ms ? most_ms : (int)left_ms;
}

bool deadline_wait(struct deadline deadline, pthread_cond_t *cond, pthread_mutex_t *mutex)
{
	int left_ms = deadline_left_ms(deadline);
	if (left_ms < 0)
		return pthread_cond_wait(cond, mutex) == 0;
	int64_t at_ms = clock_monotonic_ms() + left_ms;
	struct timespec at = { at_ms / 1000, at_ms % 1000 * 1000000 };
	return pthread_cond_clockwait(cond, mutex, CLOCK_MONOTONIC, &at) != ETIMEDOUT ||
	       !deadline_passed(deadline);
}
