/* The request's thread looks chunks up in the index, and workers decode them in batches. The
 * workers take no lock, so they can run at idle priority. */
#include "daemon/upkeep/verify.h"

#include "daemon/core/catalog.h"
#include "daemon/core/chunk.h"
#include "daemon/core/digest_map.h"
#include "daemon/core/health.h"
#include "daemon/core/holds.h"
#include "daemon/log.h"
#include "daemon/read/restore.h"
#include "proto/frame.h"

#include <stdlib.h>

#define BATCH_CHUNKS 256

/* Beyond this many, chunks that were seen long ago are simply checked again. */
#define SEEN_CHUNKS_MAX 900000

struct check {
	struct chunk_place place;
	struct chain chain;
	int rc;
};

struct verification {
	struct service *service;
	const struct caller *caller;
	struct pool *pool;
	struct worker worker; /* for a second look at what failed */
	struct digest_map seen;
	uid_t uid; /* whose chunks those are */
	size_t count;
	struct check checks[BATCH_CHUNKS];

	const struct run *run;
	const struct commit *commit;
	uint32_t rank;
	struct layout layout;
	uint32_t last_blob; /* the last one reported, so that each is named once */

	json_t *damaged;
	json_int_t checkpoints, chunks, bytes;
};

static int report(struct verification *self, struct blob_name name, const char *message,
		  struct error *err)
{
	json_t *entry = json_pack(
		"{s:s,s:o,s:I,s:I,s:i,s:o,s:o?,s:o}", "run", self->run->name, "owner",
		json_text(user_name(self->run->uid).text), "id", (json_int_t)self->commit->id,
		"step", (json_int_t)self->commit->step, "rank", (int)self->rank, "key",
		json_text(name.key[0] ? name.key : name.file), "file",
		name.file[0] ? json_text(name.file) : NULL, "message", json_text(message));
	return json_array_append_new(self->damaged, entry) < 0 ? error_memory(err) : 0;
}

static void run_check(void *context, size_t index, struct worker *worker)
{
	struct check *check = &((struct verification *)context)->checks[index];
	struct error ignored;
	if (check->rc == 0)
		check->rc = chunk_decode(worker, &check->chain, true, worker->plain,
					 check->place.end - check->place.start, &ignored);
}

static int conclude_check(struct verification *self, struct check *check, struct error *err)
{
	for (size_t i = 0; check->rc == 0 && i < check->chain.count; i++)
		if (check->chain.links[i].damaged)
			chunk_mark(self->service, self->uid, &check->chain.links[i], false);

	/* A worker also fails if GC has moved the record, so read it again before blaming it. */
	struct error cause;
	const struct chunk_place *place = &check->place;
	if (check->rc < 0)
		check->rc = chunk_read(self->service, &self->worker, self->uid, &place->digest,
				       true, self->worker.plain, place->end - place->start, &cause);
	pack_reader_rest(&self->worker.packs);

	bool added;
	if (check->rc == 0)
		return digest_map_add(&self->seen, &place->digest, &added) ? 0 : error_memory(err);
	if (check->rc != ERROR_DAMAGED) {
		*err = cause;
		return check->rc;
	}
	uint32_t blob = layout_blob_at(&self->layout, place->start);
	if (blob == self->last_blob)
		return 0;
	self->last_blob = blob;
	return report(self, blob_name(&self->layout, blob), cause.message, err);
}

static int run_batch(struct verification *self, struct error *err)
{
	size_t count = self->count;
	self->count = 0;
	pool_for(self->pool, count, run_check, self);
	int rc = caller_check_present(self->caller, err);
	for (size_t i = 0; rc == 0 && i < count; i++)
		rc = conclude_check(self, &self->checks[i], err);
	return rc;
}

static int add_check(const struct chunk_place *place, void *context, struct error *err)
{
	struct verification *self = context;
	if (digest_map_find(&self->seen, &place->digest))
		return 0;
	struct check *check = &self->checks[self->count++];
	check->place = *place;
	check->rc = chunk_locate(self->service, self->uid, &place->digest, &check->chain, err);
	self->chunks++;
	self->bytes += (json_int_t)(place->end - place->start);
	return self->count == BATCH_CHUNKS ? run_batch(self, err) : 0;
}

