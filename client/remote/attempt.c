/* Finds an attempt's parts by their names, and commits them. */
#include "client/remote/attempt.h"

#include "client/remote/notice.h"
#include "client/remote/part_object.h"
#include "client/remote/survey.h"
#include "client/remote/sweep.h"
#include "client/remote/tags.h"
#include "client/remote/workers.h"
#include "proto/field.h"
#include "proto/rules/annotation.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define SERIAL_RANDOM_BITS 48
#define RANKS_SHOWN 8

/* The parts that `commit` may name, each with its size, or null if a notice names it. A notice goes
 * only after its parts, so they are listed after the notices were read. */
static int parts_list(const struct attempt *attempt, const json_t *commit, bool twice,
		      json_t **parts, struct error *err)
{
	int64_t id = commit_shares(commit) ? 0 : attempt->id;
	json_t *objects = NULL, *doomed = json_object(), *unused;
	int rc = doomed ? section_list(attempt->run, LIST_OBJECTS, SECTION_OF_PARTS, id, &objects,
				       err)
			: error_memory(err);
	if (rc == 0)
		rc = notices_read(attempt->run, objects, doomed, err);
	if (rc == 0 && twice) {
		json_decref(objects);
		objects = NULL;
		rc = section_list(attempt->run, LIST_OBJECTS, SECTION_OF_PARTS, id, &objects, err);
	}
	const char *name;
	json_object_foreach(doomed, name, unused)
		if (rc == 0 && json_object_set_new(objects, name, json_null()) < 0)
			rc = error_memory(err);
	json_decref(doomed);
	if (rc < 0)
		json_decref(objects);
	else
		*parts = objects;
	return rc;
}

/* `objects` is as parts_list gives it. */
static bool part_is_safe(struct attempt *attempt, const json_t *part, const json_t *objects)
{
	int rc = committed_part_check(part, objects, &(struct error){ 0 });
	attempt->doubts_source |=
		rc == -ENOENT &&
		json_is_integer(json_object_get(objects, field_text(part, "name")));
	return rc == 0;
}

/* The upload that the commit names stays in use; otherwise the latest is. */
static void arrivals_find(struct attempt *attempt, json_t *parts)
{
	const json_t *committed = json_object_get(attempt->commit, "parts");
	const char *text;
	json_t *size;
	json_object_foreach(parts, text, size) {
		struct part_name name;
		if (!part_name_parse(text, &name) || name.id != attempt->id ||
		    name.rank >= attempt->ranks ||
		    strcmp(name.uuid, attempt->arrivals[0].name.uuid) != 0)
			continue;
		struct arrival *arrival = &attempt->arrivals[name.rank];
		const json_t *named = json_array_get(committed, name.rank);
		bool is_named = strcmp(field_text(named, "name"), text) == 0;
		arrival->last_serial = MAX(arrival->last_serial, name.serial);
		if (json_is_null(size) || damage_is_marked(parts, text) ||
		    (is_named && !part_is_safe(attempt, named, parts)))
			continue;
		uint64_t own_count = name.serial >> SERIAL_RANDOM_BITS;
		uint64_t best_count = arrival->name.serial >> SERIAL_RANDOM_BITS;
		if (own_count > best_count || (own_count == best_count && is_named)) {
			arrival->name = name;
			arrival->is_committed = is_named;
			arrival->size_bytes = (uint64_t)json_integer_value(size);
		}
	}
}

static int commit_look(struct attempt *attempt, const json_t *checkpoint, struct error *err)
{
	int rc = commit_object_read(attempt->run, attempt->id, &attempt->commit, err);
	attempt->commit_damaged = rc == ERROR_DAMAGED;
	if (rc < 0)
		return rc == -ENOENT || rc == ERROR_DAMAGED ? 0 : rc;
	const json_t *other = json_object_get(attempt->commit, "checkpoint");
	if (strcmp(field_text(other, "uuid"), field_text(checkpoint, "uuid")) == 0)
		return 0;
	return error_set(
		err, ERROR_CONFLICT,
		"id %" PRId64 " of run \"%s\" in %s belongs to another checkpoint, of step "
		"%lld from host %s: two histories share the run's name; use another prefix "
		"or folder",
		attempt->id, attempt->run->name, attempt->run->remote->address,
		field_integer(other, "step"), field_text(other, "host"));
}

