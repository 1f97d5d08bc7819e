/* ckpt annotate: gives a checkpoint metrics or metadata after its save. */
#include "client/mirror/annotate.h"
#include "client/cli/commands/put.h"
#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/cli/request.h"
#include "client/mirror/hooks.h"

#include <unistd.h>

static int annotate_run(struct invocation *call, struct error *err)
{
	struct ckpt_save_options options = { .size = sizeof(options) };
	struct source_ref ref;
	ckpt_client *client;
	if (ref_parse(call, call->operands[0], &ref, err) < 0 ||
	    put_parse_facts(call, &options, err) < 0)
		return error_code(err);
	if (options.metric_count + options.meta_count == 0)
		return usage_error(call, err, "annotate needs --metric or --meta");
	json_t *checkpoint;
	if (request_client(call, &client, err) < 0 ||
	    annotate_checkpoint(client, &ref, &options, &checkpoint, err) < 0)
		return error_code(err);

	/* The store has the annotation, and whoever mirrors the run next sends it. */
	struct error trouble;
	if (field_present(checkpoint, "mirrored") &&
	    field_integer(checkpoint, "uid") == geteuid() &&
	    mirror_update(client, ref.run, false, &trouble) < 0)
		print_diagnostic("warning: %s. The next `ckpt mirror` or job sends the change",
				 trouble.message);
	if (call->json)
		return print_json(checkpoint, err);
	print_line("Annotated %s@%lld.", ref.run, field_integer(checkpoint, "step"));
	json_decref(checkpoint);
	return 0;
}

const struct command annotate_command = {
	.name = "annotate",
	.operands = "REF",
	.operands_min = 1,
	.operands_max = 1,
	.summary = "add a score or a note to a checkpoint that is saved already",
	.description =
		"A name that the checkpoint has gets the new value. best follows at once, and\n"
		"retention at the next save or prune, on the run's mirror too.",
	.examples = "ckpt annotate gpt@1000 --metric mmlu=0.41\n"
		    "ckpt annotate gpt@best --meta verdict=ship",
	.options =
		(const struct option_spec[]){
			{ "metric", "NAME=NUMBER", "a number to list, sort and keep the best by",
			  true },
			{ "meta", "NAME=TEXT", "text to keep with the checkpoint", true },
			{ 0 },
		},
	.run = annotate_run,
};
