/* The four methods of a plane, and the choice among them. */
#include "daemon/codec/plane.h"

#include "daemon/codec/huffman.h"
#include "daemon/codec/sample.h"
#include "proto/limits.h"

#include <stdlib.h>
#include <string.h>
#include <zstd.h>

/* These numbers are on disk. */
enum method {
	METHOD_RAW = 0,
	METHOD_CONSTANT = 1,
	METHOD_ZSTD = 2,
	METHOD_SPARSE = 3, /* one common byte, a bitmap of the others, and their values */
};

#define SPARSE_DEPTH_MAX 3
#define ZSTD_PREFIX_BYTES 5 /* the method and the frame's length */
#define CODED_BYTES_MIN 64  /* a shorter plane cannot repay any header */

/* Building a code takes microseconds, which many tiny tensors would multiply, to save a few bytes.
 * So a plane below HUFFMAN_BYTES_MIN tries only the sparse encoding, and a plane of up to
 * GLANCED_BYTES_MAX stays raw if it looks like noise. */
#define HUFFMAN_BYTES_MIN 384
#define GLANCED_BYTES_MAX 4096

/* A Huffman code spends a whole bit on even the most common byte. From this share on, in 256ths,
 * a bitmap wastes less. */
#define SPARSE_SHARE_MIN 168

struct plane_coder {
	const struct kernels *kernels;
	struct huffman *huffman;
	ZSTD_CCtx *search;
	ZSTD_DCtx *decoder;
	uint8_t bitmaps[SPARSE_DEPTH_MAX][CHUNK_BYTES_MAX / 8];
	uint8_t spare[CHUNK_BYTES_MAX]; /* a sparse plane's values, or a rival encoding */
};

struct plane_coder *plane_coder_new(const struct kernels *kernels)
{
	struct plane_coder *coder = malloc(sizeof *coder);
	if (!coder)
		return NULL;
	coder->kernels = kernels;
	coder->huffman = huffman_new(kernels);
	coder->search = ZSTD_createCCtx();
	coder->decoder = ZSTD_createDCtx();
	if (!coder->huffman || !coder->search || !coder->decoder) {
		plane_coder_free(coder);
		return NULL;
	}
	return coder;
}

void plane_coder_free(struct plane_coder *coder)
{
	if (!coder)
		return;
	huffman_free(coder->huffman);
	ZSTD_freeCCtx(coder->search);
	ZSTD_freeDCtx(coder->decoder);
	free(coder);
}

size_t plane_compress(struct plane_coder *coder, const uint8_t *bytes, size_t size, uint8_t *out,
		      size_t capacity)
{
	size_t written = ZSTD_compressCCtx(coder->search, out, capacity, bytes, size, 1);
	return ZSTD_isError(written) ? 0 : written;
}

bool plane_decompress(struct plane_coder *coder, const uint8_t *frame, size_t frame_size,
		      uint8_t *bytes, size_t size)
{
	return ZSTD_decompressDCtx(coder->decoder, bytes, size, frame, frame_size) == size;
}

static size_t bitmap_size(size_t plane_size)
{
	return (plane_size + 7) / 8;
}

/* The bits for bytes `at` to `at` + 63 of a plane. */
static inline uint64_t bitmap_word(const uint8_t *bitmap, size_t at, size_t plane_size)
{
	uint64_t word = 0;
	if (plane_size - at >= 64)
		memcpy(&word, bitmap + at / 8, sizeof word);
	else
		memcpy(&word, bitmap + at / 8, bitmap_size(plane_size - at));
	return word;
}

/* Completes a plane whose frame is already in place. */
static size_t write_zstd_prefix(size_t frame_size, uint8_t *out)
{
	uint32_t length = (uint32_t)frame_size;
	out[0] = METHOD_ZSTD;
	memcpy(out + 1, &length, sizeof length);
	return ZSTD_PREFIX_BYTES + frame_size;
}

/* Decoding takes time, so a plane must promise to shrink by a 64th beyond its code table. */
static bool worth_coding(const struct sample *sample, size_t size)
{
	size_t overhead = 48 + sample->distinct / 2;
	return size * sample->entropy / ENTROPY_NOISE + overhead + size / 64 < size;
}

static size_t encode_plane(struct plane_coder *coder, const uint8_t *plane, size_t size,
			   unsigned depth, uint8_t *out);

/* Returns 0 unless half of the bytes are `common`. */
static size_t encode_sparse(struct plane_coder *coder, const uint8_t *plane, size_t size,
			    uint8_t common, unsigned depth, uint8_t *out)
{
	uint8_t *bitmap = coder->bitmaps[depth];
	size_t count = coder->kernels->mark(plane, size, common, bitmap);
	if (count > size / 2)
		return 0;
	out[0] = METHOD_SPARSE;
	out[1] = common;
	size_t written = 2 + encode_plane(coder, bitmap, bitmap_size(size), depth + 1, out + 2);

	uint8_t *value = coder->spare;
	for (size_t at = 0; at < size; at += 64)
		for (uint64_t word = bitmap_word(bitmap, at, size); word; word &= word - 1)
			*value++ = plane[at + (size_t)__builtin_ctzll(word)];
	return written + encode_plane(coder, coder->spare, count, SPARSE_DEPTH_MAX, out + written);
}

