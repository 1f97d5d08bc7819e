/* Checks a save's description, and decides whether and as what it may begin. Nothing here waits
 * for a sync, since the trainer is waiting. */
#include "daemon/jobs/compact.h"
#include "daemon/jobs/holds.h"
#include "daemon/jobs/save.h"
#include "daemon/jobs/space.h"
#include "proto/deadline.h"
#include "proto/frame.h"
#include "proto/name.h"
#include "proto/policy.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define NUMBER_MAX (INT64_MAX - INT32_MAX) /* of ids and steps; leaves room to count on */

static bool is_metric(const json_t *value)
{
	const char *text = json_string_value(value);
	return !isnan(json_metric_value(value)) || (text && strcmp(text, "nan") == 0);
}

static int take_pairs(json_t *facts, const json_t *checkpoint, const char *field, struct error *err)
{
	json_t *pairs = json_object_get(checkpoint, field), *value;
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
	if (json_object_set_new(facts, field, pairs ? json_incref(pairs) : json_object()) < 0)
		return error_memory(err);
	return 0;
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
	if (strlen(uuid) != UUID_LENGTH || strspn(uuid, "0123456789abcdefABCDEF-") != UUID_LENGTH)
		return error_set(err, ERROR_INVALID, "\"%s\" is no UUID", uuid);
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
	    (rc = take_thin_globs(commit, json_object_get(checkpoint, "thinned_by"), err)) < 0 ||
	    (rc = take_tags(commit, tags, err)) < 0)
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

/* What the run's other checkpoints, stored or open, mean for this one. */
struct neighbours {
	struct commit *own;
	int64_t newest_id, newest_step;
};

static int meet(struct neighbours *neighbours, const struct commit *other, bool counts_as_newest,
		struct error *err)
{
	struct commit *own = neighbours->own;
	if (counts_as_newest && other->id > neighbours->newest_id) {
		neighbours->newest_id = other->id;
		neighbours->newest_step = other->step;
	}
	if (strcmp(other->uuid, own->uuid) != 0)
		return other->id != own->id
			       ? 0
			       : error_set(err, -EEXIST,
					   "id %" PRId64 " belongs to another checkpoint, "
					   "of step %" PRId64,
					   own->id, other->step);

	/* Another rank's part of the same checkpoint. */
	own->id = own->id ? own->id : other->id;
	own->step = own->step >= 0 ? own->step : other->step;
	if (own->id != other->id || own->step != other->step || own->ranks != other->ranks)
		return error_set(err, ERROR_INVALID,
				 "the ranks disagree: another saved step %" PRId64 " as id %" PRId64
				 " of %u ranks",
				 other->step, other->id, other->ranks);
	return 0;
}

static int meet_stored(struct save *save, struct neighbours *neighbours, struct error *err)
{
	struct index *index = save->service->index;
	struct run run = { 0 };
	int rc = index_run_find(index, save->commit.uid, save->run, &run, err);

	int64_t ids[] = { 0, 0, save->commit.id };
	struct checkpoint_query by_uuid = { QUERY_UUID, .text = save->commit.uuid };
	if (rc == 0)
		rc = index_checkpoint_find(index, run.number, by_uuid, &ids[0], err);
	if (run.number && (rc == 0 || rc == ERROR_NOT_FOUND))
		rc = index_checkpoint_find(index, run.number,
					   (struct checkpoint_query){ .by = QUERY_LATEST }, &ids[1],
					   err);
	for (size_t i = 0; run.number && (rc == 0 || rc == ERROR_NOT_FOUND) && i < 3; i++) {
		struct commit other = { 0 };
		if (ids[i] &&
		    (rc = index_checkpoint_get(index, run.number, ids[i], &other, err)) == 0)
			rc = meet(neighbours, &other, other.complete, err);
		commit_free(&other);
	}
	run_free(&run);
	return rc == ERROR_NOT_FOUND ? 0 : rc;
}

static int choose_id_and_step(struct save *save, struct error *err)
{
	struct commit *own = &save->commit;
	struct neighbours neighbours = { own, 0, -1 };
	int rc = meet_stored(save, &neighbours, err);
	const struct save *other;
	LIST_FOREACH(other, &save->service->saves, link)
		if (rc == 0 && save_is_of_run(other, own->uid, save->run))
			rc = meet(&neighbours, &other->commit, true, err);
	if (rc < 0)
		return error_prefix(err, "run \"%s\"", save->run);

	if (own->step < 0)
		own->step = neighbours.newest_step + 1;
	if (own->id == 0 &&
	    (rc = saves_next_id(save->service, own->uid, save->run, &own->id, err)) == 0)
		own->id = MAX(own->id, save->after_id + 1);
	return rc;
}

/* As if nothing were shared and nothing compressed. */
static uint64_t bytes_to_reserve(const struct save *save)
{
	uint64_t bytes = save->layout.stream_bytes;
	uint64_t chunks = save->layout.blob_count + bytes / (64 * KIB);
	return bytes + chunks * SAVE_CHUNK_OVERHEAD_BYTES + save->encoded_layout.size + 64 * KIB;
}

static int try_to_admit(struct save *save, const char *writer, struct error *err)
{
	struct service *service = save->service;
	int rc;
	service_lock(service);

	/* Counted before the check, so that a stopping daemon either waits or refuses. */
	service->saves_open++;
	if ((rc = caller_check_present(&service->self, err)) == 0 &&
	    (rc = store_check_writable(&service->store, err)) == 0 &&
	    (rc = claim_check(service, save->commit.uid, save->run, writer, err)) == 0 &&
	    (rc = space_check(service, save->commit.uid, save->reserved_bytes, err)) == 0 &&
	    (rc = choose_id_and_step(save, err)) == 0 && writer)
		rc = claim_take(service, save->caller, save->run, writer, err);
	if (rc == 0)
		LIST_INSERT_HEAD(&service->saves, save, link);
	else
		service->saves_open--;
	service_unlock(service);
	return rc;
}

int save_admit(struct save *save, const char *writer, struct error *err)
{
	save->reserved_bytes = bytes_to_reserve(save);
	int rc = try_to_admit(save, writer, err);
	if (rc != ERROR_FULL)
		return rc;

	/* The run's last save may be about to end and let older ones go, and deleted checkpoints
	 * may still hold space. */
	struct gc_result result;
	struct error ignored;
	saves_settle(save->service, save->commit.uid, save->run, false);
	compact_collect(save->service, save->caller, &result, &ignored);
	rc = try_to_admit(save, writer, err);
	if (rc == ERROR_FULL) {
		service_lock(save->service);
		save->service->saves_failed++;
		service_unlock(save->service);
	}
	return rc;
}
