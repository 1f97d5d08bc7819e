/* Reads boxes of tensors out of a source: pieces are joined, strides followed, and big-endian
 * elements swapped, in bounded memory beside the destination. */
#pragma once

#include "client/lib/source.h"

struct tensor_read {
	const struct tensor *tensor;
	const uint64_t *start; /* with `shape`, the box; both NULL for the whole tensor */
	const uint64_t *shape;
	void *out;
	const int64_t *strides; /* of `out`; NULL: row-major */
};

/* Reads only what the boxes need. An element that no piece covers is an error. */
int tensor_read_many(struct source *source, const struct tensor_read *reads, size_t count,
		     struct error *err);

/* Hands a box's row-major little-endian elements to `sink`, in order, a few MiB of whole elements
 * at a time. `out` and `strides` are not used. */
int tensor_stream(struct source *source, const struct tensor_read *read,
		  int (*sink)(void *context, const uint8_t *bytes, size_t size, struct error *err),
		  void *context, struct error *err);