int attempt_open(struct attempt *attempt, const struct remote_run *run, const json_t *checkpoint,
		 struct error *err)
{
	*attempt = (struct attempt){
		.run = run,
		.id = field_integer(checkpoint, "id"),
		.ranks = (uint32_t)field_integer(checkpoint, "ranks"),
	};
	attempt->arrivals = calloc(attempt->ranks + 1, sizeof(*attempt->arrivals));
	if (!attempt->arrivals)
		return error_memory(err);
	for (uint32_t rank = 0; rank < attempt->ranks; rank++) {
		struct part_name *name = &attempt->arrivals[rank].name;
		*name = (struct part_name){ .id = attempt->id, .rank = rank };
		snprintf(name->uuid, sizeof(name->uuid), "%s", field_text(checkpoint, "uuid"));
	}
	json_t *parts;
	int rc;
	if ((rc = commit_look(attempt, checkpoint, err)) < 0 ||
	    (rc = parts_list(attempt, attempt->commit, false, &parts, err)) < 0)
		return rc;
	arrivals_find(attempt, parts);
	json_decref(parts);
	return 0;
}

void attempt_close(struct attempt *attempt)
{
	json_decref(attempt->commit);
	free(attempt->arrivals);
	*attempt = (struct attempt){ 0 };
}

int attempt_name_part(const struct attempt *attempt, uint32_t rank, struct part_name *name,
		      struct error *err)
{
	uint64_t nonce;
	int rc = remote_nonce(&nonce, err);
	if (rc < 0)
		return rc;
	uint64_t count = MIN((attempt->arrivals[rank].last_serial >> SERIAL_RANDOM_BITS) + 1,
			     UINT64_MAX >> SERIAL_RANDOM_BITS);
	*name = attempt->arrivals[rank].name;
	name->serial = count << SERIAL_RANDOM_BITS | nonce >> (64 - SERIAL_RANDOM_BITS);
	return 0;
}

static int arrivals_check(const struct attempt *attempt, const json_t *checkpoint,
			  struct error *err)
{
	struct buffer ranks = { 0 };
	size_t count = 0;
	for (uint32_t rank = 0; rank < attempt->ranks; rank++)
		if (!attempt->arrivals[rank].name.serial && count++ < RANKS_SHOWN)
			buffer_printf(&ranks, "%s%" PRIu32, ranks.size ? ", " : "", rank);
	if (count > RANKS_SHOWN)
		buffer_printf(&ranks, " and %zu more", count - RANKS_SHOWN);
	if (count)
		error_format(
			err, ERROR_PART_MISSING,
			"%s@%lld is not yet complete in %s, which lacks the part of rank%s %s; "
			"push id:%" PRId64 " from the nodes that have them",
			attempt->run->name, field_integer(checkpoint, "step"),
			attempt->run->remote->address, count > 1 ? "s" : "", buffer_text(&ranks),
			attempt->id);
	buffer_free(&ranks);
	return count ? ERROR_PART_MISSING : 0;
}

struct sums {
	const struct attempt *attempt;
	json_t *parts; /* of the commit; each thread fills in its own */
	_Atomic uint64_t logical_bytes, nan_count;
};

static int header_add(void *context, uint32_t thread, size_t rank, struct error *err)
{
	(void)thread;
	struct sums *sums = context;
	const struct attempt *attempt = sums->attempt;
	struct part_object part = { .name = attempt->arrivals[rank].name };
	int rc = part_object_read_header(attempt->run, &part, err);
	if (rc < 0)
		return rc;
	if (part.ranks != attempt->ranks ||
	    part_object_bytes(&part) != attempt->arrivals[rank].size_bytes)
		return error_set(
			err, ERROR_DAMAGED,
			"the part of rank %zu in %s has the wrong size; push it again with "
			"--force",
			rank, attempt->run->remote->address);
	sums->logical_bytes += part.stream_bytes;
	sums->nan_count += part.nan_count;
	if (part.source_count == 0)
		return 0;
	json_t *sources = json_object();
	int failed = 0;
	for (const struct part_source *each = part.sources; each < part.sources + part.source_count;
	     each++)
		failed |= json_object_set_new(sources, part_name_text(&each->name).text,
					      json_integer((json_int_t)each->size_bytes));
	failed |=
		json_object_update_new(json_array_get(sums->parts, rank),
				       json_pack("{s:I,s:o}", "whole_bytes",
						 (json_int_t)part.whole_bytes, "sources", sources));
	return failed ? error_memory(err) : 0;
}

