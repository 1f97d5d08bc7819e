/* ckpt put: stores a file or a folder as a checkpoint, or several as one each. */
#include "client/cli/commands/put.h"

#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/cli/progress_bar.h"
#include "client/cli/request.h"
#include "client/cli/text.h"
#include "client/files/import.h"
#include "client/files/put.h"
#include "client/files/step_name.h"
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

int put_parse_facts(struct invocation *call, struct ckpt_save_options *options, struct error *err)
{
	int rc = metrics_parse(call, options, err);
	return rc < 0 ? rc : meta_parse(call, options, err);
}

int put_await_mirror(ckpt_client *client, struct error *err)
{
	if (ckpt_mirror_notice(client) == CKPT_NO_REMOTE)
		print_diagnostic("%s", ckpt_last_error());
	int64_t timeout_ms = client_options(client)->timeout_ms;
	int rc = ckpt_mirror_wait(client, NULL, timeout_ms ? timeout_ms : -1);
	return rc < 0 ? error_set(err, rc, "%s", ckpt_last_error()) : 0;
}

static void warn(void *bar, const char *message)
{
	progress_bar_clear(bar);
	print_diagnostic("warning: %s", message);
}

/* One of the paths. */
struct item {
	const char *path;
	int64_t step;
	json_t *metrics; /* that it holds */
	size_t place;	 /* on the command line */
	char label[48];	 /* "[2/10] ", or "" if it is the only one */
};

/* Adds the checkpoint's description to `done`. */
static int item_put(struct invocation *call, const struct item *item,
		    struct ckpt_save_options options, json_t *done, struct error *err)
{
	if (options.metric_count == 0) {
		struct ckpt_metric *held = arena_array(
			&call->arena, json_object_size(item->metrics) + 1, sizeof(*held));
		if (!held)
			return error_memory(err);
		const char *name;
		json_t *value;
		json_object_foreach(item->metrics, name, value)
			held[options.metric_count++] =
				(struct ckpt_metric){ name, json_metric_value(value) };
		options.metrics = held;
	}

	const char *run = call->operands[0];
	char label[sizeof(item->label) + 4];
	snprintf(label, sizeof(label), "%sput", item->label);
	struct progress_bar bar;
	struct put_hooks hooks = { progress_bar_start(&bar, label), warn, &bar,
				   .is_history = call->operand_count > 2 };
	json_t *result;
	int rc =
		put_path(call->client, run, item->step, item->path, &options, &hooks, &result, err);
	progress_bar_clear(&bar);
	if (rc < 0)
		return rc;

	json_t *checkpoint = json_object_get(result, "checkpoint");
	long long nan_count = field_integer(checkpoint, "nan_count");
	if (nan_count > 0)
		print_diagnostic("warning: %s holds %lld NaN value%s, counting infinities, so it "
				 "is not healthy",
				 item->path, nan_count, plural(nan_count));
	struct error prune;
	if (frame_error_decode(json_object_get(result, "prune"), &prune) < 0)
		print_diagnostic("warning: %s", prune.message);
	bool is_history = field_present(json_object_get(checkpoint, "lineage"), "position");
	if (!call->json)
		print_line("%sStored %s@%lld%s: %s in %.1fs, adding %s to the store.", item->label,
			   run, field_integer(checkpoint, "step"), is_history ? " as history" : "",
			   size_text(field_integer(checkpoint, "logical_bytes")).text,
			   (clock_monotonic_ms() - bar.started_ms) / 1000.0,
			   size_text(field_integer(result, "new_bytes")).text);
	if (json_object_set(checkpoint, "new_bytes", json_object_get(result, "new_bytes")) < 0 ||
	    json_array_append(done, checkpoint) < 0)
		rc = error_memory(err);
	json_decref(result);
	return rc;
}

enum presence {
	ABSENT,
	PRESENT,
	TAKEN /* by other contents */
};

/* Gives an enum presence. People delete their files once an import is done, so only a comparison
 * of the bytes may say that a path is stored already. A damaged copy counts as none. */
static int item_find(struct invocation *call, const struct item *item, json_t *done,
		     struct error *err)
{
	char step[24];
	snprintf(step, sizeof(step), "%lld", (long long)item->step);
	struct source_ref ref = { .run = call->operands[0], .which = step };
	struct source *stored = NULL;
	bool is_same = false;
	int rc = source_open_stored(call->client, &ref, client_deadline(call->client, 0), &stored,
				    err);
	if (rc == 0)
		rc = import_compare(stored, item->path, &is_same, err);
	if (is_same && !call->json)
		print_line("%sSkipped %s, which is there as %s.", item->label, item->path,
			   stored->name);
	if (is_same && (json_object_set_new(stored->info, "skipped", json_true()) < 0 ||
			json_array_append(done, stored->info) < 0))
		rc = error_memory(err);
	source_close(stored);
	if (rc == ERROR_NOT_FOUND || rc == ERROR_DAMAGED)
		return ABSENT;
	if (rc < 0 && rc != ERROR_PART_MISSING)
		return rc;
	return is_same ? PRESENT : TAKEN;
}

