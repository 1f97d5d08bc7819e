/* Lists, loads, tags, removes, prunes, collects, compacts and verifies. */
#include "client/lib/core/api.h"
#include "client/lib/core/client.h"
#include "proto/rules/policy.h"
#include "tests/model/actor.h"
#include "tests/model/content.h"
#include "tests/model/journal.h"

#include <stdio.h>
#include <string.h>

struct visit {
	struct role *role;
	struct run_name run;
	const struct ckpt_info *info; /* one of its checkpoints, a moment ago */
	char which[32];		      /* that one */
};

static int64_t ticket_of(const struct ckpt_info *info)
{
	for (size_t i = 0; i < info->metric_count; i++)
		if (strcmp(info->metrics[i].name, "ticket") == 0)
			return (int64_t)info->metrics[i].value;
	return -1;
}

static json_t *sighting_of(const struct ckpt_info *info)
{
	json_t *tags = json_array();
	for (size_t i = 0; i < info->tag_count; i++)
		json_array_append_new(tags, json_string(info->tags[i]));
	return json_pack("{s:I,s:I,s:I,s:b,s:b,s:o}", "ticket", (json_int_t)ticket_of(info), "id",
			 (json_int_t)info->id, "step", (json_int_t)info->step, "healthy",
			 info->healthy, "thinned", info->thinned, "tags", tags);
}

/* NULL on failure. */
static ckpt_list *list(const struct visit *visit)
{
	ckpt_list *listed = NULL;
	int64_t op = journal_begin("list", json_pack("{s:s}", "run", visit->run.text));
	int rc = ckpt_list_open(visit->role->client, visit->run.text, &listed);
	json_t *seen = json_array();
	for (size_t i = 0; rc == 0 && i < ckpt_list_count(listed); i++)
		json_array_append_new(seen, sighting_of(ckpt_list_get(listed, i)));
	return journal_end(op, rc, json_pack("{s:o}", "seen", seen)) == 0 ? listed : NULL;
}

static void aim(struct visit *visit, const struct ckpt_info *info)
{
	visit->info = info;
	snprintf(visit->which, sizeof(visit->which), "id:%lld", (long long)info->id);
}

static int64_t begin_on_target(const struct visit *visit, const char *kind, json_t *fields)
{
	json_object_update_new(fields, json_pack("{s:s,s:I}", "run", visit->run.text, "target",
						 (json_int_t)ticket_of(visit->info)));
	return journal_begin(kind, fields);
}

/* Takes `fields`, for the journal, and `request`. */
static void call(const struct visit *visit, json_t *request, json_t *fields)
{
	json_t *reply = NULL;
	int64_t op = journal_begin(json_string_value(json_object_get(request, "op")), fields);
	int rc = client_call(visit->role->client, request, DEADLINE_NEVER, &reply, api_error());
	json_t *outcome = json_object();
	static const char *const kept[] = { "damaged", "warnings", "deltas", "roundings" };
	for (size_t i = 0; i < sizeof(kept) / sizeof(*kept); i++)
		json_object_set(outcome, kept[i], json_object_get(reply, kept[i]));
	journal_end(op, rc, outcome);
	json_decref(reply);
}

static void prune(const struct visit *visit)
{
	if (role_below(visit->role, 4) == 0) {
		call(visit, json_pack("{s:s}", "op", "prune"), NULL);
		return;
	}
	unsigned number = role_below(visit->role, 1000);
	const struct ckpt_pair *rules;
	json_t *policy = json_object();
	for (size_t i = 0, count = policy_rules(number, &rules); i < count; i++)
		policy_add(policy, rules[i].name, rules[i].value, api_error());
	call(visit,
	     json_pack("{s:s,s:s,s:o}", "op", "prune", "run", visit->run.text, "policy", policy),
	     json_pack("{s:s,s:o}", "run", visit->run.text, "policy", policy_json(number)));
}

static void collect(const struct visit *visit)
{
	call(visit, json_pack("{s:s}", "op", "gc"), NULL);
}

static void compact(const struct visit *visit)
{
	call(visit,
	     json_pack("{s:s,s:s*,s:b}", "op", "compact", "run",
		       role_below(visit->role, 2) ? visit->run.text : NULL, "all",
		       role_below(visit->role, 3) == 0),
	     NULL);
}

static void verify(const struct visit *visit)
{
	call(visit,
	     json_pack("{s:s,s:s,s:b}", "op", "verify", "run", visit->run.text, "background",
		       role_below(visit->role, 2)),
	     NULL);
}

