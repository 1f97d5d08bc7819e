/* Chooses how to encode a chunk that has no base, and sends each record to the decoder of its
 * kind. */
#include "daemon/codec/codec.h"

#include "daemon/codec/delta.h"
#include "daemon/codec/sample.h"
#include "daemon/codec/split.h"
#include "proto/limits.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

/* The only byte of CODEC_ROUNDED. */
enum rounding {
	ROUND_BFLOAT16 = 0,
	ROUND_FLOAT16 = 1,
};

#define ENCODED_BYTES_MIN 32 /* a shorter chunk stays raw */

struct codec *codec_new_with(const struct kernels *kernels)
{
	struct codec *codec = malloc(sizeof *codec);
	if (!codec)
		return NULL;
	codec->kernels = kernels;
	codec->coder = plane_coder_new(kernels);
	codec->planes = aligned_alloc(64, SPLIT_ROOM);
	codec->low_bits = malloc(CHUNK_BYTES_MAX);
	if (!codec->coder || !codec->planes || !codec->low_bits) {
		codec_free(codec);
		return NULL;
	}
	return codec;
}

struct codec *codec_new(void)
{
	return codec_new_with(kernels_at(0));
}

void codec_free(struct codec *codec)
{
	if (!codec)
		return;
	plane_coder_free(codec->coder);
	free(codec->planes);
	free(codec->low_bits);
	free(codec);
}

static size_t encode_planes(struct codec *codec, struct lanes lanes, const uint8_t *plain,
			    size_t size, uint8_t *out)
{
	struct split split = { .lanes = lanes, .count = (size - lanes.lead) >> lanes.order };
	codec->kernels->lanes[lanes.order]->split(plain + lanes.lead, split.count, lanes.is_float,
						  codec->planes, split_stride(&split));
	/* Integers count up and repeat in ways that show only within a plane. */
	bool search = !lanes.is_float || sample_repeats(plain, size);
	return split_write(codec, &split, plain, size, search, out);
}

size_t codec_encode(struct codec *codec, const struct dtype *dtype, const uint8_t *plain,
		    size_t size, uint8_t *out, enum codec_kind *kind)
{
	assert(size <= CHUNK_BYTES_MAX);
	if (size >= ENCODED_BYTES_MIN) {
		struct lanes lanes = lanes_of(dtype);
		bool has_lanes = dtype || sample_floats(plain, size, &lanes);
		size_t written = has_lanes ? encode_planes(codec, lanes, plain, size, out)
					   : plane_compress(codec->coder, plain, size, out, size);
		*kind = has_lanes ? CODEC_PLANES : CODEC_ZSTD;
		if (written && written < size)
			return written;
	}
	*kind = CODEC_RAW;
	if (size)
		memcpy(out, plain, size);
	return size;
}

static void round_floats(const struct kernels *kernels, enum rounding rounding,
			 const uint8_t *master, size_t master_size, uint8_t *rounded)
{
	if (rounding == ROUND_BFLOAT16)
		kernels->round_bfloat16(master, master_size / 4, rounded);
	else
		kernels->round_float16(master, master_size / 4, rounded);
}

size_t codec_encode_rounded(const struct dtype *dtype, const uint8_t *master, size_t master_size,
			    uint8_t *rounded, uint8_t *out)
{
	bool is_bfloat16 = strcmp(dtype->name, "bfloat16") == 0;
	assert(is_bfloat16 || strcmp(dtype->name, "float16") == 0);
	out[0] = is_bfloat16 ? ROUND_BFLOAT16 : ROUND_FLOAT16;
	round_floats(kernels_at(0), out[0], master, master_size, rounded);
	return 1;
}

const struct dtype *codec_dtype_of(const struct codec_input *input)
{
	struct cursor in = cursor_over(input->bytes, input->size);
	if (input->kind == CODEC_ROUNDED)
		return dtype_find(cursor_u8(&in) == ROUND_BFLOAT16 ? "bfloat16" : "float16");
	return input->kind == CODEC_DELTA ? split_dtype(&in) : NULL;
}

static bool decode_rounded(struct codec *codec, const struct codec_input *input, uint8_t *plain,
			   size_t size)
{
	if (input->size != 1 || input->bytes[0] > ROUND_FLOAT16 || size % 2 ||
	    input->base_size != size * 2)
		return false;
	round_floats(codec->kernels, input->bytes[0], input->base, input->base_size, plain);
	return true;
}

static bool decode_planes(struct codec *codec, const struct codec_input *input, uint8_t *plain,
			  size_t size)
{
	struct cursor in = cursor_over(input->bytes, input->size);
	struct split split;
	const uint8_t *planes[LANE_BYTES_MAX];
	if (!split_read(codec, &in, plain, size, &split, planes) || split.is_scaled || in.left)
		return false;
	for (size_t at = 0; at < split.count; at += split_tile(&split, at))
		split_join(codec, &split, planes, at, split.lanes.is_float, plain);
	return true;
}

static bool decode(struct codec *codec, const struct codec_input *input, uint8_t *plain,
		   size_t size)
{
	switch (input->kind) {
	case CODEC_RAW:
		if (size && input->size == size)
			memcpy(plain, input->bytes, size);
		return input->size == size;
	case CODEC_ZSTD:
		return plane_decompress(codec->coder, input->bytes, input->size, plain, size);
	case CODEC_PLANES:
		return decode_planes(codec, input, plain, size);
	case CODEC_DELTA:
		return delta_decode(codec, input, plain, size);
	case CODEC_ROUNDED:
		return input->base && decode_rounded(codec, input, plain, size);
	default:
		return false;
	}
}

int codec_decode(struct codec *codec, const struct codec_input *input, uint8_t *plain,
		 size_t plain_size, struct error *err)
{
	if (plain_size <= CHUNK_BYTES_MAX && decode(codec, input, plain, plain_size))
		return 0;
	return error_set(err, ERROR_DAMAGED,
			 "%zu bytes in codec %d do not decode to a chunk of %zu bytes", input->size,
			 (int)input->kind, plain_size);
}
