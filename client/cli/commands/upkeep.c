/* ckpt gc, compact, verify and stop: one request each, about the store as a whole. */
#include "client/cli/field.h"
#include "client/cli/request.h"
#include "client/cli/table.h"
#include "client/cli/text.h"
#include "client/remote/transfer/transfer.h"
#include "proto/name.h"
#include "proto/quantity.h"

static int gc_run(struct invocation *call, struct error *err)
{
	json_t *reply;
	int rc = request_call(call, json_pack("{ss}", "op", "gc"), &reply, err);
	if (rc < 0)
		return rc;
	long long freed_bytes = field_integer(reply, "freed_bytes");
	long long removed = field_integer(reply, "packs_removed");
	if (call->json)
		rc = print_json(json_incref(reply), err);
	else if (freed_bytes > 0)
		print_line("Freed %s: %lld pack%s removed, %lld rewritten.",
			   size_text(freed_bytes).text, removed, plural(removed),
			   field_integer(reply, "packs_rewritten"));
	else
		print_line("Nothing left to free: the daemon also frees space in the background. "
			   "ckpt prune and ckpt rm make more room.");
	if (field_present(reply, "warning"))
		print_diagnostic("warning: %s", field_text(reply, "warning"));
	json_decref(reply);
	return rc;
}

const struct command gc_command = {
	.name = "gc",
	.operands = "",
	.summary = "free the space that no checkpoint uses",
	.description = "Deletes no checkpoint, and is safe beside saves and restores.",
	.examples = "ckpt rm gpt@500 && ckpt gc",
	.run = gc_run,
};

static int compact_run(struct invocation *call, struct error *err)
{
	const char *run = call->operands[0];
	json_t *reply;
	if ((run && run_name_check(run, err) < 0) ||
	    request_call(call,
			 json_pack("{ssss*sb}", "op", "compact", "run", run, "all",
				   option_given(call, "all")),
			 &reply, err) < 0)
		return error_code(err);
	int rc = 0;
	long long chunks = field_integer(reply, "deltas") + field_integer(reply, "roundings") +
			   field_integer(reply, "wholes");
	if (call->json)
		rc = print_json(json_incref(reply), err);
	else if (chunks > 0)
		print_line("Stored %lld chunk%s anew and freed %s.", chunks, plural(chunks),
			   size_text(field_integer(reply, "freed_bytes")).text);
	else if (!field_present(reply, "warning"))
		print_line("Nothing more to compact.");
	if (field_present(reply, "warning"))
		print_diagnostic("warning: %s", field_text(reply, "warning"));
	json_decref(reply);
	return rc;
}

const struct command compact_command = {
	.name = "compact",
	.operands = "[RUN]",
	.operands_max = 1,
	.summary = "store older checkpoints as differences from newer ones",
	.description =
		"The daemon does this by itself when it is idle; this does it now, at full speed.\n"
		"Without RUN, every run that you can see. It loses no bit, and is safe beside\n"
		"saves and restores. A run's two newest checkpoints stay whole, so that damage\n"
		"to one cannot spoil the other.",
	.examples = "ckpt compact\n"
		    "ckpt compact gpt --all",
	.options =
		(const struct option_spec[]){
			{ "all", NULL, "the two newest too: for a run that has ended", false },
			{ 0 },
		},
	.run = compact_run,
};

static int damage_print(const json_t *damaged, struct error *err)
{
	struct table table = { 0 };
	table_columns(&table, "CHECKPOINT OWNER >ID FILE KEY PROBLEM");
	size_t index;
	json_t *item;
	json_array_foreach(damaged, index, item) {
		table_cell(&table, STYLE_RED, "%s@%lld", field_text(item, "run"),
			   field_integer(item, "step"));
		table_text(&table, field_text(item, "owner"));
		table_cell(&table, STYLE_DIM, "%lld", field_integer(item, "id"));
		table_text(&table, field_text(item, "file"));
		table_text(&table, field_text(item, "key"));
		table_text(&table, field_text(item, "message"));
	}
	return table_print(&table, err);
}

static int verdict_print(const json_t *reply, bool is_remote, struct error *err)
{
	const json_t *damaged = json_object_get(reply, "damaged");
	size_t places = json_array_size(damaged);
	long long checkpoints = field_integer(reply, "checkpoints");
	int rc = damage_print(damaged, err);
	print(STYLE_PLAIN, "Checked %lld checkpoint%s, %s: ", checkpoints, plural(checkpoints),
	      size_text(field_integer(reply, "bytes")).text);
	if (places == 0) {
		print_line("all sound.");
		return rc;
	}
	print_line("damage in %zu place%s.", places, plural(places));
	print_line("%s. Until then, use RUN@healthy.",
		   is_remote ? "Pushing each again mends it"
			     : "Saving the same data again heals it");
	return rc;
}

