/* ckpt policy: shows or sets what a run keeps. */
#include "client/cli/commands/policy.h"

#include "client/cli/arguments.h"
#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/cli/request.h"
#include "proto/name.h"
#include "proto/rules/policy.h"

#include <string.h>

int policy_from_options(const struct invocation *call, json_t **policy, struct error *err)
{
	json_t *rules = NULL;
	for (const struct option_spec *spec = policy_options; spec->name; spec++) {
		size_t count;
		const char *const *values = option_values(call, spec->name, &count);
		if (count > 0 && !rules && !(rules = json_object()))
			return error_memory(err);
		for (size_t i = 0; i < count; i++) {
			if (policy_add(rules, spec->name, values[i], err) < 0) {
				json_decref(rules);
				return error_code(err);
			}
		}
	}
	*policy = rules;
	return 0;
}

/* What to send: rules, {} to keep all, null to unset, or NULL only to ask. */
static int change_parse(const struct invocation *call, json_t **change, struct error *err)
{
	bool keep_all = option_given(call, "keep-all"), unset = option_given(call, "unset");
	json_t *rules;
	if (options_exclusive(call, "keep-all", "unset", err) < 0 ||
	    policy_from_options(call, &rules, err) < 0)
		return error_code(err);
	if (rules && (keep_all || unset)) {
		json_decref(rules);
		return usage_error(call, err, "--%s goes with no other rule",
				   unset ? "unset" : "keep-all");
	}
	*change = keep_all ? json_object() : unset ? json_null() : rules;
	return keep_all && !*change ? error_memory(err) : 0;
}

static void describe(const char *run, const json_t *reply, bool changed)
{
	const json_t *policy = json_object_get(reply, "policy");
	const char *source = field_text(reply, "source");
	const char *origin = strcmp(source, "default") == 0 ? " (the operator's default)"
			     : strcmp(source, "none") == 0  ? " (no policy is set)"
							    : "";
	if (json_object_size(policy) == 0) {
		print_line("%s keeps everything%s.", run, origin);
		return;
	}
	struct buffer rules = { 0 };
	policy_format(policy, &rules);
	print_line("%s: %s%s", run, buffer_text(&rules), origin);
	buffer_free(&rules);
	if (changed)
		print_line(
			"It applies from the next save or ckpt prune; prune --dry-run shows how.");
}

/* A policy may come before a run's first save, so a misspelt name is no error, but is shown. */
static void warn_if_empty(struct invocation *call, const char *run)
{
	struct error ignored;
	json_t *page;
	if (request_call(call, json_pack("{ssss}", "op", "list", "run", run), &page, &ignored) < 0)
		return;
	if (json_array_size(json_object_get(page, "items")) == 0)
		print_diagnostic("note: the run \"%s\" has no checkpoints yet", run);
	json_decref(page);
}

static int policy_run(struct invocation *call, struct error *err)
{
	const char *run = call->operands[0];
	json_t *change = NULL, *reply;
	if (run_name_check(run, err) < 0 || change_parse(call, &change, err) < 0)
		return error_code(err);
	bool changed = change != NULL;
	call->needs_no_store = json_is_object(change);
	int rc = request_call(call,
			      json_pack("{ssssso*}", "op", "policy", "run", run, "policy", change),
			      &reply, err);
	if (rc < 0)
		return rc;
	if (changed)
		warn_if_empty(call, run);
	if (field_present(reply, "warning"))
		print_diagnostic("warning: %s", field_text(reply, "warning"));
	if (call->json)
		return print_json(reply, err);
	describe(run, reply, changed);
	json_decref(reply);
	return 0;
}

const struct command policy_command = {
	.name = "policy",
	.operands = "RUN",
	.operands_min = 1,
	.operands_max = 1,
	.summary = "show or set what a run keeps",
	.description =
		"The rules given replace the run's earlier ones, and apply after each save and\n"
		"at ckpt prune. Whatever they say, the newest, the newest healthy, the furthest,\n"
		"the best, tagged ones and those being read all stay.",
	.examples = "ckpt policy gpt\n"
		    "ckpt policy gpt --keep-last 3 --keep-best val_loss --keep-every 10000\n"
		    "ckpt policy gpt --keep-last 20 --thin 'optimizer*:2' --max-size 2TB\n"
		    "ckpt policy gpt --keep-all",
	.options =
		(const struct option_spec[]){
			{ "keep-all", NULL, "keep everything, whatever the operator's default",
			  false },
			{ "unset", NULL, "fall back to the operator's default, if there is one",
			  false },
			{ 0 },
		},
	.takes_policy = true,
	.run = policy_run,
};
