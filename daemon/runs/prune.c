/* One run at a time. Sizes take manifests to learn, so a plan is made with no lock held. It is
 * checked again and carried out under service->changing, so that no reader or tag can come between
 * that check and its effect. */
#include "daemon/runs/prune.h"

#include "daemon/core/catalog.h"
#include "daemon/core/holds.h"
#include "daemon/log.h"
#include "daemon/runs/resolve.h"
#include "daemon/runs/thin.h"
#include "daemon/save/save.h"
#include "daemon/upkeep/compact.h"
#include "proto/deadline.h"
#include "proto/field.h"
#include "proto/frame.h"
#include "proto/quantity.h"

#include <inttypes.h>
#include <stdlib.h>

struct verdict {
	const char *override; /* why it goes although a rule keeps it */
	bool thinned;
	uint64_t freed_bytes;
};

struct pruning {
	struct service *service;
	struct run run;
	struct prune_request request;
	const json_t *policy; /* the request's, or else the run's */
	struct tally *tally;  /* NULL if no one asks about bytes */

	struct buffer list;
	struct retention_item *items;
	struct verdict *verdicts;
	size_t count;
	bool expired;
	struct error warning; /* of what could not be done */

	/* A bit for each thin rule: whether it was applied to a checkpoint, and matched in any. */
	uint32_t thin_tried, thin_matched;
};

static void pruning_free(struct pruning *pruning)
{
	retention_items_free(&pruning->list);
	free(pruning->verdicts);
	run_free(&pruning->run);
}

static int load_run(struct pruning *pruning, uint64_t number, struct error *err)
{
	int rc = index_run_get(pruning->service->index, number, &pruning->run, err);
	pruning->policy = pruning->request.policy ? pruning->request.policy
						  : resolve_policy(pruning->service, &pruning->run);
	return rc;
}

static bool may_be_untold(const struct retention_item *item)
{
	return !item->complete && !item->keep && item->standing == ON_LINE;
}

/* An incomplete checkpoint may be whole across the nodes, and this daemon may not have been told.
 * So one on the line stays if `policy` would choose it as a best or for one of `reasons`, though it
 * takes no other's place. */
static int spare_untold(struct pruning *pruning, const json_t *policy, unsigned reasons,
			struct error *err)
{
	size_t first = 0;
	while (first < pruning->count && !may_be_untold(&pruning->items[first]))
		first++;
	if (first == pruning->count)
		return 0;

	struct retention_item *items = calloc(pruning->count, sizeof(*items));
	if (!items)
		return error_memory(err);
	for (size_t i = 0; i < pruning->count; i++) {
		items[i] = pruning->items[i];
		items[i].doubtful = may_be_untold(&items[i]);
		items[i].complete |= items[i].doubtful;
	}
	int rc = retention_decide(policy, clock_wall_s(), items, pruning->count, err);
	for (size_t i = first; rc == 0 && i < pruning->count; i++)
		if (items[i].doubtful)
			pruning->items[i].keep = items[i].keep & (KEEP_BEST | KEEP_UNRANKED)
							 ? KEEP_UNFINISHED
							 : items[i].keep & reasons;
	free(items);
	return rc;
}

/* Decides all that the index alone can tell. */
static int load_items(struct pruning *pruning, struct error *err)
{
	struct service *service = pruning->service;
	const struct run *run = &pruning->run;
	const json_t *own_best = json_object_get(resolve_policy(service, run), "keep_best");
	bool with_metrics = own_best || json_object_get(pruning->policy, "keep_best");
	int rc = index_retention_items(service->index, run, with_metrics, &pruning->list, err);
	pruning->items = BUFFER_ITEMS(&pruning->list, struct retention_item);
	pruning->count = BUFFER_COUNT(&pruning->list, struct retention_item);
	pruning->verdicts = calloc(pruning->count + 1, sizeof(*pruning->verdicts));
	if (rc < 0 || !pruning->verdicts)
		return rc < 0 ? rc : error_memory(err);

	service_lock(service);
	for (size_t i = 0; i < pruning->count; i++) {
		struct retention_item *item = &pruning->items[i];
		item->in_use = pin_holder(service, run->number, item->id) ||
			       (!item->complete && saves_use_checkpoint(service, run, item->id));
	}
	service_unlock(service);
	rc = retention_decide(pruning->policy, clock_wall_s(), pruning->items, pruning->count, err);

	/* A policy that is given for one prune does not take the best of the run's own. */
	ptrdiff_t best = own_best ? retention_best(resolve_policy(service, run), pruning->items,
						   pruning->count)
				  : -1;
	if (best >= 0) {
		pruning->items[best].keep |= KEEP_BEST;
		pruning->items[best].thin_rules = 0;
	}
	if (rc == 0 && own_best && pruning->request.policy)
		rc = spare_untold(pruning, resolve_policy(service, run), 0, err);
	if (rc == 0)
		rc = spare_untold(pruning, pruning->policy, KEEP_EVERY | KEEP_WITHIN | KEEP_DAILY,
				  err);
	return rc;
}

