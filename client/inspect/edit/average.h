/* Stores the weighted mean of several checkpoints, in bounded memory. Tensors of floats are paired
 * by key and averaged. All else comes from the newest: the one with the highest step, or of several
 * such the last.
 *
 * The mean of trees is a tree. If a source is a folder of several files, whose names and shards may
 * differ from the next one's, the mean is of the models in them, and is stored as the folder that
 * `ckpt export` would write. */
#pragma once

#include "client/inspect/catalog.h"
#include "client/lib/core/api.h"

#define AVERAGE_SOURCES_MAX 256

struct average_order {
	struct catalog **catalogs; /* their trees are changed in memory, so close them after */
	const double *weights;
	size_t count;
	const char *const *only;
	size_t only_count;
	const char *run;
	const struct ckpt_save_options *options;
	struct progress progress;
};

/* Returns once it is durable. Gives {checkpoint, new_bytes, sources, averaged, left_out}. */
int average_save(ckpt_client *client, const struct average_order *order, json_t **report,
		 struct error *err);

/* Gives the CHECKPOINTs of the last `count` healthy steps of a run's line, oldest first, up to the
 * checkpoint that `info` describes. Fails if there are fewer. */
int average_list_last(ckpt_client *client, const json_t *info, size_t count, json_t **checkpoints,
		      struct error *err);

/* The step by which sources are ordered. Negative if nothing tells. */
int64_t average_step(const struct catalog *catalog);
