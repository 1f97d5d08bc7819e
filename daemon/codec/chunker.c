/* A gear hash over the last 64 bytes; a chunk ends where its top bits are zero. Changing anything
 * here loses no data, but new chunks would no longer match those already stored. */
#include "daemon/codec/chunker.h"

#include <pthread.h>

#define WINDOW_BYTES 64
#define BOUNDARY_BELOW ((uint64_t)1 << (64 - 18))

static pthread_once_t once = PTHREAD_ONCE_INIT;
static uint64_t gear[256];

static void gear_fill(void)
{
	uint64_t state = 1;
	for (size_t i = 0; i < 256; i++) {
		state = state * 6364136223846793005U + 1442695040888963407U;
		gear[i] = state ^ (state >> 32);
	}
}

static size_t smaller(size_t a, size_t b)
{
	return a < b ? a : b;
}

/* The index of the first byte in [from, to) that ends a chunk, or `to`. */
static size_t scan(uint64_t *state, const uint8_t *bytes, size_t from, size_t to)
{
	uint64_t hash = *state;
#pragma GCC unroll 8
	for (size_t at = from; at < to; at++) {
		hash = hash * 2 + gear[bytes[at]];
		if (hash < BOUNDARY_BELOW)
			return at;
	}
	*state = hash;
	return to;
}

size_t chunker_cut(const uint8_t *first, size_t first_size, const uint8_t *second,
		   size_t second_size)
{
	size_t end = smaller(first_size + second_size, CHUNKER_BYTES_MAX);
	if (end <= CHUNKER_BYTES_MIN)
		return end;
	pthread_once(&once, gear_fill);

	uint64_t hash = 0;
	size_t at = CHUNKER_BYTES_MIN - WINDOW_BYTES;
	for (; at < CHUNKER_BYTES_MIN; at++)
		hash = hash * 2 + gear[at < first_size ? first[at] : second[at - first_size]];

	size_t split = smaller(first_size, end);
	if (at < split) {
		at = scan(&hash, first, at, split);
		if (at < split)
			return at + 1;
	}
	at = split + scan(&hash, second, at - split, end - split);
	return smaller(at + 1, end);
}