/* What is true of the checkpoint wherever it is. */
static json_t *facts_of(const json_t *checkpoint)
{
	static const char *const names[] = { "id",    "step", "metrics",  "tags",    "run",
					     "owner", "uuid", "time",	  "host",    "kind",
					     "ranks", "meta", "versions", "thinned", "thinned_by" };
	json_t *facts = json_object();
	for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++)
		if (json_object_set(facts, names[i], json_object_get(checkpoint, names[i])) < 0) {
			json_decref(facts);
			return NULL;
		}

	/* A checkpoint may have neither of these. */
	if (json_object_update_new(facts,
				   json_pack("{s:O*,s:O*}", "lineage",
					     json_object_get(checkpoint, "lineage"), "origin",
					     json_object_get(checkpoint, "origin"))) < 0) {
		json_decref(facts);
		return NULL;
	}
	return facts;
}

static json_t *parts_of(const struct attempt *attempt)
{
	json_t *parts = json_array();
	for (uint32_t rank = 0; rank < attempt->ranks; rank++) {
		const struct arrival *arrival = &attempt->arrivals[rank];
		json_t *part = json_pack("{s:s,s:I}", "name", part_name_text(&arrival->name).text,
					 "bytes", (json_int_t)arrival->size_bytes);
		if (json_array_append_new(parts, part) < 0) {
			json_decref(parts);
			return NULL;
		}
	}
	return parts;
}

/* Parts that were committed before keep their description, even if the store has thinned its own
 * since. */
static int commit_draft(const struct attempt *attempt, const json_t *checkpoint, json_t *commit,
			struct error *err)
{
	json_t *facts;
	int rc = 0;
	bool is_same = true;
	for (uint32_t rank = 0; rank < attempt->ranks; rank++)
		is_same &= attempt->arrivals[rank].is_committed;
	if (is_same) {
		json_object_set(commit, "parts", json_object_get(attempt->commit, "parts"));
		facts = json_copy(json_object_get(attempt->commit, "checkpoint"));
		if (json_object_set(facts, "tags", json_object_get(checkpoint, "tags")) < 0)
			rc = error_memory(err);
	} else {
		struct sums sums = { .attempt = attempt,
				     .parts = json_object_get(commit, "parts") };
		facts = facts_of(checkpoint);
		rc = workers_run(REMOTE_SMALL_THREADS, attempt->ranks, header_add, &sums,
				 attempt->run->remote->deadline, err);
		json_t *totals = json_pack(
			"{s:I,s:I,s:b}", "logical_bytes", (json_int_t)sums.logical_bytes,
			"nan_count", (json_int_t)sums.nan_count, "healthy", sums.nan_count == 0);
		if (json_object_update_new(facts, totals) < 0 && rc == 0)
			rc = error_memory(err);
	}

	/* A push from a store that has not heard of a score must not take it away. */
	if (rc == 0 && (rc = annotations_merge(facts, checkpoint, err)) == 0)
		rc = annotations_merge(facts, json_object_get(attempt->commit, "checkpoint"), err);
	return json_object_set_new(commit, "checkpoint", facts) < 0 && rc == 0 ? error_memory(err)
									       : rc;
}

/* -ESTALE if a prune has taken an object that the commit names, or is about to. Such parts are
 * added to `lost`, unless that is NULL or they were committed before. */
