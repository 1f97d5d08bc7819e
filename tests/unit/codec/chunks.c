/* Test chunks and round trips. The fuzzer uses them too, so Check is not called. */
#include "tests/unit/codec/chunks.h"

#include "daemon/codec/kernels.h"
#include "tests/unit/random.h"
#include "tests/unit/require.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

uint8_t *chunk_zeros(size_t size)
{
	uint8_t *bytes = calloc(size ? size : 1, 1);
	if (!bytes)
		abort();
	return bytes;
}

uint8_t *chunk_copy(const void *bytes, size_t size)
{
	return memcpy(chunk_zeros(size), bytes, size);
}

uint8_t *chunk_weights(size_t count, size_t element_size)
{
	uint8_t *chunk = chunk_zeros(count * element_size);
	for (size_t i = 0; i < count; i++) {
		uint64_t random = test_random();
		double sum = (double)(random & 0x1fffff) + (double)(random >> 21 & 0x1fffff) +
			     (double)(random >> 43);
		float weight = (float)((sum / 0x100000 - 3) * 0.02);
		memcpy(chunk + i * element_size, (uint8_t *)&weight + 4 - element_size,
		       element_size);
	}
	return chunk;
}

uint8_t *chunk_drifted(const uint8_t *base, size_t count, size_t element_size, uint64_t one_in,
		       uint64_t reach)
{
	uint8_t *chunk = chunk_copy(base, count * element_size);
	size_t lane_size = element_size < 8 ? element_size : 8;
	for (size_t i = 0; i < count; i++) {
		if (test_random_below(one_in))
			continue;
		uint64_t bits = 0;
		memcpy(&bits, chunk + i * element_size, lane_size);
		bits += test_random_below(2 * reach + 1) - reach;
		memcpy(chunk + i * element_size, &bits, lane_size);
	}
	return chunk;
}

uint8_t *chunk_trained(const struct dtype *dtype, const uint8_t *base, size_t count, double step)
{
	uint8_t *chunk = chunk_copy(base, count * dtype->size);
	for (size_t i = 0; i < count; i++) {
		uint64_t bits = 0;
		memcpy(&bits, chunk + i * dtype->size, dtype->size);
		int exponent = (int)((bits >> dtype->mantissa_bits) % (1U << dtype->exponent_bits));
		double patterns =
			ldexp(step, dtype->exponent_bias + dtype->mantissa_bits - exponent);
		uint64_t reach = (uint64_t)fmin(patterns, ldexp(2, dtype->mantissa_bits));
		bits += test_random_below(2 * reach + 1) - reach;
		memcpy(chunk + i * dtype->size, &bits, dtype->size);
	}
	return chunk;
}

struct codec *chunk_codec(size_t index)
{
	static struct codec *codecs[8];
	if (!kernels_at(index))
		return NULL;
	if (!codecs[index])
		codecs[index] = codec_new_with(kernels_at(index));
	if (!codecs[index])
		abort();
	return codecs[index];
}

static void assert_decodes(struct codec *codec, const struct codec_input *input,
			   const uint8_t *plain, size_t size)
{
	struct error err;
	uint8_t *decoded = memset(chunk_zeros(size), 0xa5, size);
	REQUIRE(codec_decode(codec, input, decoded, size, &err) == 0);
	REQUIRE(memcmp(decoded, plain, size) == 0);
	free(decoded);
}

static size_t round_trip(const struct dtype *dtype, const uint8_t *plain, const uint8_t *base,
			 size_t size, size_t limit_bytes)
{
	uint8_t *out = chunk_zeros(CODEC_BOUND(size)), *first = NULL;
	struct codec_input input = { .base = base, .base_size = base ? size : 0 };
	for (size_t set = 0; chunk_codec(set); set++) {
		struct codec *codec = chunk_codec(set);
		enum codec_kind kind = CODEC_DELTA;
		size_t written =
			base ? codec_encode_delta(codec, dtype, plain, base, size, limit_bytes, out)
			     : codec_encode(codec, dtype, plain, size, out, &kind);
		if (!first) {
			input.bytes = first = chunk_copy(out, written);
			input.size = written;
			input.kind = kind;
		}
		REQUIRE(written <= limit_bytes);
		REQUIRE_THAT(kind == input.kind && written == input.size &&
				     memcmp(out, first, written) == 0,
			     "the %s kernels give other bytes", kernels_at(set)->name);
		if (written || !base)
			assert_decodes(codec, &input, plain, size);
	}
	free(first);
	free(out);
	return input.size;
}

size_t chunk_round_trip(const struct dtype *dtype, const uint8_t *plain, size_t size)
{
	return round_trip(dtype, plain, NULL, size, size);
}

size_t chunk_round_trip_delta(const struct dtype *dtype, const uint8_t *plain, const uint8_t *base,
			      size_t size, size_t limit_bytes)
{
	return round_trip(dtype, plain, base, size, limit_bytes);
}
