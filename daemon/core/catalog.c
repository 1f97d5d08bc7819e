/* Keeps the index in step with run and commit files. */
#include "daemon/core/catalog.h"

#include "daemon/log.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* Bounds how long one transaction keeps others from the index. */
#define COUNT_BATCH 8192

/* Invents the commit's run in the index if the run's file is lost. The policy is unknown, so the
 * run keeps everything. Its name is "lost-NUMBER" until one of its commit files can be read. */
static int index_lost_run(struct service *service, const struct commit *commit, struct error *err)
{
	char nameless[32];
	snprintf(nameless, sizeof(nameless), "lost-%016" PRIx64, commit->run);
	struct run run = { 0 };
	int rc = index_run_get(service->index, commit->run, &run, err);
	bool learns_name = rc == 0 && !commit->unreadable && strcmp(run.name, nameless) == 0;
	run_free(&run);
	if (rc != ERROR_NOT_FOUND && !learns_name)
		return rc;

	run = (struct run){ .number = commit->run, .uid = commit->uid, .policy = json_object() };
	const char *name = json_string_value(json_object_get(commit->facts, "run"));

	/* After a rename that was cut short, the commit's name may be another run's by now. */
	struct run namesake = { 0 };
	if (name && index_run_find(service->index, run.uid, name, &namesake, err) == 0)
		name = NULL;
	run_free(&namesake);
	snprintf(run.name, sizeof(run.name), "%s", name ? name : nameless);
	log_write(LOG_WARNING, "run \"%s\" has lost its file, and with it any policy", run.name);
	rc = index_run_put(service->index, &run, 0, err);
	run_free(&run);
	return rc;
}

int catalog_reindex_run(struct service *service, uint64_t run, struct error *err)
{
	struct fs_status status;
	struct run read = { 0 };
	int rc = store_stat(&service->store, STORE_KEY(SECTION_RUNS, run), &status, err);
	if (rc == 0)
		rc = run_file_read(&service->store, run, &read, err);
	if (store_is_unreadable(rc))
		log_write(LOG_ERR, "%s", err->message);
	if (rc == 0)
		rc = index_run_put(service->index, &read, status.mark, err);
	else if (rc == -ENOENT || store_is_unreadable(rc))
		rc = index_run_remove(service->index, run, err);
	run_free(&read);
	return rc;
}

int catalog_reindex_commit(struct service *service, uint64_t run, int64_t id, struct error *err)
{
	struct fs_status status = { 0 };
	struct commit commit = { 0 };
	int rc = store_stat(&service->store, commit_key(run, id), &status, err);
	if (rc == 0)
		rc = commit_read(&service->store, run, id, &commit, err);
	if (rc == -ENOENT) {
		service_lock(service);
		service->checkpoints_removed++;
		rc = index_checkpoint_remove(service->index, run, id, err);
		service_unlock(service);
		return rc;
	}

	/* It is listed as damaged, so that it can be deleted, and is read again at each start. */
	if (store_is_unreadable(rc)) {
		log_write(LOG_ERR, "%s", err->message);
		rc = commit_init(&commit, run, id, err);
		commit.uid = service->self.uid;
		commit.step = -1;
		commit.unreadable = true;
		status.mark = 0;
	}

	if (rc == 0)
		rc = index_lost_run(service, &commit, err);
	if (rc == 0)
		rc = index_checkpoint_put(service->index, &commit, status.mark, err);
	commit_free(&commit);
	return rc;
}

static int count_references(struct service *service, struct indexed_manifest *manifest,
			    struct error *err)
{
	struct manifest *file = NULL;
	struct digest *digests = malloc(COUNT_BATCH * sizeof(*digests));
	int rc = digests ? manifest_open(&service->store, manifest->number, &file, err)
			 : error_memory(err);
	for (bool done = false; rc == 0 && !done;) {
		uint64_t left =
			manifest->cited ? file->chunk_count - manifest->counted : manifest->counted;
		size_t count = MIN(left, COUNT_BATCH);
		uint64_t first = manifest->counted - (manifest->cited ? 0 : count);

		struct chunk_place chunk;
		for (size_t i = 0; i < count; i++) {
			if ((rc = manifest_chunk_at(file, first + i, &chunk, err)) < 0)
				break;
			digests[i] = chunk.digest;
		}
		if (rc == 0)
			rc = index_manifest_count(service->index, manifest, file, digests, count,
						  err);
		done = count == left;
	}
	manifest_close(file);
	free(digests);
	return rc;
}

