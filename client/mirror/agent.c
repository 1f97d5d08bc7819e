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
	struct error failure;
	struct error push_failure; /* counts only if the mirror lacks something in the end */
	json_t *report;		   /* as docs/protocol.md has it */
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

/* Looks at the mirror if `*remote` is NULL, and otherwise plans and takes the action. False once
 * the round is over.
 *
 * The look is a step of its own, so that the plan has a later view of the store, and is kept over
 * actions that change only the store. A mirror that answers more slowly than checkpoints are
 * replaced would otherwise be offered only those that are gone. */
static bool take_step(struct agent *agent, struct round *round, json_t *store, json_t **remote,
		      struct outcome *outcome)
{
	struct actor *actor = &agent->actor;
	struct plan plan = { 0 };
	struct error err;
	int rc = 0;
	const char *address = field_text(json_object_get(store, "mirror"), "address");
	if (!*remote || strcmp(field_text(*remote, "address"), address) != 0) {
		json_decref(*remote);
		*remote = NULL;
		if ((rc = actor_look(actor, store, remote, &err)) == 0)
			return true;
	}
	round_narrow(round, store);
	round->now_s = clock_wall_s();
	if (rc == 0 && (rc = plan_make(store, *remote, *round, &plan, &err)) == 0) {
		round_advance(round, &plan);

		/* A client that waits for one checkpoint need not wait for the whole round. */
		json_object_set_new(outcome->report, "pushed", json_integer(round->pushed_id));
		json_object_set_new(outcome->report, "working_on",
				    json_integer(field_integer(plan.subject, "id")));
		control_call(agent, json_pack("{s:O}", "report", outcome->report), NULL, &err);
		if (plan.kind == ACTION_NOTHING)
			conclude(actor, &plan, outcome);
		rc = plan.kind == ACTION_NOTHING ? actor_note_waived(actor, store, &plan, &err)
						 : actor_act(actor, &plan, *remote, &err);
	}

	bool pushes = plan_pushes(&plan);
	bool is_over = plan.kind == ACTION_NOTHING ||
		       (pushes && (remote_is_down(rc) || rc == ERROR_DISCONNECTED));
	struct error *failure = pushes && !is_over ? &outcome->push_failure : &outcome->failure;
	if (rc < 0 && failure->code == 0) {
		*failure = err;
		explain(actor->name, store, &plan, failure);
	}
	if (rc == 0 && pushes && field_flag(plan.subject, "doubtful"))
		json_object_set_new(agent->once, plan.key, json_true());
	if (plan.kind != ACTION_DISCARD && plan.kind != ACTION_FORGET) {
		json_decref(*remote);
		*remote = NULL;
	}
	plan_free(&plan);
	return !is_over;
}

/* Takes steps until the plan is empty. False if it has stopped early because a client has begun to
 * wait, for which only a round that begins afterwards counts. */
static bool run_round(struct agent *agent, bool is_waited_for, bool has_writer,
		      struct outcome *outcome)
{
	struct round round = { .tried = json_copy(agent->once),
			       .is_waited_for = is_waited_for,
			       .is_urgent = is_waited_for || !has_writer };
	bool is_cut_short = false;
	json_t *remote = NULL;
	for (bool goes_on = true; goes_on;) {
		json_t *store = NULL;
		struct error err;
		if (view_store(agent->actor.client, agent->actor.name, round.is_urgent,
			       DEADLINE_NEVER, &store, &err) < 0) {
			outcome->failure = err;
			break;
		}
		is_cut_short =
			!is_waited_for && field_flag(json_object_get(store, "agent"), "waited");
		goes_on = !is_cut_short && field_present(store, "mirror") &&
			  take_step(agent, &round, store, &remote, outcome);
		json_decref(store);
	}
	json_decref(remote);
	json_decref(round.tried);
	return !is_cut_short;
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
