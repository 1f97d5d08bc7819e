/* Defines `kernels` for one instruction set. The file that includes this supplies KERNEL, the
 * storage class and target of each function, KERNELS_NAME and mark_64(). */
#include <string.h>

/* Promises that the next loop's outputs overlap none of its inputs. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

#define LANE_BITS 8
#include "daemon/codec/kernels_lane.h"
#define LANE_BITS 16
#include "daemon/codec/kernels_lane.h"
#define LANE_BITS 32
#include "daemon/codec/kernels_lane.h"
#define LANE_BITS 64
#include "daemon/codec/kernels_lane.h"

#define FLOAT32_MAGNITUDE 0x7fffffffU
#define FLOAT32_INFINITY 0x7f800000U

/* x / 2^shift, to nearest, ties to even. */
KERNEL inline uint32_t shift_rounding(uint32_t x, uint32_t shift)
{
	return (x + (1U << (shift - 1)) - 1 + ((x >> shift) & 1)) >> shift;
}

KERNEL void round_bfloat16(const uint8_t *floats, size_t count, uint8_t *rounded)
{
	const unaligned_32 *in = (const void *)floats;
	unaligned_16 *out = (void *)rounded;
	INDEPENDENT
	for (size_t i = 0; i < count; i++) {
		bool is_nan = (in[i] & FLOAT32_MAGNITUDE) > FLOAT32_INFINITY;
		out[i] = (uint16_t)shift_rounding(is_nan ? 0x7fc00000 : in[i], 16);
	}
}

KERNEL void round_float16(const uint8_t *floats, size_t count, uint8_t *rounded)
{
	const unaligned_32 *in = (const void *)floats;
	unaligned_16 *out = (void *)rounded;
	INDEPENDENT
	for (size_t i = 0; i < count; i++) {
		uint32_t magnitude = in[i] & FLOAT32_MAGNITUDE;
		uint32_t exponent = magnitude >> 23;
		/* Under 2^-14 the result is denormal; from 2^-26 down it is zero. */
		exponent = exponent < 101 ? 101 : exponent;
		exponent = exponent > 113 ? 113 : exponent;
		uint32_t significand = (magnitude & 0x7fffff) | 0x800000;
		uint32_t rebased = magnitude - (112U << 23);
		uint32_t half =
			shift_rounding(exponent < 113 ? significand : rebased, 126 - exponent);
		half = half > 0x7c00 ? 0x7c00 : half;
		half |= magnitude > FLOAT32_INFINITY ? 0x200 : 0;
		out[i] = (uint16_t)(half | ((in[i] >> 16) & 0x8000));
	}
}

KERNEL size_t mark(const uint8_t *bytes, size_t count, uint8_t common, uint8_t *bitmap)
{
	unaligned_64 *words = (void *)bitmap;
	size_t marked = 0, whole = count / 64;
	for (size_t i = 0; i < whole; i++) {
		words[i] = mark_64(bytes + i * 64, common);
		marked += (size_t)__builtin_popcountll(words[i]);
	}
	if (count % 64) {
		uint8_t last[64];
		memset(last, common, sizeof last);
		memcpy(last, bytes + whole * 64, count % 64);
		words[whole] = mark_64(last, common);
		marked += (size_t)__builtin_popcountll(words[whole]);
	}
	return marked;
}

static const struct kernels kernels = {
	.name = KERNELS_NAME,
	.lanes = { &lanes_8, &lanes_16, &lanes_32, &lanes_64 },
	.round_bfloat16 = round_bfloat16,
	.round_float16 = round_float16,
	.mark = mark,
};
