/* ckpt policy: shows or sets what a run keeps. */
#include "client/cli/policy.h"

#include "client/cli/arguments.h"
#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/cli/request.h"
#include "client/cli/suggest.h"
#include "proto/name.h"
#include "proto/policy.h"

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

/* If no checkpoint has any metric, none could be the best, however the rule is spelt. */
static int metric_check(const char *run, const char *metric, const json_t *checkpoints,
			struct error *err)
{
	struct suggestion suggestion = { .typed = metric };
	const char *name, *other = NULL;
	size_t index;
	json_t *checkpoint, *value;
	json_array_foreach(checkpoints, index, checkpoint) {
		json_object_foreach(json_object_get(checkpoint, "metrics"), name, value) {
			if (strcmp(name, metric) == 0)
				return 0;
			suggestion_offer(&suggestion, name);
			other = name;
		}
	}
	if (!other)
		return 0;
	return error_set(err, ERROR_INVALID,
			 "no checkpoint of \"%s\" has the metric \"%s\", so --keep-best keeps "
			 "none; did you mean \"%s\"?",
			 run, metric, suggestion.best ? suggestion.best : other);
}

/* Takes `checkpoints`. */
static int metrics_check(const char *run, const json_t *rules, json_t *checkpoints,
			 struct error *err)
{
	int rc = 0;
	for (size_t i = 0; rc == 0 && i < json_array_size(rules); i++)
		rc = metric_check(run, field_text(json_array_get(rules, i), "metric"), checkpoints,
				  err);
	json_decref(checkpoints);
	return rc;
}

static int runs_check(struct invocation *call, const json_t *rules, struct error *err)
{
	json_t *runs = NULL, *checkpoints;
	int rc = request_listing(call, NULL, false, &runs, err);
	for (size_t i = 0; rc == 0 && i < json_array_size(runs); i++) {
		const json_t *run = json_array_get(runs, i);
		rc = request_checkpoints(call, run, &checkpoints, err);
		if (rc == ERROR_NOT_FOUND)
			rc = 0;
		else if (rc == 0 &&
			 metrics_check(field_text(run, "run"), rules, checkpoints, err) < 0)
			rc = error_prefix(err, "these rules do not suit every run, so name one");
	}
	json_decref(runs);
	return rc;
}

int policy_check_metrics(struct invocation *call, const char *run, const json_t *policy,
			 struct error *err)
{
	const json_t *rules = json_object_get(policy, "keep_best");
	if (json_array_size(rules) == 0)
		return 0;
	if (!run)
		return runs_check(call, rules, err);
	json_t *checkpoints;
	int rc = request_listing(call, run, false, &checkpoints, err);
	if (rc < 0)
		return rc == ERROR_NOT_FOUND ? 0 : rc;
	return metrics_check(run, rules, checkpoints, err);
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
	/* Later saves may bring the metric, so the policy stands. */
	struct error doubt;
	if (changed && policy_check_metrics(call, run, json_object_get(reply, "policy"), &doubt) ==
			       ERROR_INVALID)
		print_diagnostic("warning: %s", doubt.message);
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
		"at ckpt prune. Whatever they say, the newest, the newest healthy, the best,\n"
		"tagged ones and those being read all stay.",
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
