#include "client/files/model/companions.h"

#include "client/files/saved_folder.h"
#include "client/files/source_files.h"
#include "client/formats/reader.h"
#include "proto/limits.h"

#include <fnmatch.h>

#define COMPANION_BYTES_MAX (128 * MIB) /* the largest tokenizers take a quarter of this */

/* Only known names are taken from a folder, since the result is often published, and the folder may
 * be a project's, with its data and credentials. */
static bool is_companion(const struct companions *companions, const char *name)
{
	/* clang-format off */
	static const char *const patterns[] = {
		"config.json", "generation_config.json", "*processor_config.json",
		"quantiz*_config.json", "tokenizer*.json", "special_tokens_map.json",
		"added_tokens.json", "normalizer.json", "tekken.json", "chat_template.j*",
		"*vocab*.json", "*vocab*.txt", "merges.txt", "bpe.codes", "tokenizer.model*",
		"*piece*.model", "spm*.model", "tiktoken.model", "*.spm", "*.tiktoken",
		"configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py",
	};
	/* clang-format on */
	if (strchr(name, '/') || *name == '.')
		return false;
	for (size_t i = 0; i < sizeof(patterns) / sizeof(*patterns); i++)
		if (fnmatch(patterns[i], name, 0) == 0)
			return true;
	return companions->of_adapter && strcmp(name, "adapter_config.json") == 0;
}

/* A file of a folder, or a child of a saved folder's root. */
struct plain_file {
	const char *name;
	uint64_t size_bytes;
	uint32_t index, mode;
	const struct node *node;
};

static int plain_files_list(struct source *source, struct buffer *files, struct error *err)
{
	for (uint32_t i = 0; i < source->file_count; i++) {
		const struct file *file = &source->files[i];
		struct plain_file plain = { file->name, file->size_bytes, i, file->mode, NULL };
		if (file->kind == FILE_REGULAR)
			buffer_put(files, &plain, sizeof(plain));
	}
	struct node *root = NULL;
	if (source->kind == LAYOUT_TREE && source_root(source, &root, err) < 0)
		return error_code(err);
	if (!root || !saved_folder_is_folder(root))
		return files->failed ? error_memory(err) : 0;
	node_foreach(child, root) {
		struct plain_file plain = { .mode = 0666 };
		plain.node = saved_folder_plain(child, &plain.name, &plain.size_bytes);
		if (plain.node)
			buffer_put(files, &plain, sizeof(plain));
	}
	return files->failed ? error_memory(err) : 0;
}

static int plain_append(struct source *source, const struct plain_file *file, uint64_t room_bytes,
			struct buffer *out, struct error *err)
{
	if (file->size_bytes > room_bytes)
		return error_set(err, -EFBIG,
				 "with %s, the files beside the weights pass the limit of 128 MiB",
				 file->name);
	if (file->size_bytes == 0)
		return 0;
	void *bytes = buffer_extend(out, file->size_bytes);
	if (!bytes)
		return error_memory(err);
	if (!file->node)
		return source_read_file(source, file->index, 0, bytes, file->size_bytes, err);
	if (file->node->kind == NODE_TENSOR)
		return tensor_read_many(
			source, &(struct tensor_read){ .tensor = file->node->tensor, .out = bytes },
			1, err);
	memcpy(bytes, file->node->text.bytes, file->size_bytes);
	return 0;
}

int plain_file_read(struct source *source, const char *name, struct buffer *out, struct error *err)
{
	struct buffer list = { 0 };
	int rc = plain_files_list(source, &list, err);
	const struct plain_file *files = BUFFER_ITEMS(&list, struct plain_file);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&list, struct plain_file); i++)
		if (source->kind != LAYOUT_FILE && strcmp(files[i].name, name) == 0 &&
		    files[i].size_bytes <= COMPANION_BYTES_MAX)
			rc = plain_append(source, &files[i], COMPANION_BYTES_MAX, out, err);
	buffer_free(&list);
	return rc;
}

struct buffer *companions_find(const struct companions *companions, const char *name)
{
	struct companion *files = BUFFER_ITEMS(&companions->files, struct companion);
	for (size_t i = 0; i < BUFFER_COUNT(&companions->files, struct companion); i++)
		if (strcmp(files[i].name, name) == 0)
			return &files[i].bytes;
	return NULL;
}

static int companion_add(struct companions *companions, struct source *source,
			 const struct plain_file *file, struct error *err)
{
	const char *name = name_base(file->name);
	if (!companions_find(companions, name)) {
		struct companion added = { .name = arena_string(&companions->arena, name) };
		if (added.name)
			buffer_put(&companions->files, &added, sizeof(added));
	}
	struct buffer *bytes = companions_find(companions, name);
	if (!bytes)
		return error_memory(err);
	companions->size_bytes -= bytes->size;
	buffer_free(bytes);
	int rc = plain_append(source, file, COMPANION_BYTES_MAX - companions->size_bytes, bytes,
			      err);
	companions->size_bytes += bytes->size;
	companions->withheld |= ~file->mode & 077;
	return rc;
}

/* Gives the number of files that it has taken. */
static int companions_gather(struct companions *companions, struct source *source,
			     const char *weights, struct error *err)
{
	struct buffer list = { 0 };
	int count = 0, rc = plain_files_list(source, &list, err);
	const struct plain_file *files = BUFFER_ITEMS(&list, struct plain_file);
	for (size_t folder = 0; rc == 0; folder += strcspn(weights + folder, "/") + 1) {
		for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&list, struct plain_file); i++) {
			if (strncmp(files[i].name, weights, folder) != 0 ||
			    !is_companion(companions, files[i].name + folder))
				continue;
			rc = companion_add(companions, source, &files[i], err);
			count++;
		}
		if (!strchr(weights + folder, '/'))
			break;
	}
	buffer_free(&list);
	return rc < 0 ? rc : count;
}

int companions_take(struct companions *companions, struct source *source, const char *weights,
		    struct error *err)
{
	int rc = companions_gather(companions, source, weights, err);
	return rc < 0 ? rc : 0;
}

static int file_add(struct companions *companions, struct source *source, struct error *err)
{
	const struct file *file = source->files;
	if (source_parse(source, err) < 0)
		return error_code(err);
	bool holds_weights = name_promises_checkpoint(file->name) ||
			     name_is_shard_index(file->name) || source->blob_count > 0;
	if (holds_weights)
		return error_set(err, ERROR_INVALID,
				 "it is part of a checkpoint, and would be loaded in the place of "
				 "these weights; name its folder to take only the rest");
	struct plain_file plain = { file->name, file->size_bytes, 0, file->mode, NULL };
	return companion_add(companions, source, &plain, err);
}

int companions_add_path(struct companions *companions, const char *path, struct error *err)
{
	struct source *source = NULL;
	int rc = source_open_path(path, &source, err);
	if (rc == 0 && source->kind == LAYOUT_FILE)
		rc = file_add(companions, source, err);
	else if (rc == 0 && (rc = companions_gather(companions, source, "", err)) == 0)
		rc = error_set(err, ERROR_INVALID,
			       "it has neither a config.json nor a tokenizer; name the model's own "
			       "folder, or each file");
	source_close(source);
	return rc < 0 ? error_prefix(err, "--with %s", path) : 0;
}

void companions_free(struct companions *companions)
{
	for (size_t i = 0; i < BUFFER_COUNT(&companions->files, struct companion); i++)
		buffer_free(&BUFFER_ITEMS(&companions->files, struct companion)[i].bytes);
	buffer_free(&companions->files);
	arena_free(&companions->arena);
}
