/* Deletes the commits that a policy drops, then whatever no commit names. */
#include "client/remote/sweep.h"

#include "client/remote/hold.h"
#include "client/remote/notice.h"
#include "client/remote/survey.h"
#include "client/remote/workers.h"
#include "proto/field.h"
#include "proto/name.h"
#include "proto/quantity.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

struct sweep {
	struct sweep_plan plan;
	json_t *runs; /* of the report */
	long long freed_bytes;

	/* Of the run at hand. */
	const struct remote_run *run;
	struct survey *survey;
	const json_t *newest;  /* whole checkpoint, or NULL */
	struct buffer deleted; /* the u64 ids of the commits that this prune has deleted */
	struct error failure;  /* a rule that could not be applied, or a cap that was not met */
};

static long long stored_bytes(const struct survey *survey, size_t index)
{
	return field_integer(survey_checkpoint(survey, index), "freed_bytes");
}

/* False if the run stays above the cap. */
static bool cap_size(struct survey *survey, long long most_bytes)
{
	json_t *users = json_object();
	long long total = 0;
	for (size_t i = 0; i < survey->count; i++)
		total = bytes_add(
			total, survey->items[i].keep ? survey_count_users(survey, i, 1, users) : 0);
	for (size_t i = 0; i < survey->count && total > most_bytes; i++) {
		struct retention_item *item = &survey->items[i];
		if (item->keep && !(item->keep & KEEP_PROTECTED)) {
			item->keep = 0;
			total -= survey_count_users(survey, i, -1, users);
		}
	}
	json_decref(users);
	return total <= most_bytes;
}

/* A push may be about to replace a commit that lacks parts, and a remote cannot delete one on the
 * condition that it is unchanged. So it stays as long as the policy would keep it whole. */
static int keep_mendable(struct survey *survey, const json_t *policy, struct error *err)
{
	struct retention_item *whole = calloc(survey->count + 1, sizeof(*whole));
	if (!whole)
		return error_memory(err);
	for (size_t i = 0; i < survey->count; i++) {
		whole[i] = survey->items[i];
		whole[i].complete = !field_flag(survey_checkpoint(survey, i), "damaged");
	}
	int rc = retention_decide(policy, clock_wall_s(), whole, survey->count, err);
	for (size_t i = 0; rc == 0 && i < survey->count; i++)
		if (!survey->items[i].complete && !survey->items[i].keep && whole[i].keep)
			survey->items[i].keep = KEEP_UNFINISHED;
	free(whole);
	return rc;
}

static int decide(struct sweep *sweep, struct error *err)
{
	struct survey *survey = sweep->survey;
	const json_t *policy = sweep->plan.policy ? sweep->plan.policy : survey_policy(survey);
	int rc = retention_decide(policy, clock_wall_s(), survey->items, survey->count, err);
	if (rc == 0)
		rc = keep_mendable(survey, policy, err);
	for (size_t i = 0; i < survey->count; i++)
		if (survey->items[i].complete)
			sweep->newest = survey_checkpoint(survey, i);
	struct error *failure = &sweep->failure;
	if (json_array_size(json_object_get(sweep->plan.policy, "thin")) > 0)
		error_format(failure, ERROR_INVALID,
			     "nothing is thinned on a remote, where a part is one object");
	if (field_integer(policy, "max_size") > 0 &&
	    !cap_size(survey, field_integer(policy, "max_size")))
		error_format(failure, ERROR_FULL,
			     "the checkpoints that must stay are larger than max-size");
	if (sweep->plan.policy || retention_is_held_up(survey->items, survey->count))
		retention_check(policy, survey->items, survey->count, failure);
	return rc;
}

/* A push may have tagged or mended it since the survey. */
static int commit_delete(const struct sweep *sweep, const json_t *surveyed, bool *deleted,
			 struct error *err)
{
	const struct remote_run *run = sweep->run;
	const json_t *checkpoint = json_object_get(surveyed, "checkpoint");
	int64_t id = field_integer(checkpoint, "id");
	json_t *now = NULL;
	int rc = commit_object_read(run, id, &now, err);
	*deleted = rc == -ENOENT || rc == ERROR_DAMAGED ||
		   (json_equal(json_object_get(now, "parts"), json_object_get(surveyed, "parts")) &&
		    json_equal(json_object_get(json_object_get(now, "checkpoint"), "tags"),
			       json_object_get(checkpoint, "tags")));
	json_decref(now);

	if (!*deleted)
		json_object_clear(run->remote->known_commits);

