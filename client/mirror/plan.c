/* The newest goes first. When saves come faster than pushes, each push of the newest is followed by
 * the small changes and by one older checkpoint that is to last, so that neither starves.
 *
 * Nodes that each pushed their newest might never finish the same checkpoint. So a node marks the
 * one that it begins, and all push the newest that is marked. A node marks a newer one only when
 * that is committed, or when it no longer has that one, or when it is urgent. */
#include "client/mirror/plan.h"

#include "client/mirror/view.h"
#include "client/remote/hold.h"
#include "client/remote/marks.h"
#include "client/remote/tags.h"
#include "proto/field.h"
#include "proto/quantity.h"
#include "proto/rules/annotation.h"

#include <stdio.h>
#include <string.h>
#include <sys/param.h>

/* The reasons to keep a checkpoint that the next few saves will end. */
#define KEEP_PASSING (KEEP_LAST | KEEP_WITHIN | KEEP_UNFINISHED | KEEP_NEWEST)

struct planner {
	const json_t *store, *remote, *marks;
	struct round round;
	struct plan *plan;
	const json_t *policy;
	int64_t copied_position; /* of the newest that is sound on the mirror; 0 if there is none */
	int64_t due_position;	 /* of the newest that the store could push; 0 if there is none */
	bool is_current; /* the mirror has nothing newer than the store, which may prune it */
};

static json_t *entry_at(const struct planner *self, size_t index)
{
	return json_array_get(self->plan->merged.checkpoints, index);
}

static bool is_marked(const struct planner *self, const char *kind, const json_t *checkpoint)
{
	return json_object_get(json_object_get(self->marks, kind), field_text(checkpoint, "uuid"));
}

bool plan_is_spread(const json_t *checkpoint)
{
	return json_array_size(json_object_get(checkpoint, "lacking")) > 0;
}

/* Makes it the action, unless one has been found or the round has tried this one. */
static void propose(struct planner *self, enum action_kind kind, json_t *subject,
		    const char *aspect)
{
	struct plan *plan = self->plan;
	if (plan->kind != ACTION_NOTHING)
		return;
	snprintf(plan->key, sizeof(plan->key), "%s %s %lld", aspect, field_text(subject, "uuid"),
		 field_integer(subject, "serial"));
	if (!json_object_get(self->round.tried, plan->key)) {
		plan->kind = kind;
		plan->subject = subject;
	}
}

/* Whether the parts that the store has of `own` have arrived for the checkpoint with that UUID. */
static bool has_uploaded(const struct planner *self, const char *uuid, const json_t *own)
{
	const json_t *arrived = json_object_get(json_object_get(self->remote, "uploaded"), uuid);
	size_t index;
	json_t *rank;
	json_array_foreach(json_object_get(own, "parts"), index, rank)
		if (!ranks_have(arrived, json_integer_value(rank)))
			return false;
	return true;
}

/* A push uploads the store's parts, and commits if all the others have arrived. */
static bool needs_push(const struct planner *self, const json_t *entry)
{
	const char *uuid = field_text(entry, "uuid");
	const json_t *arrived = json_object_get(json_object_get(self->remote, "uploaded"), uuid);
	return !has_uploaded(self, uuid, entry) || field_flag(entry, "remote") ||
	       (long long)json_array_size(arrived) >= field_integer(entry, "ranks");
}

/* Another node's last part may arrive after this store's push, and before that node commits. So
 * a round may try the commit though it has tried the upload. */
static void propose_push(struct planner *self, enum action_kind kind, json_t *entry)
{
	bool is_uploaded = has_uploaded(self, field_text(entry, "uuid"), entry);
	propose(self, kind, entry, is_uploaded && plan_is_spread(entry) ? "commit" : "push");
}

static bool could_be_pushed(const struct planner *self, const json_t *entry)
{
	return field_flag(entry, "local") && !field_flag(entry, "on_mirror") &&
	       !field_flag(entry, "stale") && !is_marked(self, MARK_DROPPED, entry) &&
	       field_integer(entry, "step") >= 0 && !field_flag(entry, "damaged");
}

