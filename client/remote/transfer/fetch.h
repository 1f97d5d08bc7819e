/* Reads ranges of a remote part's stream. Threads download records and have the daemon decode and
 * hash them, a few batches ahead of the one thread that takes the plain bytes in order. */
#pragma once

#include "client/lib/read/parts.h"
#include "client/lib/read/pin.h"
#include "client/remote/part_object.h"
#include "client/remote/transfer/records.h"
#include "client/remote/workers.h"

struct fetch {
	const struct remote_run *run;
	bool uses_store; /* what the store has is not downloaded; the caller may set it */
	struct fetch_slot {
		struct records records;
		struct buffer digests, entries, wanted, ranges, downloads; /* of its batch */
		uint64_t downloaded_bytes, damaged_at;
		bool ready;
		const uint8_t *plain;
		struct error outcome;
	} slots[REMOTE_THREADS]; /* batch N uses slot N % REMOTE_THREADS */

	const struct part_object *part;
	struct buffer batches;
	struct workers *workers;
	uint64_t downloaded_bytes;
	bool has_met_damage;
	uint64_t damaged_at; /* in the stream, if so */

	pthread_mutex_t mutex; /* guards the rest, and each slot's `ready` */
	pthread_cond_t changed;
	size_t taken, released;
	bool ending;
};

void fetch_open(struct fetch *fetch, ckpt_client *client, const struct remote_run *run);
void fetch_close(struct fetch *fetch);

/* Starts on the chunks that `reads` touch, which are sorted by offset and inside the stream. The
 * part's header must have been read. Any earlier reads are ended first. */
int fetch_begin(struct fetch *fetch, struct part_object *part, const struct stream_read *reads,
		size_t count, struct error *err);

/* Whole chunks from `offset` on, valid until the next call; an empty span after the last. Damage
 * names the tensor. */
int fetch_next(struct fetch *fetch, uint64_t *offset, struct span *span, struct error *err);
void fetch_end(struct fetch *fetch);

/* Fetches the chunks that `reads` touch, only to check them. */
int fetch_check(struct fetch *fetch, struct part_object *part, const struct stream_read *reads,
		size_t count, struct error *err);

/* Reads the part's contents, and decodes them as parts_ops.layout does. `nan_counts` may be NULL.
 */
int fetch_layout(const struct remote_run *run, struct part_object *part, struct layout *layout,
		 struct buffer *nan_counts, struct error *err);
