/* Copies arrays into a window after the call that saves them has returned, while the caller goes on
 * reading them. The caller's thread plans the copy, and another carries it out. */
#pragma once

#include "client/include/ckpt.h"
#include "client/tensor/cuda.h"
#include "proto/buffer.h"

struct late_copy {
	const struct ckpt_overlap *overlap; /* the caller's, which lasts until it is told */
	uint32_t threads;
	uint8_t *window;
	struct buffer spans;
};

/* If the array lies in one of the caller's ranges, plans its copy and gives true. */
bool late_copy_add(struct late_copy *late, struct cuda_copy array, bool is_cuda);

/* Ends the plan. It waits for the work that the devices have been given so far. */
int late_copy_seal(struct late_copy *late, struct error *err);

/* Copies, and tells the caller. -ESTALE, with its offset in the window, if an array has changed. */
int late_copy_run(struct late_copy *late, uint64_t *changed_at, struct error *err);

/* Copies with stores that bypass the CPU's cache. Ordinary stores would first read the
 * destination, which is a third of the memory traffic. memcpy bypasses the cache only for copies
 * far longer than one thread's share. */
void copy_uncached(uint8_t *to, const uint8_t *from, size_t size);
