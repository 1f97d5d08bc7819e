/* Files in a store as a source. A stored file is a list of extents, each a range of a blob, so a
 * read of a file becomes reads of blobs. */
#include "client/files/source_backend.h"
#include "client/formats/block_cache.h"
#include "proto/limits.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* A miss costs a round trip and the decoding of whole chunks, so blocks are as large as those. */
#define BLOCK_BYTES MIB

struct stored_files {
	struct source_backend backend;
	struct source *blobs;	  /* that of backend.stored */
	uint64_t **extent_ends;	  /* by file: where in it each extent ends */
	struct block_cache cache; /* of blobs of plain bytes */
};

static struct stored_files *stored_of(const struct source *source)
{
	return (struct stored_files *)source;
}

static void stored_close(struct source *source)
{
	block_cache_free(&stored_of(source)->cache);
	source_close(stored_of(source)->blobs);
}

static uint64_t stored_bytes_read(const struct source *source)
{
	return stored_of(source)->backend.stored->parts->bytes_read;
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
	if (rc == 0)
		rc = source_read_blobs(stored_of(source)->blobs, reads, count, err);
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
	return source_read_blobs(context, &read, 1, err);
}

/* The cache holds blocks of the plain blob, not of the file. All of a file's headers are close
 * together there, and reading one does not decode the tensor that follows it. */
static int stored_read_file(struct source *source, uint32_t file, uint64_t offset, void *out,
			    size_t size, struct error *err)
{
	struct stored_files *stored = stored_of(source);
	struct buffer list = { 0 };
	file_read_split(source, (struct file_read){ file, offset, size, out }, &list);

	int rc = 0;
	struct blob_read *reads = BUFFER_ITEMS(&list, struct blob_read);
	size_t typed = 0;
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&list, struct blob_read); i++) {
		const struct blob *blob = &stored->blobs->blobs[reads[i].blob];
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

static uint32_t stored_blob_at(const struct source *source, uint32_t file, uint64_t offset,
			       uint64_t size)
{
	const struct stored_files *stored = stored_of(source);
	if (size == 0 || offset >= source->files[file].size_bytes)
		return NO_BLOB;
	uint32_t i = extent_at(source, file, offset);
	const struct extent *extent = &source->files[file].extents[i];
	bool exact = extent->size_bytes == size && stored->extent_ends[file][i] == offset + size &&
		     stored->blobs->blobs[extent->blob].size_bytes == size;
	return exact ? extent->blob : NO_BLOB;
}

static const struct backend_ops stored_ops = {
	.close = stored_close,
	.bytes_read = stored_bytes_read,
	.read_file = stored_read_file,
	.read_files = stored_read_files,
	.blob_at = stored_blob_at,
};

/* Orders files by name. Blobs are numbered in order of rank, so where several ranks saved a
 * name, the lowest rank's file comes first. */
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

static int files_join(struct stored_files *joined, struct error *err)
{
	struct source *source = &joined->backend.source;
	struct arena *arena = &joined->backend.arena;
	const struct stored *stored = joined->backend.stored;
	size_t total = 0;
	for (uint32_t rank = 0; rank < stored->parts->count; rank++)
		total += stored->by_rank[rank].layout.file_count;
	struct file *files = arena_array(arena, total, sizeof(*files));
	joined->extent_ends = arena_array(arena, total, sizeof(uint64_t *));
	if (!files || !joined->extent_ends)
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
		joined->extent_ends[kept] = extent_ends_new(arena, &files[i]);
		if (!joined->extent_ends[kept])
			return error_memory(err);
		files[kept++] = files[i];
	}
	source->files = files;
	source->file_count = kept;
	if (kept > 1)
		source->kind = LAYOUT_FOLDER;
	return 0;
}

int source_open_stored_files(struct stored *stored, struct source **source, struct error *err)
{
	struct stored_files *files = source_backend_new(sizeof(*files), &stored_ops);
	if (!files) {
		source_close(&stored->source);
		return error_memory(err);
	}
	struct source *made = &files->backend.source;
	made->name = stored->source.name;
	made->info = stored->source.info;
	made->kind = stored->source.kind;
	files->backend.stored = stored;
	files->blobs = &stored->source;
	files->cache = (struct block_cache){
		.block_bytes = BLOCK_BYTES,
		.load = block_load,
		.context = files->blobs,
	};
	int rc = files_join(files, err);
	if (rc < 0)
		source_close(made);
	else
		*source = made;
	return rc;
}
