/* Loads the layouts of a checkpoint's parts, joins their trees, and reads their blobs. */
#include "client/lib/read/source_stored.h"

#include "client/lib/core/extra.h"
#include "client/tensor/join.h"
#include "proto/limits.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

static struct stored *stored_of(const struct source *source)
{
	return (struct stored *)source;
}

static void stored_close(struct source *source)
{
	struct stored *stored = stored_of(source);
	for (uint32_t rank = 0; stored->by_rank && rank < stored->parts->count; rank++)
		layout_free(&stored->by_rank[rank].layout);
	stored->parts->ops->close(stored->parts);
	buffer_free(&stored->nan_counts);
	json_decref(source->info);
	arena_free(&stored->arena);
	arena_free(&stored->unfolded);
	free(stored);
}

static int stored_root(struct source *source, struct node **root, struct error *err)
{
	(void)err;
	*root = stored_of(source)->document.root;
	return 0;
}

static int stored_read_blobs(struct source *source, const struct blob_read *reads, size_t count,
			     struct error *err)
{
	struct stored *stored = stored_of(source);
	struct stream_read *batch = calloc(count, sizeof(*batch));
	if (!batch)
		return error_memory(err);

	int rc = 0;
	const struct blob_read *read = reads, *end = reads + count;
	for (uint32_t rank = 0; rc == 0 && rank < stored->parts->count && read < end; rank++) {
		const struct stored_part *part = &stored->by_rank[rank];
		size_t taken = 0;
		for (; read < end && read->blob < part->first_blob + part->layout.blob_count;
		     read++)
			if (read->size_bytes)
				batch[taken++] = (struct stream_read){
					source->blobs[read->blob].stream_offset + read->offset,
					read->size_bytes, read->out
				};
		if (taken)
			rc = stored->parts->ops->read(stored->parts, rank, batch, taken, err);
	}
	free(batch);
	return rc;
}

static uint64_t stored_nan_count(const struct source *source, uint32_t blob)
{
	return BUFFER_ITEMS(&stored_of(source)->nan_counts, uint64_t)[blob];
}

static const struct source_ops stored_ops = {
	.root = stored_root,
	.read_blobs = stored_read_blobs,
	.nan_count = stored_nan_count,
	.close = stored_close,
};

static void node_renumber(struct node *node, uint32_t first_blob)
{
	if (!node)
		return;
	for (uint32_t i = 0; node->kind == NODE_TENSOR && i < node->tensor->piece_count; i++)
		node->tensor->pieces[i].blob += first_blob;
	node_renumber(node->key, first_blob);
	node_renumber(node->notes, first_blob);
	node_foreach(child, node)
		node_renumber(child, first_blob);
}

/* Loads a rank's layout, and numbers its blobs on from those of the ranks before it. `first` is
 * the lowest rank that the reader uses. */
static int part_load(struct stored *stored, uint32_t rank, uint32_t first, struct error *err)
{
	struct stored_part *part = &stored->by_rank[rank];
	struct layout *layout = &part->layout;
	if (!parts_include(stored->parts, rank))
		return 0;
	int rc = stored->parts->ops->layout(stored->parts, rank, layout, &stored->nan_counts, err);
	if (rc < 0)
		return rc;
	if (layout->kind != stored->by_rank[first].layout.kind)
		return error_set(err, ERROR_INVALID,
				 "ranks %" PRIu32 " and %" PRIu32
				 " saved different kinds of checkpoint",
				 first, rank);
	if (layout->blob_count >= UINT32_MAX - stored->source.blob_count)
		return error_set(err, -E2BIG, "the parts hold more than %u tensors", UINT32_MAX);

	part->first_blob = stored->source.blob_count;
	stored->source.blob_count += layout->blob_count;
	if (part->first_blob)
		node_renumber(layout->root, part->first_blob);
	for (uint32_t f = 0; f < layout->file_count; f++)
		for (uint32_t e = 0; e < layout->files[f].extent_count; e++)
			layout->files[f].extents[e].blob += part->first_blob;
	return 0;
}

static int tree_join(struct stored *stored, struct error *err)
{
	struct source *source = &stored->source;
	struct arena *arena = &stored->arena;
	struct node **roots = arena_array(arena, stored->parts->count, sizeof(struct node *));
	if (!roots)
		return error_memory(err);
	for (uint32_t rank = 0; rank < stored->parts->count; rank++)
		roots[rank] = stored->by_rank[rank].layout.root;

	stored->document = (struct document){ .name = "", .format = "ckptd" };
	source->document_count = 1;
	source->documents = &stored->document;
	uint32_t rank = stored->parts->as_rank ? stored->parts->rank : JOIN_ALL;
	return trees_join(roots, stored->parts->count, rank, arena, &stored->document.root, err);
}

static int stored_load(struct stored *stored, struct error *err)
{
	struct source *source = &stored->source;
	struct arena *arena = &stored->arena;
	const char *run = json_string_value(json_object_get(source->info, "run"));
	char name[RUN_NAME_BYTES_MAX + 32];
	snprintf(name, sizeof(name), "%s@%" JSON_INTEGER_FORMAT, run ? run : "",
		 json_integer_value(json_object_get(source->info, "step")));
	source->name = arena_string(arena, name);
	stored->by_rank = arena_array(arena, stored->parts->count, sizeof(struct stored_part));
	if (!source->name || !stored->by_rank)
		return error_memory(err);

	uint32_t first = 0;
	while (first + 1 < stored->parts->count && !parts_include(stored->parts, first))
		first++;
	for (uint32_t rank = first; rank < stored->parts->count; rank++)
		if (part_load(stored, rank, first, err) < 0)
			return error_prefix(err, "cannot open %s", source->name);
	source->kind = stored->by_rank[first].layout.kind;

	source->blobs = stored->by_rank[0].layout.blobs;
	if (stored->parts->count > 1) {
		struct blob *blobs = arena_array(arena, source->blob_count, sizeof(*blobs));
		if (!blobs)
			return error_memory(err);
		for (uint32_t rank = 0; rank < stored->parts->count; rank++) {
			const struct stored_part *part = &stored->by_rank[rank];
			for (uint32_t i = 0; i < part->layout.blob_count; i++)
				blobs[part->first_blob + i] = part->layout.blobs[i];
		}
		source->blobs = blobs;
	}
	if (source->kind == LAYOUT_TREE && tree_join(stored, err) < 0)
		return error_prefix(err, "cannot open %s", source->name);
	return 0;
}

int source_open_parts(struct parts *parts, struct source **source, struct error *err)
{
	struct stored *stored = calloc(1, sizeof(*stored));
	if (!stored) {
		parts->ops->close(parts);
		return error_memory(err);
	}
	stored->source.ops = &stored_ops;
	stored->source.info = json_incref(parts->info);
	stored->parts = parts;

	const struct extra *extra;
	int rc = stored_load(stored, err);
	if (rc == 0 && stored->source.kind != LAYOUT_TREE && (rc = extra_load(&extra, err)) == 0)
		return extra->source_open_stored_files(stored, source, err);
	if (rc < 0)
		source_close(&stored->source);
	else
		*source = &stored->source;
	return rc;
}
