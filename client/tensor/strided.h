/* Copies between arrays of any layout. Strides are in bytes and of any sign; NULL strides are
 * row-major. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct strided {
	uint32_t element_size;
	uint32_t dims;
	const uint64_t *shape;
};

bool strided_is_row_major(struct strided array, const int64_t *strides);

/* Writes the strides of the array's row-major form. */
void strided_row_major(struct strided array, int64_t *strides);

/* Copies every element to the same index. */
void strided_copy(struct strided array, void *to, const int64_t *to_strides, const void *from,
		  const int64_t *from_strides);

/* Writes bytes [offset, offset + size) of the array's row-major form. The range may begin and end
 * inside an element. */
void strided_gather(struct strided array, const void *from, const int64_t *from_strides,
		    uint64_t offset, uint8_t *out, uint64_t size);
