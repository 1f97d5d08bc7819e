/* A Huffman code for bytes, and its description as a zstd block carries it (RFC 8878, 4.2.1). */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define HUFFMAN_BITS_MAX 11

/* Room for any description, even one too long for a block. */
#define HUFFMAN_DESCRIPTION_ROOM 256

struct huffman_table {
	/* For each byte that occurs: its code in the top bits, and its length in the low byte. */
	uint64_t codes[256];
	size_t description_size;
	uint8_t description[HUFFMAN_DESCRIPTION_ROOM];
};

/* At least two counts are not zero, and each is below 2^24. Returns 0, or -1 if zstd's format
 * cannot describe the code. */
int huffman_table_build(struct huffman_table *table, const uint32_t counts[256]);
