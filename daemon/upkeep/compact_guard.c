/* Keeps compaction away from the chunks of each run's newest checkpoints, which must stay whole so
 * that a resume is fast. A chunk with one reference belongs only to the old checkpoint that is
 * being compacted. The newest manifests are therefore read only when a chunk has more. */
#include "daemon/core/usage.h"
#include "daemon/save/save.h"
#include "daemon/upkeep/compact_work.h"

int guard_each_chunk(struct service *service, uint64_t run, struct buffer *ids,
		     int (*visit)(const struct chunk_place *, void *, struct error *),
		     void *context, struct error *err)
{
	int rc = index_newest_ids(service->index, run, HISTORY_INDEPENDENT, ids, err);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(ids, int64_t); i++)
		rc = checkpoint_each_chunk(service, run, BUFFER_ITEMS(ids, int64_t)[i], visit,
					   context, NULL, err);
	return rc;
}

static int add_chunk(const struct chunk_place *chunk, void *guarded, struct error *err)
{
	bool added;
	return digest_map_add(guarded, &chunk->digest, &added) ? 0 : error_memory(err);
}

static int load(struct compaction *self, struct error *err)
{
	struct buffer runs = { 0 }, ids = { 0 };
	int rc = index_run_numbers(self->service->index, self->uid, NULL, 0, &runs, err);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&runs, uint64_t); i++) {
		uint64_t run = BUFFER_ITEMS(&runs, uint64_t)[i];
		if ((rc = compaction_check_wanted(self, err)) == 0 &&
		    !buffer_has_u64(self->relaxed, run))
			rc = guard_each_chunk(self->service, run, &ids, add_chunk, &self->guarded,
					      err);
	}
	buffer_free(&runs);
	buffer_free(&ids);
	self->has_guarded = rc == 0;
	return rc;
}

/* A number that changes whenever a save or a deletion may have changed which checkpoints are the
 * newest. Needs the service's lock. */
static uint64_t epoch_of(const struct service *service)
{
	return service->saves_done + service->saves_failed + service->checkpoints_removed;
}

void guard_renew(struct compaction *self, uid_t uid)
{
	struct service *service = self->service;
	service_lock(service);
	uint64_t epoch = epoch_of(service);
	service_unlock(service);
	if (epoch != self->epoch || uid != self->uid) {
		digest_map_free(&self->guarded);
		self->has_guarded = false;
	}
	self->epoch = epoch;
	self->uid = uid;
}

int guard_keeps_whole(struct compaction *self, const struct indexed_chunk *chunk, struct error *err)
{
	if (chunk->references <= 1)
		return chunk->references == 0;
	int rc = self->has_guarded ? 0 : load(self, err);
	return rc < 0 ? rc : digest_map_find(&self->guarded, &chunk->digest) != NULL;
}

int guard_is_still_old(struct compaction *self, uint64_t run, int64_t id,
		       const struct indexed_chunk *chunk, struct error *err)
{
	struct service *service = self->service;
	bool is_current = epoch_of(service) == self->epoch;
	if (saves_pin_chunk(self->uid, &chunk->digest, service) ||
	    (!is_current && chunk->references != 1))
		return 0;

	/* The checkpoint was chosen before guard_renew read the epoch, so check again that it
	 * exists and is not among the newest. */
	struct buffer ids = { 0 };
	int rc = index_checkpoint_ids(service->index, run, id - 1, 1, &ids, err);
	bool is_old = ids.size > 0 && BUFFER_ITEMS(&ids, int64_t)[0] == id;
	if (rc == 0 && is_old && !self->relaxed) {
		rc = index_newest_ids(service->index, run, HISTORY_INDEPENDENT, &ids, err);
		is_old = !buffer_has_u64(&ids, (uint64_t)id);
	}
	buffer_free(&ids);
	return rc < 0 ? rc : is_old;
}
