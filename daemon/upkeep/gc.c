/* Decides which chunks, packs and manifests are dead, and removes them. Nothing is removed unless
 * the index proves it dead, so an unreadable file stops GC and loses no data. */
#include "daemon/upkeep/gc.h"

#include "daemon/core/catalog.h"
#include "daemon/core/space.h"
#include "daemon/io_priority.h"
#include "daemon/log.h"
#include "daemon/save/save.h"
#include "daemon/store/damage_file.h"
#include "daemon/store/reserve.h"
#include "daemon/upkeep/recovery.h"

#include <inttypes.h>
#include <sys/param.h>

/* Fails, naming the checkpoint in the way, while no chunk can be proved dead. */
static int check_possible(struct service *service, const struct caller *caller, struct error *err)
{
	uint64_t number = 0;
	int64_t id = 0;
	int rc = store_check_writable(&service->store, err);
	if (rc == 0)
		rc = index_find_uncounted(service->index, &number, &id, err);
	if (rc < 0)
		return rc == ERROR_NOT_FOUND ? 0 : rc;

	struct run run = { 0 };
	rc = index_run_get(service->index, number, &run, err);
	if (rc == 0 && !caller->is_operator && caller->uid != run.uid)
		rc = error_set(
			err, ERROR_DAMAGED,
			"no space is freed while another user's checkpoint cannot be read; tell "
			"an operator");
	else if (rc == 0)
		rc = error_set(
			err, ERROR_DAMAGED,
			"no space is freed while %s@id:%" PRId64 " (of %s) cannot be read, since "
			"it may use any chunk; mend its files and restart ckptd, or remove it "
			"with `ckpt rm --force`",
			run.name, id, user_name(run.uid).text);
	run_free(&run);
	return rc;
}

/* Lists the owners whose chunks must all be kept, because an unreadable record of theirs may be a
 * delta on any of them. */
static int list_spared(struct service *service, const struct caller *caller, struct buffer *owners,
		       struct error *warning, struct error *err)
{
	int rc = index_owners_with_unknown_bases(service->index, service->pack_unread, owners, err);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(owners, uint64_t); i++)
		if (caller->is_operator || caller->uid == BUFFER_ITEMS(owners, uint64_t)[i])
			error_format(
				warning, ERROR_DAMAGED,
				"deleted data is kept, since checkpoints in a pack that cannot be "
				"read may be built on it; mend the pack and restart ckptd, or "
				"remove the checkpoints that `ckpt verify` names");
	return rc;
}

int gc_check_unhindered(struct service *service, const struct caller *caller, struct error *err)
{
	struct buffer owners = { 0 };
	struct error warning = { 0 };
	int rc = check_possible(service, caller, err);
	if (rc == 0 && (rc = list_spared(service, caller, &owners, &warning, err)) == 0 &&
	    (rc = warning.code) < 0)
		*err = warning;
	buffer_free(&owners);
	return rc;
}

static int remove_orphan_manifests(struct service *service, const struct caller *caller,
				   struct error *err)
{
	/* Otherwise a manifest that is published but not yet cited would pass for an orphan. */
	ASSERT(mutex_is_held(&service->changing));
	struct buffer listed = { 0 }, indexed = { 0 };
	int rc = store_list(&service->store, SECTION_MANIFESTS, &listed, err);
	service_lock(service);
	if (rc == 0 && (rc = index_files(service->index, SECTION_MANIFESTS, &indexed, err)) == 0)
		rc = check_possible(service, caller, err);
	service_unlock(service);

	const struct indexed_file *files = BUFFER_ITEMS(&indexed, struct indexed_file);
	size_t file_count = BUFFER_COUNT(&indexed, struct indexed_file);
	for (size_t i = 0, f = 0; rc == 0 && i < BUFFER_COUNT(&listed, struct store_key); i++) {
		struct store_key key = BUFFER_ITEMS(&listed, struct store_key)[i];
		while (f < file_count && files[f].key.number < key.number)
			f++;
		if (f == file_count || files[f].key.number != key.number)
			rc = store_unlink(&service->store, key, err);
	}
	buffer_free(&listed);
	buffer_free(&indexed);
	return rc;
}

