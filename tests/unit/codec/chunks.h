/* Chunks for the codec tests, and round trips through every instruction set. Buffers are
 * allocated at their exact size, so that a sanitizer sees any step outside them. */
#pragma once

#include "daemon/codec/codec.h"

/* Never NULL. The caller frees both. */
uint8_t *chunk_zeros(size_t size);
uint8_t *chunk_copy(const void *bytes, size_t size);

/* Bell-shaped weights, as float32 if `element_size` is 4 or bfloat16 if it is 2. */
uint8_t *chunk_weights(size_t count, size_t element_size);

/* A copy in which one element in `one_in` has moved by up to `reach` bit patterns. */
uint8_t *chunk_drifted(const uint8_t *base, size_t count, size_t element_size, uint64_t one_in,
		       uint64_t reach);

/* A copy of floats of 2, 4 or 8 bytes in which each has moved by up to about `step`, whatever its
 * size, as in training. */
uint8_t *chunk_trained(const struct dtype *dtype, const uint8_t *base, size_t count, double step);

/* Each asserts that all instruction sets give one encoding and decode it to `plain`, and returns
 * its size. A delta may be refused, and is then 0. */
size_t chunk_round_trip(const struct dtype *dtype, const uint8_t *plain, size_t size);
size_t chunk_round_trip_delta(const struct dtype *dtype, const uint8_t *plain, const uint8_t *base,
			      size_t size, size_t limit_bytes);

/* The codec for kernels_at(index), kept until the test ends; NULL past the last. */
struct codec *chunk_codec(size_t index);