/* A pulled checkpoint keeps the time of its save, and only its file says when it came here. */
static bool is_older(const struct pruning *pruning, const struct retention_item *item,
		     double cutoff_s)
{
	struct store_key key = commit_key(pruning->run.number, item->id);
	struct fs_status status;
	struct error ignored;
	return item->time_s < cutoff_s &&
	       store_stat(&pruning->service->store, key, &status, &ignored) == 0 &&
	       (double)status.written_s < cutoff_s;
}

static bool has_expired(const struct pruning *pruning)
{
	struct service *service = pruning->service;
	double cutoff_s = clock_wall_s() - (double)service->config->expire_idle_runs_s;
	bool idle = service->config->expire_idle_runs_s > 0 && pruning->count > 0;
	for (size_t i = pruning->count; idle && i-- > 0;)
		idle = !(pruning->items[i].keep & (KEEP_TAGGED | KEEP_IN_USE)) &&
		       is_older(pruning, &pruning->items[i], cutoff_s);

	struct error ignored;
	service_lock(service);
	idle = idle && !saves_use_checkpoint(service, &pruning->run, 0) &&
	       claim_check(service, pruning->run.uid, pruning->run.name, NULL, &ignored) == 0;
	service_unlock(service);
	return idle;
}

static int tally_deletion(struct pruning *pruning, size_t i, struct error *err)
{
	struct tally *tally = pruning->tally;
	if (!tally)
		return 0;
	uint64_t before = tally->freed_bytes;
	int rc = tally_checkpoint(tally, pruning->run.number, pruning->items[i].id, err);
	pruning->verdicts[i].freed_bytes = tally->freed_bytes - before;
	return rc;
}

/* A checkpoint that cannot be thinned, on a full disk say, must not keep others from going. */
static void thin(struct pruning *pruning, size_t i, bool dry_run, struct tally *tally)
{
	struct thinning thinning = { json_object_get(pruning->policy, "thin"),
				     pruning->items[i].thin_rules, dry_run, tally };
	if (!pruning->items[i].keep || !thinning.chosen)
		return;
	uint64_t before = tally ? tally->freed_bytes : 0;
	struct error err;
	struct thinned thinned = { 0 };
	int rc = thin_checkpoint(pruning->service, pruning->run.number, pruning->items[i].id,
				 thinning, &thinned, &err);
	pruning->verdicts[i].thinned = thinned.dropped;
	pruning->thin_tried |= thinning.chosen;
	pruning->thin_matched |= thinned.matched;

	/* While a plan is made, another prune may get there first. */
	if (rc < 0 && rc != ERROR_NOT_FOUND && dry_run == pruning->request.dry_run)
		error_format(&pruning->warning, rc, "step %" PRId64 " was not thinned: %s",
			     pruning->items[i].step, err.message);
	if (tally)
		pruning->verdicts[i].freed_bytes = tally->freed_bytes - before;
}

/* Going from the protected ones and then from the newest, keeps what fits. It counts what each
 * checkpoint will hold once it is thinned. */
