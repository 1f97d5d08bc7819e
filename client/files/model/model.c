#include "client/files/model/model.h"

#include "client/files/model/floats.h"
#include "client/files/source_files.h"
#include "client/files/tree_json.h"
#include "client/formats/reader.h"
#include "client/tensor/ties.h"
#include "proto/quantity.h"

#include <inttypes.h>
#include <stdio.h>

#define HEAD_NAME "lm_head.weight"
#define JSON_SPACE " \t\r\n"

/* The most that a header takes: by itself, for each tensor beside its name, and for a dimension. */
#define HEADER_BYTES 64
#define ENTRY_BYTES 96
#define DIM_BYTES 21

static struct export_entry *entries_of(const struct model *model)
{
	return BUFFER_ITEMS(&model->weights.plan.entries, struct export_entry);
}

/* ---- The tensors ---- */

/* Fails if a problem in the files affects what is to be written. Unless every tensor is wanted,
 * the problems of other keys and files of unknown formats do not count, so the sound tensors of a
 * damaged checkpoint can be rescued. */
static int problems_check(const struct source *source, struct selection *selection, bool takes_all,
			  struct error *err)
{
	if (takes_all && selection->count == 0)
		return source_check_whole(source, err);
	for (uint32_t i = 0; i < source->problem_count; i++) {
		const struct problem *problem = &source->problems[i];
		bool is_foreign = strcmp(problem->kind, "unsupported") == 0 &&
				  (problem->unreadable || selection->count);
		if (problem_loses_data(problem) &&
		    (*problem->key ? selection_has(selection, problem->key, '.') : !is_foreign))
			return problem_error(problem, err);
	}
	return 0;
}

/* Safetensors has no CRCs, so damage that is copied into it could never be found. */
static int crcs_check(struct model *model, struct error *err)
{
	struct export_plan *plan = &model->weights.plan;
	bool *blobs = arena_array(&plan->arena, model->source->blob_count + 1UL, sizeof(*blobs));
	if (!blobs)
		return error_memory(err);
	for (size_t i = 0; i < plan->count; i++) {
		const struct tensor *tensor = entries_of(model)[i].node->tensor;
		for (uint32_t p = 0; p < tensor->piece_count; p++)
			blobs[tensor->pieces[p].blob] = true;
	}
	return source_check_crcs(model->source, blobs, err);
}

int model_find(struct model *model, struct source *source, const struct model_options *options,
	       bool takes_all, struct error *err)
{
	struct export_plan *plan = &model->weights.plan;
	struct ckpt_get_options only = { .only = options->only, .only_count = options->only_count };
	struct selection selection;
	struct node *root;
	model->source = source;
	int rc = selection_open(&selection, &only, err);
	if (rc == 0 && (rc = source_root(source, &root, err)) == 0)
		rc = problems_check(source, &selection, takes_all, err);
	if (rc == 0 && !takes_all)
		rc = weights_find(source, &selection, &model->weights, err);
	else if (rc == 0 && (rc = export_gather(source, &selection, plan, err)) == 0)
		rc = export_name(plan, err);
	selection_close(&selection);
	if (rc == 0 && plan->count == 0)
		rc = error_set(err, ERROR_NOT_FOUND, "%s has no tensor%s to write", source->name,
			       options->only_count ? " under those keys" : "");
	if (rc == 0 && (options->rename_count || !takes_all))
		rc = weights_rename(&model->weights, options->renames, options->rename_count,
				    !takes_all, err);
	if (rc < 0)
		return rc;
	for (size_t i = 0; i < plan->count; i++)
		if (floats_dtype(entries_of(model)[i].node->tensor))
			entries_of(model)[i].cast = options->cast;
	return takes_all && !options->only_count ? source_check_crcs(source, NULL, err)
						 : crcs_check(model, err);
}

/* ---- The configuration ----
 *
 * config.json is edited as text. It may hold Infinity, which is no JSON, and all that is not
 * changed should stay as it was written. */

