/* What the exported ckpt_* functions share: the last error of each thread, and the reading of
 * option structs. The public ckpt_node is the internal struct node under another name. */
#pragma once

#include "client/include/ckpt.h"
#include "proto/deadline.h"
#include "proto/error.h"

/* The calling thread's error, which ckpt_last_error() reads. */
struct error *api_error(void);

/* Copies a caller's size-prefixed struct over `own`, zeroing what the caller's version lacks.
 * `given` may be NULL. A field that this version lacks must be zero. */
int api_options(const void *given, void *own, size_t own_size, struct error *err);

/* A callback that is told how far a long copy has come. `report` may be NULL. */
struct progress {
	void (*report)(void *context, uint64_t done_bytes, uint64_t total_bytes);
	void *context;
};
