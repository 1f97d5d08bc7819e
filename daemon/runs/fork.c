#include "daemon/runs/fork.h"

#include "daemon/core/catalog.h"
#include "daemon/core/holds.h"
#include "daemon/core/space.h"
#include "daemon/log.h"
#include "daemon/runs/describe.h"
#include "daemon/runs/resolve.h"
#include "daemon/save/save.h"
#include "proto/deadline.h"
#include "proto/field.h"
#include "proto/frame.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

/* Saves are admitted without service->changing, so only a claim keeps them out of a run. `claimant`
 * is the run's owner, who may not be the caller. */
static int claim_idle(struct service *service, const struct caller *claimant, const struct run *run,
		      struct error *err)
{
	service_lock(service);
	int rc = claim_check(service, run->uid, run->name, NULL, err);
	if (rc == 0 && saves_use_checkpoint(service, run, 0))
		rc = error_set(err, ERROR_BUSY, "run \"%s\" has a save in progress", run->name);
	if (rc == 0)
		rc = claim_take(service, claimant, run->name, "fork", (struct first_save){ 0 },
				err);
	service_unlock(service);
	return rc;
}

static void claims_end(struct service *service, const struct caller *claimant)
{
	service_lock(service);
	claims_release(service, claimant);
	service_unlock(service);
}

/* ---- Copying ---- */

static int check_copyable(const struct run *run, const struct commit *commit, struct error *err)
{
	if (commit->damaged)
		return error_set(err, ERROR_DAMAGED,
				 "%s@%" PRId64 " is damaged; `ckpt verify` says where", run->name,
				 commit->step);
	if (commit_part_count(commit) < commit->ranks)
		return error_set(err, ERROR_PART_MISSING,
				 "this store holds %zu of the %" PRIu32 " parts of %s@%" PRId64
				 "; `ckpt pull` the others first",
				 commit_part_count(commit), commit->ranks, run->name, commit->step);
	return 0;
}

/* A copy never replaces anything. Gives 1, and the copy, if an earlier request has made it. */
static int find_in_target(struct service *service, const struct run *target,
			  const struct commit *source, struct commit *copy, struct error *err)
{
	struct checkpoint_query query = { QUERY_STEP, .step = source->step };
	int64_t id;
	int rc = index_checkpoint_find(service->index, target->number, query, &id, err);
	if (rc < 0 ||
	    (rc = index_checkpoint_get(service->index, target->number, id, copy, err)) < 0)
		return rc == ERROR_NOT_FOUND ? 0 : rc;
	const json_t *from =
		json_object_get(json_object_get(copy->facts, "lineage"), "forked_from");
	if (strcmp(field_text(from, "uuid"), source->uuid) == 0 &&
	    field_integer(from, "copy_id") == id)
		return 1;
	return error_set(err, ERROR_CONFLICT,
			 "run \"%s\" has a step %" PRId64
			 " already; copy into another run, or remove that step first",
			 target->name, source->step);
}

/* Describes the copy, without its parts. It is placed in the target as an import of old files is,
 * so it never abandons anything. It has no tags, and not the source's origin, so that any program
 * may go on from it. */
static int copy_describe(struct service *service, const struct run *from,
			 const struct commit *source, const struct run *to,
			 struct fork_target target, struct commit *copy, struct error *err)
{
	json_t *continues =
		json_pack("{s:f,s:O*}", "files_time", 0.0, "elsewhere", target.elsewhere);
	struct save save = { .service = service,
			     .continues = continues,
			     .commit = { .run = to->number,
					 .uid = to->uid,
					 .step = source->step,
					 .time_s = clock_wall_s(),
					 .ranks = source->ranks,
					 .nan_elsewhere = source->nan_elsewhere,
					 .facts = json_deep_copy(source->facts),
					 .tags = json_object(),
					 .thin_globs = json_deep_copy(source->thin_globs) } };
	json_t *facts = save.commit.facts;
	snprintf(save.run, sizeof(save.run), "%s", to->name);
	snprintf(save.commit.uuid, sizeof(save.commit.uuid), "%s", target.uuid);
	json_object_del(facts, "origin");

	/* A framework's best step is one of the source's run. */
	json_object_del(json_object_get(facts, "meta"), "best_step");
	int rc = 0;
	if (!continues || !save.commit.tags || !save.commit.thin_globs ||
	    json_object_set_new(facts, "run", json_string(to->name)) < 0)
		rc = error_memory(err);