static int item_compare(const void *left, const void *right)
{
	const struct item *a = left, *b = right;
	if (a->step != b->step)
		return a->step < b->step ? -1 : 1;
	return (a->place > b->place) - (a->place < b->place);
}

static int items_import(struct invocation *call, struct item *items, size_t count,
			struct ckpt_save_options options, json_t *done, struct error *err)
{
	for (size_t i = 0; i < count; i++)
		if (items[i].step < 0)
			return error_set(
				err, ERROR_INVALID,
				"neither the name nor the contents of %s tell its step, so "
				"nothing is stored; leave it out, or put it alone with --step",
				items[i].path);
	qsort(items, count, sizeof(*items), item_compare);

	size_t left_out = 0;
	for (size_t i = 0; i < count; i++) {
		snprintf(items[i].label, sizeof(items[i].label), "[%zu/%zu] ", i + 1, count);
		int rc = item_find(call, &items[i], done, err);
		if (rc == ABSENT)
			rc = item_put(call, &items[i], options, done, err);
		if (rc < 0)
			return error_prefix(err, "stopped at %s", items[i].path);
		fflush(stdout);
		if (rc == TAKEN)
			print_diagnostic("%s is left out, since %s@%lld has other contents",
					 items[i].path, call->operands[0],
					 (long long)items[i].step);
		left_out += rc == TAKEN;
	}
	if (left_out == 0)
		return 0;
	return error_set(
		err, ERROR_CONFLICT,
		"%zu of the %zu paths %s not stored; put one alone to replace its step, or "
		"use another run",
		left_out, count, left_out == 1 ? "is" : "are");
}

static int put_run(struct invocation *call, struct error *err)
{
	const char *run = call->operands[0], *path = call->operands[1];
	size_t count = call->operand_count - 1;
	const char *last = call->operands[count];
	if (access(last, F_OK) < 0 && errno == ENOENT && access(run, F_OK) == 0)
		return error_set(err, -ENOENT,
				 "there is no file or folder \"%s\", but there is \"%s\"; the "
				 "order is: ckpt put RUN PATH",
				 last, run);
	if (strchr(run, '@'))
		return usage_error(call, err, "put takes a run without @; give --step or --tag");

	/* Whoever forgets the run before a glob would get a run that is named after a path. */
	if (count > 1 && step_from_path(run) >= 0 && access(run, F_OK) == 0)
		return usage_error(call, err, "%s looks like a checkpoint; name the run first",
				   run);
	if (count > 1 && (option_given(call, "step") || option_given(call, "metric") ||
			  option_given(call, "tag")))
		return usage_error(call, err,
				   "--step, --metric and --tag are for one checkpoint, and each of "
				   "these %zu paths is one; to store them as one, put their folder",
				   count);
	struct ckpt_save_options options = { .size = sizeof(options) };
	options.tags = option_values(call, "tag", &options.tag_count);
	int64_t step = CKPT_NEXT_STEP;
	ckpt_client *client;
	call->needs_no_store = true;
	if (run_name_check(run, err) < 0 || option_count(call, "step", &step, err) < 0 ||
	    put_parse_facts(call, &options, err) < 0 || request_check_own(call, err) < 0 ||
	    request_client(call, &client, err) < 0)
		return error_code(err);

	struct item *items = arena_array(&call->arena, count, sizeof(*items));
	json_t *done = json_array();
	int rc = items && done ? 0 : error_memory(err);
	for (size_t i = 0; rc == 0 && i < count; i++) {
		items[i] = (struct item){ call->operands[i + 1], .place = i };
		if (options.metric_count == 0)
			rc = import_describe(items[i].path, &items[i].step, &items[i].metrics, err);
	}
	if (rc == 0 && count > 1)
		rc = items_import(call, items, count, options, done, err);
	else if (rc == 0)
		rc = item_put(call, &(struct item){ path, step, items->metrics, 0, "" }, options,
			      done, err);
	if (rc == 0 && call->json)
		rc = print_json(json_incref(count > 1 ? done : json_array_get(done, 0)), err);
	for (size_t i = 0; items && i < count; i++)
		json_decref(items[i].metrics);
	json_decref(done);
	return rc < 0 ? rc : put_await_mirror(client, err);
}

const struct command put_command = {
	.name = "put",
	.operands = "RUN PATH...",
	.operands_min = 2,
	.operands_max = SIZE_MAX,
	.summary = "store a file, or the contents of a folder",
	.description =
		"Returns when the checkpoint is durable, and with CKPT_MIRROR, copied there.\n"
		"Without --step, a name such as\n"
		"checkpoint-500, step_500.pt or 500 gives the step, and any other name gives\n"
		"the newest step plus one. A lower step than the newest is imported as history if\n"
		"its files are older than that save, and is otherwise a rollback.\n"
		"Several paths are imported as a checkpoint each, in the order of their steps, "
		"and\n"
		"those that are stored already are skipped. Without --metric, a checkpoint gets\n"
		"the metrics that its files hold.",
	.examples = "ckpt put gpt out/checkpoint-500\n"
		    "ckpt put gpt out/checkpoint-*\n"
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