	/* If another prune came first, what is there a moment later is a new push's. */
	if (!*deleted || rc == -ENOENT)
		return *deleted ? 0 : rc;

	/* A follower may have taken it since the survey. */
	json_t *objects;
	if ((rc = section_list(run, LIST_OBJECTS, SECTION_OF_PARTS, id, &objects, err)) < 0)
		return rc;
	json_t *held = holds_find(objects);
	*deleted = !holds_include(held, id);
	json_decref(held);
	json_decref(objects);
	if (!*deleted)
		return 0;
	return run->remote->ops->remove(run->remote, commit_object_key(run, id).text, err);
}

void sweep_spare(json_t *objects, const json_t *commit)
{
	json_t *needed = commit_objects(commit), *size;
	const char *name;
	json_object_foreach(needed, name, size) {
		json_object_del(objects, name);
		json_object_del(objects, damage_name(name).text);
	}
	json_decref(needed);

	/* A commit that cannot be read may name any part of its id. */
	void *next;
	int64_t id = field_integer(json_object_get(commit, "checkpoint"), "id");
	if (!needed || field_present(commit, "problem"))
		json_object_foreach_safe(objects, next, name,
					 size) if (!needed || object_name_id(name, ".part") == id)
			json_object_del(objects, name);
}

/* Leaves in survey->objects what no remaining commit names. */
static int commits_prune(struct sweep *sweep, json_t *rows, struct error *err)
{
	struct survey *survey = sweep->survey;
	for (size_t i = 0; i < survey->count; i++) {
		const struct retention_item *item = &survey->items[i];
		const json_t *commit = json_array_get(survey->commits, i);
		bool deleted = !item->keep;
		int rc = deleted && !sweep->plan.dry_run
				 ? commit_delete(sweep, commit, &deleted, err)
				 : 0;
		if (rc < 0)
			return rc;
		if (deleted)
			buffer_u64(&sweep->deleted, (uint64_t)item->id);
		else
			sweep_spare(survey->objects, commit);
		if (!deleted && !sweep->plan.dry_run)
			continue;
		json_t *row =
			json_pack("{s:I,s:I,s:s,s:o,s:I}", "id", (json_int_t)item->id, "step",
				  (json_int_t)item->step, "action", deleted ? "delete" : "keep",
				  "reasons", retention_reasons(item), "freed_bytes",
				  deleted ? stored_bytes(survey, i) : 0);
		if (json_array_append_new(rows, row) < 0)
			return error_memory(err);
	}
	return 0;
}

/* Whether a newer checkpoint is complete, or another attempt has taken the name's id. Imported
 * history has a higher id than the newest, and is overtaken once it is pruned. */
static bool is_overtaken(const struct sweep *sweep, const char *text)
{
	int64_t id = object_name_id(text, NULL), newest_id = field_integer(sweep->newest, "id");
	struct part_name name;
	for (size_t i = 0; i < json_array_size(sweep->plan.spared); i++)
		if (json_integer_value(json_array_get(sweep->plan.spared, i)) == id)
			return false;
	return id > 0 && (id < newest_id || buffer_has_u64(&sweep->deleted, (uint64_t)id) ||
			  (id == newest_id && part_name_parse(text, &name) &&
			   strcmp(name.uuid, field_text(sweep->newest, "uuid")) != 0));
}

struct removal {
	const struct remote_run *run;
	const char **names;
};

static int part_remove(void *context, uint32_t thread, size_t index, struct error *err)
{
	(void)thread;
	const struct removal *removal = context;
	struct remote *remote = removal->run->remote;
	return remote->ops->remove(
		remote, object_key(removal->run, SECTION_OF_PARTS, removal->names[index]).text,
		err);
}

static int parts_remove(const struct remote_run *run, json_t *parts, struct error *err)
{
	struct buffer names = { 0 };
	const char *name;
	json_t *size;
	json_object_foreach(parts, name, size)
		buffer_put(&names, (const void *)&name, sizeof(name));
	struct removal removal = { run, BUFFER_ITEMS(&names, const char *) };
	int rc = names.failed ? error_memory(err)
			      : workers_run(REMOTE_SMALL_THREADS, json_object_size(parts),
					    part_remove, &removal, run->remote->deadline, err);
	buffer_free(&names);
	return rc;
}

/* A notice is about the parts of one id, since a push that shares nothing lists only its own. A
 * full disk has no room for the notice, and must still be pruned. A push that then loses the race
 * is not listed either. */
