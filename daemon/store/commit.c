/* Commits, in memory and as JSON. */
#include "daemon/store/commit.h"

#include "daemon/store/json_file.h"
#include "proto/frame.h"
#include "proto/limits.h"
#include "proto/name.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int commit_init(struct commit *commit, uint64_t run, int64_t id, struct error *err)
{
	*commit = (struct commit){ .run = run, .id = id, .ranks = 1 };
	commit->facts = json_object();
	commit->tags = json_object();
	commit->thin_globs = json_object();
	if (commit->facts && commit->tags && commit->thin_globs)
		return 0;
	commit_free(commit);
	return error_memory(err);
}

void commit_free(struct commit *commit)
{
	json_decref(commit->facts);
	json_decref(commit->tags);
	json_decref(commit->thin_globs);
	buffer_free(&commit->parts);
	*commit = (struct commit){ 0 };
}

static int compare_ranks(const void *left, const void *right)
{
	const struct commit_part *a = left, *b = right;
	return (a->rank > b->rank) - (a->rank < b->rank);
}

struct commit_part *commit_find_part(const struct commit *commit, uint32_t rank)
{
	if (commit->parts.size == 0)
		return NULL;
	return bsearch(&(struct commit_part){ .rank = rank }, commit->parts.data,
		       commit_part_count(commit), sizeof(struct commit_part), compare_ranks);
}

int commit_add_part(struct commit *commit, struct commit_part part, struct error *err)
{
	if (!buffer_extend(&commit->parts, sizeof(part)))
		return error_memory(err);
	size_t at = commit_part_count(commit) - 1;
	for (; at > 0 && commit_part_at(commit, at - 1)->rank > part.rank; at--)
		*commit_part_at(commit, at) = *commit_part_at(commit, at - 1);
	*commit_part_at(commit, at) = part;
	commit->complete |= commit_part_count(commit) == commit->ranks;
	return 0;
}

int commit_check_uuid(const char *uuid, struct error *err)
{
	if (strlen(uuid) != UUID_LENGTH || strspn(uuid, "0123456789abcdefABCDEF-") != UUID_LENGTH)
		return error_set(err, ERROR_INVALID, "\"%s\" is no UUID", uuid);
	return 0;
}

static bool is_metric(const json_t *value)
{
	const char *text = json_string_value(value);
	return !isnan(json_metric_value(value)) || (text && strcmp(text, "nan") == 0);
}

int commit_check_pairs(const json_t *given, const char *field, struct error *err)
{
	json_t *pairs = json_object_get(given, field), *value;
	bool metrics = strcmp(field, "metrics") == 0;
	if (pairs && (!json_is_object(pairs) || json_object_size(pairs) > METRICS_MAX))
		return error_set(err, ERROR_INVALID, "%s must be up to %d names with values", field,
				 METRICS_MAX);
	const char *name;
	json_object_foreach(pairs, name, value) {
		int rc = label_check(name, metrics ? "a metric's name" : "a metadata key", err);
		if (rc < 0)
			return rc;
		if (metrics ? !is_metric(value) : !json_is_string(value))
			return error_set(err, ERROR_INVALID, "%s: \"%s\" is not %s", field, name,
					 metrics ? "a number" : "text");
	}
	return 0;
}

int commit_check_limits(const struct commit *commit, struct error *err)
{
	const json_t *metrics = json_object_get(commit->facts, "metrics");
	const json_t *meta = json_object_get(commit->facts, "meta");
	size_t bytes = json_dumpb(metrics, NULL, 0, JSON_COMPACT) +
		       json_dumpb(meta, NULL, 0, JSON_COMPACT);
	if (json_object_size(commit->tags) > TAGS_MAX)
		return error_set(err, ERROR_INVALID, "a checkpoint can have up to %d tags",
				 TAGS_MAX);
	if (json_object_size(metrics) > METRICS_MAX || json_object_size(meta) > METRICS_MAX ||
	    bytes > REQUEST_JSON_BYTES_MAX)
		return error_set(
			err, ERROR_INVALID,
			"a checkpoint's ranks together can have up to %d metrics and as many "
			"metadata keys, in 1 MiB",
			METRICS_MAX);
	return 0;
}

uint64_t commit_logical_bytes(const struct commit *commit)
{
	uint64_t total = 0;
	for (size_t i = 0; i < commit_part_count(commit); i++)
		total += commit_part_at(commit, i)->logical_bytes;
	return total;
}

uint64_t commit_nan_count(const struct commit *commit)
{
	uint64_t total = 0;
	for (size_t i = 0; i < commit_part_count(commit); i++)
		total += commit_part_at(commit, i)->nan_count;
	return total;
}