static int verify_part(struct verification *self, const struct commit_part *part, struct error *err)
{
	if (self->uid != self->run->uid || self->seen.count > SEEN_CHUNKS_MAX)
		digest_map_free(&self->seen);
	self->uid = self->run->uid;
	self->rank = part->rank;
	self->last_blob = UINT32_MAX;
	self->count = 0;

	struct manifest *manifest = NULL;
	int rc;
	if ((rc = catalog_open_part(self->service, self->commit, part, &manifest, err)) == 0 &&
	    (rc = manifest_read_layout(manifest, false, &self->layout, NULL, err)) == 0 &&
	    (rc = manifest_each_chunk(manifest, add_check, self, err)) == 0)
		rc = run_batch(self, err);
	layout_free(&self->layout);
	manifest_close(manifest);
	if (!store_is_unreadable(rc))
		return rc;

	struct error cause = *err;
	rc = index_manifest_set_damaged(self->service->index, part->manifest, true, err);
	return rc < 0 ? rc : report(self, (struct blob_name){ "", "" }, cause.message, err);
}

/* Nothing else reads a commit file that the index has, so rot in it would show only at the next
 * rebuild, when it is too late to write it again. Needs service->changing. */
static void mend_commit_file(struct service *service, struct commit *commit)
{
	struct commit read = { 0 };
	struct error err;
	int rc = commit_read(&service->store, commit->run, commit->id, &read, &err);
	commit_free(&read);
	if (!store_is_unreadable(rc))
		return;
	log_write(LOG_ERR, "%s; writing it again from the index", err.message);
	if (catalog_write_commit(service, commit, NULL, 0, &err) < 0)
		commit->unreadable = true;
}

static int verify_checkpoint(struct verification *self, int64_t id, struct error *err)
{
	struct service *service = self->service;
	struct commit commit = { 0 };
	struct pin pin = { 0 };
	pthread_mutex_lock(&service->changing);
	service_lock(service);
	int rc = index_checkpoint_get(service->index, self->run->number, id, &commit, err);
	pin_take(service, &pin, self->caller, self->run->number, id);
	service_unlock(service);
	if (rc == 0 && !commit.unreadable)
		mend_commit_file(service, &commit);
	pthread_mutex_unlock(&service->changing);

	self->commit = &commit;
	self->checkpoints += rc == 0;
	self->rank = 0;
	if (rc == 0 && commit.unreadable)
		rc = report(self, (struct blob_name){ "", "" }, "its commit file cannot be read",
			    err);
	for (size_t i = 0; rc == 0 && i < commit_part_count(&commit); i++)
		rc = verify_part(self, commit_part_at(&commit, i), err);
	self->commit = NULL;

	service_lock(service);
	pin_release(&pin);
	service_unlock(service);
	commit_free(&commit);
	return rc == ERROR_NOT_FOUND ? 0 : rc; /* it was removed meanwhile */
}

static int verify_run(struct verification *self, uint64_t number, int64_t only_id,
		      struct error *err)
{
	struct run run = { 0 };
	struct buffer ids = { 0 };
	int rc = index_run_get(self->service->index, number, &run, err);
	if (rc == 0)
		rc = index_checkpoint_ids(self->service->index, number, only_id - 1,
					  only_id ? 1 : INT32_MAX, &ids, err);
	self->run = &run;
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&ids, int64_t); i++)
		rc = verify_checkpoint(self, BUFFER_ITEMS(&ids, int64_t)[i], err);
	self->run = NULL;
	buffer_free(&ids);
	run_free(&run);
	return rc == ERROR_NOT_FOUND ? 0 : rc;
}

int verify_runs(struct service *service, const struct caller *caller, struct verify_request request,
		json_t **reply, struct error *err)
{
	struct verification *self = calloc(1, sizeof(*self));
	if (!self)
		return error_memory(err);
	self->service = service;
	self->caller = caller;
	self->pool = request.background ? service->idle_pool : service->pool;
	self->damaged = json_array();

	int rc = worker_open(&self->worker, &service->store, err);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(request.runs, uint64_t); i++)
		rc = verify_run(self, BUFFER_ITEMS(request.runs, uint64_t)[i], request.id, err);
	if (rc == 0)
		rc = health_review(service, caller_scope(caller), HEALTH_ALL, err);
	if (rc == 0)
		*reply = json_pack("{s:I,s:I,s:I,s:O}", "checkpoints", self->checkpoints, "chunks",
				   self->chunks, "bytes", self->bytes, "damaged", self->damaged);
	json_decref(self->damaged);
	digest_map_free(&self->seen);
	worker_close(&self->worker);
	free(self);
	return rc;
}