static int apply_max_size(struct pruning *pruning, uint64_t limit_bytes, struct error *err)
{
	struct tally kept = { .service = pruning->service,
			      .uid = pruning->run.uid,
			      .view = TALLY_ALONE };
	int rc = 0;
	for (size_t i = 0; rc == 0 && i < pruning->count; i++)
		if (pruning->items[i].keep & KEEP_PROTECTED)
			rc = tally_checkpoint(&kept, pruning->run.number, pruning->items[i].id,
					      err);
	if (kept.held_bytes > limit_bytes)
		error_format(&pruning->warning, ERROR_FULL,
			     "the cap of %s cannot be met: the checkpoints that are never pruned "
			     "(newest, healthy, furthest, best, tagged, in use) take %s",
			     size_text(limit_bytes).text, size_text(kept.held_bytes).text);

	uint64_t thinned_bytes = 0;
	for (size_t i = pruning->count; rc == 0 && i-- > 0;) {
		struct retention_item *item = &pruning->items[i];
		if (!item->keep || item->keep & KEEP_PROTECTED)
			continue;
		if (kept.held_bytes <= limit_bytes + thinned_bytes) {
			struct tally dropped = { .service = kept.service,
						 .uid = kept.uid,
						 .view = TALLY_AS_STORED };
			thin(pruning, i, true, &dropped);
			thinned_bytes += dropped.freed_bytes;
			tally_free(&dropped);
			rc = tally_checkpoint(&kept, pruning->run.number, item->id, err);
		}
		if (kept.held_bytes > limit_bytes + thinned_bytes) {
			item->keep = 0;
			pruning->verdicts[i] = (struct verdict){ .override = "over max-size" };
		}
	}
	tally_free(&kept);
	return rc;
}

static int tally_survivors(struct pruning *pruning, struct error *err)
{
	struct buffer ids = { 0 };
	for (size_t i = 0; i < pruning->count; i++)
		if (!pruning->items[i].keep)
			buffer_u64(&ids, (uint64_t)pruning->items[i].id);
	int rc = ids.failed ? error_memory(err)
			    : tally_exposure(pruning->tally, pruning->run.number, &ids, err);
	buffer_free(&ids);
	return rc;
}

static int decide(struct pruning *pruning, struct error *err)
{
	int rc = load_items(pruning, err);
	pruning->expired = rc == 0 && pruning->request.expire && has_expired(pruning);
	for (size_t i = 0; pruning->expired && i < pruning->count; i++) {
		pruning->items[i].keep = 0;
		pruning->verdicts[i].override = "the run has expired";
	}
	json_int_t limit_bytes = json_integer_value(json_object_get(pruning->policy, "max_size"));
	if (rc == 0 && limit_bytes > 0)
		rc = apply_max_size(pruning, (uint64_t)limit_bytes, err);

	/* Measured before anything changes, so that a dry run and a real one agree. */
	if (rc == 0 && pruning->tally)
		rc = tally_survivors(pruning, err);
	for (size_t i = 0; rc == 0 && pruning->tally && i < pruning->count; i++) {
		if (pruning->items[i].keep)
			thin(pruning, i, true, pruning->tally);
		else
			rc = tally_deletion(pruning, i, err);
	}
	return rc;
}

static int apply(struct pruning *pruning, struct error *err)
{
	const struct run *run = &pruning->run;
	struct buffer ids = { 0 };
	for (size_t i = 0; i < pruning->count; i++) {
		const struct retention_item *item = &pruning->items[i];
		if (item->keep)
			continue;
		buffer_put(&ids, &item->id, sizeof(item->id));
		log_write(LOG_INFO, "pruning step %" PRId64 " (id %" PRId64 ") of run \"%s\" of %s",
			  item->step, item->id, run->name, user_name(run->uid).text);
	}
	int rc = ids.failed ? error_memory(err)
			    : catalog_delete(pruning->service, run->number,
					     BUFFER_ITEMS(&ids, int64_t),
					     BUFFER_COUNT(&ids, int64_t), err);
	buffer_free(&ids);
	if (rc == 0 && pruning->expired)
		return catalog_delete_run(pruning->service, run->number, err);
	for (size_t i = 0; rc == 0 && i < pruning->count; i++)
		thin(pruning, i, false, NULL);
	return rc;
}

static bool takes_any(const struct pruning *pruning)
{
	for (size_t i = 0; i < pruning->count; i++)
		if (!pruning->items[i].keep || pruning->items[i].thin_rules)
			return true;
	return false;
}

