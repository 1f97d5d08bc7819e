/* Reads tensors out of a source. A read names a box, which is a rectangular region of a tensor,
 * and gets its elements however they were stored: in shards, with any strides, big-endian, or
 * with a sign still to be flipped. Apart from the destination, it uses bounded memory. */
#pragma once

#include "client/tensor/source.h"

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

/* Fails as tensor_read_many would if the box leaves the tensor or is not covered. */
int tensor_read_check(const struct source *source, const struct tensor_read *read,
		      struct error *err);

/* Gives the same read with `start` and `shape` filled in where they were NULL. */
struct tensor_read tensor_read_boxed(const struct tensor_read *read);

/* The size of the box in bytes, or UINT64_MAX on overflow. */
uint64_t tensor_read_bytes(const struct tensor_read *read);

/* A position in a list of boxes, whose row-major elements count as one sequence. The `out` and
 * `strides` of the reads are not used. Set the first two fields and zero the rest. */
struct tensor_cursor {
	const struct tensor_read *reads;
	size_t count;
	size_t index;
	uint64_t done_elements; /* of reads[index] */
};

/* Reads as many whole elements as fit in `capacity` bytes, in one batch. `size` is 0 at the end. */
int tensor_cursor_read(struct source *source, struct tensor_cursor *cursor, uint8_t *out,
		       size_t capacity, size_t *size, struct error *err);
