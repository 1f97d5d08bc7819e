/* ckpt rm: deletes checkpoints, a whole run, or all of one user's runs. */
#include "client/cli/commands/listing.h"
#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/cli/request.h"
#include "client/cli/text.h"
#include "client/remote/revise.h"
#include "proto/name.h"

static const char space_note[] = "Space comes back in the background; ckpt gc frees it all now.";

static int run_remove(struct invocation *call, const char *run, struct error *err)
{
	if (call->operand_count > 0)
		return usage_error(call, err, "give either RUN@WHICH or --run RUN");
	json_t *reply;
	if (options_exclusive(call, "run", "remote", err) < 0 || run_name_check(run, err) < 0 ||
	    request_call(call,
			 json_pack("{sssssb}", "op", "remove_run", "run", run, "force",
				   option_given(call, "force")),
			 &reply, err) < 0)
		return error_code(err);
	long long count = field_integer(reply, "removed");
	json_decref(reply);
	if (call->json)
		return print_json(json_pack("{sI}", "removed", count), err);
	print_line("Removed the run %s and its %lld checkpoint%s.", run, count, plural(count));
	print_line("%s", space_note);
	return 0;
}

/* Sets `tagged` in each run, to the number of its checkpoints that have a tag. */
static int tagged_count(struct invocation *call, const json_t *runs, long long *total,
			struct error *err)
{
	size_t index;
	json_t *run;
	json_array_foreach(runs, index, run) {
		json_t *checkpoints;
		if (request_checkpoints(call, run, &checkpoints, err) < 0)
			return error_code(err);
		long long count = 0;
		for (size_t i = 0; i < json_array_size(checkpoints); i++)
			count += json_array_size(json_object_get(json_array_get(checkpoints, i),
								 "tags")) > 0;
		json_decref(checkpoints);
		*total += count;
		if (json_object_set_new(run, "tagged", json_integer(count)) < 0)
			return error_memory(err);
	}
	return 0;
}

static int removals_print(const struct invocation *call, json_t *runs, long long tagged,
			  struct error *err)
{
	long long count = 0;
	for (size_t i = 0; i < json_array_size(runs); i++)
		count += field_integer(json_array_get(runs, i), "checkpoints");
	if (call->json)
		return print_json(json_pack("{sIsO}", "removed", count, "runs", runs), err);
	bool is_dry = option_given(call, "dry-run");
	int rc = listing_print_runs(runs, err);
	print_line("%s %zu run%s of %s, with %lld checkpoint%s. %s",
		   is_dry ? "Would remove" : "Removed", json_array_size(runs),
		   plural(json_array_size(runs)), option_value(call, "owner"), count, plural(count),
		   is_dry ? "Nothing was changed." : space_note);
	if (is_dry && tagged && !option_given(call, "force"))
		print_line("That needs --force, for %lld tagged checkpoint%s.", tagged,
			   plural(tagged));
	return rc;
}

/* A run that cannot be removed, such as one that a job is writing, does not stop the others. */
static int owner_remove(struct invocation *call, struct error *err)
{
	const char *owner = option_value(call, "owner");
	if (!owner || strcmp(owner, "*") == 0 || call->operand_count > 0)
		return usage_error(call, err, "--all takes --owner USER, and no checkpoint's name");
	json_t *runs = NULL;
	if (options_exclusive(call, "all", "run", err) < 0 ||
	    options_exclusive(call, "all", "remote", err) < 0 || request_runs(call, &runs, err) < 0)
		return error_code(err);

	bool force = option_given(call, "force"), is_dry = option_given(call, "dry-run");
	long long tagged = 0;
	size_t stayed = 0;
	int rc = tagged_count(call, runs, &tagged, err);
	if (rc == 0 && tagged && !force && !is_dry)
		rc = error_set(
			err, ERROR_BUSY,
			"%s has %lld tagged checkpoint%s, so nothing was removed; use --force",
			owner, tagged, plural(tagged));
	for (size_t i = 0; rc == 0 && !is_dry && i < json_array_size(runs); i++) {
		json_t *reply = NULL;
		rc = request_call(call,
				  json_pack("{sssssb}", "op", "remove_run", "run",
					    field_text(json_array_get(runs, i), "run"), "force",
					    force),
				  &reply, err);
		json_decref(reply);
		if (rc == ERROR_BUSY) {
			print_diagnostic("%s", err->message);
			json_array_remove(runs, i--);
			stayed++;
		}
		rc = rc == ERROR_BUSY || rc == ERROR_NOT_FOUND ? 0 : rc;
	}
	if (rc == 0)
		rc = removals_print(call, runs, tagged, err);
	json_decref(runs);
	if (rc == 0 && stayed)
		return error_set(err, ERROR_BUSY, "%zu run%s of %s stayed", stayed, plural(stayed),
				 owner);
	return rc;
}