static int notices_post(const struct remote_run *run, json_t *parts, json_t *notices,
			struct error *err)
{
	json_t *groups = json_object(), *group, *size;
	const char *name, *id;
	int rc = 0;
	json_object_foreach(parts, name, size) {
		struct id_name key = id_name(object_name_id(name, NULL));
		if (!json_object_get(groups, key.text))
			json_object_set_new(groups, key.text, json_object());
		if (json_object_set(json_object_get(groups, key.text), name, size) < 0)
			rc = error_memory(err);
	}
	json_object_foreach(groups, id, group) {
		struct object_key key;
		if (rc == 0)
			rc = notice_write(
				run,
				object_name_id(json_object_iter_key(json_object_iter(group)), NULL),
				group, &key, err);
		if (rc == 0)
			json_object_set_new(notices, strrchr(key.text, '/') + 1, json_true());

		/* Another prune took the notice for an unfinished upload, and is sweeping here too.
		 */
		if (rc == -ESTALE)
			json_object_foreach(group, name, size)
				json_object_del(parts, name);
		rc = rc == -ESTALE || rc == ERROR_FULL ? 0 : rc;
	}
	json_decref(groups);
	return rc;
}

/* A part may be named by its own commit, or as a source by one with a higher id. */
int sweep_parts(const struct remote_run *run, json_t *parts, struct error *err)
{
	if (json_object_size(parts) == 0)
		return 0;
	json_t *notices = json_object(), *commits = json_array(), *each;
	int64_t first_id = INT64_MAX;
	const char *name;
	json_object_foreach(parts, name, each)
		first_id = MIN(first_id, object_name_id(name, NULL));
	int rc = notices_post(run, parts, notices, err);
	if (rc == 0)
		rc = survey_reread(run, first_id, commits, err);
	size_t index;
	json_array_foreach(commits, index, each)
		sweep_spare(parts, each);
	if (rc == 0 && (rc = parts_remove(run, parts, err)) == 0)
		rc = parts_remove(run, notices, err);
	json_decref(notices);
	json_decref(commits);
	return rc;
}

static int orphans_sweep(struct sweep *sweep, struct error *err)
{
	json_t *orphans = json_object(), *size;
	int rc = 0;
	const char *name;
	json_object_foreach(sweep->survey->objects, name, size) {
		struct part_name part;
		if ((part_name_parse(name, &part) || object_name_id(name, ".damaged")) &&
		    is_overtaken(sweep, name) && json_object_set(orphans, name, size) < 0)
			rc = error_memory(err);
	}
	if (rc == 0 && !sweep->plan.dry_run)
		rc = sweep_parts(sweep->run, orphans, err);
	json_object_foreach(orphans, name, size)
		sweep->freed_bytes = bytes_add(sweep->freed_bytes, json_integer_value(size));
	json_decref(orphans);
	return rc;
}

static int uploads_sweep(const struct sweep *sweep, const char *section, struct error *err)
{
	const struct remote_run *run = sweep->run;
	json_t *uploads = NULL, *value;
	int rc = section_list(run, LIST_UNFINISHED, section, 0, &uploads, err);
	const char *token;
	json_object_foreach(uploads, token, value) {
		const char *name = json_string_value(value);
		if (rc == 0 && is_overtaken(sweep, name))
			rc = run->remote->ops->abandon(
				run->remote, object_key(run, section, name).text, token, err);
	}
	json_decref(uploads);
	return rc;
}

/* A removal that is killed may leave the objects of its checkpoint's tags. */
static int tags_sweep(const struct sweep *sweep, struct error *err)
{
	const struct survey *survey = sweep->survey;
	json_t *orphans = json_object(), *size;
	const char *name;
	json_object_foreach(survey->objects, name, size) {
		int64_t id = object_name_id(name, ".tag");
		bool is_orphan = id > 0 && is_overtaken(sweep, name);
		for (size_t i = 0; is_orphan && i < survey->count; i++)
			is_orphan = survey->items[i].id != id ||
				    buffer_has_u64(&sweep->deleted, (uint64_t)id);
		if (is_orphan)
			json_object_set(orphans, name, size);
	}
	int rc = parts_remove(sweep->run, orphans, err);
	json_decref(orphans);
	return rc;
}

