/* A chunk split into planes, as CODEC_PLANES and CODEC_DELTA both store it. Private to the codec.
 */
#pragma once

#include "daemon/codec/lanes.h"
#include "daemon/codec/plane.h"
#include "proto/limits.h"

struct codec {
	const struct kernels *kernels;
	struct plane_coder *coder;
	uint8_t *planes;   /* SPLIT_ROOM bytes, a plane at each split_stride() */
	uint8_t *low_bits; /* CHUNK_BYTES_MAX bytes, for a scaled delta */
};

struct split {
	struct lanes lanes;
	size_t count;
	bool is_scaled;
	struct scale scale;
};

/* The gap keeps planes whose size is a power of two off the same cache sets. */
#define SPLIT_GAP ((size_t)320)
#define SPLIT_ROOM (CHUNK_BYTES_MAX + LANE_BYTES_MAX * (SPLIT_GAP + 64))

static inline size_t split_stride(const struct split *split)
{
	return (split->count + 63) / 64 * 64 + SPLIT_GAP;
}

/* How many lanes the tile that starts at lane `at` has. */
static inline size_t split_tile(const struct split *split, size_t at)
{
	size_t most = TILE_BYTES >> split->lanes.order;
	return split->count - at < most ? split->count - at : most;
}

/* Writes the header, the bytes of `plain` outside any lane, and the planes in codec->planes.
 * Returns how many bytes that took, at most CODEC_BOUND(size). */
size_t split_write(struct codec *codec, const struct split *split, const uint8_t *plain,
		   size_t size, bool search, uint8_t *out);

/* Reads what split_write wrote, and fills the bytes of `plain` outside any lane. False if the
 * input is damaged. */
bool split_read(struct codec *codec, struct cursor *in, uint8_t *plain, size_t size,
		struct split *split, const uint8_t *planes[LANE_BYTES_MAX]);

/* The first listed type that has the lanes of what split_write wrote, or NULL. */
const struct dtype *split_dtype(struct cursor *in);

/* Interleaves one tile of the planes into `plain`, from lane `at` on. Returns its byte offset. */
size_t split_join(const struct codec *codec, const struct split *split,
		  const uint8_t *const planes[LANE_BYTES_MAX], size_t at, bool rotate,
		  uint8_t *plain);
