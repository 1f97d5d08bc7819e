/* Parts whose streams are in memory, for trees that no framework would save. Bytes arrive in
 * random portions, and now and then the transfer starts anew, as after a daemon's restart. */
#pragma once

#include "client/lib/read/parts.h"

#define MEMORY_RANKS_MAX 4

struct memory_part {
	struct buffer blobs; /* struct blob */
	struct buffer stream;
	struct node *root;
};

struct memory {
	struct parts parts;
	struct arena arena; /* for the trees */
	struct memory_part by_rank[MEMORY_RANKS_MAX];
	size_t transfer_count;
};

/* Each root starts as an empty dict. */
struct memory *memory_new(uint32_t ranks);

/* Adds a blob of random bytes, and gives its number within the part. */
uint32_t memory_blob(struct memory *memory, uint32_t rank, uint64_t size_bytes);
uint8_t *memory_bytes(const struct memory *memory, uint32_t rank, uint32_t blob);
void memory_add(struct memory *memory, uint32_t rank, const char *key, struct node *node);

/* A row-major float32 tensor in a blob of its own. */
struct node *memory_tensor(struct memory *memory, uint32_t rank, uint32_t dims,
			   const uint64_t *shape);

/* The source takes `memory`. */
struct source *memory_open(struct memory *memory);
struct node *source_node(struct source *source, const char *key);
