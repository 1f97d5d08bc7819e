/* The requests that list, change and tend runs. */
#include "daemon/core/space.h"
#include "daemon/runs/amend.h"
#include "daemon/runs/describe.h"
#include "daemon/runs/fork.h"
#include "daemon/runs/prune.h"
#include "daemon/runs/resolve.h"
#include "daemon/server/session.h"
#include "daemon/upkeep/compact.h"
#include "daemon/upkeep/verify.h"
#include "proto/field.h"
#include "proto/frame.h"
#include "proto/name.h"
#include "proto/rules/policy.h"

#include <stdio.h>
#include <string.h>

static int unpack_reference(struct session *session, struct exchange *exchange,
			    struct reference *reference, struct error *err)
{
	*reference = (struct reference){ .is_local = field_flag(exchange->request, "local"),
					 .above_id = field_integer(exchange->request, "above_id") };
	int rc = exchange_unpack(exchange, err, "{s?s}", "which", &reference->which);
	if (rc == 0 &&
	    (rc = session_name_run(session, exchange, &reference->uid, &reference->run, err)) == 0)
		saves_settle(session->service, reference->uid, reference->run, true);
	return rc;
}

/* A guess at the owner is good enough to read a run, but not to lose any of it. */
static int check_owner_is_meant(struct session *session, struct exchange *exchange,
				struct error *err)
{
	const char *owner = json_string_value(json_object_get(exchange->request, "owner")), *name;
	if (!owner || strcmp(owner, "*") != 0 || !json_object_get(exchange->request, "run"))
		return 0;
	uid_t uid;
	int rc = session_name_run(session, exchange, &uid, &name, err);
	if (rc == 0 && uid != session->caller.uid)
		return error_set(err, ERROR_INVALID,
				 "run \"%s\" belongs to another user; to change it, add --owner %s",
				 name, user_name(uid).text);
	return rc;
}

/* The numbers of the request's run, or of all that it covers; and the id of any `which`. */
static int unpack_runs(struct session *session, struct exchange *exchange, struct buffer *runs,
		       int64_t *id, struct error *err)
{
	struct service *service = session->service;
	struct reference reference;
	if (!json_object_get(exchange->request, "run")) {
		int rc = session_name_scope(session, exchange, &reference.uid, err);
		return rc < 0 ? rc
			      : index_run_numbers(service->index, reference.uid, NULL, 0, runs,
						  err);
	}

	struct run run = { 0 };
	struct commit commit = { 0 };
	int rc = unpack_reference(session, exchange, &reference, err);
	if (rc == 0)
		rc = resolve_run(service, reference.uid, reference.run, &run, err);
	if (rc == 0 && reference.which)
		rc = resolve_checkpoint(service, &run, reference.which, false, &commit, err);
	*id = commit.id;
	buffer_u64(runs, run.number);
	commit_free(&commit);
	run_free(&run);
	return runs->failed ? error_memory(err) : rc;
}

static int serve_runs(struct session *session, struct exchange *exchange, struct error *err)
{
	json_int_t after = 0;
	uid_t scope;
	int rc = exchange_unpack(exchange, err, "{s?I}", "after", &after);
	if (rc < 0 || (rc = session_name_scope(session, exchange, &scope, err)) < 0)
		return rc;
	return describe_runs(session->service, scope, (uint64_t)after, &exchange->reply, err);
}

static int serve_list(struct session *session, struct exchange *exchange, struct error *err)
{
	struct reference reference;
	json_int_t after = 0;
	int sizes = 0, settle = 0;
	int rc = exchange_unpack(exchange, err, "{s?I,s?b,s?b}", "after", &after, "sizes", &sizes,
				 "settle", &settle);
	if (rc < 0 || (rc = unpack_reference(session, exchange, &reference, err)) < 0)
		return rc;
	if (settle)
		saves_settle(session->service, reference.uid, reference.run, false);

	struct run run = { 0 };
	if ((rc = resolve_run(session->service, reference.uid, reference.run, &run, err)) == 0)
		rc = describe_checkpoints(session->service, &run, after, sizes, &exchange->reply,
					  err);
	run_free(&run);
	return rc;
}

