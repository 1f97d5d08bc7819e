/* Copies to and from CUDA device memory, through the driver that the process already has. libckpt
 * does not link against CUDA, and touches it only when it is given a device pointer. */
#pragma once

#include "proto/error.h"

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
