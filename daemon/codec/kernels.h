/* The loops that touch every element, compiled once for each instruction set. All sets give the
 * same bytes. No pointer needs alignment, and no output overlaps an input unless that is stated. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A lane is an integer of 1, 2, 4 or 8 bytes: an element, or half of a complex one. */
#define LANE_ORDERS 4
#define LANE_BYTES_MAX 8

/* Lanes are worked on in tiles, so that passes which follow each other meet in the first cache. */
#define TILE_BYTES ((size_t)8192)

#define SHAVE_SLACK_BYTES 16

/* Matches a lane x if ((x ^ flip) & mask) > above. */
struct lane_test {
	uint64_t flip;
	uint64_t mask;
	uint64_t above;
};

/* How many low bits a scaled delta takes from each distance: as many as the base's exponent lies
 * below `pivot`, up to a bound for each size of lane. */
struct scale {
	uint8_t mantissa_bits; /* fewer than a lane has */
	uint16_t pivot;
};

struct lane_kernels {
	/* Plane p, at planes + p * stride, takes byte p of each lane. A float's sign is first
	 * rotated from the top bit to the bottom one. */
	void (*split)(const uint8_t *lanes, size_t count, bool is_float, uint8_t *planes,
		      size_t stride);
	void (*join)(const uint8_t *const *planes, size_t count, bool is_float, uint8_t *lanes);
	/* The zigzagged distance from each lane of `base`. `add` undoes it in place. */
	void (*subtract)(const uint8_t *lanes, const uint8_t *base, size_t count, bool is_float,
			 uint8_t *distances);
	void (*add)(uint8_t *lanes, const uint8_t *base, size_t count, bool is_float);
	/* Gives each lane's number of low bits, for one tile at most, and returns their sum. */
	size_t (*measure)(const uint8_t *base, size_t count, struct scale scale, uint8_t *widths);
	/* Moves the low bits out of each lane to `bits`, from bit `at` on, or back again. Both
	 * touch up to SHAVE_SLACK_BYTES past the last bit. */
	void (*shave)(uint8_t *lanes, const uint8_t *widths, size_t count, uint8_t *bits,
		      size_t at);
	void (*unshave)(uint8_t *lanes, const uint8_t *widths, size_t count, const uint8_t *bits,
			size_t at);
	bool (*any)(const uint8_t *lanes, size_t count, const struct lane_test *test);
};

/* Zero is set apart because it lies far from the other exponents of a tensor. */
struct byte_range {
	bool has_zero;
	uint8_t least; /* of the bytes that are not zero; 0 if there are none */
	uint8_t greatest;
};

struct kernels {
	const char *name;
	const struct lane_kernels *lanes[LANE_ORDERS]; /* by log2 of the lane's size */
	void (*round_bfloat16)(const uint8_t *floats, size_t count, uint8_t *rounded);
	void (*round_float16)(const uint8_t *floats, size_t count, uint8_t *rounded);
	/* Sets bit i of `bitmap`, and counts it, where byte i is not `common`. Writes whole
	 * 64-bit words, with zeros past `count`. */
	size_t (*mark)(const uint8_t *bytes, size_t count, uint8_t common, uint8_t *bitmap);
	struct byte_range (*range)(const uint8_t *bytes, size_t count);
	/* One Huffman stream as zstd reads it, from its end. `codes` are those of a huffman_table.
	 * `pairs` is NULL, or holds the same for two bytes at once. Returns the stream's size, and
	 * may write to the 7 bytes after it. */
	size_t (*pack)(const uint64_t *codes, const uint64_t *pairs, const uint8_t *bytes,
		       size_t count, uint8_t *out);
};

/* The sets that this processor can run, the fastest first; NULL past the last. */
const struct kernels *kernels_at(size_t index);

/* NULL unless this processor has AVX2 and BMI2. */
const struct kernels *kernels_avx2(void);
