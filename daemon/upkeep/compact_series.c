/* Chooses which checkpoints of a run to compact, against which, and in what order. The index keeps
 * each one's stage, so a pass reads the manifests of only the few that are not settled. */
#include "daemon/runs/resolve.h"
#include "daemon/upkeep/compact_work.h"
#include "proto/deadline.h"

#include <sys/param.h>

/* A checkpoint that retention will delete or thin within this many saves is not worth
 * compacting. */
#define SOON_SAVES 3

/* The reasons to keep a checkpoint that a few more saves are unlikely to end. */
#define KEEP_LASTING (KEEP_ALL | KEEP_EVERY | KEEP_DAILY | KEEP_TAGGED | KEEP_BEST | KEEP_UNRANKED)

struct member {
	struct staged_checkpoint staged;
	bool is_subject; /* may be compacted; else it can only be a base */
};

struct series {
	struct compaction *compaction;
	const struct run *run;
	bool all;
	struct buffer members; /* oldest first */
};

static int set_stage(struct series *self, struct member *member, enum stage stage,
		     struct error *err)
{
	member->staged.stage = stage;
	return index_checkpoint_set_stage(self->compaction->service->index, self->run->number,
					  &member->staged, err);
}

/* Compacts `member` into deltas on `next`, or with a NULL `next` into roundings. Returns 1 if any
 * chunk got a base, else 0. */
static int visit(struct series *self, struct member *member, const struct member *next, bool eager,
		 struct error *err)
{
	struct compaction *compaction = self->compaction;
	struct plan plan = { .run = self->run->number, .id = member->staged.id };
	guard_renew(compaction, self->run->uid);
	int rc = next ? plan_deltas(compaction, &plan, next->staged.id, eager, err)
		      : plan_roundings(compaction, &plan, err);
	if (rc == 0)
		rc = plan_carry_out(compaction, &plan, err);
	buffer_free(&plan.recodes);

	if (rc == 0 && !next)
		rc = set_stage(self, member, STAGE_WAITING, err);
	else if (rc == 0)
		rc = set_stage(self, member, plan.unfinished ? STAGE_WAITING : STAGE_SETTLED, err);
	return rc < 0 ? rc : plan.adopted > 0;
}

static bool is_waiting(const struct member *member)
{
	return member->is_subject && member->staged.stage != STAGE_SETTLED;
}

/* Compacts members[at], then the older members that may have been waiting for its links (see
 * choose_base). A member that has waited for HISTORY_REACH checkpoints takes whatever base it
 * can. */
static int advance_to(struct series *self, struct member *members, size_t at, struct error *err)
{
	bool linked = false;
	for (size_t age = 0; age <= MIN(at, HISTORY_REACH); age++) {
		struct member *member = &members[at - age];
		if (!is_waiting(member) || !(age == 0 || linked || age == HISTORY_REACH))
			continue;
		int rc = visit(self, member, member + 1, age == HISTORY_REACH, err);
		if (rc < 0)
			return rc;
		linked |= rc;
	}
	return 0;
}

static int compact_series(struct series *self, struct error *err)
{
	struct member *members = BUFFER_ITEMS(&self->members, struct member);
	size_t count = BUFFER_COUNT(&self->members, struct member);
	int rc = self->members.failed ? error_memory(err) : 0;
	for (size_t i = 0; rc >= 0 && i < count; i++) {
		if (members[i].is_subject && members[i].staged.stage == STAGE_NEW)
			rc = visit(self, &members[i], NULL, false, err);
		if (rc >= 0 && i + 1 < count && members[i].is_subject)
			rc = advance_to(self, members, i, err);
	}
	for (size_t i = count; self->all && rc >= 0 && i-- > 1;)
		if (is_waiting(&members[i - 1]))
			rc = visit(self, &members[i - 1], &members[i], true, err);
	return MIN(rc, 0);
}

/* Applies the policy as it would be after a few more saves at the pace of the last. */
static int foresee(const json_t *policy, const struct buffer *items, struct buffer *future,
		   struct error *err)
{
	const struct retention_item *past = BUFFER_ITEMS(items, struct retention_item);
	size_t count = BUFFER_COUNT(items, struct retention_item);
	struct retention_item next = { .complete = true, .healthy = true };
	next.time_s = clock_wall_s();
	double pace_s = count > 1 ? MAX(0, past[count - 1].time_s - past[count - 2].time_s) : 0;

