/* Reads a tensor of any size from start to end, in bounded memory. */
#pragma once

#include "client/tensor/tensor_read.h"

/* Hands a box's row-major little-endian elements to `sink`, in order, a few MiB of whole elements
 * at a time. `out` and `strides` are not used. */
int tensor_stream(struct source *source, const struct tensor_read *read,
		  int (*sink)(void *context, const uint8_t *bytes, size_t size, struct error *err),
		  void *context, struct error *err);
