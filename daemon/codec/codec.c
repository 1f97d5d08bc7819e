/* Whole chunks: picks a kind, and turns elements into planes and back. */
#include "daemon/codec/codec.h"

#include "daemon/codec/plane.h"
#include "daemon/codec/sample.h"
#include "proto/limits.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

/* The first byte of CODEC_PLANES and CODEC_DELTA. */
#define HEADER_ORDER 0x03
#define HEADER_FLOAT 0x04
#define HEADER_LEAD_SHIFT 3

/* The only byte of CODEC_ROUNDED. */
enum rounding {
	ROUND_BFLOAT16 = 0,
	ROUND_FLOAT16 = 1,
};

#define ENCODED_BYTES_MIN 32	  /* a shorter chunk stays raw */
#define TILE_BYTES ((size_t)8192) /* passes that follow each other meet in the first cache */
#define PLANE_GAP 320 /* keeps planes of a power of two in size off the same cache sets */

#define TRIAL_SPOTS ((size_t)64)
#define TRIAL_SPOT_LANES ((size_t)32)
#define TRIAL_LANES (TRIAL_SPOTS * TRIAL_SPOT_LANES)

struct codec {
	const struct kernels *kernels;
	struct plane_coder *coder;
	uint8_t *planes;
};

struct codec *codec_new_with(const struct kernels *kernels)
{
	struct codec *codec = malloc(sizeof *codec);
	if (!codec)
		return NULL;
	codec->kernels = kernels;
	codec->coder = plane_coder_new(kernels);
	codec->planes =
		aligned_alloc(64, CHUNK_BYTES_MAX + (size_t)LANE_BYTES_MAX * (PLANE_GAP + 64));
	if (!codec->coder || !codec->planes) {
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
	free(codec);
}

static size_t plane_stride(size_t count)
{
	return (count + 63) / 64 * 64 + PLANE_GAP;
}

static size_t tile_lanes(struct lanes lanes, size_t left)
{
	size_t most = TILE_BYTES >> lanes.order;
	return left < most ? left : most;
}

/* Writes a chunk whose lanes are already split into codec->planes. */
static size_t write_planes(struct codec *codec, struct lanes lanes, const uint8_t *plain,
			   size_t size, bool search, uint8_t *out)
{
	size_t count = (size - lanes.lead) >> lanes.order;
	size_t tail = size - lanes.lead - (count << lanes.order);
	uint8_t *at = out;
	*at++ = (uint8_t)(lanes.order | (lanes.is_float ? HEADER_FLOAT : 0) |
			  lanes.lead << HEADER_LEAD_SHIFT);
	at = mempcpy(at, plain, lanes.lead);
	at = mempcpy(at, plain + size - tail, tail);
	for (size_t p = 0; p < (size_t)1 << lanes.order; p++)
		at += plane_encode(codec->coder, codec->planes + p * plane_stride(count), count,
				   search, at);
	return (size_t)(at - out);
}

static size_t encode_planes(struct codec *codec, struct lanes lanes, const uint8_t *plain,
			    size_t size, uint8_t *out)
{
	size_t count = (size - lanes.lead) >> lanes.order;
	codec->kernels->lanes[lanes.order]->split(plain + lanes.lead, count, lanes.is_float,
						  codec->planes, plane_stride(count));
	/* Integers count up and repeat in ways that show only within a plane. */
	bool search = !lanes.is_float || sample_repeats(plain, size);
	return write_planes(codec, lanes, plain, size, search, out);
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

static void split_distances(struct codec *codec, struct lanes lanes, const uint8_t *plain,
			    const uint8_t *base, size_t count, uint8_t *planes, size_t stride)
{
	const struct lane_kernels *kernels = codec->kernels->lanes[lanes.order];
	_Alignas(64) uint8_t distances[TILE_BYTES];
	for (size_t at = 0, tile; at < count; at += tile) {
		tile = tile_lanes(lanes, count - at);
		kernels->subtract(plain + (at << lanes.order), base + (at << lanes.order), tile,
				  lanes.is_float, distances);
		kernels->split(distances, tile, false, planes + at, stride);
	}
}

/* Tries a few spots, and errs towards hope: a wrong refusal costs space for good. */
static bool delta_is_hopeless(struct codec *codec, struct lanes lanes, const uint8_t *plain,
			      const uint8_t *base, size_t count, size_t limit_bytes)
{
	if (count < 4 * TRIAL_LANES)
		return false;
	size_t gap = (count / TRIAL_SPOTS - 1) | 1;
	for (size_t spot = 0; spot < TRIAL_SPOTS; spot++) {
		size_t offset = spot * gap << lanes.order;
		split_distances(codec, lanes, plain + offset, base + offset, TRIAL_SPOT_LANES,
				codec->planes + spot * TRIAL_SPOT_LANES, TRIAL_LANES);
	}
	size_t entropy = 0;
	for (size_t p = 0; p < (size_t)1 << lanes.order; p++)
		entropy += sample_bytes(codec->planes + p * TRIAL_LANES, TRIAL_LANES).entropy;
	size_t estimate = count * entropy / ENTROPY_NOISE;
	return estimate > limit_bytes + (count << lanes.order) / 64;
}

size_t codec_encode_delta(struct codec *codec, const struct dtype *dtype, const uint8_t *plain,
			  const uint8_t *base, size_t size, size_t limit_bytes, uint8_t *out)
{
	assert(size <= CHUNK_BYTES_MAX);
	struct lanes lanes = lanes_of(dtype);
	size_t count = size >> lanes.order;
	if (!count)
		return 0;
	if (delta_is_hopeless(codec, lanes, plain, base, count, limit_bytes))
		return 0;
	split_distances(codec, lanes, plain, base, count, codec->planes, plane_stride(count));
	bool search = !lanes.is_float || sample_repeats(codec->planes, count);
	size_t written = write_planes(codec, lanes, plain, size, search, out);
	return written <= limit_bytes ? written : 0;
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

static bool decode_rounded(struct codec *codec, const struct codec_input *input, uint8_t *plain,
			   size_t size)
{
	if (input->size != 1 || input->bytes[0] > ROUND_FLOAT16 || size % 2 ||
	    input->base_size != size * 2)
		return false;
	round_floats(codec->kernels, input->bytes[0], input->base, input->base_size, plain);
	return true;
}

/* `base` is NULL unless the planes hold distances. */
static void join_planes(struct codec *codec, struct lanes lanes, const uint8_t **planes,
			size_t count, const uint8_t *base, uint8_t *plain)
{
	const struct lane_kernels *kernels = codec->kernels->lanes[lanes.order];
	for (size_t at = 0, tile; at < count; at += tile) {
		size_t offset = lanes.lead + (at << lanes.order);
		tile = tile_lanes(lanes, count - at);
		kernels->join(planes, tile, lanes.is_float && !base, plain + offset);
		if (base)
			kernels->add(plain + offset, base + offset, tile, lanes.is_float);
		for (size_t p = 0; p < (size_t)1 << lanes.order; p++)
			planes[p] += tile;
	}
}

static bool decode_planes(struct codec *codec, const struct codec_input *input, const uint8_t *base,
			  uint8_t *plain, size_t size)
{
	struct cursor in = cursor_over(input->bytes, input->size);
	uint8_t header = cursor_u8(&in);
	struct lanes lanes = {
		.order = header & HEADER_ORDER,
		.is_float = header & HEADER_FLOAT,
		.lead = header >> HEADER_LEAD_SHIFT,
	};
	size_t lane_size = (size_t)1 << lanes.order;
	if (lanes.lead >= lane_size || size < lanes.lead + lane_size)
		return false;
	size_t count = (size - lanes.lead) / lane_size, tail = (size - lanes.lead) % lane_size;
	const uint8_t *edges = cursor_take(&in, lanes.lead + tail);

	const uint8_t *planes[LANE_BYTES_MAX];
	for (size_t p = 0; p < lane_size; p++) {
		planes[p] = plane_decode(codec->coder, &in, count,
					 codec->planes + p * plane_stride(count));
		if (!planes[p])
			return false;
	}
	if (in.left)
		return false;
	memcpy(plain, edges, lanes.lead);
	memcpy(plain + size - tail, edges + lanes.lead, tail);
	join_planes(codec, lanes, planes, count, base, plain);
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
		return decode_planes(codec, input, NULL, plain, size);
	case CODEC_DELTA:
		return input->base && input->base_size == size &&
		       decode_planes(codec, input, input->base, plain, size);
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
