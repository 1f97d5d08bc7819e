/* A source of files, on disk or in a store. Runs the parsers of client/formats over the files to
 * find their trees, and reads each tensor's blob from where the parser found it. */
#include "client/files/read_ahead.h"
#include "client/files/source_backend.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

static struct source_backend *backend_of(const struct source *source)
{
	return (struct source_backend *)source;
}

static void files_close(struct source *source)
{
	struct source_backend *backend = backend_of(source);
	storage_reader_free(backend->storages);
	reading_free(&backend->reading);
	backend->ops->close(source);
	arena_free(&backend->arena);
	free(backend);
}

static int file_set_read(void *context, uint32_t file, uint64_t offset, void *out, size_t size,
			 struct error *err)
{
	return source_read_file(context, file, offset, out, size, err);
}

int source_parse(struct source *source, struct error *err)
{
	struct stored *stored =
		source->kind == LAYOUT_TREE ? (struct stored *)source : backend_of(source)->stored;
	if (stored && read_ahead_start(stored, err) < 0)
		return error_code(err);
	if (source->kind == LAYOUT_TREE || backend_of(source)->parsed)
		return 0;

	struct source_backend *backend = backend_of(source);
	struct reading *reading = &backend->reading;
	backend->files = (struct file_set){
		.is_folder = source->kind == LAYOUT_FOLDER,
		.count = source->file_count,
		.files = source->files,
		.read = file_set_read,
		.context = source,
	};
	int rc = formats_read(&backend->files, reading, err);
	if (rc == 0) {
		backend->storages = storage_reader_new(&backend->files, reading);
		rc = backend->storages ? 0 : error_memory(err);
	}
	if (rc < 0) {
		reading_free(reading);
		*reading = (struct reading){ 0 };
		return rc;
	}
	source->document_count = reading->document_count;
	source->documents = reading->documents;
	source->blob_count = reading->blob_count;
	source->blobs = reading->blobs;
	source->problem_count = reading->problem_count;
	source->problems = reading->problems;
	source->checksum_count = reading->checksum_count;
	source->checksums = reading->checksums;
	source->claimed = reading->claimed;
	backend->parsed = true;
	return 0;
}

int source_verify_checksum(struct source *source, const struct checksum *checksum, const char **key,
			   struct error *err)
{
	return checksum_verify(&backend_of(source)->files, &backend_of(source)->reading, checksum,
			       key, err);
}

int problem_error(const struct problem *problem, struct error *err)
{
	int code = strcmp(problem->kind, "unsupported") == 0 ? ERROR_UNSUPPORTED : ERROR_DAMAGED;
	return error_set(err, code, "%s", problem->message);
}

bool problem_loses_data(const struct problem *problem)
{
	return problem->unreadable || strcmp(problem->kind, "unfinished") != 0;
}

int source_check_whole(const struct source *source, struct error *err)
{
	for (uint32_t i = 0; i < source->problem_count; i++)
		if (problem_loses_data(&source->problems[i]))
			return problem_error(&source->problems[i], err);
	return 0;
}

/* A sound file of a format that no reader knows, such as a scaler beside a model, is no part of
 * any tree, and must not keep the others from being loaded. */
static int check_trees_whole(const struct source *source, struct error *err)
{
	for (uint32_t i = 0; i < source->problem_count; i++) {
		const struct problem *problem = &source->problems[i];
		bool is_foreign = problem->unreadable && strcmp(problem->kind, "unsupported") == 0;
		if (problem_loses_data(problem) && !is_foreign)
			return problem_error(problem, err);
	}
	return 0;
}

static int storage_compare(const void *left, const void *right)
{
	const struct storage *a = left, *b = right;
	if (a->file != b->file)
		return a->file < b->file ? -1 : 1;
	return (a->offset > b->offset) - (a->offset < b->offset);
}

/* For bsearch among sorted storages: 0 for one that starts inside the range. */
static int range_compare(const void *range, const void *storage)
{
	const struct storage *a = range, *b = storage;
	bool inside = a->file == b->file && b->offset - a->offset < a->stored_bytes;
	return inside ? 0 : storage_compare(a, b);
}

