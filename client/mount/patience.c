#include "client/mount/patience.h"

#include "client/mount/requests.h"

#include <sys/param.h>

/* The kernel repeats a read that failed, and other requests have queued up behind it. So after one
 * full wait, requests get only this much for a while. */
#define STALLED_TIMEOUT_MS 1000

static _Thread_local struct {
	struct mount *mount;
	const uint64_t *progress;
	uint64_t seen;
	int64_t since_ms;
} waiting;

static bool has_run_out(void)
{
	struct mount *mount = waiting.mount;
	int64_t now_ms = clock_monotonic_ms(), timeout_ms = mount->options.timeout_ms;
	if (waiting.progress && *waiting.progress != waiting.seen) {
		waiting.seen = *waiting.progress;
		waiting.since_ms = now_ms;
	}
	int64_t silent_ms = now_ms - waiting.since_ms;
	if (silent_ms >= timeout_ms)
		mount->stalled_until_ms = now_ms + timeout_ms;
	if (now_ms < mount->stalled_until_ms && silent_ms >= MIN(timeout_ms, STALLED_TIMEOUT_MS))
		return true;
	return mount->session && fuse_session_exited(mount->session);
}

void patience_begin(struct mount *mount, const uint64_t *progress)
{
	waiting.mount = mount;
	waiting.progress = progress;
	waiting.seen = progress ? *progress : 0;
	waiting.since_ms = clock_monotonic_ms();
	deadline_set_interrupt(has_run_out);
}
