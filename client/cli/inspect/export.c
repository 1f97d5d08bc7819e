/* ckpt export: any checkpoint as one safetensors file. */
#include "client/cli/inspect/operand.h"
#include "client/cli/output.h"
#include "client/cli/progress_bar.h"
#include "client/cli/text.h"
#include "client/files/get.h"
#include "client/formats/reader.h"
#include "client/inspect/datum.h"
#include "proto/quantity.h"

#include <inttypes.h>
#include <string.h>

static int export_run(struct invocation *call, struct error *err)
{
	const char *path = call->operands[1];
	if (strcmp(path, "-") == 0)
		return usage_error(call, err, "export writes a file, not standard output");
	if (name_promises_checkpoint(path) && !name_ends_with(path, ".safetensors"))
		return error_set(err, ERROR_INVALID,
				 "export writes safetensors, and \"%s\" is named as another "
				 "format; end the name with .safetensors",
				 path);
	struct ckpt_get_options options = { .size = sizeof options,
					    .overwrite = option_given(call, "force") };
	options.only = option_values(call, "only", &options.only_count);

	struct catalog catalog = { 0 };
	struct get_result result = { 0 };
	int rc = operand_open(call, call->operands[0], true, &catalog, err);
	/* A huge broadcast tensor is refused, unless --only says what is wanted. */
	catalog_foreach(leaf, &catalog)
		if (rc == 0 && !options.only_count && leaf->tensor &&
		    view_check_size(leaf->tensor, err) < 0)
			rc = error_prefix(err, "%s", leaf->key);
	if (rc == 0 && !catalog.source->problem_count)
		rc = operand_note_foreign(catalog.source, err);
	if (rc == 0) {
		struct progress_bar bar;
		rc = get_safetensors(catalog.source, path, &options,
				     progress_bar_start(&bar, "exporting"), &result, err);
		progress_bar_clear(&bar);
	}
	catalog_close(&catalog);
	if (rc < 0)
		return rc;
	if (result.renamed_count)
		print_diagnostic("warning: %" PRIu64
				 " tensor%s had the key of another, and got \"#2\" "
				 "or the like after it",
				 result.renamed_count, plural(result.renamed_count));
	if (result.untyped_count)
		print_diagnostic("warning: safetensors lacks the dtype of %" PRIu64
				 " tensor%s, written as bytes",
				 result.untyped_count, plural(result.untyped_count));
	if (call->json)
		return print_json(json_pack("{so sI sI}", "file", datum_json_text(path), "tensors",
					    (json_int_t)result.tensor_count, "bytes",
					    (json_int_t)result.size_bytes),
				  err);
	print_line("Wrote %s: %" PRIu64 " tensor%s, %s.", path, result.tensor_count,
		   plural(result.tensor_count), size_text(result.size_bytes).text);
	return 0;
}

const struct command export_command = {
	.name = "export",
	.operands = "SRC FILE.safetensors",
	.operands_min = 2,
	.operands_max = 2,
	.summary = "write a checkpoint's tensors as one safetensors file",
	.description =
		"Tensors are named by their keys. Shards are joined, and each tied tensor is\n"
		"written under every name that it has.",
	.examples = "ckpt export gpt@best model.safetensors --only 'model.*'\n"
		    "ckpt export ./orbax/1000 params.safetensors",
	.options =
		(const struct option_spec[]){
			{ "only", "GLOB", "write only the keys that match", true },
			{ "force", NULL, "replace FILE if it exists", false },
			{ 0 },
		},
	.run = export_run,
};
