/* ckpt get: writes a checkpoint out as files. */
#include "client/files/get.h"

#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/cli/progress_bar.h"
#include "client/cli/request.h"
#include "client/cli/text.h"
#include "proto/quantity.h"

#include <string.h>

static int report(const struct invocation *call, const struct source *source,
		  const struct get_result *result, struct error *err)
{
	const char *folder = call->operands[1];
	if (field_flag(source->info, "thinned"))
		print_diagnostic("warning: %s was thinned, so it lacks part of what was saved",
				 source->name);
	if (call->json)
		return print_json(json_pack("{sOsosIsIsI}", "checkpoint", source->info, "folder",
					    json_text(folder), "files",
					    (json_int_t)result->file_count, "tensors",
					    (json_int_t)result->tensor_count, "bytes",
					    (json_int_t)result->size_bytes),
				  err);
	/* A tree that stands for a framework's files has no count of tensors. */
	bool is_tree = source->kind == LAYOUT_TREE && result->tensor_count > 0;
	unsigned long long count = is_tree ? result->tensor_count : result->file_count;
	print_line("Restored %s to %s: %llu %s%s, %s.", source->name, folder, count,
		   is_tree ? "tensor" : "file", plural(count), size_text(result->size_bytes).text);
	return 0;
}

static int get_run(struct invocation *call, struct error *err)
{
	if (strcmp(call->operands[1], "-") == 0)
		return usage_error(call, err, "get writes into a folder, not to standard output");
	struct ckpt_get_options options = {
		.size = sizeof(options),
		.overwrite = option_given(call, "force"),
	};
	options.only = option_values(call, "only", &options.only_count);
	struct source *source;
	int rc = ref_open(call, call->operands[0], &source, err);
	if (rc < 0)
		return rc;

	struct progress_bar bar;
	struct get_result result = { 0 };
	rc = get_folder(source, call->operands[1], &options, progress_bar_start(&bar, "get"),
			&result, err);
	progress_bar_clear(&bar);
	if (rc == 0)
		rc = report(call, source, &result, err);
	source_close(source);
	return rc;
}

const struct command get_command = {
	.name = "get",
	.operands = "REF DIR",
	.operands_min = 2,
	.operands_max = 2,
	.summary = "write a checkpoint's files into a folder",
	.description =
		"Files come back byte for byte. A state that was saved from a program comes back\n"
		"as tensors.safetensors and tree.json. No file is ever half-written under its\n"
		"final name, and none is replaced without --force.",
	.examples = "ckpt get gpt restored/\n"
		    "ckpt get gpt@best weights/ --only '*.safetensors' --only config.json\n"
		    "ckpt get gpt@1000 restored/ --force",
	.options =
		(const struct option_spec[]){
			{ "only", "GLOB", "just these files, or keys of a tree", true },
			{ "force", NULL, "replace files that exist", false },
			{ "remote", "REMOTE", "read REF straight from there, storing nothing",
			  false },
			{ 0 },
		},
	.run = get_run,
};
