/* The memory through which a stream passes: byte N of the stream is at N % size_bytes. It is a
 * sealed memfd where it can be, is faulted in when made, and is not inherited by children. */
#pragma once

#include "client/tensor/cuda.h"

#include <stdint.h>

struct window {
	uint8_t *bytes;
	uint64_t size_bytes;
	int fd;	     /* -1 for private memory */
	bool shared; /* the daemon has mapped it; if not, bytes travel inline in frames */
	uint64_t generation;
	struct cuda_pin pin;
};

int window_open(struct window *window, uint64_t size_bytes, bool inline_frames, struct error *err);

/* Accepts a zeroed window. */
void window_close(struct window *window);

/* Speeds up copies between the window and the device that `device_pointer`, if any, is on. */
void window_pin(struct window *window, const void *device_pointer);
