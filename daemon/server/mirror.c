/* The requests of a run's mirror and of its followers. They act only on the caller's own runs,
 * since a mirror is reached with its owner's credentials. */
#include "daemon/runs/mirror.h"

#include "daemon/core/space.h"
#include "daemon/runs/resolve.h"
#include "daemon/server/session.h"
#include "proto/field.h"
#include "proto/frame.h"
#include "proto/name.h"

#include <stdio.h>
#include <sys/param.h>

/* How soon a waiting request notices that its client or the run's writer has gone. */
#define WAIT_SLICE_MS 200

/* A run that does not exist has only its name and owner. */
static int find_run(struct session *session, struct exchange *exchange, struct run *run,
		    struct error *err)
{
	const char *name;
	int rc = exchange_unpack(exchange, err, "{s:s}", "run", &name);
	if (rc < 0 || (rc = run_name_check(name, err)) < 0)
		return rc;
	*run = (struct run){ .uid = session->caller.uid };
	snprintf(run->name, sizeof(run->name), "%s", name);
	rc = index_run_find(session->service->index, run->uid, name, run, err);
	return rc == ERROR_NOT_FOUND ? 0 : rc;
}

static int serve_mirror(struct session *session, struct exchange *exchange, struct error *err)
{
	struct service *service = session->service;
	struct run run = { 0 };
	int rc = find_run(session, exchange, &run, err);
	if (rc == 0 && field_present(exchange->request, "address") &&
	    (rc = space_check_run(service, &session->caller, run.uid, run.name, err)) == 0 &&
	    (rc = mirror_amend(service, run.uid, run.name, exchange->request, err)) == 0) {
		run_free(&run);
		rc = find_run(session, exchange, &run, err);
	}
	if (rc == 0)
		exchange->reply = json_pack(
			"{s:o,s:O*,s:o*,s:O*,s:b,s:o}", "owner", json_text(user_name(run.uid).text),
			"policy", run.policy, "default_policy",
			json_deep_copy(resolve_policy(service, &(struct run){ 0 })), "mirror",
			run.mirror, "held", mirror_has_writer(service, &run), "agent",
			agent_describe(&service->agents, run.number));
	run_free(&run);
	return rc;
}

/* A trainer asks this at every save, so it takes no lock that a commit holds. */
static int serve_mirror_wait(struct session *session, struct exchange *exchange, struct error *err)
{
	struct agents *agents = &session->service->agents;
	const json_t *request = exchange->request;
	struct run run = { 0 };
	int rc = find_run(session, exchange, &run, err);
	int64_t ticket = field_integer(request, "ticket");
	if (rc == 0 && run.mirror && field_present(request, "patience_ms")) {
		ticket = ticket > 0 ? ticket : agents_ticket(agents);
		agent_wait(agents, run.number, ticket,
			   deadline_in(MAX(
				   0, MIN(field_integer(request, "patience_ms"), WAIT_SLICE_MS))));
	}
	if (rc == 0)
		exchange->reply = json_pack(
			"{s:I,s:I,s:O*,s:b,s:o}", "ticket", (json_int_t)ticket, "changes",
			(json_int_t)json_array_size(json_object_get(run.mirror, "changes")),
			"address", json_object_get(run.mirror, "address"), "has_generation",
			field_present(run.mirror, "generation"), "agent",
			agent_describe(agents, run.number));
	run_free(&run);
	return rc;
}

static int serve_mirror_next(struct session *session, struct exchange *exchange, struct error *err)
{
	struct service *service = session->service;
	const struct caller *caller = &session->caller;
	const json_t *request = exchange->request;
	struct run run = { 0 };
	int rc = find_run(session, exchange, &run, err);
	if (rc == 0 && run.mirror && field_flag(request, "enter"))
		rc = agent_enter(&service->agents, run.number, caller, err);
	if (rc == 0 && field_present(request, "report"))
		agent_report(&service->agents, run.number, caller,
			     json_object_get(request, "report"));

	enum agent_turn turn = TURN_NONE;
	bool has_writer = true;
	struct deadline patience = deadline_in(field_integer(request, "patience_ms"));
	for (bool more = rc == 0 && field_present(request, "patience_ms"); more;) {
		has_writer = mirror_has_writer(service, &run);
		bool may_leave = !run.mirror || (!has_writer && field_flag(request, "idle"));
		int left_ms = deadline_left_ms(patience);
		turn = agent_await(
			&service->agents, run.number, caller, field_integer(request, "ticket"),
			may_leave,
			deadline_in(left_ms < 0 ? WAIT_SLICE_MS : MIN(left_ms, WAIT_SLICE_MS)));
		turn = service->self.gone || caller->gone ? TURN_LEAVE : turn;
		more = turn == TURN_NONE && !deadline_passed(patience);
	}
	if (rc == 0)
		exchange->reply = json_pack("{s:I,s:b,s:b,s:b,s:b}", "ticket",
					    (json_int_t)agents_ticket(&service->agents), "leave",
					    turn == TURN_LEAVE, "news", turn == TURN_WORK, "waited",
					    turn == TURN_URGENT, "held", has_writer);
	run_free(&run);
	return rc;
}

/* The run may not exist yet, so it is looked up again whenever any run changes. */
static int serve_watch(struct session *session, struct exchange *exchange, struct error *err)
{
	struct agents *agents = &session->service->agents;
	int64_t since = field_integer(exchange->request, "ticket"), now;
	struct deadline patience = deadline_in(field_integer(exchange->request, "patience_ms"));
	bool has_changed, has_news;
	do {
		struct run run = { 0 };
		now = agents_ticket(agents);
		int rc = find_run(session, exchange, &run, err);
		has_changed = run.number && agents_have_news(agents, run.number, since);
		run_free(&run);
		if (rc < 0)
			return rc;
		for (has_news = false; !has_changed && !has_news && !deadline_passed(patience) &&
				       !session->service->self.gone && !session->caller.gone;) {
			struct deadline slice = deadline_in(WAIT_SLICE_MS);
			has_news = agents_await_news(
				agents, now, slice.at_ms < patience.at_ms ? slice : patience);
		}
	} while (has_news);
	exchange->reply = json_pack("{s:I,s:b}", "ticket", (json_int_t)now, "changed", has_changed);
	return 0;
}

const struct handler mirror_handlers[] = {
	{ "watch", serve_watch },
	{ "mirror", serve_mirror },
	{ "mirror_wait", serve_mirror_wait },
	{ "mirror_next", serve_mirror_next },
	{ 0 },
};