int source_check_crcs(struct source *source, const bool *blobs, struct error *err)
{
	if (source->checksum_count == 0)
		return 0;
	struct storage *wanted = calloc(source->blob_count + 1UL, sizeof(*wanted));
	if (!wanted)
		return error_memory(err);
	size_t count = 0;
	for (uint32_t i = 0; blobs && i < source->blob_count; i++)
		if (blobs[i])
			wanted[count++] = backend_of(source)->reading.storages[i];
	qsort(wanted, count, sizeof(*wanted), storage_compare);

	int rc = 0;
	for (uint32_t i = 0; rc == 0 && i < source->checksum_count; i++) {
		const struct checksum *checksum = &source->checksums[i];
		const char *key;
		if (blobs &&
		    !bsearch(&checksum->storage, wanted, count, sizeof(*wanted), range_compare))
			continue;
		if (source_verify_checksum(source, checksum, &key, err) < 0)
			rc = error_prefix(err, "%s", checksum->file);
	}
	free(wanted);
	return rc;
}

/* Appends a shallow copy, since a node has one parent and the documents stay as they are. */
static bool graft(struct arena *arena, struct node *parent, struct node *key,
		  const struct node *node)
{
	struct node *copy = node_new(arena, node->kind);
	if (!copy || !key)
		return false;
	*copy = *node;
	node_append(parent, key, copy);
	return true;
}

static bool document_graft(struct arena *arena, struct node *all, const struct document *document)
{
	if (!document->set || !node_has_keys(document->root))
		return graft(arena, all, node_new_string(arena, document->name), document->root);

	struct node *set = node_child(all, document->set);
	if (!set || set->kind != NODE_DICT) {
		struct node empty = { .kind = NODE_DICT, .notes = document->root->notes };
		if (!graft(arena, all, node_new_string(arena, document->set), &empty))
			return false;
		set = all->children.last;
	}
	node_foreach(child, document->root)
		if (!graft(arena, set, child->key, child))
			return false;
	return true;
}

static int documents_gather(struct source *source, struct error *err)
{
	struct source_backend *backend = backend_of(source);
	if (source->document_count == 0 && source->problem_count > 0)
		return problem_error(&source->problems[0], err);
	if (source->document_count == 0)
		return error_set(err, ERROR_UNSUPPORTED,
				 "%s holds no checkpoint of a format that ckpt reads",
				 source->name);

	struct node *all = node_new(&backend->arena, NODE_DICT);
	if (!all)
		return error_memory(err);
	for (uint32_t i = 0; i < source->document_count; i++)
		if (!document_graft(&backend->arena, all, &source->documents[i]))
			return error_memory(err);
	backend->root = all->child_count == 1 ? all->children.first : all;
	backend->root->key = NULL;
	return 0;
}

static int files_root(struct source *source, struct node **root, struct error *err)
{
	struct source_backend *backend = backend_of(source);
	int rc = source_parse(source, err);
	if (rc == 0 && source->document_count == 1)
		backend->root = source->documents[0].root;
	else if (rc == 0 && !backend->root)
		rc = documents_gather(source, err);
	if (rc == 0)
		*root = backend->root;
	return rc;
}

static int file_range_check(const struct source *source, uint32_t file, uint64_t offset,
			    uint64_t size, struct error *err)
{
	if (file < source->file_count && range_fits(offset, size, source->files[file].size_bytes))
		return 0;
	return error_set(err, ERROR_INVALID, "%s: a read leaves file %" PRIu32, source->name, file);
}

int source_read_file(struct source *source, uint32_t file, uint64_t offset, void *out, size_t size,
		     struct error *err)
{
	int rc = file_range_check(source, file, offset, size, err);
	if (rc < 0 || size == 0)
		return rc;
	return backend_of(source)->ops->read_file(source, file, offset, out, size, err);
}

int source_read_files(struct source *source, const struct file_read *reads, size_t count,
		      struct error *err)
{
	for (size_t i = 0; i < count; i++) {
		int rc = file_range_check(source, reads[i].file, reads[i].offset,
					  reads[i].size_bytes, err);
		if (rc < 0)
			return rc;
	}
	return count ? backend_of(source)->ops->read_files(source, reads, count, err) : 0;
}

uint64_t source_blob_offset(const struct source *source, uint32_t blob)
{
	return backend_of(source)->reading.storages[blob].offset;
}

/* Whether a storage's elements lie in the source's own files, and not in a compressed member. */
static bool is_raw(const struct source *source, const struct storage *storage)
{
	return storage->encoding == STORAGE_RAW && storage->file < source->file_count;
}

/* Reads ranges of blobs. Uncompressed blobs are read from the files in one batch, and the others
 * are decoded here, in rising order. */
