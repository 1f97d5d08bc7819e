/* Checks a save's description, and decides whether and as what it may begin. Nothing here waits
 * for a sync, since the trainer is waiting. */
#include "daemon/core/holds.h"
#include "daemon/core/space.h"
#include "daemon/runs/prune.h"
#include "daemon/save/save.h"
#include "daemon/upkeep/compact.h"
#include "proto/deadline.h"
#include "proto/field.h"
#include "proto/frame.h"
#include "proto/name.h"
#include "proto/rules/annotation.h"
#include "proto/rules/policy.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define NUMBER_MAX (INT64_MAX - INT32_MAX) /* of ids and steps; leaves room to count on */
#define ORIGIN_BYTES_MAX 65536

static int take_pairs(json_t *facts, const json_t *checkpoint, const char *field, struct error *err)
{
	json_t *pairs = json_object_get(checkpoint, field);
	int rc = commit_check_pairs(checkpoint, field, err);
	if (rc == 0 &&
	    json_object_set_new(facts, field, pairs ? json_incref(pairs) : json_object()) < 0)
		return error_memory(err);
	return rc;
}

static int take_tags(struct commit *commit, const json_t *tags, struct error *err)
{
	if (tags && (!json_is_array(tags) || json_array_size(tags) > TAGS_MAX))
		return error_set(err, ERROR_INVALID, "a checkpoint can have up to %d tags",
				 TAGS_MAX);
	for (size_t i = 0; i < json_array_size(tags); i++) {
		const char *tag = json_string_value(json_array_get(tags, i));
		int rc = tag_check(tag, err);
		if (rc < 0)
			return rc;
		if (json_object_set_new(commit->tags, tag, json_integer(0)) < 0)
			return error_memory(err);
	}
	return 0;
}

/* A pulled checkpoint that was thinned must not pass for a whole one. */
static int take_thin_globs(struct commit *commit, const json_t *globs, struct error *err)
{
	for (size_t i = 0; i < json_array_size(globs); i++) {
		const char *glob = json_string_value(json_array_get(globs, i));
		if (!glob)
			return error_set(err, ERROR_INVALID,
					 "thinned_by must be a list of patterns");
		if (json_object_set_new(commit->thin_globs, glob, json_true()) < 0)
			return error_memory(err);
	}
	return 0;
}

/* A description that has a lineage is a copy from a remote, or is being sent again. */
static int take_lineage(struct save *save, const json_t *checkpoint, struct error *err)
{
	const json_t *lineage = json_object_get(checkpoint, "lineage");
	const json_t *origin = json_object_get(checkpoint, "origin");
	save->continues = json_object_get(checkpoint, "continues");
	if (field_present(checkpoint, "nan_count"))
		save->verdict = field_integer(checkpoint, "nan_count") > 0 ? VERDICT_DIVERGED
									   : VERDICT_SOUND;
	if (lineage && lineage_check(lineage, err) < 0)
		return error_code(err);
	if (origin &&
	    (!json_is_object(origin) || json_dumpb(origin, NULL, 0, 0) > ORIGIN_BYTES_MAX))
		return error_set(err, ERROR_INVALID, "an origin is an object of up to %d bytes",
				 ORIGIN_BYTES_MAX);
	json_t *facts = json_pack("{s:o*,s:o*}", "lineage", json_deep_copy(lineage), "origin",
				  json_deep_copy(origin));
	return json_object_update_new(save->commit.facts, facts) < 0 ? error_memory(err) : 0;
}

