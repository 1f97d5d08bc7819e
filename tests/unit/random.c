#include "tests/unit/random.h"

#include <string.h>

static uint64_t state;

void test_random_seed(uint64_t seed)
{
	state = seed;
}

/* SplitMix64. */
uint64_t test_random(void)
{
	uint64_t z = state += 0x9e3779b97f4a7c15;
	z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9;
	z = (z ^ (z >> 27)) * 0x94d049bb133111eb;
	return z ^ (z >> 31);
}

uint64_t test_random_below(uint64_t bound)
{
	return test_random() % bound;
}

void test_random_fill(void *bytes, size_t size)
{
	for (size_t at = 0; at < size; at += 8) {
		uint64_t word = test_random();
		memcpy((char *)bytes + at, &word, size - at < 8 ? size - at : 8);
	}
}
