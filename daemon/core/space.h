/* Budgets of disk space: the store's size, the free-space floor, users' quotas and headroom, and
 * the reserve. */
#pragma once

#include "daemon/core/service.h"

/* ERROR_FULL, with the bytes needed and free, unless that much more fits beside what open saves
 * have reserved and other owners' headroom. Hold the service's lock until the new save is on its
 * list. */
int space_check(struct service *service, uid_t uid, uint64_t need_bytes, struct error *err);

/* Likewise, but a restore may take the headroom of owners who have no job connected. The runs that
 * have been restored already must not keep out the rest of what fitted on the old node. */
int space_check_caller(struct service *service, const struct caller *caller, uint64_t need_bytes,
		       struct error *err);

/* For a request that makes a missing run without a save: ERROR_FULL if that would take other
 * owners' headroom. Takes the service's lock itself. */
int space_check_run(struct service *service, const struct caller *caller, uid_t uid,
		    const char *name, struct error *err);

/* Brings each owner's headroom to what their runs' next saves need, as far as there is room. */
void space_grant_headroom(struct service *service);

uint64_t space_min_free_bytes(const struct config *config, const struct fs_space *disk);

/* How much of the disk can be written without taking what open saves were promised. UINT64_MAX if
 * they were promised nothing. */
uint64_t space_spare_bytes(struct service *service);

/* Packs are smaller in a small store, so that GC needs little room to rewrite one. */
uint64_t space_pack_bytes(struct service *service);

/* Sizes the reserve to what GC may need. */
void space_restore_reserve(struct service *service);
