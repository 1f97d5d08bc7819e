/* ckpt push and ckpt pull: copy a checkpoint to or from a remote. */
#include "client/cli/drain/drain.h"
#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/cli/progress_bar.h"
#include "client/cli/request.h"
#include "client/mirror/follow.h"
#include "client/remote/transfer/transfer.h"
#include "proto/name.h"
#include "proto/quantity.h"

#include <signal.h>
#include <unistd.h>

#define RETRY_S 5

static volatile sig_atomic_t caught_signal;

static void signal_catch(int number)
{
	caught_signal = number;
}

static bool signal_was_caught(void)
{
	return caught_signal != 0;
}

/* The first signal lets an upload be taken back, since S3 bills for those that are left. */
static void signals_defer(void)
{
	static const int numbers[] = { SIGINT, SIGTERM, SIGHUP };
	struct sigaction action = { .sa_handler = signal_catch,
				    .sa_flags = SA_RESETHAND | SA_RESTART };
	for (size_t i = 0; i < sizeof(numbers) / sizeof(*numbers); i++) {
		struct sigaction before;
		if (sigaction(numbers[i], NULL, &before) == 0 && before.sa_handler != SIG_IGN)
			sigaction(numbers[i], &action, NULL);
	}
	ckpt_set_interrupt(signal_was_caught);
}

static int report(const struct invocation *call, json_t *result, bool pushed, double seconds,
		  struct error *err)
{
	size_t index;
	json_t *message;
	json_array_foreach(json_object_get(result, "passed_over"), index, message)
		print_diagnostic("warning: passed over %s", json_string_value(message));
	if (call->json)
		return (option_given(call, "follow") ? print_json_line
						     : print_json)(json_incref(result), err);
	const char *run = field_text(result, "run"), *remote = call->operands[1];
	long long step = field_integer(result, "step");
	long long moved = field_integer(result, "transferred_bytes");
	if (field_flag(result, "made_folder"))
		print_line("Made the folder %s, which did not exist.", remote);
	if (moved == 0)
		print_line("%s already has %s@%lld.", pushed ? remote : "The store", run, step);
	else
		print_line("%s %s@%lld %s %s: %s in %.1fs.", pushed ? "Pushed" : "Pulled", run,
			   step, pushed ? "to" : "from", remote, size_text(moved).text, seconds);
	return 0;
}

static int order_prepare(struct invocation *call, struct transfer_order *order,
			 ckpt_client **client, struct error *err)
{
	if (call->operand_count < 2)
		return usage_error(call, err, "%s needs REF REMOTE, or --all REMOTE",
				   call->command->name);
	if (ref_parse(call, call->operands[0], &order->ref, err) < 0)
		return error_code(err);
	order->ref.remote = call->operands[1];
	return request_client(call, client, err);
}

static int order_run(struct invocation *call, ckpt_client *client, struct transfer_order *order,
		     struct error *err)
{
	struct progress_bar bar;
	order->progress = progress_bar_start(&bar, call->command->name);
	json_t *result;
	int rc = (order->parts ? push_checkpoint : pull_checkpoint)(client, order, &result, err);
	progress_bar_clear(&bar);
	if (caught_signal)
		raise(caught_signal);
	if (rc < 0)
		return rc;
	rc = report(call, result, order->parts,
		    (double)(clock_monotonic_ms() - bar.started_ms) / 1000, err);
	json_decref(result);
	return rc;
}

static int push_run(struct invocation *call, struct error *err)
{
	struct transfer_order order = {
		.parts = true,
		.commit = !option_given(call, "no-commit"),
		.force = option_given(call, "force"),
	};
	signals_defer();
	if (option_given(call, "all")) {
		int rc = drain_push(call, err);
		if (caught_signal)
			raise(caught_signal);
		return rc;
	}
	ckpt_client *client;
	int rc = order_prepare(call, &order, &client, err);
	return rc < 0 ? rc : order_run(call, client, &order, err);
}

static void print_warning(ckpt_client *client, const char *run, const struct error *trouble)
{
	(void)client, (void)run;
	print_diagnostic("warning: %s", trouble->message);
}

/* Only what concerns the store ends it. A pull is tried again for as long as the remote is down,
 * and a checkpoint that is damaged or gone there is passed over. */
