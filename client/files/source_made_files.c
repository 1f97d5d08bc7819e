/* The files that a tree stands for (saved_folder.h) as a source. They are made as they are read. */
#include "client/files/saved_folder.h"
#include "client/files/selection.h"
#include "client/files/source_backend.h"

#include <stdlib.h>
#include <string.h>

struct made_files {
	struct source_backend backend;
	struct source *tree;
	struct saved_folder folder;
	uint64_t *starts; /* by file: where it lies in folder.bytes */
};

static struct made_files *made_of(const struct source *source)
{
	return (struct made_files *)source;
}

static void made_close(struct source *source)
{
	saved_folder_close(&made_of(source)->folder);
	source_close(made_of(source)->tree);
}

static uint64_t made_bytes_read(const struct source *source)
{
	return source_bytes_read(made_of(source)->tree);
}

static int made_read_file(struct source *source, uint32_t file, uint64_t offset, void *out,
			  size_t size, struct error *err)
{
	struct made_files *made = made_of(source);
	return segments_read(&made->folder.bytes, made->starts[file] + offset, out, size, err);
}

static int made_read_files(struct source *source, const struct file_read *reads, size_t count,
			   struct error *err)
{
	int rc = 0;
	for (const struct file_read *read = reads; rc == 0 && read < reads + count; read++)
		rc = made_read_file(source, read->file, read->offset, read->out, read->size_bytes,
				    err);
	return rc;
}

static const struct backend_ops made_ops = {
	.close = made_close,
	.bytes_read = made_bytes_read,
	.read_file = made_read_file,
	.read_files = made_read_files,
};

static int name_compare(const void *left, const void *right)
{
	const struct file *a = left, *b = right;
	return strcmp(a->name, b->name);
}

int source_open_made_files(struct source *tree, struct source **files, struct error *err)
{
	if (tree->kind != LAYOUT_TREE)
		return 0;
	struct node *root;
	if (source_root(tree, &root, err) < 0)
		return error_code(err);
	struct made_files *made = source_backend_new(sizeof(*made), &made_ops);
	if (!made)
		return error_memory(err);
	struct source *source = &made->backend.source;
	int rc = saved_folder_open(&made->folder, tree, &(struct selection){ 0 }, err);
	const struct file *listed = BUFFER_ITEMS(&made->folder.files, struct file);
	size_t count = BUFFER_COUNT(&made->folder.files, struct file);
	struct file *sorted = arena_array(&made->backend.arena, count + 1, sizeof(*sorted));
	made->starts = arena_array(&made->backend.arena, count + 1, sizeof(*made->starts));
	if (rc <= 0 || !sorted || !made->starts) {
		source_close(source);
		return rc <= 0 ? rc : error_memory(err);
	}

	for (size_t i = 0; i < count; i++)
		sorted[i] = listed[i];
	qsort(sorted, count, sizeof(*sorted), name_compare);
	uint64_t start = 0;
	for (size_t i = 0; i < count; start += listed[i++].size_bytes) {
		const struct file *file =
			bsearch(&listed[i], sorted, count, sizeof(*sorted), name_compare);
		made->starts[file - sorted] = start;
	}
	made->tree = tree;
	source->name = tree->name;
	source->info = tree->info;
	source->kind = saved_folder_is_folder(root) ? LAYOUT_FOLDER : LAYOUT_FILE;
	source->files = sorted;
	source->file_count = (uint32_t)count;
	*files = source;
	return 1;
}
