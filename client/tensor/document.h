/* What a stored tree has in common with the trees that client/formats finds in files. */
#pragma once

#include "proto/layout.h"

/* A named tree. A file holds one document, and so does a whole DCP or Orbax folder. */
struct document {
	const char *name;   /* the file or subfolder; "" for a folder that is one document */
	const char *format; /* "safetensors", "pytorch", "pytorch-legacy", "pickle", "npy", "npz",
			       "flax-msgpack", "dcp", "orbax", "bson" or "json" */
	struct node *root;
	struct node *versions; /* a dict of what the file says about its writer, or NULL */
	const char *set;       /* for a shard of a safetensors set, the index file; else NULL */
};

/* Whether a range lies inside `total` bytes. */
static inline bool range_fits(uint64_t offset, uint64_t size, uint64_t total)
{
	return offset <= total && size <= total - offset;
}
