/* Serves many reads of a part's stream with one transfer. The transfer has each range that the
 * reads cover once, end to end, and its bytes are copied to every read that wants them. Nothing
 * here does I/O. */
#pragma once

#include "client/lib/read/parts.h"

struct scatter {
	const struct stream_read *reads;
	size_t count;
	uint64_t *places; /* where in the transfer each read starts */
	uint64_t size_bytes;
	uint64_t done_bytes;
	size_t first; /* every read before it is done */
	uint32_t threads;
};

/* `reads` are as parts_ops.read takes them. */
int scatter_open(struct scatter *scatter, const struct stream_read *reads, size_t count,
		 uint32_t threads, struct error *err);
void scatter_close(struct scatter *scatter);

/* Appends the next ranges that are not done, as the body of a "read". Gives their total size. */
uint64_t scatter_ranges(const struct scatter *scatter, struct buffer *out);

/* Copies the transfer's next bytes to wherever they belong. */
void scatter_deliver(struct scatter *scatter, const uint8_t *bytes, uint64_t size);
