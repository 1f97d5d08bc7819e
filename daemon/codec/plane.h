/* One plane: a string of bytes whose length both sides know, coded by whichever method suits it. */
#pragma once

#include "daemon/codec/kernels.h"
#include "proto/cursor.h"

/* Scratch memory and zstd contexts for one thread. A plane has at most CHUNK_BYTES_MAX bytes. */
struct plane_coder;

struct plane_coder *plane_coder_new(const struct kernels *kernels);
void plane_coder_free(struct plane_coder *coder);

/* Writes at most size + 1 bytes and returns how many. `search` also tries a match search. */
size_t plane_encode(struct plane_coder *coder, const uint8_t *plane, size_t size, bool search,
		    uint8_t *out);

/* Returns the plane, which lies in `room` or, if it was stored raw, in the input; NULL if the
 * input is damaged. */
const uint8_t *plane_decode(struct plane_coder *coder, struct cursor *in, size_t size,
			    uint8_t *room);

/* One zstd frame, with a match search. Returns its size, or 0 if it would exceed `capacity`. */
size_t plane_compress(struct plane_coder *coder, const uint8_t *bytes, size_t size, uint8_t *out,
		      size_t capacity);

/* Whether `frame` gave exactly `size` bytes. */
bool plane_decompress(struct plane_coder *coder, const uint8_t *frame, size_t frame_size,
		      uint8_t *bytes, size_t size);
