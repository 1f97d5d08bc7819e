#include "client/files/contents.h"

#include "client/files/source_files.h"
#include "client/files/tree_json.h"

#include <stdlib.h>
#include <string.h>

/* Describes a tree that stands for no framework's files as JSON and safetensors. */
static int export_describe(struct contents *contents, struct error *err)
{
	struct export_plan *plan = &contents->plan;
	struct buffer *json = &contents->tree_json;
	int rc = export_plan_make(contents->source, &(struct selection){ 0 }, plan, err);
	if (rc < 0 || (rc = tree_json_write(contents->source, plan, json, err)) < 0)
		return rc;

	struct saved_folder *made = &contents->made;
	saved_folder_close(made);
	*made = (struct saved_folder){ .bytes.source = contents->source };
	struct file files[] = {
		{ .name = TREE_JSON_NAME, .size_bytes = json->size },
		{ .name = TREE_TENSORS_NAME, .size_bytes = plan->header.size + plan->data_bytes },
	};
	buffer_put(&made->files, files, sizeof(files));
	segments_add(&made->bytes, (struct segment){ json->size, .text = json->data });
	segments_add(&made->bytes,
		     (struct segment){ plan->header.size, .text = plan->header.data });
	for (size_t i = 0; i < plan->count; i++) {
		const struct tensor *tensor = plan->reads[i].tensor;
		segments_add(&made->bytes,
			     (struct segment){ tensor_bytes(tensor), .tensor = tensor });
	}
	bool is_whole = !made->files.failed && !made->bytes.list.failed &&
			made->bytes.size_bytes == files[0].size_bytes + files[1].size_bytes;
	return is_whole ? 0 : error_memory(err);
}

static int name_compare(const void *left, const void *right)
{
	const struct contents_file *a = left, *b = right;
	return strcmp(a->file.name, b->file.name);
}

int contents_open(struct contents *contents, struct source *source, struct error *err)
{
	contents->source = source;
	bool is_tree = source->kind == LAYOUT_TREE;
	const struct file *files = source->files;
	uint32_t count = source->file_count;
	if (is_tree) {
		int rc = saved_folder_open(&contents->made, source, &(struct selection){ 0 }, err);
		if (rc < 0 || (rc == 0 && (rc = export_describe(contents, err)) < 0))
			return rc;
		files = BUFFER_ITEMS(&contents->made.files, struct file);
		count = (uint32_t)BUFFER_COUNT(&contents->made.files, struct file);
	}

	contents->files = calloc(count + 1UL, sizeof(*contents->files));
	if (!contents->files)
		return error_memory(err);
	uint64_t start = 0;
	for (uint32_t i = 0; i < count; start += files[i++].size_bytes) {
		contents->files[i] = (struct contents_file){ files[i], is_tree ? start : i };
		if (is_tree)
			contents->files[i].file.mode = files[i].kind == FILE_FOLDER ? 0755 : 0644;
	}
	qsort(contents->files, count, sizeof(*contents->files), name_compare);
	contents->count = count;
	return 0;
}

void contents_close(struct contents *contents)
{
	free(contents->files);
	saved_folder_close(&contents->made);
	export_plan_free(&contents->plan);
	buffer_free(&contents->tree_json);
}

uint32_t contents_seek(const struct contents *contents, const char *name)
{
	uint32_t low = 0, high = contents->count;
	while (low < high) {
		uint32_t middle = low + (high - low) / 2;
		if (strcmp(contents->files[middle].file.name, name) < 0)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

int contents_read(struct contents *contents, uint32_t file, uint64_t offset, uint8_t *out,
		  size_t size, struct error *err)
{
	uint64_t place = contents->files[file].place;
	if (contents->source->kind == LAYOUT_TREE)
		return segments_read(&contents->made.bytes, place + offset, out, size, err);
	struct file_read read = { (uint32_t)place, offset, size, out };
	return source_read_files(contents->source, &read, 1, err);
}