/* Adds to `reply` the verdict on one user's folder in a backup. */
static int owner_verify(struct invocation *call, const struct remote *backup, const char *folder,
			json_t *reply, struct error *err)
{
	struct buffer address = { 0 };
	struct remote *remote = NULL;
	json_t *part = NULL;
	buffer_printf(&address, "%s%s%s", backup->address,
		      strchr(backup->address, '\0')[-1] == '/' ? "" : "/", folder);
	int rc = address.failed
			 ? error_memory(err)
			 : remote_open(buffer_text(&address), backup->deadline, &remote, err);
	if (rc == 0)
		rc = verify_remote(call->client, remote, &(struct source_ref){ 0 }, &part, err);
	if (rc == 0 && json_array_extend(json_object_get(reply, "damaged"),
					 json_object_get(part, "damaged")) < 0)
		rc = error_memory(err);
	for (const char *const *sum = (const char *[]){ "checkpoints", "bytes", NULL }; *sum; sum++)
		json_integer_set(json_object_get(reply, *sum),
				 field_integer(reply, *sum) + field_integer(part, *sum));
	json_decref(part);
	remote_close(remote);
	buffer_free(&address);
	return rc;
}

/* Without a run, this covers all that `pull --all` would restore. A remote with nothing in it is
 * not called sound, since a misspelt address looks the same. The caller frees any `reply`. */
static int remote_verify(struct invocation *call, const struct source_ref *ref, json_t **reply,
			 struct error *err)
{
	struct remote *remote = NULL;
	json_t *folders = NULL, *unused;
	const char *folder;
	int rc;
	if ((rc = request_remote(call, &remote, err)) == 0 &&
	    (rc = verify_remote(call->client, remote, ref, reply, err)) == 0 && !ref->run)
		rc = remote_list(remote, LIST_FOLDERS, "", "~", &folders, err);
	json_object_foreach(folders, folder, unused)
		if (rc == 0)
			rc = owner_verify(call, remote, folder, *reply, err);
	if (rc == 0 && field_integer(*reply, "checkpoints") == 0)
		rc = error_set(err, ERROR_NOT_FOUND, "there is nothing to verify: %s has no runs",
			       remote->address);
	json_decref(folders);
	remote_close(remote);
	return rc;
}

static int verify_run(struct invocation *call, struct error *err)
{
	struct source_ref ref = { 0 };
	json_t *reply = NULL;
	int rc = call->operands[0] ? ref_parse(call, call->operands[0], &ref, err) : 0;
	if (rc == 0 && !option_given(call, "remote"))
		rc = request_call(call,
				  json_pack("{ssss*ss*sb}", "op", "verify", "run", ref.run, "which",
					    ref.which, "background",
					    option_given(call, "background")),
				  &reply, err);
	else if (rc == 0)
		rc = remote_verify(call, &ref, &reply, err);
	bool found = json_array_size(json_object_get(reply, "damaged")) > 0;
	if (rc == 0)
		rc = call->json ? print_json(json_incref(reply), err)
				: verdict_print(reply, option_given(call, "remote"), err);
	json_decref(reply);
	return rc == 0 && found ? COMMAND_FOUND : rc;
}

const struct command verify_command = {
	.name = "verify",
	.operands = "[REF]",
	.operands_max = 1,
	.summary = "read stored data back and check it",
	.description = "Checks one checkpoint, a whole run, or all that you can see. Names each\n"
		       "checkpoint and tensor that is damaged, and then exits with status 1.",
	.examples = "ckpt verify\n"
		    "ckpt verify gpt\n"
		    "ckpt verify gpt@latest --json\n"
		    "ckpt verify gpt --remote s3://bucket/runs",
	.options =
		(const struct option_spec[]){
			{ "background", NULL, "use only spare CPU and disk time", false },
			{ "remote", "REMOTE", "check the copies there, and mark those that fail",
			  false },
			{ 0 },
		},
	.run = verify_run,
};

static int stop_run(struct invocation *call, struct error *err)
{
	ckpt_client *client;
	call->needs_no_store = true;
	int rc = request_client(call, &client, err);
	if (rc < 0)
		return rc;
	client_forbid_start(client);
	rc = request_call(call, json_pack("{ss}", "op", "stop"), NULL, err);
	if (rc < 0 && rc != -ECONNREFUSED)
		return rc;
	if (call->json)
		return print_json(json_pack("{sb}", "stopped", rc == 0), err);
	print_line(rc == 0 ? "Stopped the daemon." : "No daemon is running.");
	return 0;
}

const struct command stop_command = {
	.name = "stop",
	.operands = "",
	.summary = "let saves finish, then stop the daemon",
	.description =
		"Returns once every acknowledged save is durable. It is fine if no daemon runs.",
	.examples = "ckpt stop\n"
		    "ckpt stop --store /scratch/ckpt --timeout 5m",
	.run = stop_run,
};
