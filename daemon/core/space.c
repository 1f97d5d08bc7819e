/* Reservations and headroom are counted, not allocated: another program can still fill the disk
 * under a save, which then fails and leaves the earlier checkpoints as they were.
 *
 * Headroom keeps one owner from stopping another's saves. It is granted only out of space that is
 * free and nobody else's, and what an owner frees goes back to that owner's headroom first. So an
 * owner who frees as much as they write never runs out of it. */
#include "daemon/core/space.h"

#include "daemon/core/holds.h"
#include "daemon/save/save.h"
#include "daemon/store/reserve.h"
#include "proto/deadline.h"
#include "proto/quantity.h"

#include <stdio.h>
#include <sys/param.h>

/* With less than this free, the disk may fill at any time. */
#define TIGHT_FREE_BYTES (8 * GIB)

#define DEFAULT_MIN_FREE_BYTES_MAX 10000000000

/* A run's folder, its file and its rows in the index. */
#define EMPTY_RUN_BYTES (16 * KIB)

static uint64_t less(uint64_t bytes, uint64_t taken_bytes)
{
	return bytes - MIN(bytes, taken_bytes);
}

static uint64_t unwritten_bytes(const struct save *save)
{
	return less(save->reserved_bytes, save->settled_bytes);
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
	return less(disk.free_bytes, promised);
}

uint64_t space_min_free_bytes(const struct config *config, const struct fs_space *disk)
{
	return config->min_free_bytes == MIN_FREE_DEFAULT
		       ? MIN(disk->total_bytes / 20, DEFAULT_MIN_FREE_BYTES_MAX)
		       : config->min_free_bytes;
}

/* What the open saves of one owner, or of UID_ANY, may yet add to the index's count. */
static uint64_t open_bytes(struct service *service, uid_t uid)
{
	uint64_t bytes = 0;
	const struct save *save;
	LIST_FOREACH(save, &service->saves, link)
		if (uid == UID_ANY || save->commit.uid == uid)
			bytes += unwritten_bytes(save) + save->unindexed_bytes;
	return bytes;
}

struct budget {
	const char *what, *advice;
	uint64_t free_bytes; /* beside open saves */
	uint64_t kept_bytes; /* of those, for other owners */
};

/* The budgets that all owners share, as one owner finds them. */
struct room {
	struct budget disk, store;
	uint64_t own_bytes; /* of headroom, beside the owner's open saves */
};

/* Other owners' headroom has a margin, since the index, the reserve and the system's own files grow
 * without asking. */
static uint64_t with_margin(uint64_t others_bytes, uint64_t size_bytes)
{
	return others_bytes ? others_bytes + MIN(size_bytes / 32, 4 * GIB) + 2 * MIB : 0;
}

static int measure(struct service *service, uid_t uid, bool is_restore, struct room *room,
		   struct error *err)
{
	const struct config *config = service->config;
	struct fs_space disk;
	int rc = fs_space(service->store.fd, &disk);
	if (rc < 0)
		return error_errno(err, rc, "measure the store's disk");
	uint64_t floor = space_min_free_bytes(config, &disk), stored = 0, others = 0;
	*room = (struct room){
		.disk = { "the store's disk", floor ? ", or lower min_free" : "",
			  less(disk.free_bytes, floor) },
		.store = { "the store", ", or raise max_size", UINT64_MAX },
	};
	const struct save *save;
	LIST_FOREACH(save, &service->saves, link)
		room->disk.free_bytes = less(room->disk.free_bytes, unwritten_bytes(save));
	if (config->max_size_bytes &&
	    (rc = index_stored_bytes(service->index, UID_ANY, &stored, err)) == 0)
		room->store.free_bytes =
			less(config->max_size_bytes, stored + open_bytes(service, UID_ANY) +
							     index_disk_bytes(service->index));

	struct buffer list = { 0 };
	if (rc == 0)
		rc = index_headrooms(service->index, &list, err);
	for (size_t i = 0; i < BUFFER_COUNT(&list, struct headroom); i++) {
		const struct headroom *each = &BUFFER_ITEMS(&list, struct headroom)[i];
		if (is_restore && each->uid != uid && !claims_include_owner(service, each->uid))
			continue;
		*(each->uid == uid ? &room->own_bytes : &others) +=
			less((uint64_t)each->held_bytes, open_bytes(service, each->uid));
	}
	buffer_free(&list);
	room->disk.kept_bytes = with_margin(others, disk.total_bytes);
	room->store.kept_bytes = with_margin(others, config->max_size_bytes);
	return rc;
}

