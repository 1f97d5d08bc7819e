/* A chunk's address (SHA-256) and its quick check (XXH3-64). Both are thread-safe. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define DIGEST_BYTES 32

struct digest {
	uint8_t bytes[DIGEST_BYTES];
};

struct digest digest_of(const void *bytes, size_t size);
uint64_t checksum_of(const void *bytes, size_t size);
