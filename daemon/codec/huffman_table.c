/* Builds a code of bounded length, and describes it by its weights, coded with FSE. */
#include "daemon/codec/huffman_table.h"

#include <stdbool.h>
#include <string.h>

/* Weight 0 is a byte that does not occur, 1 has the longest code, and each step is a bit less. */
#define WEIGHTS (HUFFMAN_BITS_MAX + 1)

#define STATE_BITS 6
#define STATES (1U << STATE_BITS)
#define DESCRIPTION_BYTES_MAX 127

/* A leaf is its count above its byte, so that leaves sort by count. Returns how many. */
static size_t sort_leaves(const uint32_t counts[256], uint32_t leaves[256])
{
	size_t leaf_count = 0;
	for (uint32_t byte = 0; byte < 256; byte++) {
		if (!counts[byte])
			continue;
		uint32_t leaf = counts[byte] << 8 | byte;
		size_t at = leaf_count++;
		for (; at > 0 && leaves[at - 1] > leaf; at--)
			leaves[at] = leaves[at - 1];
		leaves[at] = leaf;
	}
	return leaf_count;
}

/* Huffman's algorithm, with no count below `least`. Leaves come first among the nodes, and inner
 * nodes arise in order of size, so the smallest node is at the head of one of the two. */
static void find_depths(const uint32_t *leaves, size_t leaf_count, uint32_t least,
			uint8_t depths[511])
{
	uint32_t sizes[511] = { 0 };
	uint16_t parents[511] = { 0 };
	for (size_t i = 0; i < leaf_count; i++)
		sizes[i] = leaves[i] >> 8 > least ? leaves[i] >> 8 : least;

	size_t leaf = 0, inner = leaf_count, root = 2 * leaf_count - 2;
	for (size_t node = leaf_count; node <= root; node++) {
		for (int side = 0; side < 2; side++) {
			bool take_leaf =
				leaf < leaf_count && (inner == node || sizes[leaf] <= sizes[inner]);
			size_t child = take_leaf ? leaf++ : inner++;
			sizes[node] += sizes[child];
			parents[child] = (uint16_t)node;
		}
	}
	depths[root] = 0;
	for (size_t node = root; node-- > 0;)
		depths[node] = depths[parents[node]] + 1;
}

/* Returns the longest code's length. Rare bytes count for more until the tree is shallow enough. */
static unsigned find_weights(const uint32_t counts[256], uint8_t weights[256])
{
	uint32_t leaves[256], total = 0;
	size_t leaf_count = sort_leaves(counts, leaves);
	for (size_t i = 0; i < leaf_count; i++)
		total += leaves[i] >> 8;

	uint8_t depths[511] = { 0 };
	uint32_t least = total >> (HUFFMAN_BITS_MAX + 1);
	do {
		find_depths(leaves, leaf_count, least, depths);
		least += least / 4 + 1;
	} while (depths[0] > HUFFMAN_BITS_MAX);

	memset(weights, 0, 256);
	for (size_t i = 0; i < leaf_count; i++)
		weights[leaves[i] & 255] = depths[0] + 1 - depths[i];
	return depths[0];
}

/* Appends bits, the lowest first, to bytes that start as zeros. */
struct bit_writer {
	uint8_t *bytes;
	size_t bits;
};

static void put_bits(struct bit_writer *out, unsigned value, unsigned count)
{
	value <<= out->bits % 8;
	out->bytes[out->bits / 8] |= (uint8_t)value;
	out->bytes[out->bits / 8 + 1] = (uint8_t)(value >> 8);
	out->bits += count;
}

static unsigned log2_floor(unsigned x)
{
	return 31 - (unsigned)__builtin_clz(x);
}

/* Divides the states among the weights. Each gets one at least, which spares the format's
 * special cases for the absent and the very rare. */
static void share_states(const uint8_t *weights, size_t count, unsigned shares[WEIGHTS])
{
	unsigned uses[WEIGHTS] = { 0 }, left = STATES, commonest = 0;
	for (size_t i = 0; i < count; i++)
		uses[weights[i]]++;
	for (unsigned weight = 0; weight < WEIGHTS; weight++) {
		shares[weight] = 1 + uses[weight] * (STATES - WEIGHTS) / (unsigned)count;
		left -= shares[weight];
		if (uses[weight] > uses[commonest])
			commonest = weight;
	}
	shares[commonest] += left;
}

