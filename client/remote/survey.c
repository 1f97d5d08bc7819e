/* Reads a run's commits, and holds them against its parts. */
#include "client/remote/survey.h"

#include "client/remote/hold.h"
#include "client/remote/tags.h"
#include "client/remote/workers.h"
#include "proto/field.h"
#include "proto/frame.h"
#include "proto/limits.h"
#include "proto/quantity.h"
#include "proto/rules/policy.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define SURVEY_TRIES 8

struct reading {
	const struct remote_run *run;
	struct entry {
		int64_t id, size_bytes;
		json_t *commit; /* stays NULL if it was deleted meanwhile */
	} * entries;
};

static int entry_read(void *context, uint32_t thread, size_t index, struct error *err)
{
	(void)thread;
	struct reading *reading = context;
	struct entry *entry = &reading->entries[index];
	int rc = entry->commit ? 0
			       : commit_object_read(reading->run, entry->id, &entry->commit, err);
	if (rc != ERROR_DAMAGED)
		return rc == -ENOENT ? 0 : rc;
	entry->commit = json_pack("{s:{s:I,s:i,s:b,s:b,s:b,s:i,s:{},s:[]},s:o}", "checkpoint", "id",
				  (json_int_t)entry->id, "step", -1, "complete", true, "healthy",
				  false, "damaged", true, "logical_bytes", 0, "metrics", "tags",
				  "problem", json_text(err->message));
	return entry->commit ? 0 : error_memory(err);
}

static int entry_compare(const void *left, const void *right)
{
	const struct entry *a = left, *b = right;
	return (a->id > b->id) - (a->id < b->id);
}

static struct object_key entry_key(const struct entry *entry)
{
	struct object_key key;
	snprintf(key.text, sizeof(key.text), "%" PRId64 " %" PRId64, entry->id, entry->size_bytes);
	return key;
}

/* `newest_id` is that of the listing, whether or not it could still be read. `known` may be NULL.
 */
static int commits_read(const struct remote_run *run, int64_t first_id, json_t *known,
			json_t *commits, int64_t *newest_id, struct error *err)
{
	json_t *names, *size;
	int rc = section_list(run, LIST_OBJECTS, SECTION_OF_COMMITS, 0, &names, err);
	if (rc < 0)
		return rc;
	struct reading reading = { run, calloc(json_object_size(names) + 1, sizeof(struct entry)) };
	size_t count = 0;
	const char *name;
	json_object_foreach(names, name, size) {
		int64_t id = object_name_id(name, ".commit");
		if (reading.entries && id >= first_id && strchr(name, '.') == strrchr(name, '.'))
			reading.entries[count++] =
				(struct entry){ id, json_integer_value(size), NULL };
	}
	json_decref(names);
	if (!reading.entries)
		return error_memory(err);

	qsort(reading.entries, count, sizeof(struct entry), entry_compare);
	*newest_id = count ? reading.entries[count - 1].id : 0;

	/* A commit changes only in its tags, its parts' names and, if it is the newest, its policy.
	 * A new tag has an object of its own, and survey_take forgets a commit whose parts are
	 * gone. */
	for (size_t i = 0; i + 1 < count; i++)
		reading.entries[i].commit =
			json_deep_copy(json_object_get(known, entry_key(&reading.entries[i]).text));
	rc = workers_run(REMOTE_SMALL_THREADS, count, entry_read, &reading, run->remote->deadline,
			 err);
	json_object_clear(known);
	const json_t *before = NULL;
	for (size_t i = 0; i < count; i++) {
		json_t *commit = reading.entries[i].commit,
		       *checkpoint = json_object_get(commit, "checkpoint");
		if (known && commit && !field_present(commit, "problem"))
			json_object_set_new(known, entry_key(&reading.entries[i]).text,
					    json_deep_copy(commit));

		/* One that cannot be read is ordered after that of the id before it. */
		if (field_present(commit, "problem") && before)
			json_object_set_new(checkpoint, "lineage",
					    json_pack("{s:I}", "generation",
						      (json_int_t)position_generation(
							      checkpoint_place(before).position)));
		before = commit ? checkpoint : before;
		if (commit && json_array_append_new(commits, commit) < 0)
			rc = error_memory(err);
	}
	free(reading.entries);
	return rc;
}

int survey_reread(const struct remote_run *run, int64_t first_id, json_t *commits,
		  struct error *err)
{
	int64_t newest_id;
	return commits_read(run, first_id, NULL, commits, &newest_id, err);
}

long long survey_count_users(const struct survey *survey, size_t index, int change, json_t *users)
{
	json_t *objects = commit_objects(json_array_get(survey->commits, index)), *size;
	long long bytes = 0;
	const char *name;
	json_object_foreach(objects, name, size) {
		long long count = field_integer(users, name);
		json_object_set_new(users, name, json_integer(count + change));
		if (count == 0 || count + change == 0)
			bytes = bytes_add(bytes, field_integer(survey->objects, name));
	}
	json_decref(objects);
	return bytes;
}

