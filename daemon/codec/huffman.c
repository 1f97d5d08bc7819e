/* Writes the zstd frame, its blocks and their literals sections. Each block has its own code. */
#include "daemon/codec/huffman.h"

#include "daemon/codec/huffman_table.h"

#include <stdlib.h>
#include <string.h>
#include <zstd.h>

#define FRAME_HEADER_BYTES 9
#define FRAME_ONE_SEGMENT_SIZE_32 0xa0

#define BLOCK_BYTES_MAX ((size_t)128 << 10)
#define BLOCK_HEADER_BYTES 3

enum block_type {
	BLOCK_RAW = 0,
	BLOCK_RUN = 1,
	BLOCK_COMPRESSED = 2,
};

#define LITERALS_HEADER_BYTES 5
/* The bits of a zstd literals header for a new Huffman code, four streams and 18-bit sizes. */
#define LITERALS_CODED_SIZES_18 0x0e
#define STREAMS 4
#define JUMP_TABLE_BYTES 6

#define CODED_BYTES_MIN 16 /* four streams need a few bytes each */

/* A large block's code comes from one spot in every stride. The stride is odd, so that spots do
 * not keep to some columns of a matrix. */
#define SAMPLED_BYTES_MIN ((size_t)32 << 10)
#define SPOT_BYTES ((size_t)32)
#define SPOT_STRIDE ((size_t)331)
#define UNSEEN_MAX 24 /* each takes 1/2048 of the code space, perhaps for nothing */

struct huffman {
	const struct kernels *kernels;
	struct huffman_table table;
	uint64_t pairs[256 * 256]; /* only the few in use are ever touched */
	uint8_t block[BLOCK_BYTES_MAX * HUFFMAN_BITS_MAX / 8 + 2 * HUFFMAN_DESCRIPTION_ROOM];
};

struct huffman *huffman_new(const struct kernels *kernels)
{
	struct huffman *huffman = malloc(sizeof *huffman);
	if (huffman)
		huffman->kernels = kernels;
	return huffman;
}

void huffman_free(struct huffman *huffman)
{
	free(huffman);
}

static uint8_t *put_integer(uint8_t *out, uint64_t value, size_t size)
{
	return mempcpy(out, &value, size);
}

/* Counts SPOT_BYTES in every `stride`, and whatever is left at the end. Neighbours go to different
 * tables: they are often equal, and would wait for each other. */
static void count_bytes(const uint8_t *bytes, size_t size, size_t stride, uint32_t counts[256])
{
	uint32_t tables[4][256 + 16] = { 0 };
	size_t at = 0;
	for (; at + SPOT_BYTES <= size; at += stride) {
#pragma GCC unroll 32
		for (size_t i = 0; i < SPOT_BYTES; i++)
			tables[i % 4][bytes[at + i]]++;
	}
	for (; at < size; at++)
		tables[0][bytes[at]]++;
	for (size_t byte = 0; byte < 256; byte++)
		counts[byte] =
			tables[0][byte] + tables[1][byte] + tables[2][byte] + tables[3][byte];
}

/* Counting every byte takes longer than coding it. A sample will do if every value that may occur
 * gets a code, and few of those are guesses. */
static bool estimate_counts(const struct kernels *kernels, const uint8_t *bytes, size_t size,
			    uint32_t counts[256])
{
	if (size < SAMPLED_BYTES_MIN)
		return false;
	struct byte_range range = kernels->range(bytes, size);
	if (range.greatest - range.least >= 128)
		return false;
	count_bytes(bytes, size, SPOT_STRIDE, counts);
	counts[0] += range.has_zero;
	unsigned unseen = 0;
	for (size_t byte = range.least; byte <= range.greatest; byte++) {
		unseen += !counts[byte];
		counts[byte] += !counts[byte];
	}
	return unseen <= UNSEEN_MAX;
}