static int serve_find(struct session *session, struct exchange *exchange, struct error *err)
{
	const char *name, *which = NULL;
	uid_t uid;
	struct run run = { 0 };
	struct commit commit = { 0 };
	int rc = exchange_unpack(exchange, err, "{s?s}", "which", &which);
	if (rc < 0 || (rc = session_name_run(session, exchange, &uid, &name, err)) < 0)
		return rc;
	if (field_flag(exchange->request, "settle"))
		saves_settle(session->service, uid, name, false);

	/* A deletion must not come between finding a checkpoint and reading its row. */
	service_lock(session->service);
	if ((rc = resolve_run(session->service, uid, name, &run, err)) == 0)
		rc = resolve_checkpoint(session->service, &run, which, false, &commit, err);
	service_unlock(session->service);
	if (rc == 0)
		exchange->reply =
			json_pack("{s:o}", "checkpoint", describe_checkpoint(&run, &commit));
	commit_free(&commit);
	run_free(&run);
	return rc;
}

static int serve_tag(struct session *session, struct exchange *exchange, struct error *err)
{
	struct reference reference;
	const char *tag;
	int delete = 0;
	json_t *description = NULL;
	int rc = exchange_unpack(exchange, err, "{s:s,s?b}", "tag", &tag, "delete", &delete);
	if (rc == 0 && delete)
		rc = check_owner_is_meant(session, exchange, err);
	if (rc < 0 || (rc = unpack_reference(session, exchange, &reference, err)) < 0)
		return rc;

	/* "latest" is the checkpoint whose save has just returned. */
	saves_settle(session->service, reference.uid, reference.run, false);
	rc = amend_tag(session->service, reference, tag, delete, &description, err);
	exchange->reply = json_pack("{s:o}", "checkpoint", description);
	return rc;
}

static int serve_annotate(struct session *session, struct exchange *exchange, struct error *err)
{
	struct reference reference;
	json_t *description = NULL;

	/* A score can cost another checkpoint its place as the best. */
	int rc = check_owner_is_meant(session, exchange, err);
	if (rc < 0 || (rc = unpack_reference(session, exchange, &reference, err)) < 0)
		return rc;
	saves_settle(session->service, reference.uid, reference.run, false);
	rc = amend_annotate(session->service, reference, exchange->request, &description, err);
	exchange->reply = json_pack("{s:o}", "checkpoint", description);
	return rc;
}

static int serve_copy(struct session *session, struct exchange *exchange, struct error *err)
{
	struct reference source;
	struct fork_target target = { &session->caller, .elsewhere = json_object_get(
								exchange->request, "elsewhere") };
	json_t *description = NULL;
	int rc = exchange_unpack(exchange, err, "{s:s,s:s}", "to", &target.run, "uuid",
				 &target.uuid);
	if (rc < 0 || (rc = run_name_check(target.run, err)) < 0 ||
	    (rc = commit_check_uuid(target.uuid, err)) < 0 ||
	    (rc = check_owner_is_meant(session, exchange, err)) < 0 ||
	    (rc = unpack_reference(session, exchange, &source, err)) < 0)
		return rc;
	saves_settle(session->service, source.uid, source.run, false);
	saves_settle(session->service, source.uid, target.run, true);
	rc = fork_copy(session->service, source, target, &description, err);
	exchange->reply = json_pack("{s:o}", "checkpoint", description);
	return rc;
}

static int serve_rename(struct session *session, struct exchange *exchange, struct error *err)
{
	struct reference source;
	const char *name;
	int rc = exchange_unpack(exchange, err, "{s:s}", "to", &name);
	if (rc < 0 || (rc = run_name_check(name, err)) < 0 ||
	    (rc = check_owner_is_meant(session, exchange, err)) < 0 ||
	    (rc = unpack_reference(session, exchange, &source, err)) < 0)
		return rc;
	return fork_rename(session->service, &session->caller, source, name, &exchange->reply, err);
}

