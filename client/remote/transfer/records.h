/* Moves records, which are encoded chunks, between the daemon and one thread of a push or a pull.
 * The client has no codecs, so a push asks the daemon for records, and a pull has the daemon decode
 * and check the records that it has downloaded. */
#pragma once

#include "client/lib/core/channel.h"
#include "proto/chunk_entry.h"
#include "proto/limits.h"

#define RECORDS_WINDOW_BYTES WINDOW_BYTES_MIN

struct records {
	struct channel channel;
	struct deadline deadline;
	struct buffer request_body, reply_body;
};

/* Consecutive chunks of a part, from the chunk with index `first` on. */
struct chunk_run {
	uint64_t first;
	const struct chunk_entry *entries;
	size_t count;
	size_t plain_bytes, record_bytes;
	const uint8_t *bases; /* NULL, or for each entry the digest of its delta's base, or zeros */
};

/* `pinned` describes the checkpoint that records_get reads, and is NULL for decoding alone. */
void records_open(struct records *records, ckpt_client *client, json_t *pinned,
		  struct deadline deadline);

/* Accepts a zeroed struct. */
void records_close(struct records *records);

/* Gives the run's records, which must fit in RECORDS_WINDOW_BYTES. Valid until the next call. */
int records_get(struct records *records, uint32_t rank, const struct chunk_run *run,
		const uint8_t **bytes, struct error *err);

/* Gives the run's entries with the sizes of their deltas, or 0 where a delta does not pay. Valid
 * until the next call. */
int records_measure_deltas(struct records *records, uint32_t rank, const struct chunk_run *run,
			   const struct chunk_entry **measured, struct error *err);

/* Gives a byte for each of `digests`, which says whether the store has that chunk. Valid until the
 * next call. */
int records_find_stored(struct records *records, const struct buffer *digests,
			const uint8_t **stored, struct error *err);

/* Gives RECORDS_WINDOW_BYTES of memory, at whose start records_decode expects the records. */
int records_room(struct records *records, uint8_t **room, struct error *err);

/* The run's entries are as encoded_decode in the daemon takes them. `sound_count` is how many pass
 * their check before a chunk fails. If all pass, `plain` has
 * the decoded bytes until the next call. */
int records_decode(struct records *records, const struct chunk_run *run, size_t *sound_count,
		   const uint8_t **plain, struct error *err);
