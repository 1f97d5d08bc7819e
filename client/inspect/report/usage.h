/* Where the bytes of a checkpoint, a run or a store go. Reads no tensor. An "implied" size is what
 * the tensors' shapes and dtypes come to, and a "disk" size is what is really stored. */
#pragma once

#include "client/inspect/catalog.h"

/* Gives {source, implied_bytes, disk_bytes, subtrees, dtypes}, and shared_bytes too for a stored
 * checkpoint. Subtrees nest `depth_max` deep, largest first. `tree_bytes` is the part of disk_bytes
 * that tensors and values take; the rest is metadata and other files. */
int usage_of_source(struct catalog *catalog, int64_t depth_max, json_t **report,
		    uint64_t *tree_bytes, struct error *err);

/* Adds "run" to the report on the stored checkpoint that `info` describes: the run's totals, and
 * what each of its checkpoints alone holds. */
int usage_add_run(ckpt_client *client, const json_t *info, json_t *report, struct error *err);

/* Gives {implied_bytes, disk_bytes, runs} for the runs of `owner`, or with "*" all that are
 * visible. */
int usage_of_store(ckpt_client *client, const char *owner, json_t **report, struct error *err);
