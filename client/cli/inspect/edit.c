/* ckpt edit: saves a copy of a checkpoint with keys renamed, dropped or set. */
#include "client/inspect/edit/edit.h"

#include "client/cli/inspect/operand.h"
#include "client/cli/output.h"
#include "client/cli/progress_bar.h"
#include "client/formats/reader.h"
#include "proto/field.h"
#include "proto/name.h"
#include "proto/quantity.h"

#include <string.h>

static int apply_rename(struct rewrite *rewrite, const char *text, struct error *err)
{
	const char *equals = strchr(text, '=');
	if (!equals)
		return error_set(err, ERROR_INVALID, "write OLD=NEW; NEW may be empty");
	const char *old = arena_copy(rewrite->arena, text, (size_t)(equals - text));
	return old ? rewrite_rename(rewrite, old, equals + 1, err) : error_memory(err);
}

/* Both a key and JSON may hold '=', so the value begins at the first '=' that JSON follows. */
static int apply_set(struct rewrite *rewrite, const char *text, struct error *err)
{
	for (const char *equals = text; (equals = strchr(equals, '=')); equals++) {
		json_t *value = json_loads(equals + 1, JSON_DECODE_ANY, NULL);
		if (!value)
			continue;
		const char *glob = arena_copy(rewrite->arena, text, (size_t)(equals - text));
		int rc = glob ? rewrite_set(rewrite, glob, value, err) : error_memory(err);
		json_decref(value);
		return rc;
	}
	return error_set(err, ERROR_INVALID,
			 "write GLOB=JSON; text needs quotes, as in 'name=\"adam\"'");
}

static int apply_options(const struct invocation *call, struct edit *edit, const char *name,
			 struct error *err)
{
	static const struct {
		const char *option;
		int (*apply)(struct rewrite *rewrite, const char *text, struct error *err);
	} steps[] = { { "rename", apply_rename }, { "drop", rewrite_drop }, { "set", apply_set } };

	for (size_t step = 0; step < sizeof steps / sizeof *steps; step++) {
		size_t count;
		const char *const *texts = option_values(call, steps[step].option, &count);
		for (size_t i = 0; i < count; i++)
			if (steps[step].apply(&edit->rewrite, texts[i], err) < 0)
				return error_prefix(err, "%s: --%s %s", name, steps[step].option,
						    texts[i]);
	}
	return 0;
}

static int edit_run(struct invocation *call, struct error *err)
{
	call->needs_no_store = true;
	const char *run = option_value(call, "into");
	if (!run)
		return usage_error(call, err, "edit needs --into RUN: the source is never changed");
	if (run_name_check(run, err) < 0 || request_check_own(call, err) < 0)
		return error_code(err);

	struct ckpt_save_options options = { .size = sizeof options };
	options.tags = option_values(call, "tag", &options.tag_count);
	struct catalog catalog = { 0 };
	struct edit edit = { 0 };
	ckpt_client *client;
	json_t *report = NULL;
	int rc;
	if ((rc = operand_open(call, call->operands[0], true, &catalog, err)) == 0 &&
	    (rc = edit_begin(&edit, &catalog, err)) == 0 &&
	    (rc = option_count(call, "step", &edit.step, err)) == 0 &&
	    (rc = apply_options(call, &edit, catalog.source->name, err)) == 0 &&
	    (rc = request_client(call, &client, err)) == 0) {
		struct progress_bar bar;
		rc = edit_save(&edit, client, run, &options, progress_bar_start(&bar, "edit"),
			       &report, err);
		progress_bar_clear(&bar);
	}

	const json_t *checkpoint = json_object_get(report, "checkpoint");
	if (rc == 0 && call->json)
		rc = print_json(json_incref(report), err);
	else if (rc == 0)
		print_line("Stored %s@%lld with %lld renamed, %lld dropped and %lld set, adding %s "
			   "to the store.",
			   field_text(checkpoint, "run"), field_integer(checkpoint, "step"),
			   field_integer(report, "renamed"), field_integer(report, "dropped"),
			   field_integer(report, "set"),
			   size_text((uint64_t)field_integer(report, "new_bytes")).text);
	if (rc == 0)
		rc = operand_note_foreign(catalog.source, err);
	if (rc == 0 && name_promises_checkpoint(run))
		print_diagnostic("note: \"%s\" is a run in the store, not a file; `ckpt export` "
				 "writes a file",
				 run);
	json_decref(report);
	edit_free(&edit);
	catalog_close(&catalog);
	return rc;
}

const struct command edit_command = {
	.name = "edit",
	.operands = "SRC",
	.operands_min = 1,
	.operands_max = 1,
	.summary = "store a copy with keys renamed, dropped or set",
	.description =
		"Renames come first, then drops, then sets, and each must match something. The\n"
		"copy keeps the step and metrics, shares untouched chunks, and loads from Python.",
	.examples = "ckpt edit ./last.pt --into gpt --rename _orig_mod=\n"
		    "ckpt edit gpt@1000 --into mended --set 'optimizer.state.*.step=1000'\n"
		    "ckpt edit gpt@best --into weights --drop optimizer",
	.options =
		(const struct option_spec[]){
			{ "into", "RUN", "the run that gets the copy", false },
			{ "rename", "OLD=NEW", "replace whole components of keys; NEW may be empty",
			  true },
			{ "drop", "GLOB", "leave out the keys that match", true },
			{ "set", "GLOB=JSON", "replace values, or add a missing one", true },
			{ "step", "N", "the copy's step, if not that of SRC", false },
			{ "tag", "TAG", "name the copy, and protect it from retention", true },
			{ 0 },
		},
	.run = edit_run,
};
