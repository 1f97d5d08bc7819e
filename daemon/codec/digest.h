/* A chunk's address (SHA-256) and its quick check (XXH3-64). Both are thread-safe. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define DIGEST_BYTES 32

struct digest {
	uint8_t bytes[DIGEST_BYTES];
};

struct digest digest_of(const void *bytes, size_t size);
uint64_t checksum_of(const void *bytes, size_t size);

struct digest_job {
	const uint8_t *bytes;
	size_t size;
	bool is_done; /* it has its digest already, and is passed over */
	struct digest digest;
};

/* Gives each job its digest_of, and is up to twice as fast as that for several jobs. */
void digest_many(struct digest_job *jobs, size_t count);
