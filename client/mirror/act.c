#include "client/mirror/act.h"

#include "client/mirror/view.h"
#include "client/remote/marks.h"
#include "client/remote/revise.h"
#include "client/remote/sweep.h"
#include "client/remote/transfer/transfer.h"
#include "proto/field.h"
#include "proto/name.h"

#include <stdlib.h>
#include <string.h>

/* Takes `fields`. */
static int amend(const struct actor *actor, json_t *fields, struct error *err)
{
	return record_amend(actor->client, actor->name, actor->run.remote->address, fields,
			    DEADLINE_NEVER, err);
}

static int compare_ids(const void *left, const void *right)
{
	long long a = field_integer(*(json_t *const *)left, "id");
	long long b = field_integer(*(json_t *const *)right, "id");
	return (a > b) - (a < b);
}

/* [[FIRST, LAST]] of the ids of the store's checkpoints whose UUIDs are keys of `chosen`. */
static json_t *id_ranges(const json_t *store, const json_t *chosen)
{
	json_t *ranges = json_array(), *open = NULL, *checkpoint;
	struct buffer own = { 0 };
	size_t index;
	json_array_foreach(view_checkpoints(store), index, checkpoint)
		buffer_put(&own, (const void *)&checkpoint, sizeof(json_t *));
	if (own.size)
		qsort(own.data, BUFFER_COUNT(&own, json_t *), sizeof(json_t *), compare_ids);
	for (size_t i = 0; i < BUFFER_COUNT(&own, json_t *); i++) {
		checkpoint = BUFFER_ITEMS(&own, json_t *)[i];
		json_t *id = json_object_get(checkpoint, "id");
		if (!json_object_get(chosen, field_text(checkpoint, "uuid")))
			open = NULL;
		else if (open)
			json_array_set(open, 1, id);
		else if (json_array_append_new(ranges, json_pack("[OO]", id, id)) == 0)
			open = last_of(ranges);
	}
	buffer_free(&own);
	return ranges;
}

/* Takes `set`, and writes it to the store's record if it is news. A full store must still be
 * copied. */
static int note(const struct actor *actor, const json_t *store, json_t *set, json_int_t after_id,
		struct error *err)
{
	bool is_news = false;
	const char *name;
	json_t *value;
	json_object_foreach(set, name, value)
		is_news |=
			!json_equal(value, json_object_get(json_object_get(store, "mirror"), name));
	int rc = is_news ? amend(actor, json_pack("{s:O,s:I}", "set", set, "after_id", after_id),
				 err)
			 : 0;
	json_decref(set);
	return rc == ERROR_FULL ? 0 : rc;
}

int actor_note_waived(const struct actor *actor, const json_t *store, const struct plan *plan,
		      struct error *err)
{
	return note(actor, store, json_pack("{s:o}", "waived", id_ranges(store, plan->waived)), 0,
		    err);
}

int actor_look(struct actor *actor, const json_t *store, json_t **remote, struct error *err)
{
	const json_t *record = json_object_get(store, "mirror");
	const char *address = field_text(record, "address");
	int rc = 0;
	if (!actor->run.remote || strcmp(actor->run.remote->address, address) != 0) {
		remote_close(actor->run.remote);
		actor->run.remote = NULL;
		if ((rc = remote_open(address, DEADLINE_NEVER, &actor->run.remote, err)) < 0)
			return rc;
		actor->run.remote->known_commits = json_object();
		actor->run.remote->known_bundles = json_object();
	}
	if ((rc = remote_run_init(&actor->run, actor->run.remote, actor->name, err)) < 0 ||
	    (rc = view_remote(&actor->run, remote, err)) < 0)
		return rc;

	/* The store learns what is copied and the mirror's highest id. It also records the policy
	 * while both have the same, for should_adopt in plan.c. */
	json_t *policy = json_object_get(store, "policy"), *sound = json_object(), *checkpoint;
	size_t index;
	json_array_foreach(view_checkpoints(*remote), index, checkpoint)
		if (!field_flag(checkpoint, "damaged"))
			json_object_set_new(sound, field_text(checkpoint, "uuid"), json_true());
	rc = note(actor, store,
		  json_pack("{s:o,s:b,s:O*}", "copied", id_ranges(store, sound), "reached",
			    field_flag(record, "reached") || !view_is_empty(*remote), "policy",
			    json_equal(policy, json_object_get(*remote, "policy")) ? policy : NULL),
		  highest_id(view_checkpoints(*remote)), err);
	json_decref(sound);
	return rc < 0 ? rc : view_check_intact(record, *remote, actor->name, err);
}