static int serve_remove(struct session *session, struct exchange *exchange, struct error *err)
{
	struct reference reference;
	int force = 0;
	json_t *description = NULL;
	int rc = exchange_unpack(exchange, err, "{s?b}", "force", &force);
	if (rc == 0 && (rc = check_owner_is_meant(session, exchange, err)) == 0 &&
	    (rc = unpack_reference(session, exchange, &reference, err)) == 0)
		rc = amend_remove(session->service, reference, force, &description, err);
	exchange->reply = json_pack("{s:o}", "checkpoint", description);
	return rc;
}

static int serve_remove_run(struct session *session, struct exchange *exchange, struct error *err)
{
	struct reference reference;
	int force = 0;
	int64_t removed = 0;
	int rc = exchange_unpack(exchange, err, "{s?b}", "force", &force);
	if (rc == 0 && (rc = check_owner_is_meant(session, exchange, err)) == 0 &&
	    (rc = unpack_reference(session, exchange, &reference, err)) == 0)
		rc = amend_remove_run(session->service, reference, force, &removed, err);
	exchange->reply = json_pack("{s:I}", "removed", (json_int_t)removed);
	return rc;
}

static int serve_next_id(struct session *session, struct exchange *exchange, struct error *err)
{
	const char *name;
	uid_t uid;
	int64_t id = 0;
	int rc = session_name_run(session, exchange, &uid, &name, err);
	if (rc < 0)
		return rc;
	service_lock(session->service);
	rc = saves_next_id(session->service, uid, name, &id, err);
	service_unlock(session->service);
	exchange->reply = json_pack("{s:I}", "id", (json_int_t)id);
	return rc;
}

static int serve_job(struct session *session, struct exchange *exchange, struct error *err)
{
	const char *job;
	int note = 0;
	bool known = false;
	int rc = exchange_unpack(exchange, err, "{s:s,s?b}", "job", &job, "note", &note);
	if (rc == 0 && (rc = label_check(job, "a job's id", err)) == 0)
		rc = index_job_meet(session->service->index, session->caller.uid, job, note, &known,
				    err);
	exchange->reply = json_pack("{s:b}", "known", known);
	return rc;
}

static int serve_complete(struct session *session, struct exchange *exchange, struct error *err)
{
	struct reference reference;
	const char *uuid;
	json_int_t id;
	int nan = 0;
	int rc = exchange_unpack(exchange, err, "{s:I,s:s,s?b}", "id", &id, "uuid", &uuid, "nan",
				 &nan);
	if (rc < 0 || (rc = unpack_reference(session, exchange, &reference, err)) < 0)
		return rc;
	char which[32];
	snprintf(which, sizeof(which), "id:%lld", id);
	reference.which = which;
	json_t *description = NULL;
	rc = amend_complete(session->service, reference, uuid, nan, &description, err);
	exchange->reply = json_pack("{s:o}", "checkpoint", description);
	return rc;
}

static int serve_policy(struct session *session, struct exchange *exchange, struct error *err)
{
	struct service *service = session->service;
	struct reference reference;
	struct run run = { 0 };
	json_t *given = json_object_get(exchange->request, "policy");
	int rc = unpack_reference(session, exchange, &reference, err);
	if (rc == 0 && json_is_object(given))
		rc = space_check_run(service, &session->caller, reference.uid, reference.run, err);
	if (rc == 0 && given && (rc = check_owner_is_meant(session, exchange, err)) == 0)
		rc = amend_policy(service, reference, json_is_null(given) ? NULL : given, err);
	if (rc == 0 && (rc = resolve_run(service, reference.uid, reference.run, &run, err)) == 0) {
		json_t *policy = resolve_policy(service, &run);
		const char *fallback = policy ? "default" : "none";

		/* Later saves may bring a metric that is absent now, so the policy stands. */
		struct error doubt;
		bool doubted =
			given && prune_check_metrics(service, run.number, policy, &doubt) < 0;
		exchange->reply = json_pack("{s:o,s:s,s:o*}", "policy",
					    policy ? json_incref(policy) : json_object(), "source",
					    run.policy ? "run" : fallback, "warning",
					    doubted ? json_text(doubt.message) : NULL);
	}
	run_free(&run);
	return rc;
}