static void inquire(const struct visit *visit)
{
	static const char *const ops[] = { "status", "status", "runs", "runs", "sql" };
	call(visit,
	     json_pack("{s:s,s:s}", "op", ops[role_below(visit->role, sizeof(ops) / sizeof(*ops))],
		       "query", "SELECT count(*) FROM checkpoints"),
	     NULL);
}

/* Takes a tag off if it has one, so that tags do not pile up. */
static void tag(const struct visit *visit)
{
	bool off = visit->info->tag_count > 0;
	const char *name = off ? visit->info->tags[0] : role_below(visit->role, 2) ? "odd" : "even";
	int64_t op = begin_on_target(visit, off ? "untag" : "tag", json_pack("{s:s}", "tag", name));
	journal_end(op,
		    (off ? ckpt_untag : ckpt_tag)(visit->role->client, visit->run.text,
						  visit->which, name),
		    NULL);
}

static void remove_one(const struct visit *visit)
{
	bool force = role_below(visit->role, 3) == 0;
	int64_t op = begin_on_target(visit, "remove", json_pack("{s:b}", "force", force));
	journal_end(op, ckpt_remove(visit->role->client, visit->run.text, visit->which, force),
		    NULL);
}

/* Does `meanwhile`, unless it is NULL, between opening the checkpoint and reading it. */
static void load_with(const struct visit *visit, const char *which,
		      void (*meanwhile)(const struct visit *))
{
	ckpt_checkpoint *checkpoint = NULL;
	int64_t op = begin_on_target(visit, "open", json_pack("{s:s}", "which", which));
	int rc = ckpt_open(visit->role->client, visit->run.text, which, NULL, &checkpoint);
	struct visit open = *visit;
	if (rc == 0)
		aim(&open, ckpt_checkpoint_info(checkpoint));
	if (journal_end(op, rc, rc ? NULL : json_pack("{s:[o]}", "seen", sighting_of(open.info))))
		return;
	if (meanwhile)
		meanwhile(&open);

	bool exact;
	int64_t reading =
		begin_on_target(&open, "read", json_pack("{s:I}", "follows", (json_int_t)op));
	rc = content_check(checkpoint, ticket_of(open.info), open.info->step, &exact);
	journal_end(reading, rc, json_pack("{s:b}", "exact", exact));
	if (meanwhile)
		ckpt_list_close(list(visit));
	journal_note(op, "closing", NULL);
	ckpt_close(checkpoint);
}

static void load(const struct visit *visit)
{
	const char *const names[] = { "latest", "healthy", "best", visit->which, visit->which };
	void (*const threats[])(const struct visit *) = { prune, compact, remove_one };
	const char *which = names[role_below(visit->role, sizeof(names) / sizeof(*names))];
	unsigned threat = role_below(visit->role, 24);
	load_with(visit, which,
		  threat < sizeof(threats) / sizeof(*threats) ? threats[threat] : NULL);
}

/* Those that collect take turns in the daemon, so more of them would only queue up. */
static void act(const struct visit *visit)
{
	static const struct {
		unsigned percent;
		void (*act)(const struct visit *);
	} acts[] = { { 58, load },   { 14, tag },    { 7, remove_one }, { 2, prune },
		     { 2, collect }, { 5, compact }, { 6, verify },	{ 6, inquire } };
	size_t i = 0;
	for (unsigned roll = role_below(visit->role, 100); roll >= acts[i].percent; i++)
		roll -= acts[i].percent;
	acts[i].act(visit);
}

void visitor_act(struct role *role)
{
	struct visit visit = { .role = role, .run = run_name(role_below(role, role->run_count)) };
	ckpt_list *listed = list(&visit);
	if (listed && ckpt_list_count(listed) > 0) {
		aim(&visit, ckpt_list_get(listed, role_below(role, ckpt_list_count(listed))));
		act(&visit);
	}
	ckpt_list_close(listed);
}

void visitor_audit(struct role *role)
{
	for (unsigned run = 0; run < role->run_count; run++) {
		struct visit visit = { .role = role, .run = run_name(run) };
		ckpt_list *listed = list(&visit);
		for (size_t i = 0; listed && i < ckpt_list_count(listed); i++) {
			aim(&visit, ckpt_list_get(listed, i));
			load_with(&visit, visit.which, NULL);
		}
		if (listed)
			verify(&visit);
		ckpt_list_close(listed);
	}
}
