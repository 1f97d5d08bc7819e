/* Guesses about a chunk from a few thousand of its bytes. A wrong guess costs space or time, never
 * data. */
#pragma once

#include "daemon/codec/lanes.h"

/* Entropy is in 256ths of a bit for each byte. */
#define ENTROPY_BIT 256
#define ENTROPY_NOISE (8 * ENTROPY_BIT)

struct sample {
	unsigned entropy;
	unsigned distinct;     /* byte values seen */
	uint8_t common;	       /* the most frequent one */
	unsigned common_share; /* in 256ths */
};

/* `size` is not 0. */
struct sample sample_bytes(const uint8_t *bytes, size_t size);

/* A far cheaper and rougher look: whether `bytes` seem to have over 7 bits of entropy. `size` is
 * at least 64. */
bool sample_glance_is_noise(const uint8_t *bytes, size_t size);

/* Whether long stretches occur twice, so that a match search would pay. */
bool sample_repeats(const uint8_t *bytes, size_t size);

/* Whether untyped bytes look like an array of 2- or 4-byte floats; if so, how they lie. */
bool sample_floats(const uint8_t *bytes, size_t size, struct lanes *lanes);
