/* Decides which files a get writes, and supplies their bytes to the target. */
#include "client/files/get.h"

#include "client/files/saved_folder.h"
#include "client/files/source_files.h"
#include "client/files/target.h"
#include "client/files/tree_json.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

struct get {
	struct source *source;
	struct selection selection;
	struct target_plan target;
	struct get_result result;
};

/* ---- Files, as they were put ---- */

struct file_cursor {
	struct source *source;
	const bool *chosen;
	uint32_t file;
	uint64_t offset;
};

static int files_fill(void *context, uint8_t *out, size_t capacity, size_t *size, struct error *err)
{
	struct file_cursor *cursor = context;
	struct source *source = cursor->source;
	struct buffer reads = { 0 };
	size_t used = 0;
	while (used < capacity && cursor->file < source->file_count) {
		uint64_t file_bytes =
			cursor->chosen[cursor->file] ? source->files[cursor->file].size_bytes : 0;
		struct file_read read = { cursor->file, cursor->offset,
					  MIN(file_bytes - cursor->offset, capacity - used),
					  out + used };
		if (read.size_bytes)
			buffer_put(&reads, &read, sizeof(read));
		used += read.size_bytes;
		cursor->offset += read.size_bytes;
		if (cursor->offset == file_bytes) {
			cursor->file++;
			cursor->offset = 0;
		}
	}
	*size = used;
	int rc = reads.failed ? error_memory(err)
			      : source_read_files(source, BUFFER_ITEMS(&reads, struct file_read),
						  BUFFER_COUNT(&reads, struct file_read), err);
	buffer_free(&reads);
	return rc;
}

static int parent_compare(const void *child, const void *item)
{
	size_t size = (size_t)(strrchr(child, '/') - (const char *)child);
	const char *name = ((const struct file *)item)->name;
	int order = strncmp(child, name, size);
	return order ? order : -(name[size] != '\0');
}

/* Marks the selected files, and the folders that lead to them. A folder sorts before its
 * contents. */
static void files_choose(struct get *get, bool *chosen)
{
	const struct source *source = get->source;
	for (uint32_t i = source->file_count; i-- > 0;) {
		const char *name = source->files[i].name;
		chosen[i] |= selection_has(&get->selection, name, '/');
		if (!chosen[i] || !strchr(name, '/'))
			continue;
		const struct file *parent =
			bsearch(name, source->files, i, sizeof(*parent), parent_compare);
		if (parent)
			chosen[parent - source->files] = true;
	}
}

static int files_write(struct get *get, struct error *err)
{
	struct source *source = get->source;
	bool *chosen = calloc(source->file_count + 1UL, sizeof(*chosen));
	struct file *files = calloc(source->file_count + 1UL, sizeof(*files));
	int rc = chosen && files ? 0 : error_memory(err);
	if (rc == 0) {
		files_choose(get, chosen);
		rc = selection_check(&get->selection, "file", source->name, err);
	}

	struct file_cursor cursor = { .source = source, .chosen = chosen };
	struct target_plan target = get->target;
	for (uint32_t i = 0; rc == 0 && i < source->file_count; i++) {
		if (!chosen[i])
			continue;
		files[target.file_count++] = source->files[i];
		get->result.file_count += source->files[i].kind != FILE_FOLDER;
		get->result.size_bytes += source->files[i].size_bytes;
	}
	target.files = files;
	target.keep_modes = true;
	target.fill = files_fill;
	target.context = &cursor;
	if (rc == 0)
		rc = target_write(&target, err);
	free(chosen);
	free(files);
	return rc;
}

/* ---- Trees, as safetensors ---- */

/* The bytes of an export: first all the text (tree.json and the safetensors header), then the
 * tensors. */
struct export_cursor {
	struct source *source;
	struct cursor text;
	struct tensor_cursor tensors;
};

static int export_fill(void *context, uint8_t *out, size_t capacity, size_t *size,
		       struct error *err)
{
	struct export_cursor *cursor = context;
	if (cursor->text.left == 0)
		return tensor_cursor_read(cursor->source, &cursor->tensors, out, capacity, size,
					  err);
	*size = MIN(capacity, cursor->text.left);
	cursor_copy(&cursor->text, out, *size);
	return 0;
}

static int export_write(struct get *get, const struct export_plan *plan, struct error *err)
{
	struct buffer text = { 0 };
	int rc = tree_json_write(get->source, plan, &text, err);
	struct file files[] = {
		{ .name = TREE_JSON_NAME, .size_bytes = text.size },
		{ .name = TREE_TENSORS_NAME, .size_bytes = plan->header.size + plan->data_bytes },
	};
	buffer_put(&text, plan->header.data, plan->header.size);
	if (rc == 0 && text.failed)
		rc = error_memory(err);

	struct export_cursor cursor = {
		.source = get->source,
		.text = cursor_over(text.data, text.size),
		.tensors = { .reads = plan->reads, .count = plan->count },
	};
	struct target_plan target = get->target;
	target.files = files;
	target.file_count = sizeof(files) / sizeof(*files);
	target.fill = export_fill;
	target.context = &cursor;
	if (rc == 0)
		rc = target_write(&target, err);
	get->result = (struct get_result){
		.file_count = target.file_count,
		.tensor_count = plan->count,
		.size_bytes = text.size + plan->data_bytes,
		.renamed_count = plan->renamed_count,
		.untyped_count = export_untyped_count(plan),
	};
	buffer_free(&text);
	return rc;
}

static int tensors_write(struct get *get, struct error *err)
{
	struct export_plan plan = { 0 };
	int rc = export_plan_make(get->source, &get->selection, &plan, err);
	if (rc == 0)
		rc = export_write(get, &plan, err);
	export_plan_free(&plan);
	return rc;
}

/* Writes a tree as the files that it stands for, if any, or else as safetensors and JSON. */
static int tree_write(struct get *get, struct error *err)
{
	struct saved_folder folder = { 0 };
	int rc = saved_folder_open(&folder, get->source, &get->selection, err);
	if (rc == 0)
		rc = tensors_write(get, err);
	else if (rc > 0 &&
		 (rc = selection_check(&get->selection, "file", get->source->name, err)) == 0) {
		struct target_plan target = get->target;
		target.files = BUFFER_ITEMS(&folder.files, struct file);
		target.file_count = BUFFER_COUNT(&folder.files, struct file);
		target.fill = segments_fill;
		target.context = &folder.bytes;
		for (size_t i = 0; i < target.file_count; i++) {
			get->result.file_count += target.files[i].kind != FILE_FOLDER;
			get->result.size_bytes += target.files[i].size_bytes;
		}
		rc = target_write(&target, err);
	}
	saved_folder_close(&folder);
	return rc;
}

int get_folder(struct source *source, const char *folder, const struct ckpt_get_options *given,
	       struct progress progress, struct get_result *result, struct error *err)
{
	struct ckpt_get_options options;
	int rc = api_options(given, &options, sizeof(options), err);
	if (rc < 0)
		return rc;
	struct get get = {
		.source = source,
		.target = { .folder = folder,
			    .overwrite = options.overwrite,
			    .progress = progress },
	};
	rc = selection_open(&get.selection, &options, err);
	if (rc == 0 && source->kind == LAYOUT_TREE)
		rc = tree_write(&get, err);
	else if (rc == 0)
		rc = files_write(&get, err);
	selection_close(&get.selection);
	if (rc == 0 && result)
		*result = get.result;
	return rc;
}
