/* A vectorised pass finds that most chunks are all finite. Only the tiles that fail it are counted
 * element by element. */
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

/* `any` matches what is not finite, and `nan` only NaN. */
struct tests {
	struct lane_test any, nan;
};

static inline bool matches(uint64_t lane, struct lane_test test)
{
	return ((lane ^ test.flip) & test.mask) > test.above;
}

static inline struct nonfinite count_elements(const uint8_t *elements, size_t count,
					      size_t element_size, size_t lane_size,
					      struct tests tests)
{
	struct nonfinite counts = { 0 };
	for (size_t i = 0; i < count; i++) {
		uint64_t first = 0, last = 0;
		memcpy(&first, elements + i * element_size, lane_size);
		memcpy(&last, elements + (i + 1) * element_size - lane_size, lane_size);
		bool is_nan = matches(first, tests.nan) || matches(last, tests.nan);
		uint64_t lane = matches(first, tests.any) ? first : last;
		bool is_infinite = !is_nan && matches(lane, tests.any);
		bool is_negative = lane > tests.any.mask;
		counts.nan += is_nan;
		counts.positive += is_infinite && !is_negative;
		counts.negative += is_infinite && is_negative;
	}
	return counts;
}

/* Constant sizes turn each memcpy into a load. */
static struct nonfinite count_tile(const uint8_t *elements, size_t count, size_t element_size,
				   unsigned order, struct tests tests)
{
	switch (order) {
	case 0:
		return count_elements(elements, count, element_size, 1, tests);
	case 1:
		return count_elements(elements, count, element_size, 2, tests);
	case 2:
		return count_elements(elements, count, element_size, 4, tests);
	default:
		return count_elements(elements, count, element_size, 8, tests);
	}
}

struct nonfinite nonfinite_count(const struct dtype *dtype, const uint8_t *elements,
				 size_t size_bytes)
{
	struct nonfinite counts = { 0 };
	struct lanes lanes = lanes_of(dtype);
	if (!lanes.is_float || dtype->nan == NAN_NEVER)
		return counts;

	/* Only IEEE types have infinities, whose magnitude is just below that of the NaNs. */
	struct tests tests = { nan_test(dtype), nan_test(dtype) };
	tests.any.above -= dtype->nan == NAN_IEEE;

	const struct lane_kernels *kernels = kernels_at(0)->lanes[lanes.order];
	size_t tile = TILE_BYTES / dtype->size;
	for (size_t left = size_bytes / dtype->size; left > 0;) {
		size_t count = left < tile ? left : tile;
		if (kernels->any(elements, count * dtype->size >> lanes.order, &tests.any))
			nonfinite_add(&counts,
				      count_tile(elements, count, dtype->size, lanes.order, tests));
		elements += count * dtype->size;
		left -= count;
	}
	return counts;
}
