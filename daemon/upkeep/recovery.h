/* Brings the index up to date with the files. It reads only those that the index lacks, and
 * deletes no data: what a crash left behind is GC's. */
#pragma once

#include "daemon/core/service.h"

/* Does nothing if the last daemon sealed the index and no file has come or gone since. */
int recovery_start(struct service *service, struct error *err);
int recovery_reconcile(struct service *service, struct error *err);

/* Marks the index as matching the files, so that the next start can skip recovery. Call it last. */
int recovery_seal(struct service *service, struct error *err);

/* Indexes packs that the index lacks. Of two records for one chunk, it takes the one with the
 * shortest chain that decodes. */
int recovery_adopt_packs(struct service *service, const struct buffer *keys, struct error *err);
