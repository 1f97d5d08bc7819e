/* ckpt prune: applies retention and frees the space. Silent under cron when all is well. */
#include "client/cli/commands/policy.h"
#include "client/cli/field.h"
#include "client/cli/request.h"
#include "client/cli/table.h"
#include "client/cli/text.h"
#include "client/remote/sweep.h"
#include "proto/name.h"
#include "proto/quantity.h"

#include <string.h>

struct tally {
	size_t deleted, thinned;
};

static void row_add(struct table *table, const json_t *run, const json_t *checkpoint,
		    bool with_owner, struct tally *tally)
{
	const char *action = field_text(checkpoint, "action");
	bool deleted = strcmp(action, "delete") == 0, thinned = strcmp(action, "thin") == 0;
	tally->deleted += deleted;
	tally->thinned += thinned;
	table_text(table, field_text(run, "run"));
	table_text(table, with_owner ? field_text(run, "owner") : NULL);
	table_cell(table, STYLE_DIM, "%lld", field_integer(checkpoint, "id"));
	table_cell(table, STYLE_PLAIN, "%lld", field_integer(checkpoint, "step"));
	table_cell(table, deleted ? STYLE_RED : thinned ? STYLE_YELLOW : STYLE_GREEN, "%s", action);
	table_size(table, deleted || thinned ? json_object_get(checkpoint, "freed_bytes") : NULL);
	table_list(table, STYLE_PLAIN, json_object_get(checkpoint, "reasons"));
}

static int plan_print(const json_t *runs, struct tally *tally, struct error *err)
{
	size_t run_index, index;
	json_t *run, *checkpoint;
	bool with_owner = field_owners_differ(runs);

	struct table table = { 0 };
	table_columns(&table, "RUN OWNER >ID >STEP ACTION >FREES WHY");
	json_array_foreach(runs, run_index, run)
		json_array_foreach(json_object_get(run, "checkpoints"), index, checkpoint)
			row_add(&table, run, checkpoint, with_owner, tally);
	return table_print(&table, err);
}

static int report(const json_t *reply, bool dry_run, bool is_remote, struct error *err)
{
	const json_t *runs = json_object_get(reply, "runs");
	struct tally tally = { 0 };
	int rc = plan_print(runs, &tally, err);
	size_t index;
	json_t *run;
	json_array_foreach(runs, index, run)
		if (field_flag(run, "expired"))
			print_line("%s of %s has been idle for longer than the operator allows.",
				   field_text(run, "run"), field_text(run, "owner"));
	if (is_remote && tally.deleted && field_integer(reply, "freed_bytes") == 0)
		print_line("The checkpoints that stay were sent as differences from those that go, "
			   "so they still need that data.");
	struct quantity_text freed = size_text(field_integer(reply, "freed_bytes"));
	if (dry_run)
		print_line(
			"Would delete %zu checkpoint%s, thin %zu and free %s. Nothing was changed.",
			tally.deleted, plural(tally.deleted), tally.thinned, freed.text);
	else
		print_line("Deleted %zu checkpoint%s, thinned %zu and freed %s.", tally.deleted,
			   plural(tally.deleted), tally.thinned, freed.text);
	return rc;
}

/* Fails if some run's policy could not be applied in full. */
static int warnings_print(const json_t *reply, struct error *err)
{
	size_t index, failures = 0;
	json_t *run;
	bool with_owner = field_owners_differ(json_object_get(reply, "runs"));
	json_array_foreach(json_object_get(reply, "runs"), index, run) {
		failures += field_flag(run, "failed");
		if (field_present(run, "warning"))
			print_diagnostic("%s%s%s%s: %s",
					 field_flag(run, "failed") ? "" : "warning: ",
					 field_text(run, "run"), with_owner ? " of " : "",
					 with_owner ? field_text(run, "owner") : "",
					 field_text(run, "warning"));
	}
	if (field_present(reply, "warning"))
		print_diagnostic("warning: %s", field_text(reply, "warning"));
	return failures ? error_set(err, ERROR_INVALID, "retention fell short for %zu run%s",
				    failures, plural(failures))
			: 0;
}

/* Takes the plan's policy. */
static int prune_request(struct invocation *call, struct sweep_plan plan, json_t **reply,
			 struct error *err)
{
	if (!option_given(call, "remote"))
		return request_call(call,
				    json_pack("{ssss*so*sb}", "op", "prune", "run", plan.run,
					      "policy", plan.policy, "dry_run", plan.dry_run),
				    reply, err);
	struct remote *remote = NULL;
	int rc = request_remote(call, &remote, err);
	if (rc == 0)
		rc = sweep_remote(remote, plan, reply, err);
	remote_close(remote);
	json_decref(plan.policy);
	return rc;
}

static int prune_run(struct invocation *call, struct error *err)
{
	const char *run = call->operands[0];
	bool dry_run = option_given(call, "dry-run");
	json_t *policy, *reply;
	if ((run && run_name_check(run, err) < 0) || policy_from_options(call, &policy, err) < 0)
		return error_code(err);
	int rc = prune_request(
		call, (struct sweep_plan){ .run = run, .policy = policy, .dry_run = dry_run },
		&reply, err);
	if (rc < 0)
		return rc;
	if (call->json)
		rc = print_json(json_incref(reply), err);
	else if (dry_run || option_given(call, "verbose") || terminal_columns(stdout) > 0)
		rc = report(reply, dry_run, option_given(call, "remote"), err);
	if (rc == 0)
		rc = warnings_print(reply, err);
	json_decref(reply);
	return rc;
}

const struct command prune_command = {
	.name = "prune",
	.operands = "[RUN]",
	.operands_max = 1,
	.summary = "delete what a policy does not keep, and free the space",
	.description =
		"Without RUN, every run that you can see. Without rules, each run's own policy;\n"
		"rules given here apply once and are not stored. Unless its output is a terminal,\n"
		"prune is silent when all is well, and two may overlap.",
	.examples = "ckpt prune gpt --keep-last 3 --keep-best val_loss --dry-run\n"
		    "ckpt prune gpt --thin 'optimizer*:1'\n"
		    "ckpt prune",
	.options =
		(const struct option_spec[]){
			{ "dry-run", NULL, "say what would stay or go, and why", false },
			{ "verbose", NULL, "say what went, even if not on a terminal", false },
			{ "remote", "REMOTE", "prune s3://BUCKET/PREFIX or a folder, not the store",
			  false },
			{ 0 },
		},
	.takes_policy = true,
	.run = prune_run,
};
