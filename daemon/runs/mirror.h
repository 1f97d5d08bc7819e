/* A run's record of its mirror: the address, the generation under which this store writes, what has
 * been copied, and the tags and removals that have yet to be sent. It is part of the run's file, so
 * it outlives every client. The daemon only keeps it, and never reaches the mirror. */
#pragma once

#include "daemon/core/service.h"

/* Adds a change of that CHECKPOINT to the record: `what` is {tag, delete} or, for a removal,
 * {force}. The caller writes the run. */
int mirror_add_change(struct run *run, const json_t *checkpoint, const json_t *what,
		      struct error *err);

/* Changes the record as a "mirror" request asks, durably. */
int mirror_amend(struct service *service, uid_t uid, const char *name, const json_t *request,
		 struct error *err);

/* Whether a writer holds the run, or a save of it is under way. */
bool mirror_has_writer(struct service *service, const struct run *run);

/* Whether nothing of a checkpoint can be on the mirror, so that its removal need not be sent. */
bool mirror_surely_lacks(struct service *service, const struct run *run,
			 const struct commit *commit);