/* The value of the next member of that name, at any depth, or NULL. `name` has its quotes. */
static const char *member_next(const char *text, const char *name)
{
	while ((text = strstr(text, name))) {
		text += strlen(name);
		text += strspn(text, JSON_SPACE);
		if (*text == ':')
			return text + 1 + strspn(text + 1, JSON_SPACE);
	}
	return NULL;
}

/* from_pretrained converts the weights to the dtype that the configuration states. So a dtype that
 * no weight has gives way to the one that most have. */
static void config_state_dtype(const struct model *model, struct buffer *config, const char *member)
{
	static const char *const names[] = { "float32", "bfloat16", "float16", "float64" };
	enum {
		COUNT = sizeof(names) / sizeof(*names)
	};
	uint64_t sizes[COUNT] = { 0 };
	size_t most = 0;
	for (size_t i = 0; i < model->weights.plan.count; i++) {
		struct tensor tensor = export_entry_tensor(&entries_of(model)[i]);
		for (size_t d = 0; d < COUNT; d++) {
			if (strcmp(tensor.dtype, names[d]) == 0)
				sizes[d] = (uint64_t)bytes_add(sizes[d], tensor_bytes(&tensor));
			most = sizes[d] > sizes[most] ? d : most;
		}
	}

	struct buffer edited = { 0 };
	const char *text = buffer_text(config), *done = text;
	for (const char *value = text; sizes[most] && (value = member_next(value, member));) {
		for (size_t d = 0; *value == '"' && d < COUNT; d++) {
			size_t size = strlen(names[d]);
			if (sizes[d] || strncmp(value + 1, names[d], size) != 0)
				continue;
			buffer_printf(&edited, "%.*s%s", (int)(value + 1 - done), done,
				      names[most]);
			done = value + 1 + size;
		}
	}
	if (!config->failed)
		buffer_put(&edited, done, config->size - (size_t)(done - text));
	edited.failed |= config->failed;
	buffer_free(config);
	*config = edited;
}

/* transformers ties the output layer to the embedding again as it loads, unless the configuration
 * says not to. Nothing tells which other ties a loader restores, so those keep all their names. */
static int tied_head_drop(struct model *model, const char *config, struct error *err)
{
	for (const char *value = config; (value = member_next(value, "\"tie_word_embeddings\""));)
		if (strncmp(value, "true", strlen("true")) != 0)
			return 0;
	struct export_plan *plan = &model->weights.plan;
	struct export_entry *entries = entries_of(model);
	struct ties ties = { 0 };
	size_t head = plan->count;
	for (size_t i = 0; i < plan->count; i++) {
		ties_add(&ties, entries[i].node);
		head = strcmp(entries[i].name, HEAD_NAME) == 0 ? i : head;
	}
	int rc = ties_find(&ties, model->source->blob_count, err);
	if (rc == 0 && head < plan->count && ties_get(&ties, entries[head].node->tensor)) {
		plan->count--;
		plan->entries.size -= sizeof(*entries);
		memmove(&entries[head], &entries[head + 1],
			(plan->count - head) * sizeof(*entries));
	}
	ties_free(&ties);
	return rc;
}

/* ---- The files ---- */

/* Takes the file's text. */
static int file_add(struct model *model, struct model_file file, struct error *err)
{
	file.size_bytes += file.text.size;
	file.name = arena_string(&model->weights.plan.arena, file.name);
	buffer_put(&model->files, &file, sizeof(file));
	if (model->files.failed)
		buffer_free(&file.text);
	return model->files.failed || file.text.failed || !file.name ? error_memory(err) : 0;
}

static int safetensors_add(struct model *model, const char *name, size_t from, size_t to,
			   struct error *err)
{
	struct model_file file = { name, .tensor_count = to - from };
	file.tensors = (const struct export_entry **)arena_array(
		&model->weights.plan.arena, file.tensor_count, sizeof(struct export_entry *));
	int rc = file.tensors ? export_header_write(model->source, entries_of(model) + from,
						    file.tensor_count, &file.text, file.tensors,
						    &file.size_bytes, err)
			      : error_memory(err);
	if (rc == 0)
		return file_add(model, file, err);
	buffer_free(&file.text);
	return rc;
}