	buffer_put(future, past, items->size);
	for (int i = 0; i < SOON_SAVES; i++) {
		next.step = INT64_MAX - SOON_SAVES + i;
		buffer_put(future, &next, sizeof(next));
	}
	if (future->failed)
		return error_memory(err);
	return retention_decide(policy, next.time_s + SOON_SAVES * pace_s,
				BUFFER_ITEMS(future, struct retention_item), count + SOON_SAVES,
				err);
}

struct census {
	struct buffer items, stages, newest; /* as the index gives them, at one moment */
	struct buffer future;		     /* the items, a few saves from now */
};

static int take_census(struct service *service, const struct run *run, struct census *census,
		       struct error *err)
{
	const json_t *policy = resolve_policy(service, run);
	struct index *index = service->index;
	service_lock(service);
	int rc = index_retention_items(index, run, json_object_get(policy, "keep_best"),
				       &census->items, err);
	if (rc == 0 &&
	    (rc = index_checkpoint_stages(index, run->number, &census->stages, err)) == 0)
		rc = index_newest_ids(index, run->number, HISTORY_INDEPENDENT, &census->newest,
				      err);
	service_unlock(service);

	size_t count = BUFFER_COUNT(&census->items, struct retention_item);
	if (rc == 0 && (count == 0 || census->newest.size == 0 ||
			count != BUFFER_COUNT(&census->stages, struct staged_checkpoint)))
		return error_set(err, ERROR_NOT_FOUND, "the run has no checkpoint");
	if (rc == 0)
		rc = foresee(policy, &census->items, &census->future, err);
	if (rc == 0)
		rc = retention_decide(policy, clock_wall_s(),
				      BUFFER_ITEMS(&census->items, struct retention_item), count,
				      err);
	return rc;
}

/* Sorts the checkpoints into two series: those that will be kept for long, and those that will soon
 * be deleted. Bases stay within a series, so that a lasting checkpoint is not stored again each
 * time that retention deletes a recent one. */
static void enrol(const struct census *census, struct series *lasting, struct series *passing)
{
	for (size_t i = 0; i < BUFFER_COUNT(&census->items, struct retention_item); i++) {
		const struct retention_item *now =
			&BUFFER_ITEMS(&census->items, struct retention_item)[i];
		const struct retention_item *soon =
			&BUFFER_ITEMS(&census->future, struct retention_item)[i];
		struct member member = { BUFFER_ITEMS(&census->stages, struct staged_checkpoint)[i],
					 true };
		if (lasting->all)
			member.staged.stage = STAGE_NEW;
		else
			member.is_subject = !buffer_has_u64(&census->newest, (uint64_t)now->id) &&
					    soon->thin_rules == now->thin_rules;
		struct series *series =
			lasting->all || soon->keep & KEEP_LASTING ? lasting : passing;
		if (now->complete && (lasting->all || soon->keep))
			buffer_put(&series->members, &member, sizeof(member));
	}
}

int compact_run(struct compaction *self, uint64_t number, struct error *err)
{
	struct run run = { 0 };
	struct census census = { 0 };
	struct series lasting = { .compaction = self, .run = &run, .all = self->relaxed };
	struct series passing = lasting;
	int rc;
	if ((rc = compaction_check_wanted(self, err)) == 0 &&
	    (rc = index_run_get(self->service->index, number, &run, err)) == 0 &&
	    (rc = take_census(self->service, &run, &census, err)) == 0) {
		enrol(&census, &lasting, &passing);
		if ((rc = compact_series(&lasting, err)) == 0)
			rc = compact_series(&passing, err);
	}
	buffer_free(&lasting.members);
	buffer_free(&passing.members);
	retention_items_free(&census.items);
	buffer_free(&census.stages);
	buffer_free(&census.newest);
	buffer_free(&census.future);
	run_free(&run);
	return rc == ERROR_NOT_FOUND ? 0 : rc; /* it was removed meanwhile */
}
