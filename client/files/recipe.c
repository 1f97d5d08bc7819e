/* Makes the layout of a put, and the map from its stream back to the files. */
#include "client/files/recipe.h"

#include "proto/limits.h"

#include <stdlib.h>
#include <sys/param.h>

/* Where in a file the bytes of a tensor lie. */
struct cut {
	uint32_t file;
	uint64_t offset;
	const struct blob *blob;
};

/* Orders cuts by file and offset. Of cuts that start together, the longest comes first. */
static int cut_compare(const void *left, const void *right)
{
	const struct cut *a = left, *b = right;
	if (a->file != b->file)
		return a->file < b->file ? -1 : 1;
	if (a->offset != b->offset)
		return a->offset < b->offset ? -1 : 1;
	if (a->blob->size_bytes != b->blob->size_bytes)
		return a->blob->size_bytes > b->blob->size_bytes ? -1 : 1;
	return (a->blob > b->blob) - (a->blob < b->blob);
}

/* Fills `cuts` with the tensors that get blobs of their own: sorted, inside their files, and
 * without overlap. Any other tensor stays among the plain bytes. Gives their number. */
static size_t cuts_choose(const struct file_set *files, const struct reading *reading,
			  struct cut *cuts)
{
	size_t count = 0;
	for (uint32_t i = 0; i < reading->blob_count; i++) {
		const struct storage *storage = &reading->storages[i];
		if (storage->encoding == STORAGE_RAW && reading->blobs[i].size_bytes)
			cuts[count++] =
				(struct cut){ storage->file, storage->offset + storage->skip_bytes,
					      &reading->blobs[i] };
	}
	qsort(cuts, count, sizeof(*cuts), cut_compare);

	size_t kept = 0;
	for (size_t i = 0; i < count && kept + files->count < BLOBS_MAX; i++) {
		const struct cut *last = kept ? &cuts[kept - 1] : NULL;
		uint64_t file_bytes = files->files[cuts[i].file].size_bytes;
		bool overlaps = last && last->file == cuts[i].file &&
				cuts[i].offset < last->offset + last->blob->size_bytes;
		if (!overlaps && cuts[i].offset <= file_bytes &&
		    cuts[i].blob->size_bytes <= file_bytes - cuts[i].offset)
			cuts[kept++] = cuts[i];
	}
	return kept;
}

static void segment_add(struct recipes *recipes, uint32_t file, uint64_t offset, uint64_t size)
{
	size_t count = BUFFER_COUNT(&recipes->segments, struct segment);
	struct segment *last =
		count ? &BUFFER_ITEMS(&recipes->segments, struct segment)[count - 1] : NULL;
	if (last && last->file == file && last->file_offset + last->size_bytes == offset) {
		last->size_bytes += size;
		return;
	}
	struct segment segment = { file, offset, last ? last->stream_offset + last->size_bytes : 0,
				   size };
	buffer_put(&recipes->segments, &segment, sizeof(segment));
}

static int file_cut(struct recipes *recipes, uint32_t index, const struct cut *cuts, size_t count,
		    struct error *err)
{
	struct layout *layout = &recipes->layout;
	struct file *file = &layout->files[index];
	file->extent_count = 0;
	file->extents = arena_array(&layout->arena, 2 * count + 1, sizeof(*file->extents));
	if (!file->extents)
		return error_memory(err);
	uint32_t typed = layout->blob_count;
	for (const struct cut *cut = cuts; cut < cuts + count; cut++) {
		struct blob blob = *cut->blob;
		blob.dtype = arena_string(&layout->arena, blob.dtype);
		blob.key = arena_string(&layout->arena, blob.key);
		if (!blob.dtype || !blob.key)
			return error_memory(err);
		layout->blobs[layout->blob_count++] = blob;
		segment_add(recipes, cut->file, cut->offset, blob.size_bytes);
	}

	struct blob plain = { .dtype = "", .element_size = 1, .key = "" };
	uint64_t at = 0;
	for (size_t i = 0; i <= count; i++) {
		uint64_t gap = (i < count ? cuts[i].offset : file->size_bytes) - at;
		if (gap) {
			file->extents[file->extent_count++] =
				(struct extent){ layout->blob_count, plain.size_bytes, gap };
			segment_add(recipes, index, at, gap);
			plain.size_bytes += gap;
		}
		if (i < count) {
			uint64_t size = cuts[i].blob->size_bytes;
			file->extents[file->extent_count++] = (struct extent){ typed++, 0, size };
			at += gap + size;
		}
	}
	if (plain.size_bytes)
		layout->blobs[layout->blob_count++] = plain;
	return 0;
}

int recipes_make(const struct file_set *files, const struct reading *reading,
		 struct recipes *recipes, struct error *err)
{
	struct cut *cuts = calloc(reading->blob_count + 1UL, sizeof(*cuts));
	if (!cuts)
		return error_memory(err);
	size_t cut_count = cuts_choose(files, reading, cuts);

	struct layout *layout = &recipes->layout;
	layout->kind = files->is_folder ? LAYOUT_FOLDER : LAYOUT_FILE;
	layout->file_count = files->count;
	layout->files = arena_array(&layout->arena, files->count, sizeof(*layout->files));
	layout->blobs = arena_array(&layout->arena, cut_count + files->count, sizeof(struct blob));
	int rc = layout->files && layout->blobs ? 0 : error_memory(err);

	size_t end = 0;
	for (uint32_t i = 0; rc == 0 && i < files->count; i++) {
		size_t first = end;
		while (end < cut_count && cuts[end].file == i)
			end++;
		layout->files[i] = files->files[i];
		rc = file_cut(recipes, i, cuts + first, end - first, err);
	}
	free(cuts);
	if (rc == 0 && recipes->segments.failed)
		rc = error_memory(err);
	return rc < 0 ? rc : layout_place(layout, err);
}

void recipes_free(struct recipes *recipes)
{
	layout_free(&recipes->layout);
	buffer_free(&recipes->segments);
}

static int segment_compare(const void *key, const void *item)
{
	uint64_t offset = *(const uint64_t *)key;
	const struct segment *segment = item;
	if (offset < segment->stream_offset)
		return -1;
	return offset - segment->stream_offset >= segment->size_bytes;
}

int recipes_read(const struct recipes *recipes, const struct file_set *files, uint64_t offset,
		 uint8_t *out, uint64_t size, struct error *err)
{
	if (size == 0)
		return 0;
	const struct segment *segment = bsearch(&offset, recipes->segments.data,
						BUFFER_COUNT(&recipes->segments, struct segment),
						sizeof(*segment), segment_compare);
	for (uint64_t done = 0; done < size; segment++) {
		uint64_t within = offset + done - segment->stream_offset;
		uint64_t taken = MIN(size - done, segment->size_bytes - within);
		int rc = files->read(files->context, segment->file, segment->file_offset + within,
				     out + done, taken, err);
		if (rc < 0)
			return rc;
		done += taken;
	}
	return 0;
}