/* Brings the index up to date after a failure or a crash, and removes the manifests that no commit
 * cites. Needs service->changing. */
static int catch_up(struct service *service, const struct caller *caller, struct error *err)
{
	if (atomic_exchange(&service->stale, false)) {
		service_lock(service);
		int rc = recovery_reconcile(service, err);
		service_unlock(service);
		if (rc < 0) {
			service->stale = true;
			return rc;
		}
	}
	if (!atomic_exchange(&service->orphans_possible, false))
		return 0;
	int rc = remove_orphan_manifests(service, caller, err);
	if (rc < 0)
		service->orphans_possible = true;
	return rc;
}

struct sparing {
	struct service *service;
	struct buffer owners;
};

static bool is_spared(uid_t uid, const struct digest *digest, void *context)
{
	struct sparing *sparing = context;
	return buffer_has_u64(&sparing->owners, uid) ||
	       saves_pin_chunk(uid, digest, sparing->service);
}

/* Drops unreferenced chunks from the index, a batch at a time. Each batch holds service->changing,
 * so that no commit's references are half counted. */
static int sweep_chunks(struct service *service, const struct caller *caller,
			struct gc_result *result, struct error *err)
{
	ASSERT(mutex_is_held(&service->collecting));
	struct sparing sparing = { .service = service };
	struct sweep sweep = { .is_pinned = is_spared, .context = &sparing };
	int rc = 0;
	while (rc == 0 && !sweep.done && (rc = caller_check_present(caller, err)) == 0) {
		io_priority_raise();
		pthread_mutex_lock(&service->changing);
		if ((rc = store_check_writable(&service->store, err)) == 0 &&
		    (rc = catch_up(service, caller, err)) == 0) {
			service_lock(service);
			sweep.generation = index_generation(service->index);
			if ((rc = list_spared(service, caller, &sparing.owners, &result->warning,
					      err)) == 0 &&
			    (rc = check_possible(service, caller, err)) == 0)
				rc = index_sweep(service->index, &sweep, err);
			service_unlock(service);
		}
		pthread_mutex_unlock(&service->changing);
		io_priority_restore();
	}
	buffer_free(&sparing.owners);
	return rc;
}

/* Removes a pack from the index and the disk. ERROR_BUSY if a chunk is still read from it. */
static int remove_pack(struct service *service, const struct indexed_pack *pack,
		       struct gc_result *result, struct error *err)
{
	/* The lock keeps a rebuild from adopting the file between the two steps. The slow part of
	 * an unlink comes at the last close, which the descriptor puts off until after the lock. */
	struct store_key key = STORE_KEY(SECTION_PACKS, pack->number);
	int fd = store_open_file(&service->store, key, err);
	service_lock(service);
	int rc = store_check_writable(&service->store, err);
	if (rc == 0 && (rc = index_pack_remove(service->index, pack->number, err)) == 0 &&
	    (rc = store_unlink(&service->store, key, err)) < 0)
		service->stale = true;
	service_unlock(service);
	fs_close(fd);
	if (rc == 0)
		result->freed_bytes += pack->file_bytes;
	return rc;
}

static int rewrite(struct service *service, struct worker *worker, const struct indexed_pack *pack,
		   struct gc_result *result, struct error *err)
{
	/* Use no space that open saves were promised, or a save might be the one to fail. */
	if (space_spare_bytes(service) < pack->live_bytes)
		reserve_resize(&service->store, 0);
	if (space_spare_bytes(service) < pack->live_bytes)
		return error_set(err, ERROR_FULL, "the free space is promised to open saves");

	uint64_t written_bytes = 0;
	int rc = worker->codec ? 0 : worker_open(worker, &service->store, err);
	if (rc == 0)
		rc = gc_rewrite_pack(service, worker, pack->number, &written_bytes, err);
	if (rc == ERROR_FULL && reserve_bytes(&service->store) > 0) {
		/* Blocks that were just freed may be held until the filesystem's next commit. */
		reserve_resize(&service->store, 0);
		if ((rc = store_sync(&service->store, SECTION_PACKS, err)) == 0)
			rc = gc_rewrite_pack(service, worker, pack->number, &written_bytes, err);
	}
	pack_reader_rest(&worker->packs);
	if (rc == 0 && (rc = remove_pack(service, pack, result, err)) == 0) {
		result->freed_bytes -= MIN(written_bytes, pack->file_bytes);
		result->packs_rewritten++;
	}
	return rc;
}

