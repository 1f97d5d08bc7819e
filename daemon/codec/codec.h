/* Chunk codecs: bytes in, bytes out, no I/O. All are exact and defined in integer arithmetic, and
 * an encoding describes itself apart from its kind and its plain size. docs/codecs.md has the
 * formats. Decoders take untrusted bytes. */
#pragma once

#include "proto/dtype.h"
#include "proto/error.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* These numbers are on disk. */
enum codec_kind {
	CODEC_RAW = 0,
	CODEC_ZSTD = 1,
	CODEC_PLANES = 2,  /* the sign rotated away, byte planes, each entropy-coded or raw */
	CODEC_DELTA = 3,   /* needs a base: the same elements in another checkpoint */
	CODEC_ROUNDED = 4, /* needs a base: the float32 chunk whose rounding this is */
	CODEC_KINDS
};

static inline bool codec_needs_base(enum codec_kind kind)
{
	return kind == CODEC_DELTA || kind == CODEC_ROUNDED;
}

/* Room that an encoder needs at `out`. */
#define CODEC_BOUND(plain_bytes) ((plain_bytes) + 256)

/* Scratch memory and zstd contexts for one thread. Chunks are at most CHUNK_BYTES_MAX. */
struct codec;

struct codec *codec_new(void);
void codec_free(struct codec *codec);

/* As codec_new, with a given instruction set in place of the fastest. */
struct kernels;
struct codec *codec_new_with(const struct kernels *kernels);

/* Encodes a chunk by itself and returns the encoded size, which is never more than `size`.
 * `dtype` is NULL for plain bytes and for types that are not listed. */
size_t codec_encode(struct codec *codec, const struct dtype *dtype, const uint8_t *plain,
		    size_t size, uint8_t *out, enum codec_kind *kind);

/* CODEC_DELTA against `base`, of the same size and dtype. Returns 0 if the result would exceed
 * `limit_bytes`, which is at most `size`. */
size_t codec_encode_delta(struct codec *codec, const struct dtype *dtype, const uint8_t *plain,
			  const uint8_t *base, size_t size, size_t limit_bytes, uint8_t *out);

/* Rounds float32 elements to nearest even, as `dtype` (bfloat16 or float16), into
 * master_size / 2 bytes at `rounded`. Writes the CODEC_ROUNDED encoding of that result to `out`,
 * and returns its size. */
size_t codec_encode_rounded(const struct dtype *dtype, const uint8_t *master, size_t master_size,
			    uint8_t *rounded, uint8_t *out);

struct codec_input {
	enum codec_kind kind;
	const uint8_t *bytes;
	size_t size;
	const uint8_t *base; /* plain, if the kind needs one */
	size_t base_size;
};

/* The dtype with which to encode a CODEC_DELTA or CODEC_ROUNDED chunk again: its own, or one that
 * encodes alike. NULL if the input does not tell. Needs no base. */
const struct dtype *codec_dtype_of(const struct codec_input *input);

/* Writes exactly `plain_size` bytes, or gives ERROR_DAMAGED. `plain` overlaps no input. */
int codec_decode(struct codec *codec, const struct codec_input *input, uint8_t *plain,
		 size_t plain_size, struct error *err);
