/* How a chunk's bytes are read as integers. */
#pragma once

#include "proto/dtype.h"

#include <stdbool.h>

struct lanes {
	uint8_t order; /* a lane has 1 << order bytes */
	uint8_t lead;  /* bytes before the first lane */
	bool is_float;
};

/* Single bytes if `dtype` is NULL or its size fits no lane. */
static inline struct lanes lanes_of(const struct dtype *dtype)
{
	struct lanes lanes = { 0 };
	if (!dtype)
		return lanes;
	unsigned size = dtype->class == DTYPE_COMPLEX ? dtype->size / 2U : dtype->size;
	if (size != 1 && size != 2 && size != 4 && size != 8)
		return lanes;
	lanes.order = (uint8_t)__builtin_ctz(size);
	lanes.is_float = dtype->class == DTYPE_FLOAT || dtype->class == DTYPE_COMPLEX;
	return lanes;
}
