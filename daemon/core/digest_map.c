/* Open addressing. A slot keeps 192 bits of its digest, which no one can make collide, so that a
 * save of a million chunks holds less memory. */
#include "daemon/core/digest_map.h"

#include <stdlib.h>
#include <string.h>

#define KEY_BYTES 24

struct digest_slot {
	uint8_t key[KEY_BYTES];
	uint32_t value;
	bool used;
};

void digest_map_free(struct digest_map *map)
{
	free(map->slots);
	*map = (struct digest_map){ 0 };
}

static struct digest_slot *probe(const struct digest_map *map, const uint8_t *key)
{
	size_t at;
	memcpy(&at, key, sizeof(at));
	for (;; at++) {
		struct digest_slot *slot = &map->slots[at & (map->capacity - 1)];
		if (!slot->used || memcmp(slot->key, key, KEY_BYTES) == 0)
			return slot;
	}
}

uint32_t *digest_map_find(const struct digest_map *map, const struct digest *digest)
{
	struct digest_slot *slot = map->count ? probe(map, digest->bytes) : NULL;
	return slot && slot->used ? &slot->value : NULL;
}

static bool grow(struct digest_map *map)
{
	struct digest_map larger = { NULL, map->capacity ? 2 * map->capacity : 256, map->count };
	larger.slots = calloc(larger.capacity, sizeof(*larger.slots));
	if (!larger.slots)
		return false;
	for (size_t i = 0; i < map->capacity; i++)
		if (map->slots[i].used)
			*probe(&larger, map->slots[i].key) = map->slots[i];
	free(map->slots);
	*map = larger;
	return true;
}

uint32_t *digest_map_add(struct digest_map *map, const struct digest *digest, bool *added)
{
	if (map->count >= map->capacity - map->capacity / 8 && !grow(map))
		return NULL;
	struct digest_slot *slot = probe(map, digest->bytes);
	*added = !slot->used;
	if (*added) {
		memcpy(slot->key, digest->bytes, KEY_BYTES);
		slot->used = true;
		map->count++;
	}
	return &slot->value;
}
