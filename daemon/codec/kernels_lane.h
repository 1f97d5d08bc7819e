/* The kernels for lanes of LANE_BITS bits. Only kernels_body.h includes this, once for each size.
 * The loops are plain C in a shape that GCC and Clang vectorise. */

#define LANE_PASTE(a, bits, b) a##bits##b
#define LANE_EXPAND(a, bits, b) LANE_PASTE(a, bits, b)
#define SIZED(name) LANE_EXPAND(name##_, LANE_BITS, )
#define LANE LANE_EXPAND(uint, LANE_BITS, _t)
#define LANE_TOP (LANE_BITS - 1)

/* The mantissas of bfloat16, float32 and float64. These numbers are on disk. */
#define WIDTH_MAX (LANE_BITS == 64 ? 52 : LANE_BITS == 32 ? 23 : 7)
#define GROUP_LANES ((size_t)GROUP_BITS_MAX / WIDTH_MAX)

typedef LANE __attribute__((aligned(1), may_alias)) SIZED(unaligned);

/* All ones if the top bit is set. */
KERNEL inline LANE SIZED(sign)(LANE x)
{
	return (LANE)((LANE_EXPAND(int, LANE_BITS, _t))x >> LANE_TOP);
}

/* Maps sign and magnitude to two's complement and back, if `magnitude` masks the bits below the
 * sign. Neighbouring floats become neighbouring integers. */
KERNEL inline LANE SIZED(order)(LANE x, LANE magnitude)
{
	return x ^ (SIZED(sign)(x) & magnitude);
}

KERNEL inline __attribute__((always_inline)) void
SIZED(split_loop)(const uint8_t *lanes, size_t count, bool rotate, uint8_t *planes, size_t stride)
{
	const SIZED(unaligned) *in = (const void *)lanes;
	INDEPENDENT
	for (size_t i = 0; i < count; i++) {
		LANE x = rotate ? (LANE)(in[i] << 1 | in[i] >> LANE_TOP) : in[i];
#pragma GCC unroll 8
		for (size_t p = 0; p < sizeof x; p++)
			planes[p * stride + i] = (uint8_t)(x >> (8 * p));
	}
}

KERNEL void SIZED(split)(const uint8_t *lanes, size_t count, bool is_float, uint8_t *planes,
			 size_t stride)
{
	if (is_float)
		SIZED(split_loop)(lanes, count, true, planes, stride);
	else
		SIZED(split_loop)(lanes, count, false, planes, stride);
}

KERNEL void SIZED(join)(const uint8_t *const *planes, size_t count, bool is_float, uint8_t *lanes)
{
	const uint8_t *from[sizeof(LANE)];
	for (size_t p = 0; p < sizeof(LANE); p++)
		from[p] = planes[p];
	INDEPENDENT
	for (size_t i = 0; i < count; i++) {
#pragma GCC unroll 8
		for (size_t p = 0; p < sizeof(LANE); p++)
			lanes[i * sizeof(LANE) + p] = from[p][i];
	}
	if (!is_float)
		return;
	SIZED(unaligned) *out = (void *)lanes;
	for (size_t i = 0; i < count; i++)
		out[i] = (LANE)(out[i] >> 1 | out[i] << LANE_TOP);
}

KERNEL void SIZED(subtract)(const uint8_t *lanes, const uint8_t *base, size_t count, bool is_float,
			    uint8_t *distances)
{
	const SIZED(unaligned) *to = (const void *)lanes, *from = (const void *)base;
	SIZED(unaligned) *out = (void *)distances;
	LANE magnitude = is_float ? (LANE)-1 >> 1 : 0;
	INDEPENDENT
	for (size_t i = 0; i < count; i++) {
		LANE step = SIZED(order)(to[i], magnitude) - SIZED(order)(from[i], magnitude);
		out[i] = (LANE)(step << 1) ^ SIZED(sign)(step);
	}
}

KERNEL void SIZED(add)(uint8_t *lanes, const uint8_t *base, size_t count, bool is_float)
{
	const SIZED(unaligned) *from = (const void *)base;
	SIZED(unaligned) *out = (void *)lanes;
	LANE magnitude = is_float ? (LANE)-1 >> 1 : 0;
	INDEPENDENT
	for (size_t i = 0; i < count; i++) {
		LANE step = (LANE)(out[i] >> 1) ^ (LANE)(0 - (out[i] & 1));
		out[i] = SIZED(order)((LANE)(SIZED(order)(from[i], magnitude) + step), magnitude);
	}
}

