/* Stores a checkpoint that is made from others, as `edit` and `average` do. */
#pragma once

#include "client/inspect/catalog.h"
#include "client/lib/save/save.h"

struct derived {
	const struct catalog *from; /* gives the metadata and the versions */
	const char *run;
	int64_t step;
	const struct ckpt_save_options *options;
	const char *meta_name, *meta_value; /* one more item of metadata, which names the sources */
	bool keeps_metrics;
};

/* The step of a source, or CKPT_NEXT_STEP if nothing tells. */
int64_t derived_step(const struct source *source, const struct node *root);

/* Returns once it is durable. Gives {checkpoint, new_bytes}. */
int derived_save(ckpt_client *client, const struct derived *derived, struct save_input input,
		 json_t **report, struct error *err);