static int commit_confirm(struct attempt *attempt, const json_t *commit, json_t *lost,
			  struct error *err)
{
	json_t *objects, *part;
	int rc = parts_list(attempt, commit, true, &objects, err);
	if (rc < 0)
		return rc;
	size_t rank;
	json_array_foreach(json_object_get(commit, "parts"), rank, part) {
		if (part_is_safe(attempt, part, objects))
			continue;
		if (!attempt->arrivals[rank].is_committed)
			json_object_set(lost, field_text(part, "name"),
					json_object_get(part, "bytes"));
		rc = error_set(err, -ESTALE,
			       "a prune of %s took the part of rank %zu"
			       " before its commit, since the run has a newer checkpoint "
			       "there; push again",
			       attempt->run->remote->address, rank);
	}
	json_decref(objects);
	return rc;
}

/* A part whose source has been pruned since its upload is of no use. It is deleted, which tells the
 * node that has it to upload it again. If a later part builds on it, it is marked instead. */
static int sources_check(struct attempt *attempt, const json_t *commit, struct error *err)
{
	json_t *lost = json_object(), *size;
	int rc = commit_confirm(attempt, commit, lost, err);
	json_t *deleted = json_copy(lost);
	struct error failure;
	int failed = sweep_parts(attempt->run, deleted, &failure);
	const char *name;
	json_object_foreach(lost, name, size)
		if (!failed && !json_object_get(deleted, name))
			failed = damage_mark(attempt->run, name, true, &failure);
	if (failed) {
		*err = failure;
		rc = error_code(err);
	}
	json_decref(deleted);
	json_decref(lost);
	return rc;
}

int attempt_settle(const struct attempt *attempt, struct error *err)
{
	const struct remote_run *run = attempt->run;
	return remote_settle(run->remote, object_key(run, SECTION_OF_PARTS, "").text, err);
}

static int commit_write(struct attempt *attempt, const json_t *commit, struct error *err)
{
	const struct remote_run *run = attempt->run;
	struct remote *remote = run->remote;
	const json_t *checkpoint = json_object_get(commit, "checkpoint");
	const json_t *before = json_object_get(attempt->commit, "checkpoint");
	unsigned flags = (commit_shares(commit) ? DOCUMENT_SHARES : 0) |
			 (attempt->commit || attempt->commit_damaged ? 0 : DOCUMENT_EXCLUSIVE);
	int rc = commit_shares(commit) ? sources_check(attempt, commit, err) : 0;
	if (rc == 0)
		rc = attempt_settle(attempt, err);
	size_t index;
	json_t *tag;
	json_array_foreach(json_object_get(checkpoint, "tags"), index, tag)
		if (rc == 0 && before && json_is_string(tag) &&
		    tags_find(before, json_string_value(tag)) < 0)
			rc = tag_object_put(run, checkpoint, json_string_value(tag), err);
	if (rc == 0 && before && annotations_lag(before, checkpoint))
		rc = annotation_object_put(run, checkpoint, before, err);
	if (rc == 0)
		rc = document_write(remote, commit_object_key(run, attempt->id).text, COMMIT_MAGIC,
				    commit, flags, err);
	if (rc == ERROR_CONFLICT)
		return error_set(err, -ESTALE, "another push is committing id %" PRId64 " in %s",
				 attempt->id, remote->address);
	return rc;
}

int attempt_commit(struct attempt *attempt, const json_t *checkpoint, json_t *policy,
		   struct error *err)
{
	int rc = arrivals_check(attempt, checkpoint, err);
	if (rc < 0)
		return rc;
	struct remote *remote = attempt->run->remote;
	json_t *commit = json_pack("{s:o,s:O*}", "parts", parts_of(attempt), "policy",
				   policy ? policy : json_object_get(attempt->commit, "policy"));
	rc = commit ? commit_draft(attempt, checkpoint, commit, err) : error_memory(err);
	if (rc == 0 && !json_equal(commit, attempt->commit))
		rc = commit_write(attempt, commit, err);
	else if (rc == 0)
		rc = remote_settle(remote, object_key(attempt->run, SECTION_OF_COMMITS, "").text,
				   err);
	if (rc == 0)
		rc = commit_confirm(attempt, commit, NULL, err);
	json_decref(attempt->commit);
	attempt->commit = commit;
	return rc;
}