/* NULL unless the block is long enough to repay the table, and its codes short enough to join. */
static const uint64_t *build_pairs(struct huffman *huffman, const uint32_t counts[256], size_t size)
{
	const uint64_t *codes = huffman->table.codes;
	uint8_t used[256];
	size_t used_count = 0, total = 0, bits = 0;
	for (size_t byte = 0; byte < 256; byte++) {
		if (!counts[byte])
			continue;
		used[used_count++] = (uint8_t)byte;
		total += counts[byte];
		bits += counts[byte] * (codes[byte] & 255);
	}
	if (used_count * used_count * 8 > size || bits * 2 > total * 9)
		return NULL;
	for (size_t j = 0; j < used_count; j++) {
		uint64_t second = codes[used[j]];
		for (size_t i = 0; i < used_count; i++) {
			uint64_t first = codes[used[i]];
			huffman->pairs[used[j] << 8 | used[i]] =
				first + ((second & ~(uint64_t)255) >> (first & 63)) +
				(second & 255);
		}
	}
	return huffman->pairs;
}

/* Fills huffman->block, and returns its size. */
static size_t write_literals(struct huffman *huffman, const uint64_t *pairs, const uint8_t *bytes,
			     size_t size)
{
	const struct huffman_table *table = &huffman->table;
	uint8_t *body = huffman->block + LITERALS_HEADER_BYTES;
	uint8_t *jump = mempcpy(body, table->description, table->description_size);
	uint8_t *at = jump + JUMP_TABLE_BYTES;
	size_t share = (size + STREAMS - 1) / STREAMS;
	for (size_t stream = 0; stream < STREAMS; stream++) {
		bool is_last = stream == STREAMS - 1;
		size_t written =
			huffman->kernels->pack(table->codes, pairs, bytes + stream * share,
					       is_last ? size - stream * share : share, at);
		if (!is_last)
			jump = put_integer(jump, written, 2);
		at += written;
	}
	put_integer(huffman->block, LITERALS_CODED_SIZES_18 | size << 4 | (size_t)(at - body) << 22,
		    LITERALS_HEADER_BYTES);
	*at++ = 0; /* sequences */
	return (size_t)(at - huffman->block);
}

struct block {
	enum block_type type;
	const uint8_t *content;
	size_t size;
};

static struct block make_block(struct huffman *huffman, const uint8_t *bytes, size_t size)
{
	if (memcmp(bytes, bytes + 1, size - 1) == 0)
		return (struct block){ BLOCK_RUN, bytes, 1 };
	uint32_t counts[256];
	if (!estimate_counts(huffman->kernels, bytes, size, counts))
		count_bytes(bytes, size, SPOT_BYTES, counts);
	if (size >= CODED_BYTES_MIN && huffman_table_build(&huffman->table, counts) == 0) {
		size_t coded =
			write_literals(huffman, build_pairs(huffman, counts, size), bytes, size);
		if (coded < size)
			return (struct block){ BLOCK_COMPRESSED, huffman->block, coded };
	}
	return (struct block){ BLOCK_RAW, bytes, size };
}

size_t huffman_compress(struct huffman *huffman, const uint8_t *bytes, size_t size, uint8_t *out,
			size_t capacity)
{
	if (capacity < FRAME_HEADER_BYTES)
		return 0;
	uint8_t *at = put_integer(out, ZSTD_MAGICNUMBER, 4);
	*at++ = FRAME_ONE_SEGMENT_SIZE_32;
	at = put_integer(at, size, 4);

	/* Blocks of equal size, so that none is too short to repay its code. */
	for (size_t blocks = (size + BLOCK_BYTES_MAX - 1) / BLOCK_BYTES_MAX; blocks > 0; blocks--) {
		size_t block_size = size / blocks;
		struct block block = make_block(huffman, bytes, block_size);
		if (BLOCK_HEADER_BYTES + block.size > capacity - (size_t)(at - out))
			return 0;
		size_t stated = block.type == BLOCK_RUN ? block_size : block.size;
		at = put_integer(at, (blocks == 1) | block.type << 1 | stated << 3,
				 BLOCK_HEADER_BYTES);
		at = mempcpy(at, block.content, block.size);
		bytes += block_size;
		size -= block_size;
	}
	return (size_t)(at - out);
}
