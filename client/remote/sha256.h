/* SHA-256, for a remote's own structures and for signing. Chunks are hashed by the daemon. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define SHA256_BYTES 32

struct sha256 {
	uint8_t bytes[SHA256_BYTES];
};

struct sha256_hex {
	char text[2 * SHA256_BYTES + 1];
};

struct sha256 sha256_of(const void *bytes, size_t size);
bool sha256_matches(const void *bytes, size_t size, const void *digest);
struct sha256_hex sha256_hex(struct sha256 digest);
