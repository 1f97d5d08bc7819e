/* A hash table from chunk digests to numbers. A zeroed map is empty. Not thread-safe. */
#pragma once

#include "daemon/codec/digest.h"

#include <stdbool.h>

struct digest_map {
	struct digest_slot *slots;
	size_t capacity; /* a power of two */
	size_t count;
};

void digest_map_free(struct digest_map *map);

/* NULL if it is not there. */
uint32_t *digest_map_find(const struct digest_map *map, const struct digest *digest);

/* Adds the digest with the value 0 if it is not there. NULL if memory runs out. The pointer is
 * valid until the next addition. */
uint32_t *digest_map_add(struct digest_map *map, const struct digest *digest, bool *added);
