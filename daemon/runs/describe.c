/* Listings of runs and checkpoints. The index is asked row by row, so that a long listing holds up
 * no save; a row that is deleted meanwhile is left out. */
#include "daemon/runs/describe.h"

#include "daemon/core/usage.h"
#include "daemon/runs/resolve.h"
#include "daemon/runs/sql.h"
#include "daemon/runs/trouble.h"
#include "proto/frame.h"

#define PAGE_ITEMS 500
#define PAGE_BYTES (8 * MIB)
#define HISTORY_VALUES 32

/* The keys of an object, but not those that are false. */
static json_t *keys_of(json_t *object)
{
	json_t *keys = json_array(), *value;
	const char *key;
	json_object_foreach(object, key, value)
		if (!json_is_false(value))
			json_array_append_new(keys, json_string(key));
	return keys;
}

static json_t *ranks_of(const struct commit *commit, bool missing)
{
	json_t *ranks = json_array();
	for (size_t i = 0; !missing && i < commit_part_count(commit); i++)
		json_array_append_new(ranks, json_integer(commit_part_at(commit, i)->rank));
	for (uint32_t rank = 0; missing && !commit->complete && rank < commit->ranks; rank++)
		if (!commit_find_part(commit, rank))
			json_array_append_new(ranks, json_integer(rank));
	return ranks;
}

json_t *describe_checkpoint(const struct run *run, const struct commit *commit)
{
	json_t *description = json_pack(
		"{s:I,s:I,s:b,s:b,s:I,s:{},s:o, s:s,s:o,s:I,s:s,s:f,s:s,s:s, s:b,s:I,s:b,s:b,s:o,"
		" s:i,s:o,s:o,s:{},s:{}, s:b,s:{},s:{},s:o}",
		"id", (json_int_t)commit->id, "step", (json_int_t)commit->step, "complete",
		commit->complete, "healthy", commit_is_healthy(commit), "logical_bytes",
		(json_int_t)commit_logical_bytes(commit), "metrics", "tags", keys_of(commit->tags),
		"run", run->name, "owner", json_text(user_name(run->uid).text), "uid",
		(json_int_t)run->uid, "uuid", commit->uuid, "time", commit->time_s, "host", "",
		"kind", "tree", "damaged", commit->damaged, "nan_count",
		(json_int_t)commit_nan_count(commit), "superseded", commit->superseded, "thinned",
		commit_is_thinned(commit), "thinned_by", keys_of(commit->thin_globs), "ranks",
		(int)commit->ranks, "parts", ranks_of(commit, false), "missing_ranks",
		ranks_of(commit, true), "meta", "versions", "abandoned", commit->abandoned,
		"lineage", "origin", "mirrored",
		run->mirror ? json_boolean(run_has_copied(run, commit->id)) : json_null());
	json_object_update_existing(description, commit->facts);
	json_object_set(description, "annotated", json_object_get(commit->facts, "annotated"));

	/* A crash may have cut a rename short before it came to this commit file. */
	json_object_set_new(description, "run", json_string(run->name));
	return description;
}

/* A page being filled. */
struct page {
	json_t *object;
	size_t size_bytes;
};

static struct page page_new(void)
{
	return (struct page){ json_pack("{s:[]}", "items"), 0 };
}

/* Takes `item`. */
static int page_add(struct page *page, json_t *item, struct error *err)
{
	page->size_bytes += json_dumpb(item, NULL, 0, JSON_COMPACT);
	if (json_array_append_new(json_object_get(page->object, "items"), item) < 0)
		return error_memory(err);
	return 0;
}

