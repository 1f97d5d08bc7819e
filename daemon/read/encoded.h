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
	uint64_t plain_bytes, record_bytes; /* of them all */
};

/* Checks the sizes in `count` entries from a client. */
int encoded_batch_open(struct encoded_batch *batch, const struct buffer *body, uint64_t count,
		       struct error *err);

/* Writes the checked records of chunks that encoded_list gave. -ESTALE if one has since been
 * encoded otherwise. */
int encoded_records(struct reader *reader, uint32_t rank, uint64_t first,
		    const struct encoded_batch *batch, uint8_t *records, struct error *err);

/* Decodes `records` into `plain`. `sound_count` is the number of records before the first that does
 * not match its entry's digest. The client may be writing to both buffers. */
int encoded_decode(struct service *service, const struct encoded_batch *batch,
		   const uint8_t *records, uint8_t *plain, size_t *sound_count, struct error *err);
