/* Copies to and from CUDA device memory, through the driver that the process already has. libckpt
 * does not link against CUDA, and touches it only when it is given a device pointer. */
#pragma once

#include "proto/error.h"

#include <stdbool.h>
#include <stddef.h>

struct cuda_copy {
	void *device;
	void *host;
	size_t size_bytes;
	void *stream;
};

/* Each queues all the copies, then waits once for each stream. */
int cuda_copy_to_host(const struct cuda_copy *copies, size_t count, struct error *err);
int cuda_copy_to_device(const struct cuda_copy *copies, size_t count, struct error *err);

/* The first waits for the work that is in the copies' streams. The second then copies to the host
 * on streams of its own, from any thread, beside whatever those streams are given next. */
int cuda_await_streams(const struct cuda_copy *copies, size_t count, struct error *err);
int cuda_copy_aside(const struct cuda_copy *copies, size_t count, struct error *err);

/* Host memory that devices reach by DMA, at several times the speed. Starts zeroed. */
struct cuda_pin {
	bool tried;
	void *host; /* NULL unless pinned */
	int ordinal;
};

/* Tries once for each `pin`; copies work without it. `device` is any pointer into a device that
 * the process already uses, so that no other device is started. */
void cuda_pin(struct cuda_pin *pin, void *host, size_t size_bytes, const void *device);

/* Must come before the memory is unmapped. */
void cuda_unpin(struct cuda_pin *pin);