/* Its report is then that of a checkpoint that stays. */
static void spare(struct pruning *plan, size_t i)
{
	if (plan->tally)
		plan->tally->freed_bytes -= plan->verdicts[i].freed_bytes;
	plan->verdicts[i] = (struct verdict){ 0 };
	plan->items[i].keep = KEEP_ALL;
	plan->items[i].thin_rules = 0;
}

static bool may_still_take(const struct pruning *plan, size_t i, const struct retention_item *now)
{
	const struct retention_item *item = &plan->items[i];
	if (item->keep)
		return (item->thin_rules & now->thin_rules) == item->thin_rules;
	return !(plan->verdicts[i].override ? now->keep & KEEP_PROTECTED : now->keep);
}

/* Leaves in the plan only what may still be taken. Whoever changed the run meanwhile has the last
 * word, and a later prune sees to the rest. */
static void narrow(struct pruning *plan, const struct pruning *now)
{
	if (plan->expired && has_expired(now) && now->run.last_id == plan->run.last_id)
		return;
	bool holds = !plan->expired && json_equal(plan->policy, now->policy);
	plan->expired = false;
	for (size_t i = 0, n = 0; i < plan->count; i++) {
		while (n < now->count && place_compare(retention_place(&now->items[n]),
						       retention_place(&plan->items[i])) < 0)
			n++;
		if (!holds || n == now->count || now->items[n].id != plan->items[i].id ||
		    !may_still_take(plan, i, &now->items[n]))
			spare(plan, i);
	}
}

/* A pattern is taken for a typo if the newest checkpoint, which is never thinned, lacks it too. */
static void check_thin_rules(struct pruning *plan)
{
	const json_t *rules = json_object_get(plan->policy, "thin");
	uint32_t all = (uint32_t)((1ULL << json_array_size(rules)) - 1);
	uint32_t doubted = (plan->request.policy ? all : plan->thin_tried) & ~plan->thin_matched;
	size_t newest = 0;
	while (doubted && newest < plan->count && !(plan->items[newest].keep & KEEP_NEWEST))
		newest++;
	struct thinned thinned = { 0 };
	struct error ignored;
	if (!doubted || newest == plan->count ||
	    thin_checkpoint(plan->service, plan->run.number, plan->items[newest].id,
			    (struct thinning){ rules, doubted, true, NULL }, &thinned,
			    &ignored) < 0)
		return;
	doubted &= ~thinned.matched;
	if (doubted && !thinned.lacks_parts)
		error_format(
			&plan->warning, ERROR_INVALID,
			"the thin pattern \"%s\" matches no key or file; `ckpt show` lists them",
			field_text(json_array_get(rules, (size_t)__builtin_ctz(doubted)), "glob"));
}

static int prune(struct pruning *plan, struct error *err)
{
	int rc = decide(plan, err);
	if (rc == 0 && !plan->request.dry_run && takes_any(plan)) {
		struct pruning now = { .service = plan->service, .request = plan->request };
		pthread_mutex_lock(&plan->service->changing);
		if ((rc = load_run(&now, plan->run.number, err)) == 0 &&
		    (rc = load_items(&now, err)) == 0) {
			narrow(plan, &now);
			rc = apply(plan, err);
		}
		pthread_mutex_unlock(&plan->service->changing);
		pruning_free(&now);
	}
	if (rc < 0 || plan->expired)
		return rc;

	/* A metric may come only at some steps, so its absence matters once it costs space. */
	check_thin_rules(plan);
	if (retention_is_held_up(plan->items, plan->count))
		retention_check(plan->policy, plan->items, plan->count, &plan->warning);
	return 0;
}

int prune_by_policy(struct service *service, uint64_t run, const json_t *policy, struct error *err)
{
	struct pruning pruning = { .service = service, .request.policy = policy };
	int rc = load_run(&pruning, run, err);
	if (rc == 0 && json_object_size(pruning.policy) > 0)
		rc = prune(&pruning, err);
	if (rc == ERROR_NOT_FOUND)
		rc = 0; /* the run was removed meanwhile */
	if (rc == 0 && (rc = pruning.warning.code) < 0)
		*err = pruning.warning;
	if (rc < 0) {
		error_format_prefix(err, "the policy of run \"%s\"", pruning.run.name);
		log_write(LOG_WARNING, "pruning for %s: %s", user_name(pruning.run.uid).text,
			  err->message);
	}
	pruning_free(&pruning);
	return rc;
}