/* Returns 0 if the plane is best left raw. */
static size_t encode_by_sample(struct plane_coder *coder, const uint8_t *plane, size_t size,
			       unsigned depth, uint8_t *out)
{
	if (size < HUFFMAN_BYTES_MIN)
		return depth < SPARSE_DEPTH_MAX ? encode_sparse(coder, plane, size, 0, depth, out)
						: 0;
	if (size <= GLANCED_BYTES_MAX && sample_glance_is_noise(plane, size))
		return 0;
	struct sample sample = sample_bytes(plane, size);
	if (sample.common_share >= SPARSE_SHARE_MIN && depth < SPARSE_DEPTH_MAX) {
		size_t written = encode_sparse(coder, plane, size, sample.common, depth, out);
		if (written)
			return written;
	}
	if (!worth_coding(&sample, size))
		return 0;
	size_t frame_size = huffman_compress(coder->huffman, plane, size, out + ZSTD_PREFIX_BYTES,
					     size - ZSTD_PREFIX_BYTES);
	return frame_size ? write_zstd_prefix(frame_size, out) : 0;
}

static size_t encode_plane(struct plane_coder *coder, const uint8_t *plane, size_t size,
			   unsigned depth, uint8_t *out)
{
	if (size > 1 && memcmp(plane, plane + 1, size - 1) == 0) {
		out[0] = METHOD_CONSTANT;
		out[1] = plane[0];
		return 2;
	}
	size_t written =
		size < CODED_BYTES_MIN ? 0 : encode_by_sample(coder, plane, size, depth, out);
	if (written)
		return written;
	out[0] = METHOD_RAW;
	memcpy(out + 1, plane, size);
	return 1 + size;
}

size_t plane_encode(struct plane_coder *coder, const uint8_t *plane, size_t size, bool search,
		    uint8_t *out)
{
	size_t written = encode_plane(coder, plane, size, 0, out);
	if (!search || written < 2 * CODED_BYTES_MIN)
		return written;
	size_t frame_size = plane_compress(coder, plane, size, coder->spare,
					   written - written / 64 - ZSTD_PREFIX_BYTES);
	if (!frame_size)
		return written;
	memcpy(out + ZSTD_PREFIX_BYTES, coder->spare, frame_size);
	return write_zstd_prefix(frame_size, out);
}

static const uint8_t *decode_plane(struct plane_coder *coder, struct cursor *in, size_t size,
				   unsigned depth, uint8_t *room);

static bool decode_sparse(struct plane_coder *coder, struct cursor *in, size_t size, unsigned depth,
			  uint8_t *plane)
{
	uint8_t common = cursor_u8(in);
	const uint8_t *bitmap =
		decode_plane(coder, in, bitmap_size(size), depth + 1, coder->bitmaps[depth]);
	if (!bitmap || (size % 8 && bitmap[size / 8] >> (size % 8)))
		return false;
	size_t count = 0;
	for (size_t at = 0; at < size; at += 64)
		count += (size_t)__builtin_popcountll(bitmap_word(bitmap, at, size));
	const uint8_t *value = decode_plane(coder, in, count, SPARSE_DEPTH_MAX, coder->spare);
	if (!value)
		return false;

	memset(plane, common, size);
	for (size_t at = 0; at < size; at += 64)
		for (uint64_t word = bitmap_word(bitmap, at, size); word; word &= word - 1)
			plane[at + (size_t)__builtin_ctzll(word)] = *value++;
	return true;
}

static bool decode_zstd(struct plane_coder *coder, struct cursor *in, size_t size, uint8_t *plane)
{
	uint32_t frame_size = cursor_u32(in);
	const uint8_t *frame = cursor_take(in, frame_size);
	return !in->overrun && plane_decompress(coder, frame, frame_size, plane, size);
}

static const uint8_t *decode_plane(struct plane_coder *coder, struct cursor *in, size_t size,
				   unsigned depth, uint8_t *room)
{
	const uint8_t *plane = NULL;
	switch (cursor_u8(in)) {
	case METHOD_RAW:
		plane = cursor_take(in, size);
		break;
	case METHOD_CONSTANT:
		plane = memset(room, cursor_u8(in), size);
		break;
	case METHOD_ZSTD:
		if (decode_zstd(coder, in, size, room))
			plane = room;
		break;
	case METHOD_SPARSE:
		if (depth < SPARSE_DEPTH_MAX && decode_sparse(coder, in, size, depth, room))
			plane = room;
		break;
	default:
		break;
	}
	return in->overrun ? NULL : plane;
}

const uint8_t *plane_decode(struct plane_coder *coder, struct cursor *in, size_t size,
			    uint8_t *room)
{
	return decode_plane(coder, in, size, 0, room);
}
