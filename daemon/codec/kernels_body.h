/* Defines `kernels` for one instruction set. The file that includes this supplies KERNEL, the
 * storage class and target of each function, KERNELS_NAME, mark_64() and unshave_by_vector(). */
#include <string.h>

/* Promises that the next loop's outputs overlap none of its inputs. */
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

/* What one 64-bit load or store can carry at any bit offset. */
#define GROUP_BITS_MAX 56

struct bit_stream {
	uint8_t *at;
	uint64_t pending;
	uint64_t pending_bits; /* below 8 */
};

/* Appends `group`, which has `length` bits. */
KERNEL inline void stream_put_low(struct bit_stream *stream, uint64_t group, uint64_t length)
{
	stream->pending |= group << stream->pending_bits;
	stream->pending_bits += length;
	memcpy(stream->at, &stream->pending, sizeof stream->pending);
	stream->at += stream->pending_bits / 8;
	stream->pending >>= stream->pending_bits & 56;
	stream->pending_bits %= 8;
}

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

KERNEL struct byte_range range(const uint8_t *bytes, size_t count)
{
	uint8_t least = 255, least_less_one = 255, greatest = 0;
	for (size_t i = 0; i < count; i++) {
		uint8_t byte = bytes[i], less_one = byte - 1;
		least = byte < least ? byte : least;
		least_less_one = less_one < least_less_one ? less_one : least_less_one;
		greatest = byte > greatest ? byte : greatest;
	}
	return (struct byte_range){ least == 0, (uint8_t)(least_less_one + 1), greatest };
}

/* Appends the top `length` bits of `group`. */
KERNEL inline void stream_put(struct bit_stream *stream, uint64_t group, uint64_t length)
{
	stream_put_low(stream, group >> (-length & 63), length);
}

/* Codes are joined in groups apart from the stream, so that groups overlap in the processor. A
 * code serves unmasked as its own length: the stray low bits lie below the longest group. */
KERNEL inline void put_five_bytes(struct bit_stream *stream, const uint64_t *codes,
				  const uint8_t *bytes)
{
	uint64_t group = 0, length = 0;
#pragma GCC unroll 5
	for (int i = 4; i >= 0; i--) {
		group = group >> (codes[bytes[i]] & 63) | codes[bytes[i]];
		length += codes[bytes[i]];
	}
	stream_put(stream, group, length & 255);
}

/* Five codes always fit a group, and ten nearly always do. */
KERNEL inline bool put_five_pairs(struct bit_stream *stream, const uint64_t *pairs,
				  const unaligned_16 *bytes)
{
	uint64_t group = 0, length = 0;
#pragma GCC unroll 5
	for (int i = 4; i >= 0; i--) {
		group = group >> (pairs[bytes[i]] & 63) | pairs[bytes[i]];
		length += pairs[bytes[i]];
	}
	if (__builtin_expect((length & 255) > GROUP_BITS_MAX, 0))
		return false;
	stream_put(stream, group, length & 255);
	return true;
}

KERNEL size_t pack(const uint64_t *codes, const uint64_t *pairs, const uint8_t *bytes, size_t count,
		   uint8_t *out)
{
	struct bit_stream stream = { .at = out };
	while (pairs && count >= 10) {
		count -= 10;
		if (!put_five_pairs(&stream, pairs, (const void *)(bytes + count))) {
			put_five_bytes(&stream, codes, bytes + count + 5);
			put_five_bytes(&stream, codes, bytes + count);
		}
	}
	for (; count >= 5; count -= 5)
		put_five_bytes(&stream, codes, bytes + count - 5);
	for (; count > 0; count--)
		stream_put(&stream, codes[bytes[count - 1]], codes[bytes[count - 1]] & 255);
	/* A last 1 shows the reader where the stream ends. */
	*stream.at = (uint8_t)(stream.pending | 1U << stream.pending_bits);
	return (size_t)(stream.at + 1 - out);
}

static const struct kernels kernels = {
	.name = KERNELS_NAME,
	.lanes = { &lanes_8, &lanes_16, &lanes_32, &lanes_64 },
	.round_bfloat16 = round_bfloat16,
	.round_float16 = round_float16,
	.mark = mark,
	.range = range,
	.pack = pack,
};