static int storages_read(struct source *source, const struct blob_read *reads, size_t count,
			 struct error *err)
{
	struct source_backend *backend = backend_of(source);
	struct file_read *raw = calloc(count, sizeof(*raw));
	if (!raw)
		return error_memory(err);

	int rc = 0;
	size_t raw_count = 0;
	for (const struct blob_read *read = reads; rc == 0 && read < reads + count; read++) {
		const struct storage *storage = &backend->reading.storages[read->blob];
		uint64_t offset = storage->offset + storage->skip_bytes + read->offset;
		if (is_raw(source, storage))
			raw[raw_count++] = (struct file_read){ storage->file, offset,
							       read->size_bytes, read->out };
		else
			rc = storage_read(backend->storages, read->blob, read->offset, read->out,
					  read->size_bytes, err);
	}
	if (rc == 0)
		rc = source_read_files(source, raw, raw_count, err);
	free(raw);
	return rc;
}

/* The blob in the store that has the same bytes as one of the source's, or NO_BLOB. */
static uint32_t stored_blob(const struct source *source, uint32_t blob)
{
	const struct source_backend *backend = backend_of(source);
	const struct storage *storage = &backend->reading.storages[blob];
	if (!backend->ops->blob_at || !is_raw(source, storage))
		return NO_BLOB;
	return backend->ops->blob_at(source, storage->file, storage->offset + storage->skip_bytes,
				     source->blobs[blob].size_bytes);
}

static uint64_t files_nan_count(const struct source *source, uint32_t blob)
{
	uint32_t stored = stored_blob(source, blob);
	return stored == NO_BLOB ? 0
				 : source_nan_count(&backend_of(source)->stored->source, stored);
}

/* Sets stored->facts, for which it asks each part's daemon or remote once. */
static int stored_facts_load(struct stored *stored, struct error *err)
{
	if (stored->facts)
		return 0;
	struct blob_facts *all =
		arena_array(&stored->arena, stored->source.blob_count, sizeof(*all));
	if (!all)
		return error_memory(err);
	for (uint32_t rank = 0; rank < stored->parts->count; rank++) {
		const struct stored_part *part = &stored->by_rank[rank];
		if (!parts_include(stored->parts, rank))
			continue;
		int rc = stored->parts->ops->usage(stored->parts, rank, all + part->first_blob,
						   part->layout.blob_count, err);
		if (rc < 0)
			return rc;
	}
	for (uint32_t i = 0; i < stored->source.blob_count; i++) {
		all[i].known = true;
		all[i].nan_count = source_nan_count(&stored->source, i);
	}
	stored->facts = all;
	return 0;
}

static int files_facts_load(struct source *source, struct error *err)
{
	struct source_backend *backend = backend_of(source);
	if (backend->facts)
		return 0;
	int rc = source_parse(source, err);
	if (rc == 0 && backend->stored)
		rc = stored_facts_load(backend->stored, err);
	if (rc < 0)
		return rc;

	struct blob_facts *facts = arena_array(&backend->arena, source->blob_count, sizeof(*facts));
	if (!facts)
		return error_memory(err);
	for (uint32_t i = 0; i < source->blob_count; i++) {
		uint32_t blob = stored_blob(source, i);
		if (backend->stored && blob != NO_BLOB)
			facts[i] = backend->stored->facts[blob];
		else
			facts[i].stored_bytes = reading_stored_bytes(&backend->reading, i);
	}
	backend->facts = facts;
	return 0;
}

int source_blob_facts(struct source *source, const struct blob_facts **facts, struct error *err)
{
	struct stored *tree = source->kind == LAYOUT_TREE ? (struct stored *)source : NULL;
	int rc = tree ? stored_facts_load(tree, err) : files_facts_load(source, err);
	if (rc == 0)
		*facts = tree ? tree->facts : backend_of(source)->facts;
	return rc;
}

uint64_t source_bytes_read(const struct source *source)
{
	if (source->kind == LAYOUT_TREE)
		return ((const struct stored *)source)->parts->bytes_read;
	return backend_of(source)->ops->bytes_read(source);
}

static const struct source_ops files_ops = {
	.root = files_root,
	.check_root = check_trees_whole,
	.read_blobs = storages_read,
	.nan_count = files_nan_count,
	.close = files_close,
};

void *source_backend_new(size_t size, const struct backend_ops *ops)
{
	struct source_backend *backend = calloc(1, size);
	if (backend) {
		backend->source.ops = &files_ops;
		backend->ops = ops;
	}
	return backend;
}
