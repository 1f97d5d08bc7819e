/* Reservations are counted, not allocated: another program can still fill the disk under a save,
 * which then fails and leaves the earlier checkpoints as they were. */
#include "daemon/core/space.h"

#include "daemon/save/save.h"
#include "daemon/store/reserve.h"
#include "proto/quantity.h"

#include <sys/param.h>

/* With less than this free, the disk may fill at any time. */
#define TIGHT_FREE_BYTES (8 * GIB)

static int check_budget(const char *what, const char *advice, uint64_t limit_bytes,
			uint64_t used_bytes, uint64_t need_bytes, struct error *err)
{
	uint64_t free_bytes = limit_bytes > used_bytes ? limit_bytes - used_bytes : 0;
	if (need_bytes <= free_bytes)
		return 0;
	return error_set(err, ERROR_FULL,
			 "%s is full: the checkpoint needs %s (%llu bytes) and %s (%llu bytes) is "
			 "free. Make room with `ckpt prune` or `ckpt rm`%s, and save again",
			 what, size_text(need_bytes).text, (unsigned long long)need_bytes,
			 size_text(free_bytes).text, (unsigned long long)free_bytes, advice);
}

static uint64_t unwritten_bytes(const struct save *save)
{
	uint64_t settled = save->settled_bytes;
	return save->reserved_bytes - MIN(save->reserved_bytes, settled);
}

uint64_t space_spare_bytes(struct service *service)
{
	struct fs_space disk = { 0 };
	uint64_t promised = 0;
	const struct save *save;
	service_lock(service);
	LIST_FOREACH(save, &service->saves, link)
		promised += unwritten_bytes(save);
	service_unlock(service);
	if (promised == 0)
		return UINT64_MAX;
	fs_space(service->store.fd, &disk);
	return disk.free_bytes - MIN(disk.free_bytes, promised);
}

int space_check(struct service *service, uid_t uid, uint64_t need_bytes, struct error *err)
{
	const struct config *config = service->config;
	uint64_t unwritten = 0, of_store = 0, of_user = 0, stored;
	const struct save *save;
	LIST_FOREACH(save, &service->saves, link) {
		uint64_t left = unwritten_bytes(save);
		unwritten += left;
		of_store += left + save->unindexed_bytes;
		of_user += save->commit.uid == uid ? left + save->unindexed_bytes : 0;
	}

	struct fs_space disk;
	int rc = fs_space(service->store.fd, &disk);
	if (rc < 0)
		return error_errno(err, rc, "measure the store's disk");
	rc = check_budget("the store's disk", config->min_free_bytes ? ", or lower min_free" : "",
			  disk.free_bytes, config->min_free_bytes + unwritten, need_bytes, err);

	if (rc == 0 && config->max_size_bytes &&
	    (rc = index_stored_bytes(service->index, UID_ANY, &stored, err)) == 0)
		rc = check_budget("the store", ", or raise max_size", config->max_size_bytes,
				  stored + of_store + index_disk_bytes(service->index), need_bytes,
				  err);

	if (rc == 0 && config->user_quota_bytes &&
	    (rc = index_stored_bytes(service->index, uid, &stored, err)) == 0)
		rc = check_budget("your quota", ", or ask for a larger user_quota",
				  config->user_quota_bytes, stored + of_user, need_bytes, err);
	return rc;
}

uint64_t space_pack_bytes(struct service *service)
{
	struct fs_space disk = { .total_bytes = INT64_MAX };
	fs_space(service->store.fd, &disk);
	return MAX(MIB, MIN(PACK_BYTES_MAX, disk.total_bytes / 32));
}

void space_restore_reserve(struct service *service)
{
	struct fs_space disk;
	struct error err;
	uint64_t stored;
	if (fs_space(service->store.fd, &disk) < 0 ||
	    index_stored_bytes(service->index, UID_ANY, &stored, &err) < 0)
		return;

	/* The reserve is one pack's size, or less if there is less to rewrite. A small store on a
	 * roomy disk holds back only a fraction of its own size. */
	uint64_t pack_bytes = space_pack_bytes(service) + 2 * MIB;
	uint64_t size = MIN(pack_bytes, disk.free_bytes < TIGHT_FREE_BYTES ? stored : stored / 256);

	/* Under the lock, so that no save is promised the same bytes meanwhile. Half of what is
	 * spare is left for the index and the commit files. */
	service_lock(service);
	uint64_t held = reserve_bytes(&service->store);
	if (size > held)
		size = held + MIN(size - held, space_spare_bytes(service) / 2);
	reserve_resize(&service->store, size - size % (64 * KIB));
	service_unlock(service);
}