static int settle_cited(struct service *service, struct indexed_manifest *manifest,
			struct error *err)
{
	int rc = count_references(service, manifest, err);
	if (!store_is_unreadable(rc))
		return rc;
	return index_manifest_set_damaged(service->index, manifest->number, true, err);
}

static int settle_uncited(struct service *service, struct indexed_manifest *manifest,
			  struct error *err)
{
	int rc = manifest->counted ? count_references(service, manifest, err) : 0;
	if (store_is_unreadable(rc)) {
		/* The references that it held can now be found only by recounting every
		 * manifest. */
		struct error cause = *err;
		rc = index_rebuild(service->index, cause.message, err);
		return rc < 0 ? rc : ERROR_NOT_FOUND;
	}
	return rc < 0 ? rc : index_manifest_remove(service->index, manifest->number, err);
}

/* `removed` gets the numbers of the manifests that the index has let go of. */
static int settle_rows(struct service *service, struct buffer *removed, struct error *err)
{
	struct buffer list = { 0 };
	int rc = index_manifests_unsettled(service->index, &list, err);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&list, struct indexed_manifest); i++) {
		struct indexed_manifest *manifest =
			&BUFFER_ITEMS(&list, struct indexed_manifest)[i];
		if (manifest->cited)
			rc = settle_cited(service, manifest, err);
		else if (!service->store.halt_reason &&
			 (rc = settle_uncited(service, manifest, err)) == 0)
			buffer_put(removed, &manifest->number, sizeof(manifest->number));
	}
	buffer_free(&list);

	/* A rebuild in the meantime has settled them all. */
	if (rc == ERROR_NOT_FOUND)
		rc = 0;
	return rc == 0 && removed->failed ? error_memory(err) : rc;
}

int catalog_settle(struct service *service, struct error *err)
{
	struct buffer removed = { 0 };
	struct index_batch batch = { 0 };
	index_batch_begin(service->index, &batch);
	int rc = index_batch_end(service->index, &batch, settle_rows(service, &removed, err), err);

	/* Unlink only after the index's transaction, or a kill could leave rows that need files
	 * which are gone. */
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&removed, uint64_t); i++)
		rc = store_unlink(&service->store,
				  STORE_KEY(SECTION_MANIFESTS, BUFFER_ITEMS(&removed, uint64_t)[i]),
				  err);
	buffer_free(&removed);
	return rc;
}

/* Combines the results of changing a file and of updating the index, and reports the first failure.
 * If the index could not follow the files, GC may not trust it until it has been reconciled. */
static int conclude(struct service *service, int file_rc, int index_rc,
		    const struct error *index_err, struct error *err)
{
	service->compaction_wanted = true;
	if (index_rc < 0)
		service->stale = true;
	if (file_rc == 0 && index_rc < 0)
		*err = *index_err;
	return file_rc < 0 ? file_rc : index_rc;
}

/* A change whose folder would not sync stays out of the index, or clients would take it for
 * durable. The next start syncs that folder and then reads it. */
static bool is_in_doubt(const struct service *service, int file_rc)
{
	return file_rc < 0 && service->store.halt_reason;
}

int catalog_find_or_make_run(struct service *service, uid_t uid, const char *name, struct run *run,
			     struct error *err)
{
	int rc = index_run_find(service->index, uid, name, run, err);
	if (rc != ERROR_NOT_FOUND)
		return rc;
	*run = (struct run){ .number = store_next_number(&service->store), .uid = uid };
	snprintf(run->name, sizeof(run->name), "%s", name);
	return 0;
}

int catalog_write_run(struct service *service, const struct run *run, struct error *err)
{
	ASSERT(mutex_is_held(&service->changing));
	struct error later;
	int rc = run_file_write(&service->store, run, err);
	if (is_in_doubt(service, rc))
		return rc;
	return conclude(service, rc, catalog_reindex_run(service, run->number, &later), &later,
			err);
}

