/* A run of bytes that is made of text, of a source's tensors and of the CRCs of those tensors. Any
 * range of it can be read, and only the tensors in that range are decoded. */
#pragma once

#include "client/tensor/tensor_read.h"

#define SEGMENT_CRC_BYTES 4

struct segment {
	uint64_t size_bytes;

	/* One of these three is set. */
	const uint8_t *text;
	const struct tensor *tensor; /* its row-major elements */
	struct segment *crc_of;	     /* an earlier segment with a tensor */

	bool has_crc; /* a later segment is its CRC */
	uint32_t crc; /* of its first `crc_bytes` bytes */
	uint64_t crc_bytes;
	uint64_t start;
};

/* Set `source` and zero the rest. */
struct segments {
	struct source *source;
	struct arena arena;
	struct buffer list; /* struct segment *, in order, without the empty ones */
	uint64_t size_bytes;
	uint64_t filled_bytes; /* by segments_fill */
};

/* Appends a copy of `given`, which later segments may point at. NULL if memory runs out. */
struct segment *segments_add(struct segments *segments, struct segment given);
void segments_free(struct segments *segments);

/* The range must lie inside. A CRC costs a read of its whole tensor, unless that has been read from
 * start to end before. */
int segments_read(struct segments *segments, uint64_t offset, uint8_t *out, size_t size,
		  struct error *err);

/* The `fill` of a target_plan, whose context is the segments. */
int segments_fill(void *context, uint8_t *out, size_t capacity, size_t *size, struct error *err);
