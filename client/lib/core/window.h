/* A window is the memory through which a part's bytes pass between the client and the daemon. Byte
 * N of the stream is at N % size_bytes, so a small window works as a ring. Where possible it is a
 * sealed memfd that the daemon maps too. Forked children do not inherit it. */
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

/* With `inline_frames` the memory is private, and its bytes will travel over the socket. */
int window_open(struct window *window, uint64_t size_bytes, bool inline_frames, struct error *err);

/* Accepts a zeroed window. */
void window_close(struct window *window);

/* Speeds up copies between the window and the device that `device_pointer`, if any, is on. */
void window_pin(struct window *window, const void *device_pointer);