	service_lock(service);
	if (rc == 0 && (rc = saves_next_id(service, to->uid, to->name, &save.commit.id, err)) == 0)
		rc = save_trace(&save, to, err);
	service_unlock(service);
	if (rc == 0 && json_object_set_new(json_object_get(facts, "lineage"), "forked_from",
					   json_pack("{s:s,s:I,s:I,s:s,s:I}", "run", from->name,
						     "step", (json_int_t)source->step, "id",
						     (json_int_t)source->id, "uuid", source->uuid,
						     "copy_id", (json_int_t)save.commit.id)) < 0)
		rc = error_memory(err);
	json_decref(continues);
	*copy = save.commit;
	return rc;
}

static int chunk_collect(const struct chunk_place *chunk, void *context, struct error *err)
{
	struct buffer *chunks = context;
	buffer_put(chunks, &(struct manifest_chunk){ chunk->end, chunk->digest },
		   sizeof(struct manifest_chunk));
	return chunks->failed ? error_memory(err) : 0;
}

/* Each manifest belongs to one checkpoint, so the copy gets its own. Reading the original through
 * checks it. */
static int manifest_duplicate(struct service *service, const struct commit *source,
			      const struct commit_part *part, struct draft *draft,
			      struct error *err)
{
	struct manifest *manifest = NULL;
	struct buffer contents = { 0 }, chunks = { 0 };
	int rc = catalog_open_part(service, source, part, &manifest, err);
	if (rc < 0 || (rc = manifest_read_contents(manifest, &contents, err)) < 0 ||
	    (rc = manifest_each_chunk(manifest, chunk_collect, &chunks, err)) < 0)
		goto out;
	service_lock(service);
	rc = space_check(service, source->uid, manifest->file_bytes, err);
	service_unlock(service);
	struct manifest_draft copy = {
		.layout = contents.data,
		.layout_bytes = manifest->layout_bytes,
		.nan_counts = (const void *)(contents.data + manifest->layout_bytes),
		.blob_count = manifest->blob_count,
		.chunks = BUFFER_ITEMS(&chunks, struct manifest_chunk),
		.chunk_count = BUFFER_COUNT(&chunks, struct manifest_chunk),
	};
	if (rc == 0)
		rc = manifest_write(&service->store, &copy, draft, err);
out:
	buffer_free(&contents);
	buffer_free(&chunks);
	manifest_close(manifest);
	return rc;
}

/* As for a save, the run's file comes before the commit, so that the id is never given again. */
static int copy_write(struct service *service, const struct commit *source, struct run *to,
		      struct commit *copy, struct error *err)
{
	struct buffer list = { 0 };
	struct draft *drafts = buffer_extend(&list, source->ranks * sizeof(*drafts));
	int rc = drafts ? 0 : error_memory(err);
	size_t count = 0;
	for (; rc == 0 && count < source->ranks; count++) {
		struct commit_part part = *commit_part_at(source, count);
		drafts[count] = (struct draft){ .fd = -1 };
		rc = manifest_duplicate(service, source, &part, &drafts[count], err);
		part.manifest = drafts[count].number;
		if (rc == 0)
			rc = commit_add_part(copy, part, err);
	}
	to->last_id = copy->id;
	if (rc == 0 && (rc = catalog_write_run(service, to, err)) == 0)
		rc = catalog_write_commit(service, copy, drafts, count, err);
	for (size_t i = 0; i < count; i++)
		draft_discard(&service->store, &drafts[i]);
	buffer_free(&list);
	return rc;
}

int fork_copy(struct service *service, struct reference source, struct fork_target target,
	      json_t **description, struct error *err)
{
	struct caller claimant = { .uid = source.uid, .pid = target.caller->pid };
	struct run from = { 0 }, to = { 0 };
	struct commit original = { 0 }, copy = { 0 };
	int rc;

	/* Nothing is deleted while this is held, so the source keeps its chunks from GC until the
	 * copy has counted them too. */
	pthread_mutex_lock(&service->changing);
	if ((rc = store_check_writable(&service->store, err)) == 0 &&
	    (rc = resolve_run(service, source.uid, source.run, &from, err)) == 0 &&
	    (rc = resolve_checkpoint(service, &from, source.which, false, &original, err)) == 0 &&
	    (rc = check_copyable(&from, &original, err)) == 0 &&
	    (rc = catalog_find_or_make_run(service, source.uid, target.run, &to, err)) == 0 &&
	    (rc = find_in_target(service, &to, &original, &copy, err)) == 0 &&
	    (rc = claim_idle(service, &claimant, &to, err)) == 0 &&
	    (rc = copy_describe(service, &from, &original, &to, target, &copy, err)) == 0 &&
	    (rc = copy_write(service, &original, &to, &copy, err)) == 0)
		log_write(LOG_INFO, "copied step %" PRId64 " of run \"%s\" of %s into \"%s\"",
			  copy.step, from.name, user_name(from.uid).text, to.name);
	claims_end(service, &claimant);
	pthread_mutex_unlock(&service->changing);
	agents_notify(&service->agents, to.number);
	if (rc >= 0)
		*description = describe_checkpoint(&to, &copy);
	commit_free(&original);
	commit_free(&copy);
	run_free(&from);
	run_free(&to);
	return rc < 0 ? rc : 0;
}

