/* Changes runs and checkpoints: the file first, then the index. Callers hold service->changing.
 * A crash between the two leaves a file that recovery finds. */
#pragma once

#include "daemon/core/service.h"

/* Only for ASSERT, since a free mutex is left locked. Another thread's hold passes too. */
static inline bool mutex_is_held(pthread_mutex_t *mutex)
{
	return pthread_mutex_trylock(mutex) == EBUSY;
}

/* The run of that name, or else a new one that is not written yet. */
int catalog_find_or_make_run(struct service *service, uid_t uid, const char *name, struct run *run,
			     struct error *err);
int catalog_write_run(struct service *service, const struct run *run, struct error *err);

/* The run must have no checkpoint left. */
int catalog_delete_run(struct service *service, uint64_t run, struct error *err);

/* Publishes these drafts as manifests, then writes the commit that cites them. */
int catalog_write_commit(struct service *service, const struct commit *commit,
			 struct draft *manifests, size_t manifest_count, struct error *err);

/* Needs no free byte on the disk. */
int catalog_delete(struct service *service, uint64_t run, const int64_t *ids, size_t count,
		   struct error *err);

/* Each makes the index say what one file says now, or that it is gone. */
int catalog_reindex_run(struct service *service, uint64_t run, struct error *err);
int catalog_reindex_commit(struct service *service, uint64_t run, int64_t id, struct error *err);

/* Counts the references of newly cited manifests; releases and removes those no longer cited. */
int catalog_settle(struct service *service, struct error *err);

/* Opens a part's manifest, and needs no lock. If that fails because the checkpoint has been removed
 * or thinned since `commit` was read, it is ERROR_NOT_FOUND and no damage. */
int catalog_open_part(struct service *service, const struct commit *commit,
		      const struct commit_part *part, struct manifest **manifest,
		      struct error *err);