/* Leaves out what a cap on the size would delete again, going by sizes before compression. */
static void apply_cap(struct planner *self)
{
	struct merged *merged = &self->plan->merged;
	long long cap_bytes = field_integer(self->policy, "max_size"), total = 0;
	for (int pass = 0; cap_bytes > 0 && pass < 2; pass++) {
		for (size_t i = merged->count; i-- > 0;) {
			struct retention_item *item = &merged->items[i];
			if (!item->keep || (pass == 0) != !!(item->keep & KEEP_PROTECTED))
				continue;
			total = bytes_add(total, field_integer(entry_at(self, i), "logical_bytes"));
			item->keep = pass == 1 && total > cap_bytes ? 0 : item->keep;
		}
	}
}

/* The checkpoint after the mirror's newest that this store is to push next, or NULL. */
static json_t *find_lead(struct planner *self)
{
	const char *uuid, *begun = NULL;
	int64_t begun_position = self->copied_position;
	json_t *position, *newest = NULL, *agreed = NULL;
	json_object_foreach(json_object_get(self->marks, MARK_BEGUN), uuid, position) {
		if (json_integer_value(position) > begun_position &&
		    !json_object_get(json_object_get(self->marks, MARK_REMOVED), uuid)) {
			begun_position = json_integer_value(position);
			begun = uuid;
		}
	}
	for (size_t i = 0; i < self->plan->merged.count; i++) {
		json_t *entry = entry_at(self, i);
		if (!could_be_pushed(self, entry) ||
		    self->plan->merged.items[i].position <= self->copied_position)
			continue;
		newest = entry;
		agreed = begun && strcmp(begun, field_text(entry, "uuid")) == 0 ? entry : agreed;
	}
	if (!newest || !begun || !plan_is_spread(newest) || self->round.is_urgent ||
	    agreed == newest)
		return newest;

	/* A mark of an earlier generation is that of a job which is over. */
	int64_t own_position = checkpoint_place(newest).position;
	self->plan->is_held =
		position_generation(begun_position) == position_generation(own_position) &&
		(agreed || begun_position > own_position || has_uploaded(self, begun, newest));
	return self->plan->is_held ? agreed : newest;
}

/* Proposes the newest that is kept for one of `reasons`, and whose position is at most `limit`. */
static void propose_kept(struct planner *self, unsigned reasons, int64_t limit)
{
	for (size_t i = self->plan->merged.count; i-- > 0;) {
		json_t *entry = entry_at(self, i);
		const struct retention_item *item = &self->plan->merged.items[i];
		if (item->keep & reasons && item->position <= limit &&
		    could_be_pushed(self, entry) && needs_push(self, entry))
			propose_push(self, ACTION_PUSH, entry);
	}
}

static json_t *find_uuid(const json_t *checkpoints, const json_t *change)
{
	size_t index;
	json_t *checkpoint;
	json_array_foreach(checkpoints, index, checkpoint)
		if (json_equal(json_object_get(checkpoint, "uuid"),
			       json_object_get(change, "uuid")))
			return checkpoint;
	return NULL;
}

/* The checkpoint that a framework calls its best, if it is newer than all on the mirror and this
 * store has it whole. It goes before the newest, which names it and would be of less use without
 * it. */
static json_t *find_unsent_best(const struct planner *self)
{
	const struct merged *merged = &self->plan->merged;
	ptrdiff_t best = retention_best(NULL, merged->items, merged->count);
	if (best < 0 || !merged->items[merged->count - 1].names_best ||
	    merged->items[best].position <= self->copied_position)
		return NULL;
	json_t *entry = entry_at(self, (size_t)best);
	return could_be_pushed(self, entry) && !plan_is_spread(entry) ? entry : NULL;
}

static void propose_lead(struct planner *self, json_t *lead)
{
	json_t *best = find_unsent_best(self);
	if (best)
		propose_push(self, ACTION_PUSH_NEWEST, best);
	propose_push(self, ACTION_PUSH_NEWEST, lead);
}

/* The mirror's newest stays until what replaces it has arrived, or a trainer that keeps only one
 * checkpoint would have no copy meanwhile. So does the best that it names. Other nodes' parts may
 * be lost for good, though. So those are awaited only for a newer checkpoint, and only for a
 * removal that may be a trainer's. */
static bool must_await_successor(const struct planner *self, const json_t *removal,
				 bool pushes_lead)
{
	const json_t *newest = last_of(view_checkpoints(self->remote));
	const json_t *copy = find_uuid(view_checkpoints(self->remote), removal);
	if (copy && find_unsent_best(self) &&
	    field_integer(copy, "step") == retention_best_step(json_object_get(newest, "meta")))
		return true;
	if (!json_equal(json_object_get(newest, "uuid"), json_object_get(removal, "uuid")))
		return false;
	bool is_routine = field_flag(self->store, "held") || !field_flag(removal, "informed");
	return pushes_lead ||
	       (is_routine && self->due_position > checkpoint_place(newest).position);
}

