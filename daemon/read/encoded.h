/* Chunks on their way to or from a remote. The client moves records that it cannot read, and the
 * workers make and check them. Nothing here changes the store. */
#pragma once

#include "daemon/read/restore.h"
#include "proto/chunk_entry.h"

/* Appends the entries of up to CHUNK_ENTRIES_MAX chunks of a part, from number `first` on. */
int encoded_list(struct reader *reader, uint32_t rank, uint64_t first, struct buffer *entries,
		 uint64_t *chunk_count, struct error *err);

struct encoded_batch {
	const struct chunk_entry *entries;
	size_t count;
	const struct digest *bases; /* NULL, or for each entry the base of its delta, or zeros */
	uint64_t plain_bytes, record_bytes; /* of them all */
};

/* Checks the sizes in `count` entries from a client. */
int encoded_batch_open(struct encoded_batch *batch, const struct buffer *body, uint64_t count,
		       struct error *err);

/* Appends the batch's entries, each with the size of its record as a delta on its base. That is 0
 * if the store lacks the base, or if the delta saves little of the size that the entry had. */
int encoded_deltas(struct reader *reader, uint32_t rank, uint64_t first,
		   const struct encoded_batch *batch, struct buffer *entries, struct error *err);

/* Writes the checked records of the entries whose records have a size, which encoded_list or
 * encoded_deltas gave. -ESTALE if one has since been encoded otherwise, or its base is gone. */
int encoded_records(struct reader *reader, uint32_t rank, uint64_t first,
		    const struct encoded_batch *batch, uint8_t *records, struct error *err);

/* Decodes `records` into `plain`. An entry with no plain bytes is the base of the next, and gives
 * no output. An entry with no record is read from the store of `uid`. `sound_count` is the number
 * of entries before the first chunk that does not match its digest. The client may be writing to
 * both buffers. */
int encoded_decode(struct service *service, uid_t uid, const struct encoded_batch *batch,
		   const uint8_t *records, uint8_t *plain, size_t *sound_count, struct error *err);
