/* Writes a zstd frame (RFC 8878) that holds Huffman-coded literals and no matches. libzstd reads
 * such frames, but its stable API cannot be told to skip the match search, which takes most of
 * its time on a byte plane and finds nothing of use. */
#pragma once

#include "daemon/codec/kernels.h"

/* Scratch memory for one thread. */
struct huffman;

struct huffman *huffman_new(const struct kernels *kernels);
void huffman_free(struct huffman *huffman);

/* Returns the frame's size, or 0 if it would exceed `capacity`. `size` is not 0. */
size_t huffman_compress(struct huffman *huffman, const uint8_t *bytes, size_t size, uint8_t *out,
			size_t capacity);