int catalog_delete_run(struct service *service, uint64_t run, struct error *err)
{
	ASSERT(mutex_is_held(&service->changing));
	struct error later;
	int rc = store_check_writable(&service->store, err);
	if (rc == 0)
		rc = store_unlink(&service->store, STORE_KEY(SECTION_RUNS, run), err);
	if (rc == 0)
		rc = store_sync(&service->store, SECTION_RUNS, err);
	if (is_in_doubt(service, rc))
		return rc;
	return conclude(service, rc, catalog_reindex_run(service, run, &later), &later, err);
}

static bool commit_cites(const struct commit *commit, uint64_t manifest)
{
	for (size_t i = 0; i < commit_part_count(commit); i++)
		if (commit_part_at(commit, i)->manifest == manifest)
			return true;
	return false;
}

int catalog_write_commit(struct service *service, const struct commit *commit,
			 struct draft *manifests, size_t manifest_count, struct error *err)
{
	ASSERT(mutex_is_held(&service->changing));
	struct store *store = &service->store;
	int rc = 0;
	for (size_t i = 0; rc == 0 && i < manifest_count; i++) {
		ASSERT(commit_cites(commit, manifests[i].number));
		rc = draft_publish(store, &manifests[i],
				   STORE_KEY(SECTION_MANIFESTS, manifests[i].number), err);
	}
	if (rc == 0 && manifest_count > 0)
		rc = store_sync(store, SECTION_MANIFESTS, err);
	if (rc == 0)
		rc = commit_write(store, commit, err);
	if (rc < 0)
		service->orphans_possible = true;
	if (is_in_doubt(service, rc))
		return rc;

	struct error later;
	int index_rc = catalog_reindex_commit(service, commit->run, commit->id, &later);
	if (index_rc == 0)
		index_rc = catalog_settle(service, &later);
	return conclude(service, rc, index_rc, &later, err);
}

static int reindex_commits(struct service *service, uint64_t run, const int64_t *ids, size_t count,
			   struct error *err)
{
	struct index_batch batch = { 0 };
	index_batch_begin(service->index, &batch);
	int rc = 0;
	for (size_t i = 0; rc == 0 && i < count; i++)
		rc = catalog_reindex_commit(service, run, ids[i], err);
	return index_batch_end(service->index, &batch, rc, err);
}

int catalog_delete(struct service *service, uint64_t run, const int64_t *ids, size_t count,
		   struct error *err)
{
	ASSERT(mutex_is_held(&service->changing));
	if (count == 0)
		return 0;
	int rc = store_check_writable(&service->store, err);
	if (rc < 0)
		return rc;
	for (size_t i = 0; rc == 0 && i < count; i++)
		rc = store_unlink(&service->store, commit_key(run, ids[i]), err);

	/* No chunk may be freed while a power cut could still bring its commit file back. */
	struct error later;
	int index_rc = store_sync(&service->store, SECTION_COMMITS, &later);
	if (index_rc == 0)
		index_rc = reindex_commits(service, run, ids, count, &later);
	if (index_rc == 0)
		index_rc = catalog_settle(service, &later);
	service_want_upkeep(service);
	return conclude(service, rc, index_rc, &later, err);
}

int catalog_open_part(struct service *service, const struct commit *commit,
		      const struct commit_part *part, struct manifest **manifest, struct error *err)
{
	int rc = manifest_open(&service->store, part->manifest, manifest, err);
	if (rc != ERROR_DAMAGED)
		return rc;
	struct commit now = { 0 };
	struct error ignored;
	int found = index_checkpoint_get(service->index, commit->run, commit->id, &now, &ignored);
	const struct commit_part *same = commit_find_part(&now, part->rank);
	if (found == ERROR_NOT_FOUND || (found == 0 && (!same || same->manifest != part->manifest)))
		rc = error_set(err, ERROR_NOT_FOUND, "it was removed while it was being read");
	commit_free(&now);
	return rc;
}
