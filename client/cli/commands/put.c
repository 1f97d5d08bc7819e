/* ckpt put: stores a file or a folder as a checkpoint. */
#include "client/files/put.h"

#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/cli/progress_bar.h"
#include "client/cli/request.h"
#include "client/cli/text.h"
#include "proto/frame.h"
#include "proto/name.h"
#include "proto/quantity.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A metric's value holds no '=', so its name may; with metadata it is the other way round. */
static int pair_split(struct invocation *call, const char *option, const char *text,
		      struct ckpt_pair *pair, struct error *err)
{
	const char *equals = strcmp(option, "metric") == 0 ? strrchr(text, '=') : strchr(text, '=');
	if (!equals)
		return usage_error(call, err, "--%s %s is not NAME=VALUE", option, text);
	pair->name = arena_copy(&call->arena, text, equals - text);
	pair->value = equals + 1;
	return pair->name ? 0 : error_memory(err);
}

static int metrics_parse(struct invocation *call, struct ckpt_save_options *options,
			 struct error *err)
{
	const char *const *given = option_values(call, "metric", &options->metric_count);
	struct ckpt_metric *metrics =
		arena_array(&call->arena, options->metric_count + 1, sizeof(*metrics));
	if (!metrics)
		return error_memory(err);
	for (size_t i = 0; i < options->metric_count; i++) {
		struct ckpt_pair pair;
		char *end;
		if (pair_split(call, "metric", given[i], &pair, err) < 0)
			return error_code(err);
		metrics[i] = (struct ckpt_metric){ pair.name, strtod(pair.value, &end) };
		if (end == pair.value || *end)
			return usage_error(call, err,
					   "--metric %s is no number; text goes in --meta",
					   given[i]);
	}
	options->metrics = metrics;
	return 0;
}

static int meta_parse(struct invocation *call, struct ckpt_save_options *options, struct error *err)
{
	const char *const *given = option_values(call, "meta", &options->meta_count);
	struct ckpt_pair *meta = arena_array(&call->arena, options->meta_count + 1, sizeof(*meta));
	if (!meta)
		return error_memory(err);
	for (size_t i = 0; i < options->meta_count; i++)
		if (pair_split(call, "meta", given[i], &meta[i], err) < 0)
			return error_code(err);
	options->meta = meta;
	return 0;
}

static void warn(void *bar, const char *message)
{
	progress_bar_clear(bar);
	print_diagnostic("warning: %s", message);
}

static int report(const struct invocation *call, json_t *result, double seconds, struct error *err)
{
	json_t *checkpoint = json_object_get(result, "checkpoint");
	long long nan_count = field_integer(checkpoint, "nan_count");
	if (nan_count > 0)
		print_diagnostic("warning: %s holds %lld NaN value%s, counting infinities, so it "
				 "is not healthy",
				 call->operands[1], nan_count, plural(nan_count));
	struct error prune;
	if (frame_error_decode(json_object_get(result, "prune"), &prune) < 0)
		print_diagnostic("warning: %s", prune.message);
	if (call->json) {
		if (json_object_set(checkpoint, "new_bytes", json_object_get(result, "new_bytes")) <
		    0)
			return error_memory(err);
		return print_json(json_incref(checkpoint), err);
	}
	bool is_history = field_present(json_object_get(checkpoint, "lineage"), "position");
	print_line("Stored %s@%lld%s: %s in %.1fs, adding %s to the store.", call->operands[0],
		   field_integer(checkpoint, "step"), is_history ? " as history" : "",
		   size_text(field_integer(checkpoint, "logical_bytes")).text, seconds,
		   size_text(field_integer(result, "new_bytes")).text);
	return 0;
}

static int put_run(struct invocation *call, struct error *err)
{
	const char *run = call->operands[0], *path = call->operands[1];
	if (access(path, F_OK) < 0 && errno == ENOENT && access(run, F_OK) == 0)
		return error_set(err, -ENOENT,
				 "there is no file or folder \"%s\", but there is \"%s\"; the "
				 "order is: ckpt put RUN PATH",
				 path, run);
	if (strchr(run, '@'))
		return usage_error(call, err, "put takes a run without @; give --step or --tag");
	struct ckpt_save_options options = { .size = sizeof(options) };
	options.tags = option_values(call, "tag", &options.tag_count);
	int64_t step = CKPT_NEXT_STEP;
	ckpt_client *client;
	call->needs_no_store = true;
	if (run_name_check(run, err) < 0 || option_count(call, "step", &step, err) < 0 ||
	    metrics_parse(call, &options, err) < 0 || meta_parse(call, &options, err) < 0 ||
	    request_check_own(call, err) < 0 || request_client(call, &client, err) < 0)
		return error_code(err);

	struct progress_bar bar;
	struct put_hooks hooks = { progress_bar_start(&bar, "put"), warn, &bar };
	json_t *result;
	int rc = put_path(client, run, step, path, &options, &hooks, &result, err);
	progress_bar_clear(&bar);
	if (rc < 0)
		return rc;
	rc = report(call, result, (clock_monotonic_ms() - bar.started_ms) / 1000.0, err);
	json_decref(result);
	if (ckpt_mirror_notice(client) == CKPT_NO_REMOTE)
		print_diagnostic("%s", ckpt_last_error());
	int64_t timeout_ms = client_options(client)->timeout_ms;
	if (rc == 0 && (rc = ckpt_mirror_wait(client, NULL, timeout_ms ? timeout_ms : -1)) < 0)
		error_format(err, rc, "%s", ckpt_last_error());
	return rc;
}

const struct command put_command = {
	.name = "put",
	.operands = "RUN PATH",
	.operands_min = 2,
	.operands_max = 2,
	.summary = "store a file, or the contents of a folder",
	.description =
		"Returns when the checkpoint is durable, and with CKPT_MIRROR, copied there.\n"
		"Without --step, a name such as\n"
		"checkpoint-500, step_500.pt or 500 gives the step, and any other name gives\n"
		"the newest step plus one. A lower step than the newest is imported as history if\n"
		"its files are older than that save, and is otherwise a rollback.",
	.examples = "ckpt put gpt out/checkpoint-500\n"
		    "ckpt put gpt last.pt --step 900 --metric val_loss=2.31 --tag release\n"
		    "ckpt put gpt model.safetensors --meta commit=4f2a9c1",
	.options =
		(const struct option_spec[]){
			{ "step", "N", "the training step", false },
			{ "metric", "NAME=NUMBER", "a number to list, sort and keep the best by",
			  true },
			{ "meta", "NAME=TEXT", "text to keep with the checkpoint", true },
			{ "tag", "TAG", "name the checkpoint, and protect it from retention",
			  true },
			{ 0 },
		},
	.run = put_run,
};