/* An owner's own headroom is theirs even where there is too little left for everyone's. */
static uint64_t available_bytes(struct budget budget, uint64_t own_bytes)
{
	return MAX(less(budget.free_bytes, budget.kept_bytes), MIN(budget.free_bytes, own_bytes));
}

static int check_budget(struct budget budget, uint64_t own_bytes, uint64_t need_bytes,
			struct error *err)
{
	uint64_t free_bytes = available_bytes(budget, own_bytes);
	if (need_bytes <= free_bytes)
		return 0;
	char kept[80] = "";
	if (free_bytes < budget.free_bytes)
		snprintf(kept, sizeof(kept), ", beside %s that is kept for other users' next saves",
			 size_text(budget.free_bytes - free_bytes).text);
	return error_set(err, ERROR_FULL,
			 "%s is full: the checkpoint needs %s (%llu bytes) and %s (%llu bytes) is "
			 "free%s. Make room with `ckpt prune` or `ckpt rm`%s, and save again",
			 budget.what, size_text(need_bytes).text, (unsigned long long)need_bytes,
			 size_text(free_bytes).text, (unsigned long long)free_bytes, kept,
			 budget.advice);
}

static int check(struct service *service, uid_t uid, uint64_t need_bytes, bool is_restore,
		 struct error *err)
{
	uint64_t quota_bytes = service->config->user_quota_bytes, stored;
	struct room room;
	int rc = measure(service, uid, is_restore, &room, err);
	if (rc < 0 || (rc = check_budget(room.disk, room.own_bytes, need_bytes, err)) < 0 ||
	    (rc = check_budget(room.store, room.own_bytes, need_bytes, err)) < 0 || !quota_bytes ||
	    (rc = index_stored_bytes(service->index, uid, &stored, err)) < 0)
		return rc;
	struct budget quota = { "your quota", ", or ask for a larger user_quota",
				less(quota_bytes, stored + open_bytes(service, uid)), 0 };
	return check_budget(quota, 0, need_bytes, err);
}

int space_check(struct service *service, uid_t uid, uint64_t need_bytes, struct error *err)
{
	return check(service, uid, need_bytes, false, err);
}

int space_check_caller(struct service *service, const struct caller *caller, uint64_t need_bytes,
		       struct error *err)
{
	return check(service, caller->uid, need_bytes, caller->is_restoring, err);
}

int space_check_run(struct service *service, const struct caller *caller, uid_t uid,
		    const char *name, struct error *err)
{
	struct run run = { 0 };
	int rc = index_run_find(service->index, uid, name, &run, err);
	run_free(&run);
	if (rc != ERROR_NOT_FOUND)
		return rc;
	struct room room;
	service_lock(service);
	rc = measure(service, uid, caller->is_restoring, &room, err);
	service_unlock(service);

	/* Only checkpoints are taken from the owner's own headroom, so that is no limit here. */
	if (rc == 0 && room.disk.kept_bytes && available_bytes(room.disk, 0) < EMPTY_RUN_BYTES)
		return error_set(
			err, ERROR_FULL,
			"the store's disk has no room for the new run \"%s\": what is free "
			"is kept for other users' next saves. Make room with `ckpt prune` "
			"or `ckpt rm`",
			name);
	return rc;
}

void space_grant_headroom(struct service *service)
{
	struct buffer owners = { 0 };
	struct error ignored;
	service_lock(service);
	int rc = index_owners(service->index, UID_ANY, clock_wall_s(), &owners, &ignored);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&owners, struct indexed_owner); i++) {
		const struct indexed_owner *owner = &BUFFER_ITEMS(&owners, struct indexed_owner)[i];
		struct headroom had = owner->headroom;
		int64_t wanted = owner->next_saves_bytes, held = MIN(had.held_bytes, wanted);
		struct room room;
		if (held < wanted &&
		    (rc = measure(service, had.uid, false, &room, &ignored)) == 0) {
			uint64_t unclaimed =
				MIN(available_bytes(room.disk, 0), available_bytes(room.store, 0));
			held = MAX(held, (int64_t)MIN((uint64_t)wanted, unclaimed));
		}
		if (rc == 0 && (held != had.held_bytes || wanted != had.wanted_bytes))
			rc = index_headroom_set(service->index,
						(struct headroom){ had.uid, held, wanted },
						&ignored);
	}
	service_unlock(service);
	buffer_free(&owners);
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
