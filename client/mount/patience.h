/* Bounds the wait for a daemon that hangs. The mount gives the library no deadlines, since an open
 * source would keep its deadline for good. It interrupts the thread's waits instead. */
#pragma once

#include "client/mount/state.h"

/* From now on this thread's waits fail with ERROR_TIMEOUT once the daemon has been silent for too
 * long. `progress` may be NULL; otherwise the time starts anew whenever that count changes. */
void patience_begin(struct mount *mount, const uint64_t *progress);
