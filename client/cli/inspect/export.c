/* ckpt export: a checkpoint's model as a folder, or all its tensors as one safetensors file. */
#include "client/cli/inspect/operand.h"
#include "client/cli/output.h"
#include "client/cli/progress_bar.h"
#include "client/cli/text.h"
#include "client/files/model/model.h"
#include "client/files/saved_folder.h"
#include "client/formats/reader.h"
#include "client/inspect/datum.h"
#include "proto/quantity.h"

#include <inttypes.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

static int dtype_parse(const struct invocation *call, const struct dtype **dtype, struct error *err)
{
	static const char *const names[][3] = { { "float32", "fp32", "f32" },
						{ "bfloat16", "bf16", "bf16" },
						{ "float16", "fp16", "f16" },
						{ "float64", "fp64", "f64" } };
	const char *text = option_value(call, "dtype");
	if (!text)
		return 0;
	const char *name = strncmp(text, "torch.", 6) == 0 ? text + 6 : text;
	for (size_t i = 0; i < sizeof names / sizeof *names; i++)
		for (size_t alias = 0; alias < sizeof *names / sizeof **names; alias++)
			if (strcasecmp(name, names[i][alias]) == 0)
				*dtype = dtype_find(names[i][0]);
	return *dtype ? 0
		      : usage_error(call, err,
				    "--dtype is float32, bfloat16, float16 or float64, not \"%s\"",
				    text);
}

static int options_parse(const struct invocation *call, struct model_options *options,
			 struct error *err)
{
	*options = (struct model_options){ .shard_bytes = MODEL_SHARD_BYTES };
	options->only = option_values(call, "only", &options->only_count);
	options->renames = option_values(call, "rename", &options->rename_count);
	options->with = option_values(call, "with", &options->with_count);
	const char *size = option_value(call, "max-shard-size");
	if (size && size_parse(size, &options->shard_bytes, err) < 0)
		return error_prefix(err, "--max-shard-size");
	if (options->shard_bytes == 0)
		return usage_error(call, err, "--max-shard-size must be above 0");
	return dtype_parse(call, &options->cast, err);
}

static int file_name_check(const struct invocation *call, const char *path, struct error *err)
{
	if (strcmp(path, "-") == 0)
		return usage_error(call, err, "export writes a file, not standard output");
	if (option_given(call, "with") || option_given(call, "max-shard-size"))
		return usage_error(call, err,
				   "--with and --max-shard-size are for a folder, whose name ends "
				   "with \"/\"");
	if (name_promises_checkpoint(path) && !name_ends_with(path, ".safetensors"))
		return error_set(err, ERROR_INVALID,
				 "export writes safetensors, and \"%s\" is named as another "
				 "format; end the name with .safetensors",
				 path);
	if (!file_name_is_safe(name_base(path)))
		return error_set(err, ERROR_INVALID,
				 "\"%s\" is not the name of a file; give one such as "
				 "model.safetensors",
				 path);
	return 0;
}

static void warnings_print(struct invocation *call, const struct model *model)
{
	const struct export_plan *plan = &model->weights.plan;
	uint64_t untyped_count = export_untyped_count(plan);
	if (plan->renamed_count)
		print_diagnostic("warning: %" PRIu64
				 " tensor%s had the key of another, and got \"#2\" "
				 "or the like after it",
				 plan->renamed_count, plural(plan->renamed_count));
	if (untyped_count)
		print_diagnostic("warning: safetensors lacks the dtype of %" PRIu64
				 " tensor%s, written as bytes",
				 untyped_count, plural(untyped_count));
	if (model->overflowed)
		print_diagnostic("warning: \"%s\" has values that are too large for %s, and they "
				 "are now infinite",
				 model->overflowed, option_value(call, "dtype"));

	struct buffer config = { 0 };
	buffer_printf(&config, "%s/%sconfig.json", call->operands[1],
		      model->companions.of_adapter ? "adapter_" : "");
	if (model->stem && access(buffer_text(&config), F_OK) < 0)
		print_diagnostic("note: %s has no %s, which from_pretrained needs; add it with "
				 "--with FILE_OR_FOLDER",
				 model->source->name, name_base(buffer_text(&config)));
	buffer_free(&config);
}

