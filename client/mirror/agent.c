#include "client/mirror/agent.h"

#include "client/mirror/act.h"
#include "client/mirror/view.h"
#include "proto/field.h"
#include "proto/frame.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* Work that failed, or that waits for other nodes, is tried again after a pause that doubles. */
#define RETRY_FIRST_MS 250
#define RETRY_MOST_MS 30000

/* How long it goes on trying once the run's writer has gone. */
#define LINGER_MS (10 * 60 * 1000)

/* How long it waits for a trainer to restart a daemon that has died. */
#define DAEMON_PATIENCE_MS 5000

struct agent {
	struct actor actor;
	struct connection *control; /* the daemon knows the agent by this connection */

	/* The keys of pushes that are made only once: those of parts whose others may be lost. */
	json_t *once;
};

/* What a round has come to. */
struct outcome {
	struct error failure, push_failure;
	json_t *report; /* as docs/protocol.md has it */
	bool is_unfinished;
};

/* The interrupt check takes no argument. A process has one agent. */
static const struct agent *serving;

static bool has_lost_daemon(void)
{
	return !connection_is_usable(serving->control);
}

/* Takes `fields`. */
static int control_call(struct agent *agent, json_t *fields, json_t **reply, struct error *err)
{
	json_t *request = json_pack("{s:s,s:s}", "op", "mirror_next", "run", agent->actor.name);
	json_object_update_new(request, fields);
	return connection_call(agent->control, (struct request){ .json = request }, DEADLINE_NEVER,
			       reply, NULL, err);
}

static int enter(struct agent *agent, struct error *err)
{
	connection_close(agent->control);
	agent->control = NULL;
	int rc = client_connect(agent->actor.client, deadline_in(DAEMON_PATIENCE_MS),
				&agent->control, err);
	return rc < 0 ? rc : control_call(agent, json_pack("{s:b}", "enter", true), NULL, err);
}

int agent_open(ckpt_client *client, const char *run, struct agent **agent, struct error *err)
{
	struct agent *made = calloc(1, sizeof(*made));
	if (!made)
		return error_memory(err);
	client_forbid_start(client);
	*made = (struct agent){ .actor = { .client = client, .name = run }, .once = json_object() };
	int rc = enter(made, err);
	if (rc < 0)
		agent_close(made);
	else
		*agent = made;
	return rc;
}

void agent_close(struct agent *agent)
{
	if (!agent)
		return;
	connection_close(agent->control);
	remote_close(agent->actor.run.remote);
	json_decref(agent->once);
	free(agent);
}

static json_t *error_field(const struct error *err)
{
	json_t *encoded = err->code < 0 ? frame_error_encode(err) : NULL;
	json_t *field = json_incref(json_object_get(encoded, "error"));
	json_decref(encoded);
	return field ? field : json_null();
}

/* Judges the round by its last plan, which had nothing more to propose. */
static void conclude(const struct actor *actor, const struct plan *plan, struct outcome *outcome)
{
	const char *address = actor->run.remote->address;
	struct error overtaken = { 0 }, awaited = { 0 };
	bool is_owing = plan->owed && (!plan->is_held || outcome->push_failure.code < 0);
	if (outcome->failure.code == 0 && is_owing && outcome->push_failure.code < 0)
		outcome->failure = outcome->push_failure;
	else if (outcome->failure.code == 0 && is_owing)
		error_format(&outcome->failure,
			     field_flag(plan->owed, "damaged") ? ERROR_DAMAGED : -ESTALE,
			     "%s@%lld is not in %s: %s", actor->name,
			     field_integer(plan->owed, "step"), address,
			     field_flag(plan->owed, "damaged") ? "the store's copy is damaged"
							       : "something deletes it there");
	if (plan->overtaken)
		error_format(
			&overtaken, ERROR_CONFLICT,
			"another job has gone on with run \"%s\" in %s, so step %lld and the saves "
			"after it are abandoned, and stay on this node. Stop this job, or resume "
			"again",
			actor->name, address, field_integer(plan->overtaken, "step"));
	if (plan->awaited)
		error_format(
			&awaited, ERROR_PART_MISSING,
			"%s@%lld is not whole in %s: it was removed from a store before it was "
			"copied, or the ranks do not all see the same remote",
			actor->name, field_integer(plan->awaited, "step"), address);
	outcome->is_unfinished = plan->is_held || plan->expects_others;
	json_object_update_new(outcome->report,
			       json_pack("{s:o,s:o}", "overtaken", error_field(&overtaken),
					 "awaited", error_field(&awaited)));
}