/* RFC 8878, 4.1.1: each share in as few bits as what is left allows. */
static void put_shares(struct bit_writer *out, const unsigned shares[WEIGHTS])
{
	put_bits(out, STATE_BITS - 5, 4);
	unsigned largest = STATES + 1;
	for (unsigned weight = 0; weight < WEIGHTS; weight++) {
		unsigned value = shares[weight] + 1, bits = log2_floor(largest);
		unsigned short_values = (2U << bits) - 1 - largest;
		if (value < short_values)
			put_bits(out, value, bits);
		else
			put_bits(out, value >> bits ? value + short_values : value, bits + 1);
		largest -= shares[weight];
	}
	out->bits = (out->bits + 7) / 8 * 8;
}

/* Lists the states of each weight in rising order, as the decoder spreads them. */
static void list_states(const unsigned shares[WEIGHTS], uint8_t states[WEIGHTS][STATES])
{
	uint8_t owners[STATES], listed[WEIGHTS] = { 0 };
	unsigned state = 0;
	for (unsigned weight = 0; weight < WEIGHTS; weight++) {
		for (unsigned i = 0; i < shares[weight]; i++) {
			owners[state] = (uint8_t)weight;
			state = (state + STATES / 2 + STATES / 8 + 3) % STATES;
		}
	}
	for (state = 0; state < STATES; state++)
		states[owners[state]][listed[owners[state]]++] = (uint8_t)state;
}

/* Two coders take the weights in turn, from the last, because the decoder reads backwards. It
 * stops when it runs out of bits, which a weight's first state always asks for. */
static void put_weights(struct bit_writer *out, const uint8_t *weights, size_t count)
{
	unsigned shares[WEIGHTS], current[2] = { 0 };
	uint8_t states[WEIGHTS][STATES] = { 0 };
	share_states(weights, count, shares);
	put_shares(out, shares);
	list_states(shares, states);

	for (size_t i = count; i-- > 0;) {
		unsigned share = shares[weights[i]], rank = 0;
		if (i + 2 < count) {
			unsigned next = STATES + current[i % 2], bits = log2_floor(next / share);
			put_bits(out, next & ((1U << bits) - 1), bits);
			rank = (next >> bits) - share;
		}
		current[i % 2] = states[weights[i]][rank];
	}
	put_bits(out, current[1], STATE_BITS);
	put_bits(out, current[0], STATE_BITS);
	put_bits(out, 1, 1);
}

/* The weight of the last byte that occurs is implied. */
static int describe(struct huffman_table *table, const uint8_t weights[256])
{
	size_t count = 255;
	while (!weights[count])
		count--;
	if (count == 1) {
		/* Too few for two coders: the form that lists weights plainly. */
		table->description[0] = DESCRIPTION_BYTES_MAX + 1;
		table->description[1] = (uint8_t)(weights[0] << 4);
		table->description_size = 2;
		return 0;
	}
	memset(table->description, 0, sizeof table->description);
	struct bit_writer out = { .bytes = table->description + 1 };
	put_weights(&out, weights, count);
	size_t size = (out.bits + 7) / 8;
	table->description[0] = (uint8_t)size;
	table->description_size = 1 + size;
	return size <= DESCRIPTION_BYTES_MAX ? 0 : -1;
}

int huffman_table_build(struct huffman_table *table, const uint32_t counts[256])
{
	uint8_t weights[256];
	unsigned longest = find_weights(counts, weights);

	/* Codes count up from the longest, and by byte within a length. `next` is in units of the
	 * longest code. */
	uint64_t next[WEIGHTS + 1] = { 0 };
	for (size_t byte = 0; byte < 256; byte++)
		if (weights[byte])
			next[weights[byte] + 1] += 1U << (weights[byte] - 1);
	for (size_t weight = 1; weight < WEIGHTS; weight++)
		next[weight + 1] += next[weight];

	for (size_t byte = 0; byte < 256; byte++) {
		if (!weights[byte])
			continue;
		unsigned length = longest + 1 - weights[byte];
		table->codes[byte] = next[weights[byte]] << (64 - longest) | length;
		next[weights[byte]] += 1U << (weights[byte] - 1);
	}
	return describe(table, weights);
}
