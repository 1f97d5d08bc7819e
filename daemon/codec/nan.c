/* A vector pass clears the usual chunk, which has no NaN; only tiles that have one are counted. */
#include "daemon/codec/nan.h"

#include "daemon/codec/kernels.h"
#include "daemon/codec/lanes.h"

#include <string.h>

static struct lane_test nan_test(const struct dtype *dtype)
{
	uint64_t magnitude = ((uint64_t)1 << (dtype->exponent_bits + dtype->mantissa_bits)) - 1;
	uint64_t infinity = magnitude >> dtype->mantissa_bits << dtype->mantissa_bits;
	if (dtype->nan == NAN_IEEE)
		return (struct lane_test){ .mask = magnitude, .above = infinity };
	if (dtype->nan == NAN_ALL_ONES)
		return (struct lane_test){ .mask = magnitude, .above = magnitude - 1 };
	/* With its magnitude flipped, negative zero is all ones. */
	uint64_t all = magnitude * 2 + 1;
	return (struct lane_test){ .flip = magnitude, .mask = all, .above = all - 1 };
}

/* A complex element counts once, whichever of its halves are NaN. */
static inline uint64_t count_elements(const uint8_t *elements, size_t count, size_t element_size,
				      size_t lane_size, struct lane_test test)
{
	uint64_t nans = 0;
	for (size_t i = 0; i < count; i++) {
		uint64_t first = 0, last = 0;
		memcpy(&first, elements + i * element_size, lane_size);
		memcpy(&last, elements + (i + 1) * element_size - lane_size, lane_size);
		nans += ((first ^ test.flip) & test.mask) > test.above ||
			((last ^ test.flip) & test.mask) > test.above;
	}
	return nans;
}

/* Constant sizes turn each memcpy into a load. */
static uint64_t count_tile(const uint8_t *elements, size_t count, size_t element_size,
			   unsigned order, struct lane_test test)
{
	switch (order) {
	case 0:
		return count_elements(elements, count, element_size, 1, test);
	case 1:
		return count_elements(elements, count, element_size, 2, test);
	case 2:
		return count_elements(elements, count, element_size, 4, test);
	default:
		return count_elements(elements, count, element_size, 8, test);
	}
}

uint64_t nan_count(const struct dtype *dtype, const uint8_t *elements, size_t size_bytes)
{
	struct lanes lanes = lanes_of(dtype);
	if (!lanes.is_float || dtype->nan == NAN_NEVER)
		return 0;

	const struct lane_kernels *kernels = kernels_at(0)->lanes[lanes.order];
	struct lane_test test = nan_test(dtype);
	size_t tile = TILE_BYTES / dtype->size;
	uint64_t nans = 0;
	for (size_t left = size_bytes / dtype->size; left > 0;) {
		size_t count = left < tile ? left : tile;
		if (kernels->any(elements, count * dtype->size >> lanes.order, &test))
			nans += count_tile(elements, count, dtype->size, lanes.order, test);
		elements += count * dtype->size;
		left -= count;
	}
	return nans;
}