static int result_print(const struct invocation *call, const struct model *model, struct error *err)
{
	const struct weights *weights = &model->weights;
	const char *path = call->operands[1];
	size_t count = weights->plan.count;
	uint64_t size = 0;
	json_t *files = json_array(), *left_out = weights_left_out(weights);
	model_file_foreach(file, model) {
		size += file->size_bytes;
		datum_json_append(&files, datum_json_text(file->name));
	}
	json_t *report = json_pack("{so sI sI so so so so}", "file", datum_json_text(path),
				   "tensors", (json_int_t)count, "bytes", (json_int_t)size, "files",
				   files, "from", datum_json_text(weights->file), "prefix",
				   datum_json_text(weights->prefix), "left_out", left_out);
	if (call->json || !report)
		return print_json(report, err);

	print(STYLE_PLAIN, "Wrote %s: %zu tensor%s", path, count, plural(count));
	if (model->stem && *weights->prefix)
		print(STYLE_PLAIN, " under \"%s\"", weights->prefix);
	if (model->stem && *weights->file && model->source->document_count > 1)
		print(STYLE_PLAIN, " of %s", weights->file);
	print_line(", %s.", size_text(size).text);
	operand_print_left_out(left_out);
	json_decref(report);
	return 0;
}

/* A huge broadcast tensor is refused, unless --only says what is wanted. */
static int sizes_check(const struct model *model, struct error *err)
{
	const struct export_plan *plan = &model->weights.plan;
	const struct export_entry *entries = BUFFER_ITEMS(&plan->entries, struct export_entry);
	for (size_t i = 0; i < plan->count; i++)
		if (view_check_size(entries[i].node->tensor, err) < 0)
			return error_prefix(err, "%s", entries[i].name);
	return 0;
}

/* An adapter keeps whole any file that its framework wrote itself, and the weights may be there. */
static int model_seek(struct model *model, struct catalog *catalog,
		      const struct model_options *options, bool is_file, struct error *err)
{
	int rc = model_find(model, catalog->source, options, is_file, err);
	int opened = rc == ERROR_NOT_FOUND ? catalog_as_files(catalog, err) : 0;
	if (opened <= 0)
		return opened < 0 ? opened : rc;
	model_free(model);
	*model = (struct model){ 0 };
	rc = operand_check(catalog->source, NULL, err);
	return rc < 0 ? rc : model_find(model, catalog->source, options, is_file, err);
}

static int export_run(struct invocation *call, struct error *err)
{
	const char *path = call->operands[1], *name = name_base(path), *folder = path;
	struct stat status;
	bool is_folder =
		name_ends_with(path, "/") || (!name_ends_with(path, ".safetensors") &&
					      stat(path, &status) == 0 && S_ISDIR(status.st_mode));
	struct model_options options;
	if (options_parse(call, &options, err) < 0 ||
	    (!is_folder && file_name_check(call, path, err) < 0))
		return error_code(err);
	if (!is_folder)
		folder = name == path ? "." : arena_copy(&call->arena, path, (size_t)(name - path));
	if (!folder)
		return error_memory(err);

	struct catalog catalog = { 0 };
	struct model model = { 0 };
	int rc = operand_open(call, call->operands[0], true, &catalog, err);
	if (rc == 0)
		rc = saved_folder_unfold(catalog.source, err);
	if (rc == 0 && !catalog.source->problem_count)
		rc = operand_note_foreign(catalog.source, err);
	if (rc == 0)
		rc = model_seek(&model, &catalog, &options, !is_folder, err);
	if (rc == 0 && !options.only_count)
		rc = sizes_check(&model, err);
	if (rc == 0)
		rc = is_folder ? model_plan_folder(&model, &options, err)
			       : model_plan_file(&model, name, err);
	if (rc == 0) {
		struct progress_bar bar;
		rc = model_write(&model, folder, option_given(call, "force"),
				 progress_bar_start(&bar, "exporting"), err);
		progress_bar_clear(&bar);
	}
	if (rc == 0) {
		warnings_print(call, &model);
		rc = result_print(call, &model, err);
	}
	model_free(&model);
	catalog_close(&catalog);
	return rc;
}

const struct command export_command = {
	.name = "export",
	.operands = "SRC DIR/|FILE.safetensors",
	.operands_min = 2,
	.operands_max = 2,
	.summary = "write a model folder for from_pretrained, or one safetensors file",
	.description =
		"DIR/ gets the weights alone, under the bare model's names, with the config and\n"
		"the tokenizer. FILE gets every tensor under its key. Shards are joined.",
	.examples = "ckpt export gpt@best model/ --with base-model/ --dtype bfloat16\n"
		    "ckpt export ./checkpoint-500 model/ --max-shard-size 2GB\n"
		    "ckpt export ./orbax/1000 params.safetensors --only params",
	.options =
		(const struct option_spec[]){
			{ "only", "GLOB", "write only the keys that match", true },
			{ "rename", "OLD=NEW", "replace whole components of keys; NEW may be empty",
			  true },
			{ "dtype", "DTYPE", "round floats to bfloat16, float16, float32 or float64",
			  false },
			{ "max-shard-size", "SIZE", "the largest file of weights (default 5GB)",
			  false },
			{ "with", "PATH", "add this file, or this folder's config and tokenizer",
			  true },
			{ "remote", "REMOTE", "read from there, not from the store", false },
			{ "force", NULL, "replace files that exist", false },
			{ 0 },
		},
	.run = export_run,
};