/* All of them before the first deletion, so that a typing error deletes nothing. */
static int refs_parse(struct invocation *call, struct source_ref *refs, struct error *err)
{
	for (size_t i = 0; i < call->operand_count; i++) {
		if (ref_parse(call, call->operands[i], &refs[i], err) < 0)
			return error_code(err);
		if (!refs[i].which)
			return error_set(
				err, ERROR_INVALID,
				"say what to remove: ckpt rm %s@WHICH for one checkpoint, or "
				"ckpt rm --run %s for the whole run",
				refs[i].run, refs[i].run);
	}
	return 0;
}

static int removal_request(struct invocation *call, const struct source_ref *ref,
			   json_t **checkpoint, struct error *err)
{
	bool force = option_given(call, "force");
	struct remote *remote = NULL;
	json_t *reply = NULL;
	int rc = ref->remote ? request_remote(call, &remote, err)
			     : request_call(call,
					    json_pack("{sssssssbsb}", "op", "remove", "run",
						      ref->run, "which", ref->which, "force", force,
						      "local", option_given(call, "local")),
					    &reply, err);
	*checkpoint = json_incref(json_object_get(reply, "checkpoint"));
	request_update_mirror(call, *checkpoint);
	if (remote)
		rc = revise_remove(remote,
				   (struct revision){ .run = ref->run, .which = ref->which }, force,
				   checkpoint, err);
	json_decref(reply);
	remote_close(remote);
	return rc;
}

static int checkpoint_remove(struct invocation *call, const struct source_ref *ref, json_t *removed,
			     struct error *err)
{
	json_t *checkpoint;
	int rc = removal_request(call, ref, &checkpoint, err);
	if (rc < 0)
		return rc;
	if (!call->json)
		print_line("Removed %s@%lld (id %lld).", ref->run,
			   field_integer(checkpoint, "step"), field_integer(checkpoint, "id"));
	return json_array_append_new(removed, checkpoint) < 0 ? error_memory(err) : 0;
}

static int rm_run(struct invocation *call, struct error *err)
{
	if (option_given(call, "all"))
		return owner_remove(call, err);
	if (option_given(call, "dry-run"))
		return usage_error(call, err, "--dry-run goes with --all");
	if (option_given(call, "run"))
		return run_remove(call, option_value(call, "run"), err);
	if (call->operand_count == 0)
		return usage_error(call, err,
				   "rm needs RUN@WHICH, --run RUN, or --all --owner USER");

	struct source_ref *refs = arena_array(&call->arena, call->operand_count, sizeof(*refs));
	json_t *removed = json_array();
	int rc = refs && removed ? refs_parse(call, refs, err) : error_memory(err);
	for (size_t i = 0; rc == 0 && i < call->operand_count; i++)
		rc = checkpoint_remove(call, &refs[i], removed, err);
	if (rc == 0 && call->json)
		rc = print_json(json_pack("{sIsO}", "removed", (json_int_t)call->operand_count,
					  "checkpoints", removed),
				err);
	else if (rc == 0 && !option_given(call, "remote"))
		print_line("%s", space_note);
	json_decref(removed);
	return rc;
}

const struct command rm_command = {
	.name = "rm",
	.operands = "RUN@WHICH...",
	.operands_max = SIZE_MAX,
	.summary = "delete checkpoints, a whole run, or all of a user's runs",
	.description =
		"Works on a full disk. Space comes back in the background, or with ckpt gc; what\n"
		"other checkpoints share stays. ckpt ls RUN shows what each would free. The run's\n"
		"mirror loses the checkpoint too, but keeps a run that --run deletes.",
	.examples = "ckpt rm gpt@500 gpt@600\n"
		    "ckpt rm gpt@release --force\n"
		    "ckpt rm --run gpt\n"
		    "ckpt rm --all --owner alice --dry-run",
	.options =
		(const struct option_spec[]){
			{ "run", "RUN", "delete this run and all its checkpoints", false },
			{ "all", NULL, "delete every run of the user that --owner names", false },
			{ "dry-run", NULL, "with --all, only list them", false },
			{ "force", NULL, "even what is tagged or being read", false },
			{ "local", NULL, "leave the copy on the run's mirror", false },
			{ "remote", "REMOTE", "delete the copy there, not that in the store",
			  false },
			{ 0 },
		},
	.run = rm_run,
};
