/* A bump allocator over blocks that double in size. */
#include "proto/arena.h"

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define BLOCK_BYTES_MIN ((size_t)4 << 10)

/* ASan sees only past the end of a block, so under the fuzzer each allocation is one. */
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
#define BLOCK_BYTES_MAX ((size_t)0)
#define ALIGNMENT ((size_t)1)
#else
#define BLOCK_BYTES_MAX ((size_t)1 << 20)
#define ALIGNMENT ((size_t)8)
#endif

struct arena_block {
	struct arena_block *next;
	uint8_t bytes[];
};

void arena_free(struct arena *arena)
{
	for (struct arena_block *block = arena->blocks, *next; block; block = next) {
		next = block->next;
		free(block);
	}
	*arena = (struct arena){ 0 };
}

void *arena_array(struct arena *arena, size_t count, size_t size)
{
	size_t bytes;
	if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 2)
		return NULL;
	bytes = (bytes + ALIGNMENT - 1) & ~(ALIGNMENT - 1);

	if (!arena->blocks || bytes > arena->capacity - arena->used) {
		size_t capacity = BLOCK_BYTES_MIN + arena->total_bytes;
		if (capacity > BLOCK_BYTES_MAX)
			capacity = BLOCK_BYTES_MAX;
		if (capacity < bytes)
			capacity = bytes;
		struct arena_block *block = calloc(1, sizeof(*block) + capacity);
		if (!block)
			return NULL;
		block->next = arena->blocks;
		arena->blocks = block;
		arena->used = 0;
		arena->capacity = capacity;
		arena->total_bytes += capacity;
	}
	arena->used += bytes;
	return arena->blocks->bytes + arena->used - bytes;
}

char *arena_copy(struct arena *arena, const void *bytes, size_t size)
{
	char *copy = size < SIZE_MAX ? arena_array(arena, size + 1, 1) : NULL;
	if (copy && size)
		memcpy(copy, bytes, size);
	return copy;
}

char *arena_string(struct arena *arena, const char *text)
{
	return arena_copy(arena, text, strlen(text));
}
