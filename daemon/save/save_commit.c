/* Ends a save, making its files durable in this order: the packs, then the run's file and the
 * manifest, and last the commit file. A crash before the commit file is in place leaves only
 * garbage. */
#include "daemon/core/catalog.h"
#include "daemon/core/health.h"
#include "daemon/core/space.h"
#include "daemon/log.h"
#include "daemon/runs/describe.h"
#include "daemon/runs/prune.h"
#include "daemon/save/save.h"
#include "proto/frame.h"
#include "proto/rules/annotation.h"

#include <inttypes.h>
#include <string.h>
#include <sys/param.h>

static int index_pack(struct save *save, const struct pack_contents *contents, struct error *err)
{
	struct service *service = save->service;
	struct fs_status status;
	service_lock(service);
	int rc = store_stat(&service->store, STORE_KEY(SECTION_PACKS, contents->number), &status,
			    err);
	if (rc == 0)
		rc = index_pack_add(service->index, contents, status, NULL, err);
	if (rc == 0)
		save->unindexed_bytes -= MIN(save->unindexed_bytes, status.size_bytes);
	service_unlock(service);
	return rc;
}

int save_seal(struct save *save, struct pack_writer **writers, size_t count, struct error *err)
{
	int rc = pack_publish(writers, count, err);
	for (size_t i = 0; rc == 0 && i < count; i++)
		rc = index_pack(save, &writers[i]->contents, err);

	/* A pack may be in place that the index does not know. */
	if (rc < 0)
		save->service->stale = true;
	for (size_t i = 0; i < count; i++)
		pack_writer_free(writers[i]);
	return rc;
}

static int set_result(struct save *save, const struct run *run, int64_t id, struct error *err)
{
	struct commit stored;
	int rc = index_checkpoint_get(save->service->index, run->number, id, &stored, err);
	if (rc < 0)
		return rc;
	if (commit_find_part(&stored, save->rank)) {
		save->result =
			json_pack("{s:o,s:I}", "checkpoint", describe_checkpoint(run, &stored),
				  "new_bytes", (json_int_t)save->new_bytes);
		rc = save->result ? 0 : error_memory(err);
	} else {
		rc = error_set(err, ERROR_NOT_FOUND, "the part is not stored");
	}
	commit_free(&stored);
	return rc;
}

/* A halted store gives an error, because the commit that is found may be the one whose sync
 * failed. */
int save_find_stored(struct save *save, struct error *err)
{
	struct index *index = save->service->index;
	struct checkpoint_query query = { QUERY_UUID, .text = save->commit.uuid };
	struct run run = { 0 };
	int64_t id;
	int rc = index_run_find(index, save->commit.uid, save->run, &run, err);
	if (rc == 0 && (rc = index_checkpoint_find(index, run.number, query, &id, err)) == 0 &&
	    (rc = store_check_writable(&save->service->store, err)) == 0 &&
	    (rc = set_result(save, &run, id, err)) == 0) {
		save->commit.id = id;
		save->commit.step = json_integer_value(
			json_object_get(json_object_get(save->result, "checkpoint"), "step"));
	}
	run_free(&run);
	return rc;
}

/* Every rank may bring metrics and metadata; where they differ, rank 0's stand. */
static int merge_facts(struct commit *commit, const struct save *save, json_t *facts,
		       struct error *err)
{
	const char *field;
	json_t *own;
	json_object_foreach(facts, field, own) {
		json_t *stored = json_object_get(commit->facts, field);
		int rc = 0;
		if (json_is_object(stored))
			rc = (save->rank == 0 ? json_object_update
					      : json_object_update_missing)(stored, own);
		else if (!stored || save->rank == 0)
			rc = json_object_set_new(commit->facts, field, json_deep_copy(own));
		if (rc < 0)
			return error_memory(err);
	}
	if (json_object_update(commit->thin_globs, save->commit.thin_globs) < 0)
		return error_memory(err);
	return 0;
}

/* A part that is pulled later may know of fewer annotations than the store, or of more. Whatever
 * its rank, the later value stands. */
static int merge_described(struct commit *commit, const struct save *save, struct error *err)
{
	json_t *later = json_object();
	int rc = later ? annotations_merge(later, commit->facts, err) : error_memory(err);
	if (rc == 0 && (rc = annotations_merge(later, save->commit.facts, err)) == 0 &&
	    (rc = merge_facts(commit, save, save->commit.facts, err)) == 0) {
		json_object_del(commit->facts, "annotated");
		rc = annotations_merge(commit->facts, later, err);
	}
	json_decref(later);
	return rc;
}

static int merge_tags(struct commit *commit, const struct save *save, struct error *err)
{
	const char *tag;
	json_t *unused;
	json_object_foreach(save->commit.tags, tag, unused) {
		int64_t number;
		int rc =
			index_next_tag_number(save->service->index, commit->run, tag, &number, err);
		if (rc < 0)
			return rc;
		if (json_object_set_new(commit->tags, tag, json_integer(number)) < 0)
			return error_memory(err);
	}
	return 0;
}

