/* A stored checkpoint as a source. The blobs of its parts are numbered on from one part to the
 * next, and its files are read through their recipes. */
#include "client/lib/read/block_cache.h"
#include "client/lib/read/join.h"
#include "client/lib/read/parts.h"
#include "client/lib/read/source_backend.h"
#include "proto/limits.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* A miss costs a round trip and the decoding of whole chunks, so blocks are as large as those. */
#define BLOCK_BYTES MIB

struct part {
	struct layout layout;
	uint32_t first_blob;
};

struct stored {
	struct source_backend backend;
	struct parts *parts;
	struct part *by_rank;
	uint32_t blob_count;
	struct blob *blobs;
	struct buffer nan_counts; /* uint64_t, by blob */
	uint64_t **extent_ends;	  /* by file: where in it each extent ends */
	struct block_cache cache; /* of blobs of plain bytes */
	struct document document;
};

static struct stored *stored_of(const struct source *source)
{
	return (struct stored *)source->backend;
}

static void stored_close(struct source *source)
{
	struct stored *stored = stored_of(source);
	for (uint32_t rank = 0; stored->by_rank && rank < stored->parts->count; rank++)
		layout_free(&stored->by_rank[rank].layout);
	stored->parts->ops->close(stored->parts);
	buffer_free(&stored->nan_counts);
	block_cache_free(&stored->cache);
}

static uint64_t stored_bytes_read(const struct source *source)
{
	return stored_of(source)->parts->bytes_read;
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
		const struct part *part = &stored->by_rank[rank];
		size_t taken = 0;
		for (; read < end && read->blob < part->first_blob + part->layout.blob_count;
		     read++)
			if (read->size_bytes)
				batch[taken++] = (struct stream_read){
					stored->blobs[read->blob].stream_offset + read->offset,
					read->size_bytes, read->out
				};
		if (taken)
			rc = stored->parts->ops->read(stored->parts, rank, batch, taken, err);
	}
	free(batch);
	return rc;
}

/* The first extent that ends past `offset`, which is inside the file. */
static uint32_t extent_at(const struct source *source, uint32_t file, uint64_t offset)
{
	const uint64_t *ends = stored_of(source)->extent_ends[file];
	uint32_t low = 0, high = source->files[file].extent_count;
	while (low < high) {
		uint32_t middle = low + (high - low) / 2;
		if (ends[middle] <= offset)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

/* Appends the reads of blobs that make up a read of a file. */
static void file_read_split(const struct source *source, struct file_read read, struct buffer *out)
{
	const uint64_t *ends = stored_of(source)->extent_ends[read.file];
	uint64_t done = 0;
	for (uint32_t i = extent_at(source, read.file, read.offset); done < read.size_bytes; i++) {
		const struct extent *extent = &source->files[read.file].extents[i];
		uint64_t left = ends[i] - (read.offset + done);
		struct blob_read piece = {
			.blob = extent->blob,
			.offset = extent->offset + extent->size_bytes - left,
			.size_bytes = MIN(left, read.size_bytes - done),
			.out = (uint8_t *)read.out + done,
		};
		buffer_put(out, &piece, sizeof(piece));
		done += piece.size_bytes;
	}
}

/* Reads a list of struct blob_read, and frees it. */
static int list_read(struct source *source, struct buffer *list, struct error *err)
{
	struct blob_read *reads = BUFFER_ITEMS(list, struct blob_read);
	size_t count = BUFFER_COUNT(list, struct blob_read);
	int rc = list->failed ? error_memory(err) : 0;
	if (rc == 0 && count) {
		qsort(reads, count, sizeof(*reads), blob_read_compare);
		rc = stored_read_blobs(source, reads, count, err);
	}
	buffer_free(list);
	return rc;
}

static int stored_read_files(struct source *source, const struct file_read *reads, size_t count,
			     struct error *err)
{
	struct buffer list = { 0 };
	for (size_t i = 0; i < count; i++)
		file_read_split(source, reads[i], &list);
	return list_read(source, &list, err);
}

static int block_load(void *context, uint32_t blob, uint64_t offset, void *out, size_t size,
		      struct error *err)
{
	struct blob_read read = { blob, offset, size, out };
	return stored_read_blobs(context, &read, 1, err);
}

/* The cache holds blocks of the plain blob, not of the file. All of a file's headers are close
 * together there, and reading one does not decode the tensor that follows it. */
static int stored_read_file(struct source *source, uint32_t file, uint64_t offset, void *out,
			    size_t size, struct error *err)
{
	struct stored *stored = stored_of(source);
	struct buffer list = { 0 };
	file_read_split(source, (struct file_read){ file, offset, size, out }, &list);

	int rc = 0;
	struct blob_read *reads = BUFFER_ITEMS(&list, struct blob_read);
	size_t typed = 0;
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&list, struct blob_read); i++) {
		const struct blob *blob = &stored->blobs[reads[i].blob];
		if (*blob->dtype)
			reads[typed++] = reads[i];
		else
			rc = block_cache_read(&stored->cache, reads[i].blob, blob->size_bytes,
					      reads[i].offset, reads[i].out, reads[i].size_bytes,
					      err);
	}
	if (rc < 0) {
		buffer_free(&list);
		return rc;
	}
	list.size = typed * sizeof(*reads);
	return list_read(source, &list, err);
}

