/* The codecs. An input is a kind, a dtype, a u16 size and bytes. Under a real kind, the bytes are
 * decoded as they are. Under any other, they are a chunk that has to survive a round trip. */
#include "daemon/codec/nan.h"
#include "tests/fuzz/target.h"
#include "tests/unit/codec/chunks.h"
#include "tests/unit/random.h"

#include <string.h>

#define ROUND_TRIP CODEC_KINDS
#define BASE_BYTES (2 * ((size_t)UINT16_MAX + 1))
#define SEED_BYTES 1024
#define SCALED_LANES ((size_t)4201) /* the encoder scales no delta of fewer than 4096 */

/* The same for every input: bfloat16 weights, which are also fair ones of wider types. */
static const uint8_t *fixed_base(void)
{
	static uint8_t *base;

	if (!base) {
		test_random_seed(0);
		base = chunk_weights(BASE_BYTES / 2, 2);
	}
	return base;
}

/* Every instruction set refuses the bytes, or gives the same chunk and writes all of it. */
static void decode_anything(struct codec_input input, size_t size)
{
	uint8_t *base = chunk_copy(fixed_base(), input.base_size), *first = NULL;
	int first_rc = 0;
	struct error err;

	input.base = codec_needs_base(input.kind) ? base : NULL;
	codec_dtype_of(&input);
	for (size_t set = 0; chunk_codec(set); set++) {
		uint8_t *plain = memset(chunk_zeros(size), (int)set, size);
		int rc = described(codec_decode(chunk_codec(set), &input, plain, size, &err), &err);

		if (!first) {
			first = plain;
			first_rc = rc;
			continue;
		}
		REQUIRE(rc == first_rc && (rc < 0 || memcmp(plain, first, size) == 0));
		free(plain);
	}
	free(first);
	free(base);
}

/* The chunk is the bytes over and over. A second one differs from the base by them. */
static void round_trip(const struct dtype *dtype, struct cursor bytes, size_t size)
{
	size -= dtype ? size % dtype->size : 0;

	uint8_t *plain = chunk_zeros(size), *base = chunk_copy(fixed_base(), size);
	for (size_t at = 0; bytes.left > 0 && at < size; at += bytes.left)
		memcpy(plain + at, bytes.at, size - at < bytes.left ? size - at : bytes.left);
	chunk_round_trip(dtype, plain, size);
	REQUIRE(nonfinite_total(nonfinite_count(dtype, plain, size)) <= size);
	for (size_t at = 0; at < size; at++)
		plain[at] ^= base[at];
	if (dtype)
		chunk_round_trip_delta(dtype, plain, base, size, size);
	free(plain);
	free(base);
}

static void run(const uint8_t *bytes, size_t size)
{
	struct cursor in = cursor_over(bytes, size);
	uint8_t kind = cursor_u8(&in), dtype = cursor_u8(&in);
	size_t plain_size = cursor_u16(&in);

	if (in.overrun || kind > ROUND_TRIP)
		return;
	if (kind == ROUND_TRIP)
		round_trip(dtype_at(dtype), in, plain_size);
	else
		decode_anything((struct codec_input){ kind, in.at, in.left, NULL,
						      plain_size << (kind == CODEC_ROUNDED) },
				plain_size);
}

static void seed_one(uint8_t kind, size_t dtype, size_t plain_size, const uint8_t *bytes,
		     size_t size)
{
	struct buffer out = { 0 };

	buffer_u8(&out, kind);
	buffer_u8(&out, (uint8_t)dtype);
	buffer_put(&out, &(uint16_t){ (uint16_t)plain_size }, 2);
	buffer_put(&out, bytes, size);
	seed_take(&out);
}

/* Takes `plain`. */
static void seed_chunk(size_t index, uint8_t *plain, size_t plain_size)
{
	const struct dtype *dtype = dtype_at(index);
	uint8_t *out = chunk_zeros(CODEC_BOUND(plain_size));
	enum codec_kind kind;

	size_t size = codec_encode(chunk_codec(0), dtype, plain, plain_size, out, &kind);
	seed_one(kind, index, plain_size, out, size);
	if (dtype && (size = codec_encode_delta(chunk_codec(0), dtype, plain, fixed_base(),
						plain_size, plain_size, out)))
		seed_one(CODEC_DELTA, index, plain_size, out, size);
	for (size_t at = 0; at < plain_size; at++)
		plain[at] ^= fixed_base()[at];
	seed_one(ROUND_TRIP, index, plain_size, plain, plain_size);
	free(plain);
	free(out);
}

static void seed(void)
{
	size_t index = 0;

	for (const struct dtype *dtype; (dtype = dtype_at(index)); index++) {
		seed_chunk(
			index,
			chunk_drifted(fixed_base(), SEED_BYTES / dtype->size, dtype->size, 20, 3),
			SEED_BYTES);
		if (dtype->class == DTYPE_FLOAT && dtype->size > 1)
			seed_chunk(index, chunk_trained(dtype, fixed_base(), SCALED_LANES, 1e-3),
				   SCALED_LANES * dtype->size);
	}
	seed_chunk(index, chunk_zeros(SEED_BYTES), SEED_BYTES);
	seed_chunk(index, chunk_weights(SEED_BYTES / 4, 4), SEED_BYTES);
	for (uint8_t rounding = 0; rounding < 2; rounding++)
		seed_one(CODEC_ROUNDED, 0, SEED_BYTES, &rounding, 1);
}

const struct target codec_target = { "codec", seed, run };