static int remove_there(const struct actor *actor, const json_t *checkpoint, struct error *err)
{
	struct id_name which = id_name(field_integer(checkpoint, "id"));
	struct revision revision = { actor->name, which.text, field_text(checkpoint, "uuid"),
				     .leaves_no_mark = true };
	json_t *removed = NULL;
	int rc = revise_remove(actor->run.remote, revision, true, &removed, err);
	json_decref(removed);
	return rc == ERROR_NOT_FOUND || rc == ERROR_CONFLICT ? 0 : rc;
}

static int push(const struct actor *actor, const struct plan *plan, struct error *err)
{
	const json_t *checkpoint = plan->subject;
	int rc = 0;
	if (plan->kind == ACTION_PUSH_NEWEST && plan_is_spread(checkpoint))
		rc = mark_put(&actor->run, MARK_BEGUN, checkpoint, err);
	rc = rc == -ESTALE ? 0 : rc; /* a commit has made the mark needless, and it was swept */

	/* A job that was overtaken may have committed this id first. */
	struct id_name which = id_name(field_integer(checkpoint, "id"));
	size_t index;
	json_t *other;
	json_array_foreach(plan->merged.checkpoints, index, other) {
		if (rc < 0 || other == checkpoint || !field_flag(other, "remote") ||
		    field_integer(other, "id") != field_integer(checkpoint, "id") ||
		    !field_flag(other, "abandoned") ||
		    position_generation(checkpoint_place(other).position) >=
			    position_generation(checkpoint_place(checkpoint).position))
			continue;
		if (json_array_size(json_object_get(other, "tags")) == 0)
			rc = remove_there(actor, other, err);
		else
			rc = error_set(err, ERROR_CONFLICT,
				       "a job that this one overtook has a tagged checkpoint there "
				       "under the same id; pull it elsewhere if you want it, and "
				       "then `ckpt rm %s@%s --force --remote` it",
				       actor->name, which.text);
	}
	if (rc < 0)
		return rc;

	struct transfer_order order = {
		.ref = { .run = actor->name,
			 .which = which.text,
			 .remote = actor->run.remote->address },
		.options = { .uuid = field_text(checkpoint, "uuid") },
		.parts = true,
		.commit = true,
		.unshares = plan->kind == ACTION_UNSHARE,
		.is_mirroring = true,
	};
	json_t *result = NULL;
	rc = push_checkpoint(actor->client, &order, &result, err);
	json_decref(result);

	/* Retention has taken it meanwhile, or another node is to send the last part. */
	return rc == ERROR_NOT_FOUND || rc == ERROR_PART_MISSING ? 0 : rc;
}

/* The mark comes first. A full mirror has no room for it, and must still be freed. */
static int send_change(const struct actor *actor, const json_t *change, struct error *err)
{
	bool is_tag = field_present(change, "tag"), deletes = field_flag(change, "delete");
	int rc = is_tag && !deletes ? marks_clear(&actor->run, change, err)
				    : mark_put(&actor->run, MARK_REMOVED, change, err);
	if (rc < 0 && rc != ERROR_FULL)
		return rc;
	if (!is_tag)
		return remove_there(actor, change, err);
	struct id_name which = id_name(field_integer(change, "id"));
	struct revision revision = { actor->name, which.text, field_text(change, "uuid"), false };
	json_t *tagged = NULL;
	rc = revise_tag(actor->run.remote, revision, field_text(change, "tag"), deletes, &tagged,
			err);
	json_decref(tagged);
	return rc == ERROR_NOT_FOUND || rc == ERROR_CONFLICT ? 0 : rc;
}

