/* Makes tensors of flat vectors, which hold the row-major elements of many tensors end to end. */
#pragma once

#include "client/formats/scan.h"

/* A vector, as a sequence of 1-d tensors, and a position in it. Set the first two fields. A part
 * that is NULL or no such tensor ends the vector. */
struct flat {
	const struct node **parts;
	uint32_t count;
	uint32_t part;
	uint64_t used; /* elements of that part */
};

/* The number of elements after the position; UINT64_MAX if a part is no 1-d tensor. */
uint64_t flat_left(const struct flat *flat);

/* These move the position. They give 1, or 0 if the vectors end early or differ in dtype. */
int flat_skip(struct scan *scan, struct flat *flat, uint64_t elements);

/* Takes an equal share of a tensor from each vector in turn. The shares are rounded up, so the last
 * ones end in padding. The tensor views the blobs of the parts. */
int flat_join(struct scan *scan, struct flat *flats, uint32_t count, const struct shape *shape,
	      struct node **node);
