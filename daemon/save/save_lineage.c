/* Decides at admission what a save continues, and refuses one that would displace a run's
 * checkpoints by mistake. The request's `continues` has what the writer knows, as docs/protocol.md
 * describes it. Runs under the service's lock. */
#include "daemon/save/save.h"
#include "proto/field.h"

#include <inttypes.h>
#include <sys/param.h>

/* A checkpoint that the save may continue: stored, being saved, or known only to the writer. */
struct relative {
	struct place place; /* zeroed if there is none */
	double time_s;
	json_t *lineage, *origin;
};

static void relative_free(struct relative *relative)
{
	json_decref(relative->lineage);
	json_decref(relative->origin);
	*relative = (struct relative){ 0 };
}

/* Replaces `newest` if the checkpoint is ordered after it. `facts` has its lineage and origin, and
 * may be another thread's, so those are copied. */
static void offer(struct relative *newest, const json_t *facts, int64_t step, int64_t id,
		  double time_s)
{
	const json_t *lineage = json_object_get(facts, "lineage");
	struct place place = lineage_place(lineage, step, id);
	if (id <= 0 || place_compare(place, newest->place) <= 0)
		return;
	relative_free(newest);
	*newest = (struct relative){ place, time_s, json_deep_copy(lineage),
				     json_deep_copy(json_object_get(facts, "origin")) };
}

/* A checkpoint whose id is not below the save's belongs to another numbering, such as that of a run
 * that has been removed since. Its cuts would abandon the wrong checkpoints here. */
static void offer_described(struct relative *newest, const struct save *save, const char *field)
{
	const json_t *checkpoint = json_object_get(save->continues, field);
	int64_t id = field_integer(checkpoint, "id"), step = field_integer(checkpoint, "step");
	if (id < save->commit.id && step >= 0 && step < INT64_MAX)
		offer(newest, checkpoint, step, id, field_number(checkpoint, "time"));
}

static int offer_stored(struct relative *newest, const struct save *save, uint64_t run,
			struct checkpoint_query query, struct error *err)
{
	struct commit commit = { 0 };
	int64_t id;
	int rc = index_checkpoint_find(save->service->index, run, query, &id, err);
	if (rc == 0 &&
	    (rc = index_checkpoint_get(save->service->index, run, id, &commit, err)) == 0)
		offer(newest, commit.facts, commit.step, commit.id, commit.time_s);
	commit_free(&commit);
	return rc == ERROR_NOT_FOUND ? 0 : rc;
}

static void offer_open(struct relative *newest, const struct save *save, int64_t first_id,
		       int64_t last_id)
{
	const struct save *other;
	LIST_FOREACH(other, &save->service->saves, link) {
		const struct commit *commit = &other->commit;
		if (save_is_of_run(other, save->commit.uid, save->run) && commit->id >= first_id &&
		    commit->id <= last_id)
			offer(newest, commit->facts, commit->step, commit->id, commit->time_s);
	}
}

/* The places on the run's line that are just before and just after `step`. Each is left alone if
 * the store has none. */
static int find_neighbours(const struct save *save, const struct run *run, int64_t step,
			   struct place *before, struct place *after, struct error *err)
{
	struct buffer list = { 0 };
	int rc = index_retention_items(save->service->index, run, false, &list, err);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&list, struct retention_item); i++) {
		const struct retention_item *item = &BUFFER_ITEMS(&list, struct retention_item)[i];
		if (!item->complete || item->standing != ON_LINE)
			continue;
		*(item->step < step ? before : after) = retention_place(item);
		if (item->step >= step)
			break;
	}
	retention_items_free(&list);
	return rc;
}

static json_t *continuing(const struct relative *parent, const struct relative *newest,
			  int64_t position)
{
	return lineage_after(parent->place, parent->lineage, position,
			     place_compare(newest->place, parent->place) > 0);
}