static long long whole_bytes(const json_t *commit)
{
	long long bytes = 0;
	size_t rank;
	json_t *part;
	json_array_foreach(json_object_get(commit, "parts"), rank, part)
		bytes = bytes_add(bytes,
				  field_integer(part, field_present(part, "sources") ? "whole_bytes"
										     : "bytes"));
	return bytes;
}

json_t *survey_find_burden(const struct survey *survey)
{
	json_t *burden = NULL;
	long long total = 0, largest = 0;
	for (size_t i = 0; i < survey->count; i++) {
		json_t *commit = json_array_get(survey->commits, i);
		long long bytes = whole_bytes(commit);
		total = bytes_add(total, bytes);
		largest = MAX(largest, bytes);
		if (!burden && i + 1 < survey->count && survey->items[i].complete &&
		    field_integer(survey_checkpoint(survey, i), "freed_bytes") > bytes)
			burden = commit;
	}
	return survey->stored_bytes > bytes_add(total, largest) ? burden : NULL;
}

/* A push that raced a prune can leave an older commit without its parts, and that was never a
 * checkpoint. Nothing sweeps the newest, so there a missing part is a loss that must be seen. */
static int commit_assess(json_t *commit, const json_t *objects, bool is_newest, struct error *err)
{
	json_t *checkpoint = json_object_get(commit, "checkpoint"), *part;
	json_t *present = json_array(), *missing = json_array();
	bool cut = false;
	size_t rank;
	json_array_foreach(json_object_get(commit, "parts"), rank, part) {
		int rc = committed_part_check(part, objects, &(struct error){ 0 });
		cut |= rc == ERROR_DAMAGED || damage_is_marked(objects, field_text(part, "name"));
		json_array_append_new(rc == -ENOENT ? missing : present,
				      json_integer((json_int_t)rank));
	}
	bool whole = json_array_size(missing) == 0;
	bool damaged = field_present(commit, "problem") || cut || (!whole && is_newest);
	json_t *state = json_pack("{s:b,s:b,s:b,s:o,s:o}", "complete", whole || is_newest,
				  "damaged", damaged, "healthy",
				  whole && !damaged && field_flag(checkpoint, "healthy"), "parts",
				  present, "missing_ranks", missing);
	return json_object_update_new(checkpoint, state) < 0 ? error_memory(err) : 0;
}

static const json_t *newest_readable(const struct survey *survey)
{
	for (size_t i = survey->count; i-- > 0;)
		if (!field_present(json_array_get(survey->commits, i), "problem"))
			return json_array_get(survey->commits, i);
	return NULL;
}

static int survey_assess(struct survey *survey, struct error *err)
{
	survey->count = json_array_size(survey->commits);
	survey->held = holds_find(survey->objects);
	survey->items = calloc(survey->count + 1, sizeof(*survey->items));
	int rc = survey->items ? lineage_sort(survey->commits, "checkpoint", err)
			       : error_memory(err);
	const json_t *newest = json_object_get(newest_readable(survey), "checkpoint");
	for (size_t i = 0; rc == 0 && i < survey->count; i++) {
		rc = commit_assess(json_array_get(survey->commits, i), survey->objects,
				   i + 1 == survey->count, err);

		/* What is damaged neither counts as a copy nor is deleted behind its owner's back.
		 */
		struct retention_item *item = &survey->items[i];
		*item = retention_item_of(survey_checkpoint(survey, i), newest);
		bool is_damaged = field_flag(survey_checkpoint(survey, i), "damaged");
		item->in_use = is_damaged || holds_include(survey->held, item->id);
		item->complete &= !is_damaged;
	}
	if (rc == 0)
		rc = retention_decide(NULL, 0, survey->items, survey->count, err);

	/* Deleting a checkpoint frees the objects that it alone names. */
	json_t *users = json_object();
	for (size_t i = 0; rc == 0 && i < survey->count; i++)
		survey->stored_bytes =
			bytes_add(survey->stored_bytes, survey_count_users(survey, i, 1, users));
	for (size_t i = 0; rc == 0 && i < survey->count; i++) {
		long long freed_bytes = survey_count_users(survey, i, -1, users);
		survey_count_users(survey, i, 1, users);
		if (json_object_update_new(survey_checkpoint(survey, i),
					   json_pack("{s:n,s:b,s:b,s:I}", "mirrored", "superseded",
						     survey->items[i].superseded, "abandoned",
						     survey->items[i].standing != ON_LINE,
						     "freed_bytes", freed_bytes)) < 0)
			rc = error_memory(err);
	}
	json_decref(users);
	return rc;
}

static bool survey_has(const struct survey *survey, int64_t id)
{
	for (size_t i = survey->count; i-- > 0;)
		if (survey->items[i].id == id)
			return true;
	return false;
}

/* If the newest that was listed is not whole, a newer one may have come and had it pruned. It is
 * believed only once a second listing ends in the same id. */