/* Fills a page with what `describe` makes of each int64 in `keys`, while there is room. */
static int fill_page(const struct buffer *keys,
		     int (*describe)(void *context, int64_t key, json_t **item, struct error *err),
		     void *context, json_t **out, struct error *err)
{
	struct page page = page_new();
	int rc = page.object ? 0 : error_memory(err);
	const int64_t *list = BUFFER_ITEMS(keys, int64_t);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(keys, int64_t); i++) {
		if (i == PAGE_ITEMS || page.size_bytes > PAGE_BYTES) {
			if (json_object_set_new(page.object, "next", json_integer(list[i - 1])) < 0)
				rc = error_memory(err);
			break;
		}
		json_t *item = NULL;
		rc = describe(context, list[i], &item, err);
		if (rc == 0)
			rc = page_add(&page, item, err);
		else if (rc == ERROR_NOT_FOUND)
			rc = 0;
	}
	if (rc < 0)
		json_decref(page.object);
	else
		*out = page.object;
	return rc;
}

struct listing {
	struct service *service;
	const struct run *run;
	bool sizes;
};

static int checkpoint_item(void *context, int64_t id, json_t **item, struct error *err)
{
	const struct listing *listing = context;
	const struct run *run = listing->run;
	struct commit commit = { 0 };
	struct tally tally = { .service = listing->service, .uid = run->uid };
	int rc = index_checkpoint_get(listing->service->index, run->number, id, &commit, err);
	if (rc == 0 && listing->sizes)
		rc = tally_deletion_alone(&tally, run->number, id, err);
	if (rc == 0)
		*item = describe_checkpoint(run, &commit);
	if (rc == 0 && listing->sizes)
		json_object_set_new(*item, "freed_bytes",
				    json_integer((json_int_t)tally.freed_bytes));
	tally_free(&tally);
	commit_free(&commit);
	return rc;
}

int describe_checkpoints(struct service *service, const struct run *run, int64_t after, bool sizes,
			 json_t **page, struct error *err)
{
	struct buffer ids = { 0 };
	int rc =
		index_checkpoint_ids(service->index, run->number, after, PAGE_ITEMS + 1, &ids, err);
	if (rc == 0)
		rc = fill_page(&ids, checkpoint_item, &(struct listing){ service, run, sizes },
			       page, err);
	buffer_free(&ids);
	return rc;
}

/* Sets what a run's newest checkpoints say of it. */
static int add_history(struct service *service, const struct run *run, json_t *item,
		       struct error *err)
{
	struct buffer ids = { 0 };
	json_t *history = json_object_get(item, "history");
	int rc = index_checkpoint_ids(service->index, run->number, 0, -HISTORY_VALUES, &ids, err);
	for (size_t i = BUFFER_COUNT(&ids, int64_t); rc == 0 && i-- > 0;) {
		struct commit commit = { 0 };
		rc = index_checkpoint_get(service->index, run->number,
					  BUFFER_ITEMS(&ids, int64_t)[i], &commit, err);
		const json_t *metrics = json_object_get(commit.facts, "metrics");
		const char *metric = json_string_value(json_object_get(item, "metric"));
		if (!metric && (metric = retention_metric(resolve_policy(service, run), metrics)))
			json_object_set_new(item, "metric", json_string(metric));
		if (metric && commit.complete && !commit.superseded && !commit.abandoned &&
		    json_object_get(metrics, metric))
			json_array_insert(history, 0, json_object_get(metrics, metric));
		commit_free(&commit);
		rc = rc == ERROR_NOT_FOUND ? 0 : rc;
	}
	buffer_free(&ids);
	return rc;
}

static int add_newest(struct service *service, const struct run *run, json_t *item,
		      struct error *err)
{
	struct commit commit = { 0 };
	int64_t id;
	int rc = index_checkpoint_find(service->index, run->number,
				       (struct checkpoint_query){ .by = QUERY_LATEST }, &id, err);
	if (rc == 0 &&
	    (rc = index_checkpoint_get(service->index, run->number, id, &commit, err)) == 0)
		json_object_update_new(item, json_pack("{s:I,s:I,s:f}", "newest_id", (json_int_t)id,
						       "newest_step", (json_int_t)commit.step,
						       "time", commit.time_s));
	commit_free(&commit);
	return rc == ERROR_NOT_FOUND ? 0 : rc;
}