static int serve_prune(struct session *session, struct exchange *exchange, struct error *err)
{
	struct prune_request request = { .policy = json_object_get(exchange->request, "policy") };
	struct buffer runs = { 0 };
	int64_t id;
	int dry_run = 0;
	int rc = exchange_unpack(exchange, err, "{s?b}", "dry_run", &dry_run);
	request.dry_run = dry_run;
	request.expire = !request.policy && !json_object_get(exchange->request, "run");
	if (rc == 0 && request.policy)
		rc = policy_check(request.policy, err);
	if (rc == 0 && request.policy && !dry_run)
		rc = check_owner_is_meant(session, exchange, err);
	if (rc == 0 && (rc = unpack_runs(session, exchange, &runs, &id, err)) == 0)
		rc = prune_runs(session->service, &session->caller, &runs, request,
				&exchange->reply, err);
	buffer_free(&runs);
	return rc;
}

static int serve_gc(struct session *session, struct exchange *exchange, struct error *err)
{
	struct gc_result result;
	int rc = compact_collect(session->service, &session->caller, &result, err);
	exchange->reply =
		json_pack("{s:I,s:I,s:I,s:o*}", "freed_bytes", (json_int_t)result.freed_bytes,
			  "packs_removed", (json_int_t)result.packs_removed, "packs_rewritten",
			  (json_int_t)result.packs_rewritten, "warning",
			  result.warning.code ? json_text(result.warning.message) : NULL);
	return rc;
}

static int serve_compact(struct session *session, struct exchange *exchange, struct error *err)
{
	struct buffer runs = { 0 };
	struct compact_result done = { 0 };
	int64_t id;
	int all = 0;
	int rc = exchange_unpack(exchange, err, "{s?b}", "all", &all);
	if (rc == 0 && (rc = unpack_runs(session, exchange, &runs, &id, err)) == 0)
		rc = compact_runs(session->service, &session->caller, &runs, all, &done, err);
	buffer_free(&runs);
	if (rc < 0)
		return rc;
	const struct error *warning = &done.collected.warning;
	exchange->reply = json_pack(
		"{s:I,s:I,s:I,s:I,s:I,s:o*}", "freed_bytes", (json_int_t)compact_freed_bytes(&done),
		"deltas", (json_int_t)done.deltas, "roundings", (json_int_t)done.roundings,
		"wholes", (json_int_t)done.wholes, "unchanged", (json_int_t)done.unchanged,
		"warning", warning->code ? json_text(warning->message) : NULL);
	return 0;
}

static int serve_verify(struct session *session, struct exchange *exchange, struct error *err)
{
	struct buffer runs = { 0 };
	struct verify_request request = { .runs = &runs };
	int background = 0;
	int rc = exchange_unpack(exchange, err, "{s?b}", "background", &background);
	request.background = background;
	if (rc == 0 && (rc = unpack_runs(session, exchange, &runs, &request.id, err)) == 0)
		rc = verify_runs(session->service, &session->caller, request, &exchange->reply,
				 err);
	buffer_free(&runs);
	return rc;
}

static int serve_sql(struct session *session, struct exchange *exchange, struct error *err)
{
	const char *query;
	int rc = exchange_unpack(exchange, err, "{s:s}", "query", &query);
	return rc < 0 ? rc
		      : describe_by_sql(session->service, &session->caller, query, &exchange->reply,
					err);
}

const struct handler run_handlers[] = {
	{ "runs", serve_runs },
	{ "list", serve_list },
	{ "find", serve_find },
	{ "tag", serve_tag },
	{ "annotate", serve_annotate },
	{ "copy", serve_copy },
	{ "rename", serve_rename },
	{ "remove", serve_remove },
	{ "remove_run", serve_remove_run },
	{ "next_id", serve_next_id },
	{ "job", serve_job },
	{ "complete", serve_complete },
	{ "policy", serve_policy },
	{ "prune", serve_prune },
	{ "gc", serve_gc },
	{ "compact", serve_compact },
	{ "verify", serve_verify },
	{ "sql", serve_sql },
	{ 0 },
};