int prune_check_metrics(struct service *service, uint64_t run, const json_t *policy,
			struct error *err)
{
	struct buffer list = { 0 };
	struct run named = { 0 };
	int rc = 0;
	if (json_object_get(policy, "keep_best") &&
	    (rc = index_run_get(service->index, run, &named, err)) == 0 &&
	    (rc = index_retention_items(service->index, &(struct run){ .number = run }, true, &list,
					err)) == 0 &&
	    (rc = retention_check(policy, BUFFER_ITEMS(&list, struct retention_item),
				  BUFFER_COUNT(&list, struct retention_item), err)) < 0)
		error_format_prefix(err, "run \"%s\"", named.name);
	retention_items_free(&list);
	run_free(&named);
	return rc == ERROR_NOT_FOUND ? 0 : rc;
}

static json_t *report(const struct pruning *pruning)
{
	json_t *checkpoints = json_array();
	for (size_t i = 0; i < pruning->count; i++) {
		const struct retention_item *item = &pruning->items[i];
		const struct verdict *verdict = &pruning->verdicts[i];
		const char *kept = verdict->thinned ? "thin" : "keep";
		if (item->keep && !verdict->thinned && !pruning->request.dry_run)
			continue;
		json_array_append_new(checkpoints,
				      json_pack("{s:I,s:I,s:s,s:o,s:I}", "id", (json_int_t)item->id,
						"step", (json_int_t)item->step, "action",
						item->keep ? kept : "delete", "reasons",
						verdict->override
							? json_pack("[s]", verdict->override)
							: retention_reasons(item),
						"freed_bytes", (json_int_t)verdict->freed_bytes));
	}
	return json_pack("{s:s,s:o,s:b,s:b,s:o*,s:o}", "run", pruning->run.name, "owner",
			 json_text(user_name(pruning->run.uid).text), "expired", pruning->expired,
			 "failed", pruning->warning.code < 0, "warning",
			 pruning->warning.code ? json_text(pruning->warning.message) : NULL,
			 "checkpoints", checkpoints);
}

static int prune_run(struct service *service, uint64_t number, struct prune_request request,
		     struct tally *tally, json_t *reports, struct error *err)
{
	struct pruning pruning = { .service = service, .request = request, .tally = tally };
	int rc = load_run(&pruning, number, err);

	/* Runs share chunks, and in a dry run the index does not see the earlier ones go. */
	if (!request.dry_run || tally->uid != pruning.run.uid)
		tally_free(tally);
	tally->uid = pruning.run.uid;
	if (rc == 0 && (rc = prune(&pruning, err)) == 0 &&
	    json_array_append_new(reports, report(&pruning)) < 0)
		rc = error_memory(err);
	if (rc < 0 && pruning.run.number)
		error_format_prefix(err, "prune run \"%s\"", pruning.run.name);
	pruning_free(&pruning);
	return rc == ERROR_NOT_FOUND ? 0 : rc; /* it was removed meanwhile */
}

int prune_runs(struct service *service, const struct caller *caller, const struct buffer *runs,
	       struct prune_request request, json_t **reply, struct error *err)
{
	struct tally tally = { .service = service };
	struct gc_result collected = { 0 };
	json_t *reports = json_array();
	int rc = 0;

	/* Rules that are given for the occasion must suit every run before any is pruned. */
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(runs, uint64_t); i++)
		rc = prune_check_metrics(service, BUFFER_ITEMS(runs, uint64_t)[i], request.policy,
					 err);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(runs, uint64_t); i++)
		if ((rc = caller_check_present(caller, err)) == 0)
			rc = prune_run(service, BUFFER_ITEMS(runs, uint64_t)[i], request, &tally,
				       reports, err);
	if (rc == 0 && !request.dry_run)
		rc = compact_collect(service, caller, &collected, err);
	if (rc == 0)
		*reply = json_pack("{s:O,s:I,s:o*}", "runs", reports, "freed_bytes",
				   (json_int_t)tally.freed_bytes, "warning",
				   collected.warning.code ? json_text(collected.warning.message)
							  : NULL);
	json_decref(reports);
	tally_free(&tally);
	return rc;
}