int model_plan_file(struct model *model, const char *name, struct error *err)
{
	return safetensors_add(model, name, 0, model->weights.plan.count, err);
}

/* Where the shard that begins with that entry ends. A larger tensor is a shard by itself. */
static size_t shard_end(const struct model *model, size_t from, uint64_t shard_bytes)
{
	uint64_t size = HEADER_BYTES;
	size_t to = from;
	for (; to < model->weights.plan.count; to++) {
		const struct export_entry *entry = &entries_of(model)[to];
		struct tensor tensor = export_entry_tensor(entry);
		size += ENTRY_BYTES + strlen(entry->name) + DIM_BYTES * (uint64_t)tensor.dims;
		size = (uint64_t)bytes_add(size, tensor_bytes(&tensor));
		if (size > shard_bytes && to > from)
			break;
	}
	return to;
}

static int shards_add(struct model *model, uint64_t shard_bytes, struct error *err)
{
	size_t count = model->weights.plan.count, shard_count = 0;
	for (size_t from = 0; from < count; from = shard_end(model, from, shard_bytes))
		shard_count++;
	char name[128];
	snprintf(name, sizeof(name), "%s.safetensors", model->stem);
	/* PEFT reads no shards. */
	if (shard_count == 1 || model->companions.of_adapter)
		return model_plan_file(model, name, err);

	struct model_file index = { .name = name };
	uint64_t total_bytes = 0;
	int rc = 0;
	buffer_printf(&index.text, "{\n  \"weight_map\": {");
	for (size_t from = 0, to, shard = 1; rc == 0 && from < count; from = to, shard++) {
		to = shard_end(model, from, shard_bytes);
		snprintf(name, sizeof(name), "%s-%05zu-of-%05zu.safetensors", model->stem, shard,
			 shard_count);
		rc = safetensors_add(model, name, from, to, err);
		for (size_t i = from; i < to; i++) {
			struct tensor tensor = export_entry_tensor(&entries_of(model)[i]);
			total_bytes += tensor_bytes(&tensor);
			buffer_printf(&index.text, "%s\n    ", i ? "," : "");
			json_quote(&index.text, entries_of(model)[i].name);
			buffer_printf(&index.text, ": \"%s\"", name);
		}
	}
	buffer_printf(&index.text, "\n  },\n  \"metadata\": {\"total_size\": %" PRIu64 "}\n}\n",
		      total_bytes);
	snprintf(name, sizeof(name), "%s.safetensors.index.json", model->stem);
	if (rc == 0)
		return file_add(model, index, err);
	buffer_free(&index.text);
	return rc;
}

int model_plan_folder(struct model *model, const struct model_options *options, struct error *err)
{
	/* PEFT and diffusers look for their weights under names of their own. */
	struct companions *companions = &model->companions;
	const char *file = name_base(model->weights.file);
	companions->of_adapter = strstr(file, "adapter_model.") == file;
	model->stem = companions->of_adapter				 ? "adapter_model"
		      : strstr(file, "diffusion_pytorch_model.") == file ? "diffusion_pytorch_model"
									 : "model";
	int rc = companions_take(companions, model->source, model->weights.file, err);
	for (size_t i = 0; rc == 0 && i < options->with_count; i++)
		rc = companions_add_path(companions, options->with[i], err);

	struct buffer *config = companions_find(companions, "config.json");
	if (rc == 0 && config) {
		config_state_dtype(model, config, "\"dtype\"");
		config_state_dtype(model, config, "\"torch_dtype\"");
		rc = tied_head_drop(model, buffer_text(config), err);
	}
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&companions->files, struct companion); i++) {
		struct companion *each = &BUFFER_ITEMS(&companions->files, struct companion)[i];
		rc = file_add(model, (struct model_file){ each->name, .text = each->bytes }, err);
		each->bytes = (struct buffer){ 0 };
	}
	return rc < 0 ? rc : shards_add(model, options->shard_bytes, err);
}

void model_free(struct model *model)
{
	model_file_foreach(file, model)
		buffer_free(&file->text);
	buffer_free(&model->files);
	companions_free(&model->companions);
	weights_free(&model->weights);
}