bool commit_is_thinned(const struct commit *commit)
{
	const char *glob;
	json_t *dropped;
	json_object_foreach(commit->thin_globs, glob, dropped)
		if (json_is_true(dropped))
			return true;
	return false;
}

bool commit_is_healthy(const struct commit *commit)
{
	return !commit->damaged && !commit->nan_elsewhere && commit_nan_count(commit) == 0;
}

json_t *commit_to_json(const struct commit *commit)
{
	json_t *parts = json_array();
	for (size_t i = 0; parts && i < commit_part_count(commit); i++) {
		const struct commit_part *part = commit_part_at(commit, i);
		json_t *entry = json_pack("{s:i,s:I,s:I,s:I}", "rank", (int)part->rank, "manifest",
					  (json_int_t)part->manifest, "logical_bytes",
					  (json_int_t)part->logical_bytes, "nan_count",
					  (json_int_t)part->nan_count);
		if (json_array_append_new(parts, entry) < 0) {
			json_decref(parts);
			return NULL;
		}
	}
	return json_pack("{s:I,s:s,s:I,s:f,s:i,s:b,s:b,s:O,s:O,s:O,s:o}", "uid",
			 (json_int_t)commit->uid, "uuid", commit->uuid, "step",
			 (json_int_t)commit->step, "time", commit->time_s, "ranks",
			 (int)commit->ranks, "complete", commit->complete, "nan_elsewhere",
			 commit->nan_elsewhere, "facts", commit->facts, "tags", commit->tags,
			 "thin_globs", commit->thin_globs, "parts", parts);
}

/* Ranks must rise, since a rank that was there twice would count towards a complete checkpoint. */
static int parts_from_json(const json_t *parts, struct commit *commit, struct error *err)
{
	json_int_t previous_rank = -1;
	int rc = 0;
	for (size_t i = 0; rc == 0 && i < json_array_size(parts); i++) {
		json_int_t rank, manifest, logical_bytes, nan_count;
		if (json_unpack(json_array_get(parts, i), "{s:I,s:I,s:I,s:I}", "rank", &rank,
				"manifest", &manifest, "logical_bytes", &logical_bytes, "nan_count",
				&nan_count) < 0 ||
		    rank <= previous_rank || rank >= commit->ranks)
			return error_set(err, ERROR_DAMAGED, "it describes no part");
		previous_rank = rank;
		struct commit_part part = { (uint32_t)rank, (uint64_t)manifest,
					    (uint64_t)logical_bytes, (uint64_t)nan_count };
		rc = commit_add_part(commit, part, err);
	}
	return rc;
}

int commit_from_json(json_t *object, uint64_t run, int64_t id, struct commit *commit,
		     struct error *err)
{
	struct commit read = { .run = run, .id = id };
	json_int_t uid, step, ranks;
	int complete, nan_elsewhere;
	const char *uuid;
	json_t *facts, *tags, *thin_globs, *parts;
	if (json_unpack(object, "{s:I,s:s,s:I,s:F,s:I,s:b,s:b,s:o,s:o,s:o,s:o}", "uid", &uid,
			"uuid", &uuid, "step", &step, "time", &read.time_s, "ranks", &ranks,
			"complete", &complete, "nan_elsewhere", &nan_elsewhere, "facts", &facts,
			"tags", &tags, "thin_globs", &thin_globs, "parts", &parts) < 0 ||
	    ranks < 1 || ranks > RANKS_MAX || !json_is_object(facts) || !json_is_object(tags) ||
	    !json_is_object(thin_globs) || !json_is_array(parts))
		return error_set(err, ERROR_DAMAGED, "it describes no checkpoint");

	snprintf(read.uuid, sizeof(read.uuid), "%s", uuid);
	read.uid = (uid_t)uid;
	read.step = step;
	read.ranks = (uint32_t)ranks;
	read.complete = complete;
	read.nan_elsewhere = nan_elsewhere;
	read.facts = json_incref(facts);
	read.tags = json_incref(tags);
	read.thin_globs = json_incref(thin_globs);
	int rc = parts_from_json(parts, &read, err);
	if (rc < 0)
		commit_free(&read);
	else
		*commit = read;
	return rc;
}

int commit_write(struct store *store, const struct commit *commit, struct error *err)
{
	return json_file_write(store, commit_key(commit->run, commit->id), commit_to_json(commit),
			       err);
}

int commit_read(struct store *store, uint64_t run, int64_t id, struct commit *commit,
		struct error *err)
{
	json_t *object;
	int rc = json_file_read(store, commit_key(run, id), &object, err);
	if (rc < 0)
		return rc;
	rc = commit_from_json(object, run, id, commit, err);
	json_decref(object);
	return rc < 0 ? store_blame(store, commit_key(run, id), err) : 0;
}