/* Gives whether a tag is still to be sent, without which a prune might take its checkpoint. */
static bool propose_changes(struct planner *self, bool pushes_lead)
{
	const json_t *there = view_checkpoints(self->remote);
	const json_t *changes = json_object_get(json_object_get(self->store, "mirror"), "changes");
	bool has_unsent_tag = false;
	size_t index;
	json_t *change;
	json_array_foreach(changes, index, change) {
		const json_t *copy = find_uuid(there, change);
		const json_t *merged = find_uuid(self->plan->merged.checkpoints, change);
		json_t *own = find_uuid(view_checkpoints(self->store), change);
		bool is_tag = field_present(change, "tag"),
		     adds = is_tag && !field_flag(change, "delete");

		/* A push takes its tags along, unless another node is the one to commit. */
		if (is_tag && !copy && plan_is_spread(merged))
			continue;

		/* The daemon leaves a checkpoint that is removed during its push for the agent to
		 * delete. */
		if (!is_tag && own && !merged)
			propose(self, ACTION_FORGET, own, "forget");

		/* The changes of a checkpoint's tags go before its removal, which also waits for a
		 * follower that reads the copy. */
		bool is_read = copy && !field_flag(change, "force") &&
			       holds_include(json_object_get(self->remote, "held"),
					     field_integer(change, "id"));
		if (!is_tag && (find_uuid(changes, change) != change || is_read ||
				must_await_successor(self, change, pushes_lead)))
			continue;

		/* A job that has been overtaken takes nothing away from the one that went on. */
		bool matters =
			is_tag ? copy || marks_say_removed(self->marks, field_text(change, "uuid"),
							   field_text(change, "tag"))
			       : !merged && (copy || field_integer(change, "ranks") > 1);
		bool sends = matters &&
			     (adds || !self->plan->overtaken || field_flag(change, "informed"));
		propose(self, sends ? ACTION_SEND : ACTION_DISCARD, change, "change");
		has_unsent_tag |= sends && adds;
	}
	return has_unsent_tag;
}

/* Gives whether the mirror lacks a score, without which a prune might take the best checkpoint. */
static bool propose_annotations(struct planner *self)
{
	bool has_unsent = false;
	size_t index;
	json_t *entry;
	json_array_foreach(self->plan->merged.checkpoints, index, entry) {
		if (!field_present(entry, "annotated") || !field_flag(entry, "local") ||
		    !field_flag(entry, "on_mirror"))
			continue;
		bool is_unsent =
			annotations_lag(find_uuid(view_checkpoints(self->remote), entry), entry);
		if (is_unsent ||
		    annotations_lag(find_uuid(view_checkpoints(self->store), entry), entry))
			propose(self, ACTION_ANNOTATE, entry, "annotate");
		has_unsent |= is_unsent;
	}
	return has_unsent;
}

/* Each node removes its own parts of a checkpoint of many nodes, or the name that its trainer gives
 * would come to mean another. The merged list lacks a tag that is marked as removed. */
static void propose_forgetting(struct planner *self)
{
	size_t index, at;
	json_t *own, *tag;
	json_array_foreach(view_checkpoints(self->store), index, own) {
		if (is_marked(self, MARK_REMOVED, own) && !view_is_partial(own))
			propose(self, ACTION_FORGET, own, "forget");
		json_array_foreach(json_object_get(own, "tags"), at, tag) {
			const json_t *entry = find_uuid(self->plan->merged.checkpoints, own);
			const char *text = json_string_value(tag);
			if (self->plan->kind != ACTION_NOTHING || !entry ||
			    tags_find(entry, text) >= 0)
				continue;
			propose(self, ACTION_FORGET, own, mark_subject("untag", text).text);
			self->plan->tag = self->plan->kind == ACTION_FORGET ? text : NULL;
		}
	}
}

static void propose_unsharing(struct planner *self)
{
	const json_t *burden = json_object_get(self->remote, "burden");
	json_t *own = find_uuid(view_checkpoints(self->store), burden), *rank;
	size_t index;
	json_array_foreach(json_object_get(own, "parts"), index, rank)
		if (ranks_have(json_object_get(burden, "ranks"), json_integer_value(rank)) &&
		    !field_flag(own, "thinned") && !field_flag(own, "damaged"))
			propose(self, ACTION_UNSHARE, own, "unshare");
}

