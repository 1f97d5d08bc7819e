/* What a checkpoint continues, and so the order of a run and which of its checkpoints are
 * abandoned. It does no I/O, so a store and a remote follow the same rules.
 *
 * A checkpoint's `lineage` is the JSON {parent, generation, position, cuts}, and never changes.
 * Retention deletes ancestors, so the line cannot be found by following parents. Instead, a
 * checkpoint inherits its parent's *cuts*, each a stretch of the order that a rollback has left
 * behind. The cuts of the run's newest complete checkpoint say what is abandoned. A run without any
 * lineage is one line, in the order of its ids. */
#pragma once

#include "proto/error.h"

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

/* Checkpoints are ordered by these fields in turn. `position` is the generation and then the id, in
 * one number. Imported history takes the position of the checkpoint that it comes before. */
struct place {
	int64_t position, step, id;
};

int64_t position_of(int64_t generation, int64_t id);
int64_t position_generation(int64_t position);

int place_compare(struct place a, struct place b);

/* `lineage` may be NULL. */
struct place lineage_place(const json_t *lineage, int64_t step, int64_t id);

/* Of a CHECKPOINT, as the protocol describes it. */
struct place checkpoint_place(const json_t *checkpoint);

/* A copy of what the daemon needs to know of a checkpoint that its store may lack. */
json_t *checkpoint_summary(const json_t *checkpoint);

enum standing {
	ON_LINE,
	ABANDONED,	      /* by a rollback */
	ABANDONED_BY_RESTART, /* with the whole of its line */
};

/* `newest` is the lineage of the run's newest complete checkpoint, and may be NULL. */
enum standing lineage_standing(const json_t *newest, struct place place);

/* The lineage of a checkpoint at `position`, which continues `parent` and inherits the cuts of
 * `inherited`. A zeroed parent begins a new line. With `cuts_off`, all that lies between the two is
 * abandoned, as it always is between generations. NULL if memory runs out. */
json_t *lineage_after(struct place parent, const json_t *inherited, int64_t position,
		      bool cuts_off);

/* The lineage of imported history, which is ordered before `successor` and continues nothing. */
json_t *lineage_before(struct place successor, const json_t *inherited);

/* For a lineage that comes from a client or a remote. */
int lineage_check(const json_t *lineage, struct error *err);

/* Sorts an array into the run's order. Its items are CHECKPOINTs, or with `field`, objects that
 * have one under that name. */
int lineage_sort(json_t *items, const char *field, struct error *err);

/* Sorts an array of CHECKPOINTs, which may come from several places, and sets `abandoned` in each.
 */
int lineage_trace(json_t *checkpoints, struct error *err);

#define ORIGIN_ONE_STORE "0000000000000001" /* the `stores` of ranks that all save to the same */

/* An `origin` is the JSON {script, digest, folder, folder_id, by_folder, job, stores}: the program
 * that saved a checkpoint. ERROR_CONFLICT if `writer` is another project than the one that saved
 * the run's newest checkpoint. Either may be NULL, and then matches any. */
int origin_check(const json_t *newest, const json_t *writer, const char *run, struct error *err);

/* ERROR_CONFLICT if `there`, the newest CHECKPOINT of a remote, belongs to another user than
 * `owner`, and `lineage` does not say that the run was adopted from that user. Either may be NULL.
 */
int owner_check(const json_t *there, const char *owner, const json_t *lineage, struct error *err);