static int run_item(void *context, int64_t number, json_t **item, struct error *err)
{
	const struct listing *listing = context;
	struct service *service = listing->service;
	struct run run = { 0 };
	struct run_totals totals;
	json_t *made = NULL;
	int rc = index_run_get(service->index, (uint64_t)number, &run, err);
	if (rc == 0)
		rc = index_run_totals(service->index, run.number, &totals, err);
	if (rc == 0) {
		json_t *policy = resolve_policy(service, &run);
		made = json_pack("{s:s,s:o,s:I,s:I,s:n,s:n,s:n,s:I,s:I,s:o,s:n,s:[]}", "run",
				 run.name, "owner", json_text(user_name(run.uid).text), "uid",
				 (json_int_t)run.uid, "checkpoints", (json_int_t)totals.checkpoints,
				 "newest_id", "newest_step", "time", "logical_bytes",
				 (json_int_t)totals.logical_bytes, "stored_bytes",
				 (json_int_t)totals.stored_bytes, "policy",
				 policy ? json_incref(policy) : json_object(), "metric", "history");
		if ((rc = add_newest(service, &run, made, err)) == 0 &&
		    (rc = trouble_describe(service, &run, made, err)) == 0 && listing->sizes)
			rc = add_history(service, &run, made, err);
	}
	if (rc < 0)
		json_decref(made);
	else
		*item = made;
	run_free(&run);
	return rc;
}

int describe_runs(struct service *service, uid_t scope, uint64_t after, json_t **page,
		  struct error *err)
{
	struct buffer numbers = { 0 };
	int rc = index_run_numbers(service->index, scope, NULL, after, &numbers, err);
	if (rc == 0)
		rc = fill_page(&numbers, run_item, &(struct listing){ service, NULL, true }, page,
			       err);
	buffer_free(&numbers);
	return rc;
}

static int snapshot_run(struct service *service, struct snapshot *snapshot, uint64_t number,
			struct error *err)
{
	struct run run = { 0 };
	struct listing listing = { service, &run, false };
	struct buffer ids = { 0 };
	json_t *item = NULL;
	int rc;
	if ((rc = index_run_get(service->index, number, &run, err)) == 0 &&
	    (rc = run_item(&listing, (int64_t)number, &item, err)) == 0 &&
	    (rc = snapshot_add_run(snapshot, item, err)) == 0)
		rc = index_checkpoint_ids(service->index, number, 0, INT32_MAX, &ids, err);
	for (size_t i = 0; (rc == 0 || rc == ERROR_NOT_FOUND) && i < BUFFER_COUNT(&ids, int64_t);
	     i++) {
		json_decref(item);
		item = NULL;
		if ((rc = checkpoint_item(&listing, BUFFER_ITEMS(&ids, int64_t)[i], &item, err)) ==
		    0)
			rc = snapshot_add_checkpoint(snapshot, item, err);
	}
	json_decref(item);
	buffer_free(&ids);
	run_free(&run);
	return rc == ERROR_NOT_FOUND ? 0 : rc;
}

int describe_by_sql(struct service *service, const struct caller *caller, const char *sql,
		    json_t **result, struct error *err)
{
	struct buffer numbers = { 0 };
	struct snapshot *snapshot = NULL;
	json_t *owners = NULL;
	int rc = snapshot_new(&snapshot, err);
	if (rc == 0)
		rc = describe_owners(service, caller_scope(caller), &owners, err);
	for (size_t i = 0; rc == 0 && i < json_array_size(owners); i++)
		rc = snapshot_add_owner(snapshot, json_array_get(owners, i), err);
	json_decref(owners);
	if (rc == 0)
		rc = index_run_numbers(service->index, caller_scope(caller), NULL, 0, &numbers,
				       err);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&numbers, uint64_t); i++)
		rc = snapshot_run(service, snapshot, BUFFER_ITEMS(&numbers, uint64_t)[i], err);
	if (rc == 0)
		rc = sql_answer(snapshot, caller, sql, result, err);
	snapshot_free(snapshot);
	buffer_free(&numbers);
	return rc;
}