/* While its writer lives, or if it has not lost, a generation that was assumed is taken. A run that
 * is mirrored by hand gets a generation too, as the sign that it is mirrored. */
static void propose_generation(struct planner *self)
{
	json_t *own = json_object_get(json_object_get(self->store, "mirror"), "generation");
	int64_t taken = field_integer(self->marks, "generation");
	bool is_free = field_integer(own, "number") > view_generation(self->remote);
	bool is_live = field_flag(self->store, "held") && field_integer(own, "seen") > 0;
	bool is_own = strcmp(field_text(own, "writer"), field_text(self->marks, "writer")) == 0;
	if (field_present(own, "seen") &&
	    (is_own || (is_free && (is_live || !self->plan->overtaken))))
		propose(self, ACTION_TAKE_GENERATION, own, "generation");
	else if (taken == 0 && !self->plan->overtaken &&
		 json_array_size(view_checkpoints(self->store)) > 0)
		propose(self, ACTION_TAKE_GENERATION, NULL, "generation");
}

/* Whichever of the two policies has changed since they were last the same stands. */
static bool should_adopt(const struct planner *self)
{
	const json_t *own = json_object_get(self->store, "policy");
	const json_t *theirs = json_object_get(self->remote, "policy");
	const json_t *agreed = json_object_get(json_object_get(self->store, "mirror"), "policy");
	return theirs && !json_equal(theirs, agreed) && (own ? json_equal(own, agreed) : !agreed);
}

static int take_stock(struct planner *self, struct error *err)
{
	struct plan *plan = self->plan;
	struct merged *merged = &plan->merged;
	int rc = retention_decide(self->policy, self->round.now_s, merged->items, merged->count,
				  err);
	apply_cap(self);

	json_t *own_newest = NULL, *first_stale = NULL;
	for (size_t i = 0; rc == 0 && i < merged->count; i++) {
		json_t *entry = entry_at(self, i);
		const struct retention_item *item = &merged->items[i];
		bool is_copied = field_flag(entry, "on_mirror"),
		     is_stale = field_flag(entry, "stale");
		self->copied_position = is_copied ? item->position : self->copied_position;
		if (!field_flag(entry, "local"))
			continue;
		own_newest = entry;
		first_stale = !is_stale ? NULL : first_stale ? first_stale : entry;
		if (!is_stale && (is_copied || (plan_is_spread(entry) && !needs_push(self, entry))))
			plan->pushed_id = MAX(plan->pushed_id, item->id);
		if (item->keep & KEEP_NEWEST && !is_copied && field_flag(entry, "damaged"))
			plan->owed = entry;
		if (!is_copied && (is_stale || is_marked(self, MARK_DROPPED, entry) ||
				   (item->complete && !item->keep)))
			json_object_set_new(plan->waived, field_text(entry, "uuid"), json_true());
		if (!could_be_pushed(self, entry))
			continue;

		/* Another node may have heard sooner that it is complete, and be sending its part.
		 */
		if ((item->keep || !item->complete) &&
		    json_array_append_new(plan->wanted, json_integer(item->id)) < 0)
			rc = error_memory(err);
		if (!item->keep)
			continue;
		self->due_position = item->position;
		if (item->doubtful)
			continue;
		plan->owed = needs_push(self, entry) ? entry : plan->owed;
		plan->expects_others |= plan_is_spread(entry);
		if (item->complete && plan_is_spread(entry))
			plan->awaited = entry;
	}

	/* The job that has the mirror's last generation may have found stale checkpoints here. */
	const json_t *own = json_object_get(json_object_get(self->store, "mirror"), "generation");
	bool is_last_job =
		own && field_integer(own, "number") == field_integer(self->marks, "generation") &&
		strcmp(field_text(own, "writer"), field_text(self->marks, "writer")) == 0;
	plan->overtaken = is_last_job ? NULL : first_stale;
	self->is_current =
		!first_stale && own_newest &&
		place_compare(checkpoint_place(own_newest),
			      checkpoint_place(last_of(view_checkpoints(self->remote)))) >= 0;
	return rc;
}

