/* The files that a source is exported as: a folder that from_pretrained loads, or one safetensors
 * file with every tensor. Planning reads only metadata and the small files beside the weights. */
#pragma once

#include "client/files/model/companions.h"
#include "client/files/model/weights.h"

#define MODEL_SHARD_BYTES ((uint64_t)5 * 1000 * 1000 * 1000)

struct model_options {
	const char *const *only, *const *renames, *const *with;
	size_t only_count, rename_count, with_count;
	const struct dtype *cast; /* of the floats, or NULL */
	uint64_t shard_bytes;	  /* the most for a file of several tensors */
};

/* A file is its text, and then its tensors. */
struct model_file {
	const char *name;
	struct buffer text;
	const struct export_entry **tensors;
	size_t tensor_count;
	uint64_t size_bytes;
};

struct model {
	struct source *source;
	struct weights weights;
	struct companions companions;
	struct buffer files;	/* struct model_file; an index comes after its shards */
	const char *stem;	/* of the names of a folder's weights: "model", "adapter_model" */
	const char *overflowed; /* after writing, as in struct blend */
};

#define model_file_foreach(file, model)                                                            \
	for (struct model_file *file = BUFFER_ITEMS(&(model)->files, struct model_file);           \
	     (file) && (file) < BUFFER_ITEMS(&(model)->files, struct model_file) +                 \
					BUFFER_COUNT(&(model)->files, struct model_file);          \
	     (file)++)

/* Fills a zeroed model with the source's sound tensors under their final names: its weights, or
 * with `takes_all` every tensor. A saved folder must have been unfolded. */
int model_find(struct model *model, struct source *source, const struct model_options *options,
	       bool takes_all, struct error *err);

/* Then one of these lists the files. */
int model_plan_folder(struct model *model, const struct model_options *options, struct error *err);
int model_plan_file(struct model *model, const char *name, struct error *err);

/* The permission bits that its files do not get: what comes from a private file stays private. */
uint32_t model_withheld(const struct model *model);

/* Writes them durably, all or none. Weights that the folder had before count as files that are in
 * the way, even under other names, and are removed with `overwrite`. */
int model_write(struct model *model, const char *folder, bool overwrite, struct progress progress,
		struct error *err);
void model_free(struct model *model);