static int pull_each(struct invocation *call, ckpt_client *client, struct transfer_order *order,
		     struct error *err)
{
	if (order->ref.which)
		return usage_error(call, err, "--follow takes a run, and begins at its newest");
	struct follow_order following = { order->ref.run, order->ref.remote, false, print_warning };
	ckpt_follower *follower = NULL;
	const json_t *next = NULL;
	int rc;
	if ((rc = follower_open(client, following, &follower, err)) == 0 &&
	    (rc = follower_next(follower, deadline_in(0), &next, err)) == 0 && !next) {
		print_diagnostic("note: %s has no checkpoint of \"%s\" yet; waiting for the first",
				 following.remote, following.run);
		if ((rc = follower_next(follower, client_deadline(client, 0), &next, err)) == 0 &&
		    !next)
			rc = error_set(err, ERROR_NOT_FOUND, "there is still no run \"%s\" in %s",
				       following.run, following.remote);
	}
	while (rc == 0 && next) {
		struct id_name which = id_name(field_integer(next, "id"));
		order->ref.which = which.text;
		struct deadline deadline = client_deadline(client, 0);
		while ((rc = order_run(call, client, order, err)) < 0 && remote_is_down(rc) &&
		       !deadline_passed(deadline)) {
			print_diagnostic("warning: %s; trying again", err->message);
			sleep(RETRY_S);
		}
		if (rc == ERROR_DAMAGED || rc == ERROR_NOT_FOUND || rc == -ESTALE) {
			print_diagnostic("warning: passed over %s@%lld: %s", order->ref.run,
					 field_integer(next, "step"), err->message);
			rc = 0;
		}
		order->ref.which = NULL;
		if (rc == 0 && (rc = output_finish(err)) == 0)
			rc = follower_next(follower, client_deadline(client, 0), &next, err);
	}
	ckpt_follow_close(follower);
	return rc;
}

static int pull_run(struct invocation *call, struct error *err)
{
	call->needs_no_store = true;
	if (option_given(call, "all"))
		return drain_pull(call, err);
	struct transfer_order order = { 0 };
	order.tags = option_values(call, "tag", &order.tag_count);
	ckpt_client *client;
	if (request_check_own(call, err) < 0 || order_prepare(call, &order, &client, err) < 0)
		return error_code(err);
	return (option_given(call, "follow") ? pull_each : order_run)(call, client, &order, err);
}

const struct command push_command = {
	.name = "push",
	.operands = "REF REMOTE",
	.operands_min = 1,
	.operands_max = 2,
	.summary = "copy a checkpoint to S3 or to a folder",
	.description =
		"REMOTE is s3://BUCKET/PREFIX, with the usual AWS_* settings, or a folder.\n"
		"Returns when the copy is durable. Parts that are there already are skipped, so\n"
		"pushing again is quick. It adds the store's tags to the remote's.",
	.examples = "ckpt push gpt s3://bucket/runs\n"
		    "ckpt push gpt@best /mnt/share/checkpoints\n"
		    "ckpt push --all s3://bucket/node12",
	.options =
		(const struct option_spec[]){
			{ "all", NULL, "in place of REF: all that you can see, with its owners",
			  false },
			{ "force", NULL, "upload every part again, whole", false },
			{ "no-commit", NULL, "only upload this node's parts of many ranks", false },
			{ 0 },
		},
	.run = push_run,
};

const struct command pull_command = {
	.name = "pull",
	.operands = "REF REMOTE",
	.operands_min = 1,
	.operands_max = 2,
	.summary = "copy a checkpoint from S3 or from a folder",
	.description =
		"REF is looked up on the remote. Every byte is checked against its SHA-256,\n"
		"and the checkpoint keeps its id, metrics and tags.",
	.examples = "ckpt pull gpt s3://bucket/runs\n"
		    "ckpt pull --all s3://bucket/node12\n"
		    "ckpt pull gpt@1000 /mnt/share/checkpoints --tag keep\n"
		    "ckpt pull gpt s3://bucket/runs --follow",
	.options =
		(const struct option_spec[]){
			{ "all", NULL, "in place of REF: restore what push --all has copied",
			  false },
			{ "tag", "TAG", "tag it too, so that the run's policy keeps it", true },
			{ "follow", NULL,
			  "go on pulling each new one, until none comes for --timeout", false },
			{ 0 },
		},
	.run = pull_run,
};