/* Saves may go on while somebody waits. Those that came after the wait began are left for the next
 * round, once the mirror has one that is at least as new. */
static void hide_later_saves(json_t *store, int64_t horizon_id)
{
	json_t *checkpoints = view_checkpoints(store);
	for (size_t i = json_array_size(checkpoints); i-- > 0;)
		if (field_integer(json_array_get(checkpoints, i), "id") > horizon_id)
			json_array_remove(checkpoints, i);
}

/* Says what a failure has kept from the mirror. Before there is a plan, the store has to tell. */
static void explain(const char *run, const json_t *store, const struct plan *plan,
		    struct error *err)
{
	const json_t *record = json_object_get(store, "mirror"),
		     *newest = last_of(view_checkpoints(store));
	const char *address = field_text(record, "address");
	const json_t *subject = plan->subject;
	if (plan->kind == ACTION_NOTHING)
		subject = newest && !field_flag(newest, "mirrored")
				  ? newest
				  : last_of(json_object_get(record, "changes"));
	if (field_present(subject, "step"))
		error_format_prefix(err, "step %lld of run \"%s\" was not copied to %s",
				    field_integer(subject, "step"), run, address);
	else if (field_present(subject, "tag"))
		error_format_prefix(err,
				    "a change of the tag \"%s\" of run \"%s\" has not reached %s",
				    field_text(subject, "tag"), run, address);
	else if (field_present(subject, "serial"))
		error_format_prefix(err, "the removal of %s@id:%lld has not reached %s", run,
				    field_integer(subject, "id"), address);
	else
		error_format_prefix(err, "run \"%s\" was not brought up to date in %s", run,
				    address);
}

/* No other action will fare better after one of these. */
static bool ends_round(int rc)
{
	return rc == ERROR_UNREACHABLE || rc == ERROR_NO_REMOTE || rc == ERROR_DENIED ||
	       rc == ERROR_TIMEOUT || rc == ERROR_DISCONNECTED;
}

/* Looks, plans and acts until the plan is empty. False if it has given way to an urgent round. */
static bool run_round(struct agent *agent, bool is_waited_for, bool has_writer,
		      struct outcome *outcome)
{
	struct actor *actor = &agent->actor;
	json_t *tried = json_copy(agent->once);
	struct round round = { .tried = tried, .is_urgent = is_waited_for || !has_writer };
	int64_t horizon_id = -1, pushed_id = 0;
	bool is_over = false, gives_way = false;
	while (!is_over) {
		json_t *store = NULL, *remote = NULL;
		struct plan plan = { 0 };
		struct error err;
		int rc = view_store(actor->client, actor->name, round.is_urgent, DEADLINE_NEVER,
				    &store, &err);
		gives_way = !is_waited_for && field_flag(json_object_get(store, "agent"), "waited");
		is_over = gives_way || !field_present(store, "mirror");
		if (!is_over)
			rc = actor_look(actor, store, &remote, &err);
		if (horizon_id < 0)
			horizon_id = highest_id(view_checkpoints(store));
		if (is_waited_for && pushed_id >= horizon_id)
			hide_later_saves(store, pushed_id);
		round.now_s = clock_wall_s();
		if (!is_over && rc == 0 &&
		    (rc = plan_make(store, remote, round, &plan, &err)) == 0) {
			pushed_id = plan.pushed_id;
			json_object_set_new(outcome->report, "pushed", json_integer(pushed_id));
			control_call(agent, json_pack("{s:O}", "report", outcome->report), NULL,
				     &err);
			if ((is_over = plan.kind == ACTION_NOTHING))
				conclude(actor, &plan, outcome);
			else
				rc = actor_act(actor, &plan, remote, &err);
		}

		bool pushes = plan.kind == ACTION_PUSH || plan.kind == ACTION_PUSH_NEWEST;
		bool is_fatal =
			rc < 0 && (plan.kind == ACTION_NOTHING || (pushes && ends_round(rc)));
		struct error *failure =
			pushes && !is_fatal ? &outcome->push_failure : &outcome->failure;
		if (rc < 0 && failure->code == 0) {
			*failure = err;
			explain(actor->name, store, &plan, failure);
		}
		is_over |= is_fatal;
		json_object_set_new(tried, plan.key, json_true());
		if (rc == 0 && pushes && field_flag(plan.subject, "doubtful"))
			json_object_set_new(agent->once, plan.key, json_true());
		round.gives_way = plan.kind == ACTION_PUSH_NEWEST || (round.gives_way && !pushes);
		round.is_pruned = plan.kind == ACTION_PRUNE ||
				  (round.is_pruned && !pushes && plan.kind != ACTION_SEND &&
				   plan.kind != ACTION_ADOPT);
		plan_free(&plan);
		json_decref(store);
		json_decref(remote);
	}
	json_decref(tried);
	return !gives_way;
}