/* ---- Renaming ---- */

static int check_renamable(struct service *service, const struct run *run, struct error *err)
{
	if (json_array_size(json_object_get(run->mirror, "changes")) > 0)
		return error_set(err, ERROR_BUSY,
				 "tags or removals of run \"%s\" have yet to reach its mirror; run "
				 "`ckpt mirror` first",
				 run->name);

	/* A reader that loses the daemon looks for its checkpoint again by the run's name. */
	int rc = 0;
	const struct pin *pin;
	service_lock(service);
	LIST_FOREACH(pin, &service->pins, link)
		if (pin->run == run->number && !pin->caller->gone)
			rc = error_set(
				err, ERROR_BUSY,
				"run \"%s\" is being read by process %d; try again when that "
				"is done",
				run->name, pin->caller->pid);
	service_unlock(service);
	return rc;
}

/* A commit file repeats its run's name, for the day that the run's file is lost. The lock is taken
 * for one at a time, so that a long run holds up no save. */
static int commits_rename(struct service *service, const struct run *run, struct error *err)
{
	struct buffer ids = { 0 };
	int rc = index_checkpoint_ids(service->index, run->number, 0, INT32_MAX, &ids, err);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&ids, int64_t); i++) {
		struct commit commit = { 0 };
		pthread_mutex_lock(&service->changing);
		rc = index_checkpoint_get(service->index, run->number,
					  BUFFER_ITEMS(&ids, int64_t)[i], &commit, err);
		if (rc == 0 && !commit.unreadable)
			rc = json_object_set_new(commit.facts, "run", json_string(run->name)) < 0
				     ? error_memory(err)
				     : catalog_write_commit(service, &commit, NULL, 0, err);
		pthread_mutex_unlock(&service->changing);
		rc = rc == ERROR_NOT_FOUND ? 0 : rc;
		commit_free(&commit);
	}
	buffer_free(&ids);
	return rc;
}

int fork_rename(struct service *service, const struct caller *caller, struct reference source,
		const char *name, json_t **result, struct error *err)
{
	struct caller claimant = { .uid = source.uid, .pid = caller->pid };
	struct run run = { 0 }, other = { 0 };
	pthread_mutex_lock(&service->changing);
	int rc = store_check_writable(&service->store, err);
	if (rc == 0 && (rc = resolve_run(service, source.uid, source.run, &run, err)) == 0 &&
	    (rc = index_run_find(service->index, source.uid, name, &other, err)) == 0)
		rc = error_set(err, ERROR_CONFLICT,
			       "there is a run \"%s\" already; choose another name, or remove that "
			       "run first",
			       name);
	else if (rc == ERROR_NOT_FOUND && run.number &&
		 (rc = check_renamable(service, &run, err)) == 0 &&
		 (rc = claim_idle(service, &claimant, &run, err)) == 0) {
		snprintf(run.name, sizeof(run.name), "%s", name);
		rc = claim_idle(service, &claimant, &run, err);
	}

	/* A mirror knows runs by name, so it has nothing yet of this one. */
	json_t *address = json_incref(json_object_get(run.mirror, "address"));
	if (rc == 0 && address) {
		json_decref(run.mirror);
		run.mirror = json_pack("{s:O,s:[]}", "address", address, "changes");
		rc = run.mirror ? 0 : error_memory(err);
	}
	if (rc == 0)
		rc = catalog_write_run(service, &run, err);
	pthread_mutex_unlock(&service->changing);

	if (rc == 0) {
		log_write(LOG_INFO, "renamed run \"%s\" of %s to \"%s\"", source.run,
			  user_name(run.uid).text, name);
		agents_notify(&service->agents, run.number);
		struct error later;
		bool is_tidy = commits_rename(service, &run, &later) == 0;
		*result = json_pack("{s:O?,s:o*}", "mirror", address, "warning",
				    is_tidy ? NULL : json_text(later.message));
	}
	claims_end(service, &claimant);
	json_decref(address);
	run_free(&other);
	run_free(&run);
	return rc;
}
