/* Zarr arrays, versions 2 and 3, as tensors with a piece for each chunk. */
#pragma once

#include "client/formats/orbax/keyspace.h"

#include <jansson.h>

#define ZARR_V2_NAME ".zarray"
#define ZARR_V3_NAME "zarr.json"

/* What an array's description says. Without sharding, a shard is one chunk. */
struct zarr_layout {
	int version;
	struct element element;
	struct shape shape, shard, chunk;
	bool column_major;
	enum storage_encoding encoding;
	bool chunk_checksum;

	bool sharded;
	bool index_first, index_checksum;

	bool key_has_c; /* "c/0/1" and not "0/1" */
	char separator;
	bool fills_with_zero;
};

/* zarr_layout.c. `layout->version` is set, and the rest is zeroed. */
int zarr_layout_parse(struct scan *scan, const json_t *description, struct zarr_layout *layout);

/* Reads the array `name`; `*node` is NULL if its description is lost. With `all_stored`, an absent
 * chunk is a loss, and does not mean the fill value. After a fault there may still be a node, which
 * lacks some pieces. */
int zarr_read(struct keyspace *keyspace, const char *name, bool all_stored, struct node **node);