static bool enter_again(struct agent *agent)
{
	struct error ignored;
	for (struct deadline patience = deadline_in(DAEMON_PATIENCE_MS);
	     !deadline_passed(patience);) {
		int rc = enter(agent, &ignored);
		if (rc == 0 || rc == ERROR_BUSY)
			return rc == 0;
		poll(NULL, 0, RETRY_FIRST_MS / 5);
	}
	return false;
}

void agent_serve(struct agent *agent)
{
	serving = agent;
	json_t *report = NULL, *turn = NULL;
	json_int_t ticket = 0, patience_ms = 0, retry_ms = 0;
	struct deadline linger = deadline_in(LINGER_MS);
	for (bool is_idle = false;;) {
		struct error err;
		json_decref(turn);
		turn = NULL;
		int rc = control_call(agent,
				      json_pack("{s:o*,s:I,s:I,s:b}", "report", report, "ticket",
						ticket, "patience_ms", is_idle ? -1 : patience_ms,
						"idle", is_idle),
				      &turn, &err);
		report = NULL;
		patience_ms = 0;
		is_idle = false;
		if (rc == ERROR_DISCONNECTED && enter_again(agent))
			continue;
		if (rc < 0 || field_flag(turn, "leave"))
			break;

		ticket = field_integer(turn, "ticket");
		if (field_flag(turn, "held") || field_flag(turn, "waited"))
			linger = deadline_in(LINGER_MS);
		struct outcome outcome = { .report = json_object() };
		deadline_set_interrupt(has_lost_daemon);
		bool has_ended = run_round(agent, field_flag(turn, "waited"),
					   field_flag(turn, "held"), &outcome);
		deadline_set_interrupt(NULL);
		report = outcome.report;
		if (!has_ended)
			continue;

		/* The next try reads the credentials anew. */
		if (outcome.failure.code < 0) {
			remote_close(agent->actor.run.remote);
			agent->actor.run.remote = NULL;
		}
		json_object_update_new(report, json_pack("{s:I,s:o}", "ticket", ticket, "error",
							 error_field(&outcome.failure)));
		bool retries = outcome.is_unfinished || outcome.failure.code < 0;
		retry_ms = retries ? MIN(MAX(2 * retry_ms, RETRY_FIRST_MS), RETRY_MOST_MS) : 0;
		if (outcome.failure.code == 0 && field_flag(turn, "news"))
			retry_ms = MIN(retry_ms, RETRY_FIRST_MS);
		patience_ms = retry_ms;
		is_idle = !retries || deadline_passed(linger);
	}
	json_decref(turn);
}
