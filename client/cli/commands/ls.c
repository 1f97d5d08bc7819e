/* ckpt ls: lists runs, or one run's checkpoints. */
#include "client/cli/commands/listing.h"
#include "client/cli/commands/selection.h"
#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/cli/request.h"
#include "client/cli/typo.h"
#include "proto/name.h"

#include <string.h>
#include <unistd.h>

/* In a user namespace, the daemon knows the caller by another uid than geteuid gives. A request
 * that names no owner reaches only the caller's own run, whose checkpoints show that uid. */
static long long own_uid(ckpt_client *client, const json_t *items, const char *run)
{
	long long uid = -1;
	for (size_t i = 0; uid < 0 && i < json_array_size(items) && (i == 0 || !run); i++) {
		struct error ignored;
		json_t *page;
		const char *name = run ? run : field_text(json_array_get(items, i), "run");
		if (client_call(client, json_pack("{ssss}", "op", "list", "run", name),
				client_deadline(client, 0), &page, &ignored) < 0)
			continue;
		const json_t *first = json_array_get(json_object_get(page, "items"), 0);
		uid = first ? field_integer(first, "uid") : -1;
		json_decref(page);
	}
	return uid < 0 ? geteuid() : uid;
}

/* Each line must lead another command to exactly what was listed. So another user's run carries its
 * owner, and a checkpoint goes by id, which stays right when a step is saved again. */
static void names_print(const struct invocation *call, const json_t *items, const char *run)
{
	bool has_owners = !option_given(call, "remote");
	long long own = has_owners ? own_uid(call->client, items, run) : 0;
	size_t index;
	json_t *item;
	json_array_foreach(items, index, item) {
		const char *name = run ? run : field_text(item, "run");
		if (has_owners && field_integer(item, "uid") != own)
			print(STYLE_PLAIN, "@%lld/", field_integer(item, "uid"));
		print_exact(name, strlen(name));
		if (run)
			print(STYLE_PLAIN, "@id:%lld", field_integer(item, "id"));
		print_newline();
	}
}

static int items_fetch(struct invocation *call, const char *run, json_t **items, struct error *err)
{
	if (run && strchr(run, '@'))
		return usage_error(
			call, err,
			"ls takes a run without @, and `ckpt show` looks inside one checkpoint");
	if (run && run_name_check(run, err) < 0)
		return error_code(err);
	if (!run && (option_given(call, "tag") || option_given(call, "healthy") ||
		     option_given(call, "metric")))
		return usage_error(call, err, "--tag, --healthy and --metric go with a RUN");
	return request_listing(call, run, !option_given(call, "quick"), items, err);
}

static int items_print(const struct invocation *call, const char *run, json_t *items, bool had_any,
		       struct error *err)
{
	if (call->json)
		return print_json(json_incref(items), err);
	if (option_given(call, "names"))
		names_print(call, items, run);
	else if (json_array_size(items) > 0)
		return run ? listing_print_checkpoints(call, items, err)
			   : listing_print_runs(items, err);
	else if (terminal_columns(stdout) > 0)
		print_line(had_any ? "Nothing matches."
			   : run   ? "This run has no checkpoints."
			   : option_given(call, "remote")
				   ? "No runs there yet. Copy one with: ckpt push REF REMOTE"
				   : "No runs yet. Store a checkpoint with: ckpt put RUN PATH");
	return 0;
}

static int ls_run(struct invocation *call, struct error *err)
{
	const char *run = call->operands[0];
	json_t *items = NULL;
	if (options_exclusive(call, "json", "names", err) < 0 ||
	    items_fetch(call, run, &items, err) < 0)
		return error_code(err);
	bool had_any = json_array_size(items) > 0;
	int rc = selection_apply(call, run ? LISTING_CHECKPOINTS : LISTING_RUNS, &items, err);
	if (rc == 0)
		rc = items_print(call, run, items, had_any, err);
	if (rc == 0 && !run && option_given(call, "remote"))
		typo_note_remote(call);
	json_decref(items);
	return rc;
}

const struct command ls_command = {
	.name = "ls",
	.operands = "[RUN]",
	.operands_max = 1,
	.summary = "list runs, or one run's checkpoints",
	.description =
		"SIZE is what was saved, STORED what it takes on disk, and FREES what deleting\n"
		"that checkpoint alone would give back.\n"
		"\n"
		"A FIELD of a run is run, owner, checkpoints, step, age, size or stored. One of\n"
		"a checkpoint is id, step, age, size, frees, host, meta.NAME or a metric. A TEST\n"
		"is a FIELD, one of < <= = != >= >, and a value; text is matched as a pattern.",
	.examples = "ckpt ls\n"
		    "ckpt ls --where 'run=gpt-*' --where 'age>7d' --sort stored --reverse\n"
		    "ckpt ls gpt --healthy --sort val_loss --limit 3\n"
		    "ckpt ls gpt --where 'step<1000' --names",
	.options =
		(const struct option_spec[]){
			{ "where", "TEST", "only those that pass, such as 'val_loss<2.5'", true },
			{ "tag", "TAG", "only checkpoints with this tag", false },
			{ "healthy", NULL, "only checkpoints without NaN or damage", false },
			{ "sort", "FIELD", "lowest first; by default by name, or oldest first",
			  false },
			{ "reverse", NULL, "highest first", false },
			{ "limit", "N", "only the first N", false },
			{ "metric", "NAME", "show this metric; by default the first six", true },
			{ "names", NULL, "print just names, one a line, for other commands",
			  false },
			{ "quick", NULL, "leave out FREES, which reads every manifest", false },
			{ "remote", "REMOTE", "list what is in s3://BUCKET/PREFIX or a folder",
			  false },
			{ 0 },
		},
	.run = ls_run,
};