static uint64_t stored_nan_count(const struct source *source, uint32_t blob)
{
	return BUFFER_ITEMS(&stored_of(source)->nan_counts, uint64_t)[blob];
}

static int stored_facts(struct source *source, const struct blob_facts **facts, struct error *err)
{
	struct stored *stored = stored_of(source);
	struct blob_facts *all =
		arena_array(&stored->backend.arena, stored->blob_count, sizeof(*all));
	if (!all)
		return error_memory(err);
	for (uint32_t rank = 0; rank < stored->parts->count; rank++) {
		const struct part *part = &stored->by_rank[rank];
		if (!parts_include(stored->parts, rank))
			continue;
		int rc = stored->parts->ops->usage(stored->parts, rank, all + part->first_blob,
						   part->layout.blob_count, err);
		if (rc < 0)
			return rc;
	}
	for (uint32_t i = 0; i < stored->blob_count; i++) {
		all[i].known = true;
		all[i].nan_count = stored_nan_count(source, i);
	}
	*facts = all;
	return 0;
}

static uint32_t stored_blob_at(const struct source *source, uint32_t file, uint64_t offset,
			       uint64_t size)
{
	const struct stored *stored = stored_of(source);
	if (size == 0 || offset >= source->files[file].size_bytes)
		return NO_BLOB;
	uint32_t i = extent_at(source, file, offset);
	const struct extent *extent = &source->files[file].extents[i];
	bool exact = extent->size_bytes == size && stored->extent_ends[file][i] == offset + size &&
		     stored->blobs[extent->blob].size_bytes == size;
	return exact ? extent->blob : NO_BLOB;
}

