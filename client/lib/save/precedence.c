/* Threads that save at once may race on the account, which only makes one pause longer or shorter.
 */
#include "client/lib/save/precedence.h"

#include <poll.h>
#include <stdatomic.h>
#include <sys/param.h>

#define CREDIT_MS_MAX 2000

/* A push that was woken would take the core before the save has returned, so it looks by itself. */
#define LOOK_MS 50

static atomic_int_fast64_t paused_until_ms, settled_ms;
static atomic_int_fast64_t credit_ms = CREDIT_MS_MAX;

static int64_t credit_settle(int64_t now_ms)
{
	int64_t since_ms = atomic_exchange(&settled_ms, now_ms), until_ms = paused_until_ms;
	int64_t paused_ms = MAX(MIN(now_ms, until_ms) - since_ms, 0);
	int64_t left_ms = credit_ms - paused_ms + (now_ms - since_ms - paused_ms);
	credit_ms = left_ms = MIN(MAX(left_ms, 0), CREDIT_MS_MAX);
	return left_ms;
}

void precedence_take(void)
{
	int64_t now_ms = clock_monotonic_ms();
	paused_until_ms = now_ms + credit_settle(now_ms);
}

void precedence_drop(void)
{
	credit_settle(clock_monotonic_ms());
	paused_until_ms = 0;
}

bool precedence_is_used(void)
{
	return settled_ms != 0;
}

void precedence_yield(struct deadline deadline)
{
	while (clock_monotonic_ms() < paused_until_ms && !deadline_passed(deadline))
		poll(NULL, 0, LOOK_MS);
}