/* Removes or rewrites the pack numbered `only`, or with 0 every pack, if enough of it is dead. */
static int reclaim_packs(struct service *service, const struct caller *caller,
			 enum gc_effort effort, uint64_t only, struct gc_result *result,
			 struct error *err)
{
	ASSERT(mutex_is_held(&service->collecting));
	struct buffer packs = { 0 };
	struct worker worker = { 0 };
	uint64_t gone_before = result->packs_removed + result->packs_rewritten;
	int rc = index_packs_with_dead_bytes(service->index, &packs, err);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&packs, struct indexed_pack); i++) {
		const struct indexed_pack *pack = &BUFFER_ITEMS(&packs, struct indexed_pack)[i];
		if (only && pack->number != only)
			continue;
		if (pack->live_bytes == 0) {
			rc = remove_pack(service, pack, result, err);
			result->packs_removed += rc == 0;
		} else if (pack->dead_bytes * (effort == GC_THOROUGH ? 512 : 3) >=
				   pack->file_bytes &&
			   (rc = caller_check_present(caller, err)) == 0) {
			rc = rewrite(service, &worker, pack, result, err);
		}

		/* A damaged pack stays as it is until its chunks are healed or dropped. */
		if (rc == ERROR_FULL && !result->warning.code)
			error_format(
				&result->warning, rc,
				"some packs are partly dead, and the disk has no room to rewrite "
				"them; delete another checkpoint and collect again");
		if (rc == -EIO || rc == -EUCLEAN)
			result->warning = *err;
		if (rc == ERROR_FULL || rc == ERROR_BUSY || rc == -ENOENT ||
		    (store_is_unreadable(rc) && !service->store.halt_reason))
			rc = 0;
	}
	worker_close(&worker);
	buffer_free(&packs);

	/* Sync the unlinks even after a failure, because the start after a clean stop does not look
	 * for packs that a power cut has brought back. */
	if (result->packs_removed + result->packs_rewritten > gone_before &&
	    !service->store.halt_reason && store_sync(&service->store, SECTION_PACKS, err) < 0)
		return error_code(err);
	return rc;
}

static int tend_index(struct service *service, enum gc_effort effort, struct error *err)
{
	struct fs_space disk;
	uint64_t stored;
	if (!index_is_in_memory(service->index))
		return effort == GC_THOROUGH || service->saves_open == 0
			       ? index_shrink(service->index, err)
			       : 0;
	int rc = index_stored_bytes(service->index, UID_ANY, &stored, err);
	if (rc == 0 && effort == GC_THOROUGH && fs_space(service->store.fd, &disk) == 0 &&
	    disk.free_bytes > 16 * MIB + stored / 1000)
		rc = index_rebuild(service->index, "the disk has room for it again", err);
	return rc;
}

int gc_reclaim_pack(struct service *service, const struct caller *caller, uint64_t number,
		    struct gc_result *result, struct error *err)
{
	io_priority_lock(&service->collecting);
	int rc = reclaim_packs(service, caller, GC_THOROUGH, number, result, err);
	pthread_mutex_unlock(&service->collecting);
	return rc;
}

int gc_run(struct service *service, const struct caller *caller, enum gc_effort effort,
	   struct gc_result *result, struct error *err)
{
	io_priority_lock(&service->collecting);
	int rc = sweep_chunks(service, caller, result, err);
	if (rc == 0)
		rc = reclaim_packs(service, caller, effort, 0, result, err);
	if (rc == 0)
		rc = damage_files_remove_orphans(&service->store, err);
	if (rc == 0)
		rc = store_remove_strays(&service->store, err);
	if (rc == 0)
		rc = tend_index(service, effort, err);
	if (!service->store.halt_reason) {
		space_restore_reserve(service);
		space_grant_headroom(service);
	}
	pthread_mutex_unlock(&service->collecting);
	return rc;
}