static const struct source_ops stored_ops = {
	.close = stored_close,
	.bytes_read = stored_bytes_read,
	.read_file = stored_read_file,
	.read_files = stored_read_files,
	.read_blobs = stored_read_blobs,
	.facts = stored_facts,
	.nan_count = stored_nan_count,
	.blob_at = stored_blob_at,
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

static int part_load(struct stored *stored, uint32_t rank, uint32_t first, struct error *err)
{
	struct part *part = &stored->by_rank[rank];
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
	if (layout->blob_count >= NO_BLOB - stored->blob_count)
		return error_set(err, -E2BIG, "the parts hold more than %u tensors", NO_BLOB);

	part->first_blob = stored->blob_count;
	stored->blob_count += layout->blob_count;
	if (part->first_blob)
		node_renumber(layout->root, part->first_blob);
	for (uint32_t f = 0; f < layout->file_count; f++)
		for (uint32_t e = 0; e < layout->files[f].extent_count; e++)
			layout->files[f].extents[e].blob += part->first_blob;
	return 0;
}

static int blobs_join(struct stored *stored, struct error *err)
{
	if (stored->parts->count == 1) {
		stored->blobs = stored->by_rank[0].layout.blobs;
		return 0;
	}
	stored->blobs =
		arena_array(&stored->backend.arena, stored->blob_count, sizeof(struct blob));
	if (!stored->blobs)
		return error_memory(err);
	for (uint32_t rank = 0; rank < stored->parts->count; rank++) {
		const struct part *part = &stored->by_rank[rank];
		for (uint32_t i = 0; i < part->layout.blob_count; i++)
			stored->blobs[part->first_blob + i] = part->layout.blobs[i];
	}
	return 0;
}

static int tree_join(struct stored *stored, struct error *err)
{
	struct source *source = &stored->backend.source;
	struct arena *arena = &stored->backend.arena;
	struct node **roots = arena_array(arena, stored->parts->count, sizeof(struct node *));
	if (!roots)
		return error_memory(err);
	for (uint32_t rank = 0; rank < stored->parts->count; rank++)
		roots[rank] = stored->by_rank[rank].layout.root;

	stored->document = (struct document){ .name = "", .format = "ckptd" };
	source->document_count = 1;
	source->documents = &stored->document;
	source->blob_count = stored->blob_count;
	source->blobs = stored->blobs;
	uint32_t rank = stored->parts->as_rank ? stored->parts->rank : JOIN_ALL;
	return trees_join(roots, stored->parts->count, rank, arena, &stored->document.root, err);
}

/* Blobs are numbered in order of rank, so of one name the lowest rank's contents come first. */
static int file_compare(const void *left, const void *right)
{
	const struct file *a = left, *b = right;
	int order = strcmp(a->name, b->name);
	if (order)
		return order;
	uint32_t a_blob = a->extent_count ? a->extents[0].blob : NO_BLOB;
	uint32_t b_blob = b->extent_count ? b->extents[0].blob : NO_BLOB;
	return (a_blob > b_blob) - (a_blob < b_blob);
}

static uint64_t *extent_ends_new(struct arena *arena, const struct file *file)
{
	uint64_t *ends = arena_array(arena, file->extent_count, sizeof(*ends));
	for (uint32_t i = 0; ends && i < file->extent_count; i++)
		ends[i] = (i ? ends[i - 1] : 0) + file->extents[i].size_bytes;
	return ends;
}

static int files_join(struct stored *stored, struct error *err)
{
	struct source *source = &stored->backend.source;
	struct arena *arena = &stored->backend.arena;
	size_t total = 0;
	for (uint32_t rank = 0; rank < stored->parts->count; rank++)
		total += stored->by_rank[rank].layout.file_count;
	struct file *files = arena_array(arena, total, sizeof(*files));
	stored->extent_ends = arena_array(arena, total, sizeof(uint64_t *));
	if (!files || !stored->extent_ends)
		return error_memory(err);

	size_t at = 0;
	for (uint32_t rank = 0; rank < stored->parts->count; rank++)
		for (uint32_t i = 0; i < stored->by_rank[rank].layout.file_count; i++)
			files[at++] = stored->by_rank[rank].layout.files[i];
	qsort(files, total, sizeof(*files), file_compare);

	uint32_t kept = 0;
	for (size_t i = 0; i < total; i++) {
		if (kept && strcmp(files[kept - 1].name, files[i].name) == 0)
			continue;
		stored->extent_ends[kept] = extent_ends_new(arena, &files[i]);
		if (!stored->extent_ends[kept])
			return error_memory(err);
		files[kept++] = files[i];
	}
	source->files = files;
	source->file_count = kept;
	if (kept > 1)
		source->kind = LAYOUT_FOLDER;
	return 0;
}

static int stored_load(struct stored *stored, struct error *err)
{
	struct source *source = &stored->backend.source;
	struct arena *arena = &stored->backend.arena;
	const char *run = json_string_value(json_object_get(source->info, "run"));
	char name[RUN_NAME_BYTES_MAX + 32];
	snprintf(name, sizeof(name), "%s@%" JSON_INTEGER_FORMAT, run ? run : "",
		 json_integer_value(json_object_get(source->info, "step")));
	source->name = arena_string(arena, name);
	stored->by_rank = arena_array(arena, stored->parts->count, sizeof(struct part));
	if (!source->name || !stored->by_rank)
		return error_memory(err);

	uint32_t first = 0;
	while (first + 1 < stored->parts->count && !parts_include(stored->parts, first))
		first++;
	int rc = 0;
	for (uint32_t rank = first; rc == 0 && rank < stored->parts->count; rank++)
		rc = part_load(stored, rank, first, err);
	if (rc == 0)
		rc = blobs_join(stored, err);
	source->kind = stored->by_rank[first].layout.kind;
	if (rc == 0)
		rc = source->kind == LAYOUT_TREE ? tree_join(stored, err) : files_join(stored, err);
	return rc < 0 ? error_prefix(err, "cannot open %s", source->name) : 0;
}

int source_open_parts(struct parts *parts, struct source **source, struct error *err)
{
	struct stored *stored = source_backend_new(sizeof(*stored), &stored_ops);
	if (!stored) {
		parts->ops->close(parts);
		return error_memory(err);
	}
	struct source *made = &stored->backend.source;
	made->info = json_incref(parts->info);
	stored->parts = parts;
	stored->cache = (struct block_cache){
		.block_bytes = BLOCK_BYTES,
		.load = block_load,
		.context = made,
	};
	int rc = stored_load(stored, err);
	if (rc < 0)
		source_close(made);
	else
		*source = made;
	return rc;
}

int source_open_stored(ckpt_client *client, const struct source_ref *ref, struct deadline deadline,
		       struct source **source, struct error *err)
{
	struct parts *parts;
	int rc = ref->remote || ref->remote_only
			 ? parts_open_remote(client, ref, deadline, &parts, err)
			 : parts_open_daemon(client, ref, deadline, &parts, err);
	if (rc == 0)
		rc = source_open_parts(parts, source, err);
	if (rc == 0)
		(*source)->copy_threads = client_options(client)->copy_threads;
	return rc;
}