static int leftovers_sweep(const struct sweep *sweep, struct error *warning, struct error *err)
{
	int rc = notices_sweep(sweep->run, sweep->survey->objects, err);
	if (rc == 0 && (rc = tags_sweep(sweep, err)) == 0 &&
	    (rc = holds_sweep(sweep->run, sweep->survey->objects, err)) == 0 &&
	    (rc = uploads_sweep(sweep, SECTION_OF_PARTS, err)) == 0)
		rc = uploads_sweep(sweep, SECTION_OF_COMMITS, err);

	/* Many buckets grant what checkpoints need, but not the listing of uploads. */
	if (rc != ERROR_DENIED && rc != ERROR_UNSUPPORTED)
		return rc;
	error_format(warning, rc,
		     "the remote does not allow sweeping unfinished uploads; have a lifecycle rule "
		     "abort them");
	return 0;
}

/* The survey may have seen a commit that its push has not synced, and that a power cut would take
 * after the prune has deleted what it replaces. */
static int commits_settle(const struct sweep *sweep, struct error *err)
{
	if (sweep->plan.dry_run || sweep->survey->count == 0)
		return 0;
	return remote_settle(sweep->run->remote,
			     object_key(sweep->run, SECTION_OF_COMMITS, "").text, err);
}

/* Only a store has the bytes to send a checkpoint whole. A mirror's agent does so by itself. */
static int burden_warn(const struct sweep *sweep, struct error *warning, struct error *err)
{
	if (sweep->plan.spared || sweep->deleted.size == 0)
		return 0;
	struct survey after;
	int rc = survey_take(sweep->run, &after, err);
	const json_t *burden = rc == 0 ? survey_find_burden(&after) : NULL;
	if (burden)
		error_format(warning, ERROR_FULL,
			     "its checkpoints need parts of pruned ones, and take more than whole "
			     "copies would; `ckpt push --force` of id:%lld and a prune free some",
			     field_integer(json_object_get(burden, "checkpoint"), "id"));
	survey_free(&after);
	return rc;
}

static int run_sweep(const struct remote_run *run, struct survey *survey, void *context,
		     struct error *err)
{
	struct sweep *sweep = context;
	sweep->run = run;
	sweep->survey = survey;
	sweep->newest = NULL;
	sweep->failure.code = 0;
	struct error warning = { 0 };
	json_t *rows = json_array();
	int rc = rows ? decide(sweep, err) : error_memory(err);
	/* The notices come first, since a newer release's prune may keep to other rules. */
	if (rc == 0 && (rc = notices_read(run, survey->objects, NULL, err)) == 0 &&
	    (rc = commits_settle(sweep, err)) == 0 && (rc = commits_prune(sweep, rows, err)) == 0 &&
	    (rc = orphans_sweep(sweep, err)) == 0 && !sweep->plan.dry_run &&
	    (rc = leftovers_sweep(sweep, &warning, err)) == 0)
		rc = burden_warn(sweep, &warning, err);
	sweep->run = NULL;
	sweep->survey = NULL;
	buffer_free(&sweep->deleted);
	bool failed = sweep->failure.code < 0;
	json_t *entry = json_pack("{s:s,s:s,s:b,s:b,s:s*,s:o}", "run", run->name, "owner",
				  field_text(sweep->newest, "owner"), "expired", false, "failed",
				  failed, "warning",
				  failed	 ? sweep->failure.message
				  : warning.code ? warning.message
						 : NULL,
				  "checkpoints", rows);
	if (failed && sweep->plan.failure)
		*sweep->plan.failure = sweep->failure;
	return json_array_append_new(sweep->runs, entry) < 0 && rc == 0 ? error_memory(err) : rc;
}

static int named_run_sweep(struct remote *remote, struct sweep *sweep, struct error *err)
{
	struct remote_run run;
	struct survey survey;
	int rc;
	if ((rc = remote_run_init(&run, remote, sweep->plan.run, err)) < 0 ||
	    (rc = survey_take(&run, &survey, err)) < 0)
		return rc;
	rc = survey.count || json_object_size(survey.objects) ? run_sweep(&run, &survey, sweep, err)
							      : survey_absent(&run, err);
	survey_free(&survey);
	return rc;
}

int sweep_remote(struct remote *remote, struct sweep_plan plan, json_t **report, struct error *err)
{
	struct sweep sweep = { .plan = plan, .runs = json_array() };
	if (!sweep.runs)
		return error_memory(err);
	int rc = plan.run ? named_run_sweep(remote, &sweep, err)
			  : survey_each_run(remote, false, run_sweep, &sweep, err);
	if (rc == 0 && !(*report = json_pack("{s:O,s:I}", "runs", sweep.runs, "freed_bytes",
					     sweep.freed_bytes)))
		rc = error_memory(err);
	json_decref(sweep.runs);
	return rc;
}