int survey_take(const struct remote_run *run, struct survey *survey, struct error *err)
{
	int64_t newest_id = 0, earlier_id = 0;
	for (int tries = 0; tries < SURVEY_TRIES; tries++, earlier_id = newest_id) {
		*survey = (struct survey){ .commits = json_array() };
		int rc = survey->commits ? commits_read(run, 1, run->remote->known_commits,
							survey->commits, &newest_id, err)
					 : error_memory(err);
		if (rc == 0)
			rc = section_list(run, LIST_OBJECTS, SECTION_OF_PARTS, 0, &survey->objects,
					  err);
		if (rc == 0 &&
		    (rc = tag_objects_read(run, survey->objects, survey->commits, err)) == 0)
			rc = survey_assess(survey, err);
		for (size_t i = 0; rc == 0 && i < survey->count; i++)
			if (!survey->items[i].complete)
				json_object_clear(run->remote->known_commits);
		const struct retention_item *newest =
			rc == 0 && survey->count ? &survey->items[survey->count - 1] : NULL;
		if (rc == 0 && (newest_id == 0 || (newest && survey_has(survey, newest_id) &&
						   (newest->complete || newest_id == earlier_id))))
			return 0;
		survey_free(survey);
		if (rc < 0)
			return rc;
	}
	return error_set(err, ERROR_BUSY,
			 "%s in %s changes faster than it can be listed; try again", run->folder,
			 run->remote->address);
}

void survey_free(struct survey *survey)
{
	json_decref(survey->commits);
	json_decref(survey->objects);
	json_decref(survey->held);
	free(survey->items);
	*survey = (struct survey){ 0 };
}

json_t *survey_listed(const struct survey *survey)
{
	json_t *checkpoints = json_array();
	for (size_t i = 0; i < survey->count; i++)
		if (field_flag(survey_checkpoint(survey, i), "complete") &&
		    json_array_append(checkpoints, survey_checkpoint(survey, i)) < 0) {
			json_decref(checkpoints);
			return NULL;
		}
	return checkpoints;
}

/* As its commits have it, or NULL. */
static const char *survey_run_name(const struct survey *survey)
{
	const json_t *commit = newest_readable(survey);
	return commit ? field_text(json_object_get(commit, "checkpoint"), "run") : NULL;
}

json_t *survey_policy(const struct survey *survey)
{
	json_t *policy = json_object_get(newest_readable(survey), "policy");
	struct error ignored;
	return policy && policy_check(policy, &ignored) == 0 ? policy : NULL;
}

int survey_newest(const struct remote_run *run, json_t **checkpoint, struct error *err)
{
	json_t *names, *size, *commit = NULL;
	int rc = section_list(run, LIST_OBJECTS, SECTION_OF_COMMITS, 0, &names, err);
	if (rc < 0)
		return rc;
	int64_t newest_id = 0;
	const char *name;
	json_object_foreach(names, name, size)
		newest_id = MAX(newest_id, object_name_id(name, ".commit"));
	json_decref(names);
	rc = newest_id ? commit_object_read(run, newest_id, &commit, err) : 0;
	*checkpoint = json_incref(json_object_get(commit, "checkpoint"));
	json_decref(commit);
	return rc == -ENOENT || rc == ERROR_DAMAGED ? 0 : rc;
}

int survey_absent(const struct remote_run *run, struct error *err)
{
	if (remote_is_missing(run->remote))
		return error_set(err, ERROR_NOT_FOUND,
				 "there is no run \"%s\" in %s, since that folder does not exist; "
				 "check its name, and that its share is mounted",
				 run->name, run->remote->address);
	return error_set(err, ERROR_NOT_FOUND,
			 "there is no run \"%s\" in %s; `ckpt ls --remote` lists the runs",
			 run->name, run->remote->address);
}

static int name_compare(const void *left, const void *right)
{
	return strcmp(*(const char *const *)left, *(const char *const *)right);
}

int survey_each_run(struct remote *remote, bool visits_garbled,
		    int (*visit)(const struct remote_run *run, struct survey *survey, void *context,
				 struct error *err),
		    void *context, struct error *err)
{
	json_t *folders, *unused;
	int rc = remote_list(remote, LIST_FOLDERS, "", "", &folders, err);
	if (rc < 0)
		return rc;
	const char **names = calloc(json_object_size(folders) + 1, sizeof(*names)), *name;
	size_t count = 0;
	if (names) {
		json_object_foreach(folders, name, unused)
			names[count++] = name;
		qsort(names, count, sizeof(*names), name_compare);
	} else {
		rc = error_memory(err);
	}
	for (size_t i = 0; rc == 0 && i < count; i++) {
		struct remote_run run;
		struct survey survey = { 0 };
		if (remote_run_in_folder(&run, remote, names[i]) &&
		    (rc = survey_take(&run, &survey, err)) == 0 && survey.count > 0) {
			run.name = survey_run_name(&survey);
			if (run.name || visits_garbled)
				rc = visit(&run, &survey, context, err);
		}
		survey_free(&survey);
	}
	free(names);
	json_decref(folders);
	return rc;
}