int save_parse(struct save *save, const json_t *checkpoint, struct error *err)
{
	struct commit *commit = &save->commit;
	int rc = commit_init(commit, 0, 0, err);
	if (rc < 0)
		return rc;

	const char *run, *uuid, *host = "";
	json_int_t step = -1, id = 0, after_id = 0, rank = 0, ranks = 1;
	json_t *tags = NULL, *policy = NULL;
	json_error_t problem;
	commit->time_s = clock_wall_s();
	if (json_unpack_ex((json_t *)checkpoint, &problem, 0,
			   "{s:s,s:s,s?I,s?I,s?I,s?I,s?I,s?F,s?s,s?o,s?o}", "run", &run, "uuid",
			   &uuid, "step", &step, "id", &id, "after_id", &after_id, "rank", &rank,
			   "ranks", &ranks, "time", &commit->time_s, "host", &host, "tags", &tags,
			   "policy", &policy) < 0)
		return error_set(err, ERROR_INVALID, "bad description of a save: %s", problem.text);
	if ((rc = commit_check_uuid(uuid, err)) < 0)
		return rc;
	if ((step < 0 && json_object_get(checkpoint, "step")) || step > NUMBER_MAX || id < 0 ||
	    id > NUMBER_MAX || after_id < 0 || after_id > NUMBER_MAX)
		return error_set(err, ERROR_INVALID, "a step or an id must be from 0 to %" PRId64,
				 NUMBER_MAX);
	if (ranks < 1 || ranks > RANKS_MAX || rank < 0 || rank >= ranks)
		return error_set(err, ERROR_INVALID,
				 "there is no rank %lld of %lld; the limit is %d", rank, ranks,
				 RANKS_MAX);
	if ((rc = run_name_check(run, err)) < 0 ||
	    (policy && (rc = policy_check(policy, err)) < 0) ||
	    (rc = take_pairs(commit->facts, checkpoint, "metrics", err)) < 0 ||
	    (rc = take_pairs(commit->facts, checkpoint, "meta", err)) < 0 ||
	    (rc = take_pairs(commit->facts, checkpoint, "versions", err)) < 0 ||
	    (rc = annotations_merge(commit->facts, checkpoint, err)) < 0 ||
	    (rc = take_thin_globs(commit, json_object_get(checkpoint, "thinned_by"), err)) < 0 ||
	    (rc = take_tags(commit, tags, err)) < 0 ||
	    (rc = take_lineage(save, checkpoint, err)) < 0)
		return rc;

	snprintf(save->run, sizeof(save->run), "%s", run);
	snprintf(commit->uuid, sizeof(commit->uuid), "%s", uuid);
	commit->uid = save->caller->uid;
	commit->step = step;
	commit->id = id;
	commit->ranks = (uint32_t)ranks;
	save->after_id = after_id;
	save->rank = (uint32_t)rank;
	save->policy = json_incref(policy);
	if (json_object_update_new(commit->facts,
				   json_pack("{s:s,s:s}", "run", run, "host", host)) < 0)
		return error_memory(err);
	return 0;
}

int saves_next_id(struct service *service, uid_t uid, const char *run, int64_t *id,
		  struct error *err)
{
	struct run stored = { 0 };
	int rc = index_run_find(service->index, uid, run, &stored, err);
	if (rc < 0 && rc != ERROR_NOT_FOUND)
		return rc;
	*id = stored.last_id + 1;
	run_free(&stored);

	const struct save *save;
	LIST_FOREACH(save, &service->saves, link)
		if (save_is_of_run(save, uid, run))
			*id = MAX(*id, save->commit.id + 1);
	return 0;
}

/* Holds the save against another checkpoint of its run, stored or open. */
static int meet(struct commit *own, const struct commit *other, struct error *err)
{
	if (strcmp(other->uuid, own->uuid) != 0)
		return other->id != own->id
			       ? 0
			       : error_set(err, ERROR_CONFLICT,
					   "id %" PRId64 " belongs to another checkpoint, "
					   "of step %" PRId64,
					   own->id, other->step);

	/* It is another rank's part of the same checkpoint. */
	own->id = own->id ? own->id : other->id;
	own->step = own->step >= 0 ? own->step : other->step;
	if (own->id != other->id || own->step != other->step || own->ranks != other->ranks)
		return error_set(err, ERROR_INVALID,
				 "the ranks disagree: another saved step %" PRId64 " as id %" PRId64
				 " of %u ranks",
				 other->step, other->id, other->ranks);
	const json_t *lineage = json_object_get(other->facts, "lineage");
	if (json_object_set_new(own->facts, "lineage",
				lineage ? json_deep_copy(lineage) : json_object()) < 0)
		return error_memory(err);
	return 0;
}

