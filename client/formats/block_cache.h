/* Makes the many small reads of a parser cheap, by keeping the blocks that were used last. An
 * object is whatever the owner reads from by number: a file, or a blob. */
#pragma once

#include "proto/error.h"

#include <stddef.h>
#include <stdint.h>

#define BLOCK_CACHE_SLOTS 8

/* Set the first three fields and zero the rest. */
struct block_cache {
	size_t block_bytes;
	int (*load)(void *context, uint32_t object, uint64_t offset, void *out, size_t size,
		    struct error *err);
	void *context;

	uint64_t clock;
	struct cached_block {
		uint8_t *bytes;
		uint32_t object;
		uint64_t offset;
		uint64_t used_at; /* 0 while it holds nothing */
	} slots[BLOCK_CACHE_SLOTS];
};

void block_cache_free(struct block_cache *cache);

/* Reads a range that lies inside the object. A range of a block or more bypasses the cache. */
int block_cache_read(struct block_cache *cache, uint32_t object, uint64_t object_bytes,
		     uint64_t offset, void *out, size_t size, struct error *err);