/* The checkpoint as other ranks have left it, or else a new one. */
static int load_commit(const struct save *save, uint64_t run, struct commit *commit,
		       struct error *err)
{
	const struct commit *own = &save->commit;
	int rc = index_checkpoint_get(save->service->index, run, own->id, commit, err);
	if (rc == 0 && strcmp(commit->uuid, own->uuid) != 0)
		return error_set(err, -EEXIST, "id %" PRId64 " belongs to another checkpoint",
				 own->id);
	if (rc != ERROR_NOT_FOUND || (rc = commit_init(commit, run, own->id, err)) < 0)
		return rc;
	memcpy(commit->uuid, own->uuid, sizeof(commit->uuid));
	commit->uid = own->uid;
	commit->step = own->step;
	commit->time_s = own->time_s;
	commit->ranks = own->ranks;
	return 0;
}

static int add_part(struct save *save, const struct run *run, struct draft *manifest,
		    struct error *err)
{
	struct commit_part part = { save->rank, manifest->number, save->layout.stream_bytes, 0 };
	for (uint32_t i = 0; i < save->layout.blob_count; i++)
		part.nan_count += save->nan_counts[i];

	struct commit commit = { 0 };
	int rc = load_commit(save, run->number, &commit, err);
	if (rc == 0 && !commit_find_part(&commit, save->rank) &&
	    (rc = merge_described(&commit, save, err)) == 0 &&
	    (rc = merge_facts(&commit, save, save->health_facts, err)) == 0 &&
	    (rc = merge_tags(&commit, save, err)) == 0 &&
	    (rc = commit_check_limits(&commit, err)) == 0 &&
	    (rc = commit_add_part(&commit, part, err)) == 0)
		rc = catalog_write_commit(save->service, &commit, manifest, 1, err);
	commit_free(&commit);
	return rc;
}

/* The save may have healed older checkpoints. It is itself damaged if its manifest did not read
 * back, or if it shares a chunk that has been marked since. */
static int review_health(struct save *save, const struct run *run, uint64_t manifest,
			 struct error *err)
{
	struct service *service = save->service;
	struct commit stored = { 0 };
	bool any;
	int rc = health_review(service, run->uid, save->found_damage ? HEALTH_ALL : HEALTH_DAMAGED,
			       err);
	if (rc == 0 && (rc = index_has_damage(service->index, run->uid, &any, err)) == 0 && any)
		rc = health_review_manifest(service, run->uid, manifest, err);
	if (rc == 0)
		rc = index_checkpoint_get(service->index, run->number, save->commit.id, &stored,
					  err);
	if (rc == 0 && stored.damaged)
		rc = error_set(
			err, ERROR_DAMAGED,
			"it was found damaged as it was stored; run `ckpt verify`, and save again");
	commit_free(&stored);
	return rc;
}

static int publish(struct save *save, struct draft *manifest, uint64_t *run_number,
		   struct error *err)
{
	struct service *service = save->service;
	struct run run = { 0 };
	int rc = catalog_find_or_make_run(service, save->commit.uid, save->run, &run, err);
	if (rc < 0)
		return rc;

	/* The run's file records the id now, so that it is never reused. Deleting the checkpoint
	 * cannot do that, since it must work on a full disk. */
	run.last_id = MAX(run.last_id, save->commit.id);
	if (save->policy) {
		json_decref(run.policy);
		run.policy = json_incref(save->policy);
	}
	if ((rc = catalog_write_run(service, &run, err)) == 0 &&
	    (rc = add_part(save, &run, manifest, err)) == 0 &&
	    (manifest->fd >= 0 || (rc = review_health(save, &run, manifest->number, err)) == 0) &&
	    (rc = set_result(save, &run, save->commit.id, err)) == 0)
		*run_number = run.number;
	run_free(&run);
	return rc;
}

int save_commit(struct save *save, struct error *err)
{
	struct service *service = save->service;
	struct manifest_draft contents = {
		.layout = save->encoded_layout.data,
		.layout_bytes = save->encoded_layout.size,
		.nan_counts = save->nan_counts,
		.blob_count = save->layout.blob_count,
		.chunks = BUFFER_ITEMS(&save->chunks, struct manifest_chunk),
		.chunk_count = BUFFER_COUNT(&save->chunks, struct manifest_chunk),
	};

	/* The chunks tile the stream, and their pins keep GC away until the commit counts them. */
	uint64_t end = 0;
	for (size_t i = 0; i < contents.chunk_count; end = contents.chunks[i++].end) {
		ASSERT(contents.chunks[i].end > end);
		ASSERT(digest_map_find(&save->pinned, &contents.chunks[i].digest));
	}
	ASSERT(end == save->layout.stream_bytes && TAILQ_EMPTY(&save->in_window));

	size_t writer_count = BUFFER_COUNT(&save->idle_writers, struct pack_writer *);
	save->idle_writers.size = 0;
	int rc = save_seal(save, BUFFER_ITEMS(&save->idle_writers, struct pack_writer *),
			   writer_count, err);

	struct draft manifest = { .fd = -1 };
	uint64_t run = 0;
	if (rc == 0 && (rc = save_judge_health(save, err)) == 0 &&
	    (rc = manifest_write(&service->store, &contents, &manifest, err)) == 0) {
		pthread_mutex_lock(&service->changing);
		rc = publish(save, &manifest, &run, err);
		pthread_mutex_unlock(&service->changing);
	}
	draft_discard(&service->store, &manifest);

	/* The checkpoint is durable by now, so a failure to apply the run's policy does not fail
	 * the save. The writer gets that error beside the result. */
	struct error failure;
	if (rc == 0 && prune_by_policy(service, run, NULL, &failure) < 0)
		json_object_set_new(save->result, "prune", frame_error_encode(&failure));
	agents_notify(&service->agents, run);
	return rc;
}