static int meet_stored(struct save *save, uint64_t run, int64_t id, struct error *err)
{
	struct commit other = { 0 };
	int rc = index_checkpoint_get(save->service->index, run, id, &other, err);
	if (rc == 0)
		rc = meet(&save->commit, &other, err);
	commit_free(&other);
	return rc == ERROR_NOT_FOUND ? 0 : rc;
}

/* Gives the save its id, its step and its lineage. */
static int place_in_run(struct save *save, uint64_t *number, struct error *err)
{
	struct service *service = save->service;
	struct commit *own = &save->commit;
	struct run run = { 0 };
	int rc = index_run_find(service->index, own->uid, save->run, &run, err);
	*number = run.number;

	struct checkpoint_query by_uuid = { QUERY_UUID, .text = own->uuid };
	int64_t same_id;
	if (rc == 0 && (rc = meet_stored(save, *number, own->id, err)) == 0 &&
	    (rc = index_checkpoint_find(service->index, *number, by_uuid, &same_id, err)) == 0)
		rc = meet_stored(save, *number, same_id, err);
	rc = rc == ERROR_NOT_FOUND ? 0 : rc;
	const struct save *other;
	LIST_FOREACH(other, &service->saves, link)
		if (rc == 0 && save_is_of_run(other, own->uid, save->run))
			rc = meet(own, &other->commit, err);
	if (rc < 0)
		error_format_prefix(err, "run \"%s\"", save->run);

	if (rc == 0 && own->id == 0 &&
	    (rc = saves_next_id(service, own->uid, save->run, &own->id, err)) == 0)
		own->id = MAX(own->id, save->after_id + 1);
	if (rc == 0 && (own->step < 0 || !json_object_get(own->facts, "lineage")))
		rc = save_trace(save, &run, err);
	run_free(&run);
	return rc;
}

/* As if nothing were shared and nothing compressed. */
static uint64_t bytes_to_reserve(const struct save *save)
{
	uint64_t bytes = save->layout.stream_bytes;
	uint64_t chunks = save->layout.blob_count + bytes / (64 * KIB);
	return bytes + chunks * SAVE_CHUNK_OVERHEAD_BYTES + save->encoded_layout.size + 64 * KIB;
}

/* After a failure the save is as it was, but `run` is set if the run exists. */
static int try_to_admit(struct save *save, const char *writer, uint64_t *run, struct error *err)
{
	struct service *service = save->service;
	struct commit asked = save->commit;
	if (!(save->commit.facts = json_copy(asked.facts))) {
		save->commit = asked;
		return error_memory(err);
	}
	int rc;
	service_lock(service);

	/* Counted before the check, so that a stopping daemon either waits or refuses. */
	service->saves_open++;
	if ((rc = caller_check_present(&service->self, err)) == 0 &&
	    (rc = store_check_writable(&service->store, err)) == 0 &&
	    (rc = claim_check(service, save->commit.uid, save->run, writer, err)) == 0 &&
	    (rc = place_in_run(save, run, err)) == 0 &&
	    (rc = space_check_caller(service, save->caller, save->reserved_bytes, err)) == 0 &&
	    writer)
		rc = claim_take(service, save->caller, save->run, writer,
				(struct first_save){ save->commit.id, save->commit.time_s }, err);
	if (rc == 0)
		LIST_INSERT_HEAD(&service->saves, save, link);
	else
		service->saves_open--;
	service_unlock(service);

	json_decref(rc == 0 ? asked.facts : save->commit.facts);
	if (rc < 0)
		save->commit = asked;
	return rc;
}

int save_admit(struct save *save, const char *writer, struct error *err)
{
	save->reserved_bytes = bytes_to_reserve(save);
	uint64_t run = 0;
	int rc = try_to_admit(save, writer, &run, err);
	if (rc != ERROR_FULL)
		return rc;

	/* The run's last save may be about to end and let older ones go, its policy may have become
	 * stricter since, and deleted checkpoints may still hold space. */
	struct gc_result result;
	struct error ignored;
	saves_settle(save->service, save->commit.uid, save->run, false);
	if (run)
		prune_by_policy(save->service, run, save->policy, &ignored);
	compact_collect(save->service, save->caller, &result, &ignored);
	return try_to_admit(save, writer, &run, err);
}
