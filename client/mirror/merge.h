/* Joins the views of a run's stores and of its mirror into one list. It is a pure function, so all
 * ranks that have the same views come to the same list. */
#pragma once

#include "proto/rules/retention.h"

/* Each entry is the CHECKPOINT of the copy that is best to read, described as it stands in all
 * places together, with these fields more:
 *
 *   holders         {INDEX: [RANK]}: the parts that each store has, by its index among the views
 *   unmarked_at     [INDEX]: the stores that do not know that it is complete
 *   lacking         [RANK]: the parts that no store has
 *   local, remote   whether some store lists it, and whether the mirror does
 *   on_mirror       the mirror's copy is not known to be damaged
 *   prefers_mirror  the stores' copies are absent, damaged or thinned, and the mirror's is not
 *   stale           it never reached the mirror, and another writer has gone on there without it
 *   doubtful        as in struct retention_item
 *
 * What has been removed anywhere is left out. */
struct merged {
	json_t *checkpoints;	      /* in the run's order */
	struct retention_item *items; /* one for each; that of a stale one is not complete */
	size_t count;
};

/* `stores` is an array of views, and of nulls for ranks that have none. `remote` may be NULL. The
 * views must outlive the result. Call merged_free whatever this gives. */
int merge_views(const json_t *stores, const json_t *remote, struct merged *merged,
		struct error *err);
void merged_free(struct merged *merged);

/* ERROR_CONFLICT if the stores' run and the mirror's belong to different users. */
int merged_check_owner(const struct merged *merged, const json_t *remote, struct error *err);

/* Leaves of an entry a plain CHECKPOINT. */
void merged_entry_strip(json_t *entry);
