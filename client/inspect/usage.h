/* Where a source's bytes go, by subtree and by dtype. Reads no tensor. */
#pragma once

#include "client/inspect/outline.h"

/* Set `catalog` and `depth_max`, and zero the rest. */
struct usage {
	struct catalog catalog;
	struct row *root;
	uint64_t *charges; /* bytes on disk, for each leaf */
	uint64_t total_bytes;
	uint64_t shared_bytes; /* with other checkpoints */
	int64_t depth_max;
};

int usage_measure(struct usage *usage, struct error *err);

/* What `ckpt du --json` says of the source itself. NULL if memory runs out. */
json_t *usage_json(const struct usage *usage);