int plan_make(const json_t *store, const json_t *remote, struct round round, struct plan *plan,
	      struct error *err)
{
	*plan = (struct plan){ .wanted = json_array(), .waived = json_object() };
	json_t *own_policy = json_object_get(store, "policy"), *stores = json_pack("[O]", store);
	struct planner self = {
		store,
		remote,
		json_object_get(remote, "marks"),
		round,
		plan,
		.policy = own_policy ? own_policy : json_object_get(store, "default_policy")
	};
	int rc = stores ? merge_views(stores, remote, &plan->merged, err) : error_memory(err);
	json_decref(stores);
	if (rc < 0 || (rc = merged_check_owner(&plan->merged, remote, err)) < 0 ||
	    (rc = take_stock(&self, err)) < 0)
		return rc;

	/* First the store learns what other nodes have decided. */
	json_t *copied = last_of(view_checkpoints(remote));
	struct error foreign;
	propose_generation(&self);
	propose_forgetting(&self);
	if (should_adopt(&self) &&
	    origin_check(json_object_get(copied, "origin"),
			 json_object_get(last_of(view_checkpoints(store)), "origin"), "",
			 &foreign) == 0)
		propose(&self, ACTION_ADOPT, json_object_get(remote, "policy"), "adopt");

	json_t *lead = find_lead(&self);
	bool pushes_lead = lead && needs_push(&self, lead);
	plan->is_held |= lead && !pushes_lead && !round.is_urgent;
	if (pushes_lead && (round.is_urgent || !round.gives_way))
		propose_lead(&self, lead);
	bool has_unsent_tag = propose_changes(&self, pushes_lead);
	bool has_unsent_score = propose_annotations(&self);

	/* The newest commit carries the policy, so it is written again when that changes. */
	json_t *newest = find_uuid(plan->merged.checkpoints, copied);
	bool may_prune = self.is_current && copied && !has_unsent_tag && !has_unsent_score;
	if (may_prune && !lead && own_policy && field_flag(newest, "local") &&
	    !json_equal(own_policy, json_object_get(remote, "policy")))
		propose(&self, ACTION_PUSH, newest, "policy");
	if (may_prune && !round.is_pruned && plan->kind == ACTION_NOTHING) {
		plan->kind = ACTION_PRUNE;
		plan->subject = (json_t *)self.policy;
	}

	/* What is newer than the mirror's newest has its turn once the lead is committed. */
	int64_t limit =
		(lead || plan->is_held) && !round.is_urgent ? self.copied_position : INT64_MAX;
	propose_kept(&self, ~(unsigned)KEEP_PASSING, limit);
	if (pushes_lead)
		propose_lead(&self, lead);
	if (!lead || round.is_urgent)
		propose_kept(&self, KEEP_PASSING, limit);
	if (may_prune)
		propose_unsharing(&self);
	return 0;
}

void plan_free(struct plan *plan)
{
	json_decref(plan->wanted);
	json_decref(plan->waived);
	merged_free(&plan->merged);
}

/* Takes out of `items` those whose `field` is above `most`, and that have no `sparing` field. */
static void drop_above(json_t *items, const char *field, int64_t most, const char *sparing)
{
	for (size_t i = json_array_size(items); i-- > 0;) {
		const json_t *item = json_array_get(items, i);
		if (field_integer(item, field) > most && !(sparing && field_present(item, sparing)))
			json_array_remove(items, i);
	}
}

void round_narrow(struct round *round, json_t *store)
{
	json_t *record = json_object_get(store, "mirror");
	if (!round->has_looked) {
		round->has_looked = true;
		round->first_id = highest_id(view_checkpoints(store));
		round->first_serial = field_integer(record, "serial");
	}
	if (!round->is_waited_for || round->pushed_id < round->first_id)
		return;

	/* A later removal may be of the checkpoint that a later save replaces. A later tag stays in
	 * view, so that the prune spares its checkpoint. */
	drop_above(view_checkpoints(store), "id", round->pushed_id, NULL);
	drop_above(json_object_get(record, "changes"), "serial", round->first_serial, "tag");
}

void round_advance(struct round *round, const struct plan *plan)
{
	json_object_set_new(round->tried, plan->key, json_true());
	round->pushed_id = MAX(round->pushed_id, plan->pushed_id);
	if (plan_pushes(plan))
		round->gives_way = plan->kind == ACTION_PUSH_NEWEST;
	if (plan_pushes(plan) || plan->kind == ACTION_SEND || plan->kind == ACTION_ADOPT ||
	    plan->kind == ACTION_ANNOTATE)
		round->is_pruned = false;
	round->is_pruned |= plan->kind == ACTION_PRUNE;
}
