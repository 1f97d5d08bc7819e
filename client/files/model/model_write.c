/* Streams the files of a model into a folder. */
#include "client/files/draft.h"
#include "client/files/model/blend.h"
#include "client/files/model/model.h"
#include "client/files/target.h"

#include <dirent.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Whether a file holds weights of an earlier export, and the new one does not replace it. A loader
 * would take an old model.safetensors in preference to new shards. */
static bool is_stale(const struct model *model, const char *name)
{
	static const char *const endings[] = { ".safetensors", ".safetensors.index.json",
					       "-[0-9]*-of-[0-9]*.safetensors" };
	size_t size = strlen(model->stem);
	bool holds_weights = false;
	for (size_t i = 0; i < sizeof(endings) / sizeof(*endings); i++)
		holds_weights |= strncmp(name, model->stem, size) == 0 &&
				 fnmatch(endings[i], name + size, 0) == 0;
	model_file_foreach(file, model)
		if (!holds_weights || strcmp(file->name, name) == 0)
			return false;
	return true;
}

/* Removes the stale files, or else fails if there is one. */
static int stale_visit(const struct model *model, const char *path, bool removes, struct error *err)
{
	DIR *listing = model->stem ? opendir(path) : NULL;
	if (!listing)
		return 0;
	struct folder folder;
	int rc = folder_open(&folder, path, err);
	for (const struct dirent *entry; rc == 0 && (entry = readdir(listing));) {
		if (!is_stale(model, entry->d_name))
			continue;
		if (!removes)
			rc = draft_collision(&folder, entry->d_name, err);
		else if (unlinkat(dirfd(listing), entry->d_name, 0) < 0)
			rc = error_errno(err, -errno, "cannot remove %s/%s", path, entry->d_name);
		else
			rc = folder_sync_parent(&folder, entry->d_name, err);
	}
	folder_close(&folder);
	closedir(listing);
	return rc;
}

uint32_t model_withheld(const struct model *model)
{
	uint32_t withheld = model->companions.withheld;
	for (uint32_t i = 0; i < model->source->file_count; i++)
		if (model->source->files[i].kind == FILE_REGULAR)
			withheld |= ~model->source->files[i].mode & 077;
	return withheld;
}

struct stream {
	struct blend blend;
	uint64_t offset;
};

static int stream_fill(void *context, uint8_t *out, size_t capacity, size_t *size,
		       struct error *err)
{
	struct stream *stream = context;
	int rc = blend_read(&stream->blend, stream->offset, out, capacity, err);
	stream->offset += capacity;
	*size = capacity;
	return rc;
}

int model_write(struct model *model, const char *folder, bool overwrite, struct progress progress,
		struct error *err)
{
	struct blend_source source = { model->source, .weight = 1 };
	struct stream stream = { .blend = { &source, .source_count = 1 } };
	struct buffer files = { 0 };
	model_file_foreach(file, model) {
		buffer_put(&files, &(struct file){ file->name, .size_bytes = file->size_bytes },
			   sizeof(struct file));
		blend_add_text(&stream.blend, file->text.data, file->text.size);
		for (size_t i = 0; i < file->tensor_count; i++) {
			const struct export_entry *entry = file->tensors[i];
			const struct tensor *tensor = entry->node->tensor;
			blend_add_tensor(&stream.blend, entry->name, &tensor, entry->cast);
		}
	}
	struct target_plan target = {
		.folder = folder,
		.files = BUFFER_ITEMS(&files, struct file),
		.file_count = BUFFER_COUNT(&files, struct file),
		.withheld = model_withheld(model),
		.overwrite = overwrite,
		.fill = stream_fill,
		.context = &stream,
		.progress = progress,
	};
	int rc = files.failed ? error_memory(err) : 0;
	if (rc == 0 && !overwrite)
		rc = stale_visit(model, folder, false, err);
	if (rc == 0)
		rc = target_write(&target, err);
	if (rc == 0 && overwrite)
		rc = stale_visit(model, folder, true, err);
	model->overflowed = stream.blend.overflowed;
	blend_free(&stream.blend);
	buffer_free(&files);
	return rc;
}
