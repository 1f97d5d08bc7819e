/* ckpt mirror: records a run's mirror and brings it up to date. With --agent it is the process that
 * does the copying, which clients start. */
#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/cli/request.h"
#include "client/cli/text.h"
#include "client/lib/core/launch.h"
#include "client/mirror/agent.h"
#include "client/mirror/hooks.h"
#include "client/mirror/view.h"
#include "proto/name.h"

#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* Leaves the trainer's session, so that no signal for the job's processes ends it early. */
static int agent_run(ckpt_client *client, const char *run, struct error *err)
{
	pid_t child = fork();
	if (child != 0)
		return child < 0 ? error_errno(err, -errno, "fork") : 0;
	setsid();
	closefrom(LAUNCH_READY_FD + 1);
	signal(SIGUSR1, SIG_IGN);
	signal(SIGUSR2, SIG_IGN);
	signal(SIGPIPE, SIG_IGN);
	sched_setscheduler(0, SCHED_BATCH, &(struct sched_param){ 0 });

	struct agent *agent = NULL;
	int rc = agent_open(client, run, &agent, err);
	dprintf(LAUNCH_READY_FD, "%s%s\n",
		rc == 0		   ? "ready"
		: rc == ERROR_BUSY ? "locked"
				   : "error: ",
		rc == 0 || rc == ERROR_BUSY ? "" : err->message);
	close(LAUNCH_READY_FD);
	if (rc == 0)
		agent_serve(agent);
	agent_close(agent);
	return 0;
}

/* A mistyped address must not replace a good one. */
static int address_check(ckpt_client *client, const char *name, struct error *err)
{
	struct remote_run run = { 0 };
	json_t *view = NULL;
	int rc;
	if ((rc = remote_open(client_mirror(client), client_deadline(client, 0), &run.remote,
			      err)) == 0 &&
	    (rc = remote_run_init(&run, run.remote, name, err)) == 0)
		rc = view_remote(&run, &view, err);
	json_decref(view);
	remote_close(run.remote);
	return rc;
}

/* Naming the mirror again also says that whatever it has lost is to be copied anew. */
static int address_record(struct invocation *call, ckpt_client *client, const json_t *run,
			  struct error *err)
{
	bool is_named = option_given(call, "to"), is_off = option_given(call, "off");
	bool inherits =
		call->operand_count > 0 && !field_present(run, "mirror") && client_mirror(client);
	if (!is_named && !is_off && !inherits)
		return 0;
	int rc = is_off ? 0 : address_check(client, field_text(run, "run"), err);
	return rc < 0 ? rc
		      : record_amend(
				client, field_text(run, "run"), is_off ? "" : client_mirror(client),
				json_pack("{s:b,s:{s:b}}", "move", true, "set", "reached", false),
				client_deadline(client, 0), err);
}

static void run_print(const json_t *run, bool has_failed)
{
	const char *name = field_text(run, "run"), *address = field_text(run, "mirror");
	long long lacking = field_integer(run, "unmirrored");
	if (!*address)
		print_line("%s has no mirror.", name);
	else if (lacking == 0)
		print_line("%s %s up to date in %s.", name, has_failed ? "may not be" : "is",
			   address);
	else
		print_line("%s has %lld checkpoint%s that %s lacks; `ckpt ls` marks them.", name,
			   lacking, plural(lacking), address);
}

/* The caller's own runs, or the one that is named. */
static int runs_find(struct invocation *call, json_t **runs, struct error *err)
{
	int rc = request_runs(call, runs, err);
	for (size_t i = rc < 0 ? 0 : json_array_size(*runs); i-- > 0;) {
		const json_t *run = json_array_get(*runs, i);
		if (field_integer(run, "uid") != geteuid() ||
		    (call->operand_count > 0 &&
		     strcmp(field_text(run, "run"), call->operands[0]) != 0))
			json_array_remove(*runs, i);
	}
	if (rc == 0 && call->operand_count > 0 && json_array_size(*runs) == 0)
		rc = error_set(err, ERROR_NOT_FOUND,
			       "you have no run \"%s\"; `ckpt ls` lists the runs",
			       call->operands[0]);
	return rc;
}

static int mirror_run(struct invocation *call, struct error *err)
{
	ckpt_client *client;
	if (option_given(call, "to") && !*option_value(call, "to"))
		return usage_error(call, err, "--to is empty; to stop mirroring, give --off");
	if ((option_given(call, "off") || option_given(call, "agent")) && call->operand_count == 0)
		return usage_error(call, err, "name the run");
	if (options_exclusive(call, "to", "off", err) < 0 || request_check_own(call, err) < 0 ||
	    (call->operand_count > 0 && run_name_check(call->operands[0], err) < 0) ||
	    request_client(call, &client, err) < 0)
		return error_code(err);
	if (option_given(call, "agent"))
		return agent_run(client, call->operands[0], err);

	/* One run that fails does not keep the others from being copied. */
	json_t *runs = NULL, *run;
	size_t index;
	struct error failure = { 0 }, trouble;
	int rc = runs_find(call, &runs, err);
	json_array_foreach(runs, index, run) {
		if (rc == 0 && (rc = address_record(call, client, run, err)) == 0 &&
		    mirror_update(client, field_text(run, "run"), false, &trouble) < 0) {
			if (failure.code < 0)
				print_diagnostic("%s", failure.message);
			failure = trouble;
		}
		if (mirror_notice(client) < 0)
			print_diagnostic("warning: %s", ckpt_last_error());
	}
	json_decref(runs);
	runs = NULL;
	if (rc == 0)
		rc = runs_find(call, &runs, err);
	if (rc == 0 && call->operand_count > 0 && !option_given(call, "off") &&
	    !field_present(json_array_get(runs, 0), "mirror"))
		rc = error_set(err, ERROR_INVALID,
			       "run \"%s\" has no mirror; give it one with --to",
			       call->operands[0]);
	if (rc == 0 && call->json)
		rc = print_json(json_incref(runs), err);
	json_array_foreach(runs, index, run)
		if (rc == 0 && !call->json &&
		    (call->operand_count > 0 || field_present(run, "mirror")))
			run_print(run, failure.code < 0);
	json_decref(runs);
	if (rc == 0 && (rc = failure.code) < 0)
		*err = failure;
	return rc;
}

const struct command mirror_command = {
	.name = "mirror",
	.operands = "[RUN]",
	.operands_max = 1,
	.summary = "bring a run's mirror up to date",
	.description =
		"Copies all that the run's policy or a tag keeps, sends its tags and removals,\n"
		"and prunes the mirror. Without RUN, it does so for each of your runs that has a\n"
		"mirror. A run remembers the mirror that a trainer or --to has given it.",
	.examples = "ckpt mirror\n"
		    "ckpt mirror gpt --to s3://bucket/runs",
	.options =
		(const struct option_spec[]){
			{ "to", "REMOTE", "make this the mirror of RUN, or of all your runs",
			  false },
			{ "off", NULL, "stop mirroring the run; the mirror keeps what it has",
			  false },
			{ "agent", NULL, "go on copying in the background, as clients have it do",
			  false },
			{ 0 },
		},
	.run = mirror_run,
};