/* Removes the checkpoint from the store alone, or with a `tag` only that tag. */
static int forget(const struct actor *actor, const json_t *checkpoint, const char *tag,
		  struct error *err)
{
	int rc = client_call(actor->client,
			     json_pack("{s:s,s:s,s:s,s:s*,s:b,s:b}", "op", tag ? "tag" : "remove",
				       "run", actor->name, "which",
				       id_name(field_integer(checkpoint, "id")).text, "tag", tag,
				       tag ? "delete" : "force", true, "local", true),
			     DEADLINE_NEVER, NULL, err);
	return rc == ERROR_NOT_FOUND ? 0 : rc;
}

/* Each side takes only what is later than its own. */
static int annotate(const struct actor *actor, const json_t *merged, struct error *err)
{
	struct id_name which = id_name(field_integer(merged, "id"));
	struct revision revision = { actor->name, which.text, field_text(merged, "uuid"), false };
	json_t *revised = NULL;
	int rc = revise_annotate(actor->run.remote, revision, merged, &revised, err);
	json_decref(revised);
	if (rc == 0 || rc == ERROR_NOT_FOUND || rc == ERROR_CONFLICT)
		rc = client_call(actor->client,
				 json_pack("{s:s,s:s,s:s,s:O*,s:O*,s:O}", "op", "annotate", "run",
					   actor->name, "which", which.text, "metrics",
					   json_object_get(merged, "metrics"), "meta",
					   json_object_get(merged, "meta"), "annotated",
					   json_object_get(merged, "annotated")),
				 DEADLINE_NEVER, NULL, err);
	return rc == ERROR_NOT_FOUND ? 0 : rc;
}

/* A generation that the store had to assume is now taken for good. */
static int take_generation(const struct actor *actor, const json_t *assumed, struct error *err)
{
	int rc = generation_take(&actor->run, field_integer(assumed, "number"),
				 field_text(assumed, "writer"), err);
	if (rc < 0)
		return rc;
	json_t *taken = json_deep_copy(assumed);
	json_object_del(taken, "seen");
	return amend(actor, json_pack("{s:{s:o}}", "set", "generation", taken), err);
}

static int prune(const struct actor *actor, const struct plan *plan, const json_t *remote,
		 struct error *err)
{
	/* An empty policy keeps everything, where none at all would mean that of the remote. */
	json_t *policy = plan->subject ? json_incref(plan->subject) : json_object(), *report = NULL;
	struct sweep_plan sweep = { .run = actor->name, .policy = policy, .spared = plan->wanted };
	int rc = sweep_remote(actor->run.remote, sweep, &report, err);
	json_decref(report);
	json_decref(policy);
	return rc < 0 ? rc : marks_sweep(&actor->run, last_of(view_checkpoints(remote)), err);
}

int actor_act(const struct actor *actor, const struct plan *plan, const json_t *remote,
	      struct error *err)
{
	json_t *subject = plan->subject;
	int rc = 0;
	switch (plan->kind) {
	case ACTION_NOTHING:
		break;
	case ACTION_TAKE_GENERATION:
		rc = subject ? take_generation(actor, subject, err)
			     : generation_take(&actor->run, 1, "", err);
		return rc == ERROR_CONFLICT ? 0 : rc;
	case ACTION_PUSH_NEWEST:
	case ACTION_PUSH:
	case ACTION_UNSHARE:
		return push(actor, plan, err);
	case ACTION_SEND:
	case ACTION_DISCARD:
		rc = plan->kind == ACTION_SEND ? send_change(actor, subject, err) : 0;
		return rc < 0 ? rc
			      : amend(actor,
				      json_pack("{s:I}", "sent", field_integer(subject, "serial")),
				      err);
	case ACTION_FORGET:
		return forget(actor, subject, plan->tag, err);
	case ACTION_ANNOTATE:
		return annotate(actor, subject, err);
	case ACTION_ADOPT:
		return amend(actor, json_pack("{s:O}", "adopt", subject), err);
	case ACTION_PRUNE:
		return prune(actor, plan, remote, err);
	}
	return rc;
}
