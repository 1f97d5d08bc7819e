/* Decides what a part that is being pushed takes from the remote's previous checkpoint. A chunk
 * that is there already is only referred to, and a chunk that has changed a little is sent as a
 * delta. The objects that the part then needs are its sources.
 *
 * A part and its sources together are at most twice as large as a whole copy. That one rule bounds
 * both what a pull reads, and what a checkpoint keeps from being pruned. */
#pragma once

#include "client/lib/read/source.h"
#include "client/remote/attempt.h"
#include "client/remote/part_object.h"
#include "client/remote/transfer/records.h"

struct sharer {
	const struct source_ref *ref;
	struct attempt *previous; /* opened on the checkpoint to share with */
	struct records *records;  /* of the checkpoint that is being pushed */
	struct channel *pin;	  /* keeps the deltas' bases in the store until the next call */
};

/* `part` is sealed as a whole copy. If sharing pays, this gives it links and sources, and it must
 * be sealed again. A previous part that is gone or damaged leaves it whole. */
int share_part(const struct sharer *sharer, struct part_object *part, struct error *err);