/* `own` is the newest that the writer has saved since it restored `restored`. */
static int choose(const struct save *save, const struct run *run, int64_t position,
		  const struct relative *newest, const struct relative *own,
		  const struct relative *restored, json_t **lineage, struct error *err)
{
	const json_t *continues = save->continues;
	int64_t step = save->commit.step;
	bool is_lower = step < newest->place.step;
	bool has_files = field_present(continues, "files_time");
	bool is_history =
		is_lower && has_files && field_number(continues, "files_time") < newest->time_s;
	bool has_restored = restored->place.id && !own->place.id;

	struct place before = { 0 }, after = newest->place;
	int rc = 0;
	if (field_flag(continues, "restart") && !own->place.id) {
		*lineage = continuing(&(struct relative){ 0 }, newest, position);
	} else if (has_restored && !is_history && !(has_files && restored->place.step > step)) {
		*lineage = continuing(restored, newest, position);
	} else if (!is_lower || !continues) {
		*lineage = continuing(newest, newest, position);
	} else if (!has_files && own->place.id) {
		*lineage = continuing(own, newest, position);
	} else if (!has_files && !field_flag(continues, "unknown") &&
		   !field_present(continues, "restored")) {
		return error_set(err, ERROR_CONFLICT,
				 "run \"%s\" is at step %" PRId64
				 ", and this program saves step %" PRId64
				 " without having restored any. Resume first, give the run another "
				 "name, or begin again with restart=True",
				 save->run, newest->place.step, step);
	} else if ((rc = find_neighbours(save, run, step, &before, &after, err)) == 0) {
		*lineage = is_history ? lineage_before(after, newest->lineage)
				      : lineage_after(before, newest->lineage, position, true);
	}
	if (rc < 0)
		return rc;

	/* The cuts that it has inherited may have come from the writer. */
	return *lineage ? lineage_check(*lineage, err) : error_memory(err);
}

int save_trace(struct save *save, const struct run *run, struct error *err)
{
	struct commit *commit = &save->commit;
	const json_t *continues = save->continues;
	struct relative newest = { 0 }, own = { 0 }, restored = { 0 };
	struct checkpoint_query saved = { QUERY_IDS,
					  .first_id = field_integer(continues, "first_id"),
					  .last_id = field_integer(continues, "last_id") };
	json_t *origin = json_object_get(commit->facts, "origin"), *lineage = NULL;

	/* The writer's own checkpoint counts though it is incomplete, as its other parts may be on
	 * other nodes. */
	int rc = offer_stored(&newest, save, run->number,
			      (struct checkpoint_query){ .by = QUERY_LATEST }, err);
	if (rc < 0 || (rc = offer_stored(&own, save, run->number, saved, err)) < 0 ||
	    (rc = offer_stored(&newest, save, run->number, saved, err)) < 0)
		goto out;
	offer_open(&own, save, saved.first_id, saved.last_id);
	offer_open(&newest, save, 0, INT64_MAX);
	int64_t stored_generation = position_generation(newest.place.position);
	offer_described(&restored, save, "restored");
	offer_described(&newest, save, "elsewhere");
	if (!own.place.id)
		offer_described(&newest, save, "restored");

	if (commit->step < 0)
		commit->step = newest.place.id ? newest.place.step + 1 : 0;

	/* The store's writer keeps the generation that it has taken, whatever it hears of later
	 * ones. Any other save stays in the generation of what it follows. */
	const json_t *taken = json_object_get(run->mirror, "generation");
	int64_t generation = taken ? MAX(field_integer(taken, "number"), stored_generation)
				   : position_generation(newest.place.position);
	bool adopts = field_flag(continues, "adopt");
	if (!adopts)
		rc = origin_check(newest.origin, origin, save->run, err);
	if (rc == 0)
		rc = choose(save, run, position_of(generation, commit->id), &newest, &own,
			    &restored, &lineage, err);
	const json_t *elsewhere = json_object_get(continues, "elsewhere");
	if (rc == 0 && owner_check(elsewhere, user_name(commit->uid).text, lineage, err) < 0)
		rc = adopts ? json_object_set_new(lineage, "adopted",
						  json_string(field_text(elsewhere, "owner")))
			    : error_code(err);
	if (rc == 0 && generation == field_integer(taken, "number") &&
	    json_object_update_new(lineage, json_pack("{s:O*,s:O*}", "writer",
						      json_object_get(taken, "writer"), "seen",
						      json_object_get(taken, "seen"))) < 0)
		rc = error_memory(err);

	/* A writer that has read another run's checkpoint knows only that of what it continues. */
	const json_t *told = json_object_get(json_object_get(continues, "restored"), "lineage");
	if (rc == 0 && !own.place.id && field_flag(continues, "unknown") &&
	    field_present(told, "forked_from") &&
	    json_object_set_new(lineage, "forked_from",
				json_deep_copy(json_object_get(told, "forked_from"))) < 0)
		rc = error_memory(err);

	/* A save that names no program, such as that of `ckpt put`, leaves the run with its own. */
	if (rc == 0 && (json_object_set(commit->facts, "lineage", lineage) < 0 ||
			(!origin && newest.origin &&
			 json_object_set(commit->facts, "origin", newest.origin) < 0)))
		rc = error_memory(err);
out:
	json_decref(lineage);
	relative_free(&newest);
	relative_free(&own);
	relative_free(&restored);
	return rc;
}