KERNEL inline __attribute__((always_inline)) size_t
SIZED(measure_loop)(const uint8_t *base, size_t count, unsigned shift, LANE pivot, uint8_t *widths)
{
	const SIZED(unaligned) *from = (const void *)base;
	uint16_t sum = 0;
	_Static_assert(TILE_BYTES / sizeof(LANE) * WIDTH_MAX <= UINT16_MAX, "the sum fits");
	INDEPENDENT
	for (size_t i = 0; i < count; i++) {
		LANE exponent = (LANE)(from[i] & (LANE)-1 >> 1) >> shift;
		LANE below = (LANE)((pivot > exponent ? pivot : exponent) - exponent);
		LANE width = below < WIDTH_MAX ? below : WIDTH_MAX;
		widths[i] = (uint8_t)width;
		sum += (uint16_t)width;
	}
	return sum;
}

/* A shift by a variable would make the compiler widen 16-bit lanes. */
KERNEL size_t SIZED(measure)(const uint8_t *base, size_t count, struct scale scale, uint8_t *widths)
{
	if (scale.mantissa_bits == WIDTH_MAX)
		return SIZED(measure_loop)(base, count, WIDTH_MAX, (LANE)scale.pivot, widths);
	return SIZED(measure_loop)(base, count, scale.mantissa_bits, (LANE)scale.pivot, widths);
}

KERNEL inline __attribute__((always_inline)) void SIZED(shave_group)(SIZED(unaligned) * lanes,
								     const uint8_t *widths,
								     size_t count,
								     struct bit_stream *stream)
{
	uint64_t group = 0, length = 0;
#pragma GCC unroll 8
	for (size_t i = 0; i < count; i++) {
		unsigned width = widths[i];
		group |= (lanes[i] & (((uint64_t)1 << width) - 1)) << length;
		lanes[i] >>= width;
		length += width;
	}
	stream_put_low(stream, group, length);
}

KERNEL void SIZED(shave)(uint8_t *lanes, const uint8_t *widths, size_t count, uint8_t *bits,
			 size_t at)
{
	SIZED(unaligned) *out = (void *)lanes;
	struct bit_stream stream = { bits + at / 8, at % 8 ? bits[at / 8] : 0, at % 8 };
	size_t i = 0;
	for (; i + GROUP_LANES <= count; i += GROUP_LANES)
		SIZED(shave_group)(out + i, widths + i, GROUP_LANES, &stream);
	SIZED(shave_group)(out + i, widths + i, count - i, &stream);
}

/* Returns how many bits it took. */
KERNEL inline __attribute__((always_inline)) size_t
SIZED(unshave_group)(SIZED(unaligned) * lanes, const uint8_t *widths, size_t count,
		     const uint8_t *bits, size_t at)
{
	uint64_t group, length = 0;
	memcpy(&group, bits + at / 8, sizeof group);
	group >>= at % 8;
#pragma GCC unroll 8
	for (size_t i = 0; i < count; i++) {
		unsigned width = widths[i];
		lanes[i] = (LANE)((uint64_t)lanes[i] << width |
				  (group & (((uint64_t)1 << width) - 1)));
		group >>= width;
		length += width;
	}
	return length;
}

KERNEL void SIZED(unshave)(uint8_t *lanes, const uint8_t *widths, size_t count, const uint8_t *bits,
			   size_t at)
{
	SIZED(unaligned) *out = (void *)lanes;
	size_t i = unshave_by_vector(lanes, LANE_BITS, widths, count, bits, &at);
	for (; i + GROUP_LANES <= count; i += GROUP_LANES)
		at += SIZED(unshave_group)(out + i, widths + i, GROUP_LANES, bits, at);
	SIZED(unshave_group)(out + i, widths + i, count - i, bits, at);
}

KERNEL bool SIZED(any)(const uint8_t *lanes, size_t count, const struct lane_test *test)
{
	const SIZED(unaligned) *in = (const void *)lanes;
	LANE flip = (LANE)test->flip, mask = (LANE)test->mask, largest = 0;
	for (size_t i = 0; i < count; i++) {
		LANE x = (in[i] ^ flip) & mask;
		largest = x > largest ? x : largest;
	}
	return largest > test->above;
}

static const struct lane_kernels SIZED(lanes) = {
	SIZED(split),	SIZED(join),  SIZED(subtract), SIZED(add),
	SIZED(measure), SIZED(shave), SIZED(unshave),  SIZED(any),
};

#undef LANE_BITS
