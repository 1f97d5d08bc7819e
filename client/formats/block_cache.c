/* The block cache. With so few slots, a scan finds a block and the least recently used alike. */
#include "client/formats/block_cache.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

void block_cache_free(struct block_cache *cache)
{
	for (size_t i = 0; i < BLOCK_CACHE_SLOTS; i++)
		free(cache->slots[i].bytes);
	memset(cache->slots, 0, sizeof(cache->slots));
}

static int block_get(struct block_cache *cache, uint32_t object, uint64_t offset, size_t size,
		     const uint8_t **bytes, struct error *err)
{
	struct cached_block *oldest = &cache->slots[0];
	for (size_t i = 0; i < BLOCK_CACHE_SLOTS; i++) {
		struct cached_block *slot = &cache->slots[i];
		if (slot->used_at && slot->object == object && slot->offset == offset) {
			slot->used_at = ++cache->clock;
			*bytes = slot->bytes;
			return 0;
		}
		if (slot->used_at < oldest->used_at)
			oldest = slot;
	}

	if (!oldest->bytes)
		oldest->bytes = malloc(cache->block_bytes);
	if (!oldest->bytes)
		return error_memory(err);
	oldest->used_at = 0;
	int rc = cache->load(cache->context, object, offset, oldest->bytes, size, err);
	if (rc < 0)
		return rc;
	oldest->object = object;
	oldest->offset = offset;
	oldest->used_at = ++cache->clock;
	*bytes = oldest->bytes;
	return 0;
}

int block_cache_read(struct block_cache *cache, uint32_t object, uint64_t object_bytes,
		     uint64_t offset, void *out, size_t size, struct error *err)
{
	if (size >= cache->block_bytes)
		return cache->load(cache->context, object, offset, out, size, err);

	for (size_t done = 0; done < size;) {
		size_t within = (offset + done) % cache->block_bytes;
		uint64_t start = offset + done - within;
		size_t block_bytes = MIN(cache->block_bytes, object_bytes - start);
		const uint8_t *block;
		int rc = block_get(cache, object, start, block_bytes, &block, err);
		if (rc < 0)
			return rc;
		size_t taken = MIN(size - done, block_bytes - within);
		memcpy((uint8_t *)out + done, block + within, taken);
		done += taken;
	}
	return 0;
}
