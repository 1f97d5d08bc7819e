/* Memory that is freed all at once. A zeroed arena is empty. Not thread-safe. */
#pragma once

#include <stddef.h>

struct arena {
	struct arena_block *blocks;
	size_t used;	 /* of the newest block */
	size_t capacity; /* of the newest block */
	size_t total_bytes;
};

void arena_free(struct arena *arena);

/* Zeroed and aligned to 8 bytes. NULL only when memory or the product runs out. */
void *arena_array(struct arena *arena, size_t count, size_t size);

/* A copy with a NUL after it. */
char *arena_copy(struct arena *arena, const void *bytes, size_t size);
char *arena_string(struct arena *arena, const char *text);
