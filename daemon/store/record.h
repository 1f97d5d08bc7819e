/* A record is one encoded chunk behind a header. A pack's table of contents repeats the headers. */
#pragma once

#include "daemon/codec/codec.h"
#include "daemon/codec/digest.h"
#include "proto/cursor.h"
#include "proto/limits.h"

#define RECORD_HEADER_BYTES 56 /* and DIGEST_BYTES more with a base */
#define RECORD_BYTES_MAX (RECORD_HEADER_BYTES + DIGEST_BYTES + CODEC_BOUND(CHUNK_BYTES_MAX))

struct record {
	enum codec_kind codec;
	uint32_t plain_bytes;
	uint32_t body_bytes;
	uint64_t checksum;    /* of the plain bytes */
	struct digest digest; /* of the plain bytes */
	struct digest base;   /* if the codec needs one */
	uint64_t offset;      /* of the header in its pack; not part of the header */
};

static inline size_t record_header_bytes(bool has_base)
{
	return RECORD_HEADER_BYTES + (has_base ? DIGEST_BYTES : 0);
}

/* Header and body. */
static inline size_t record_bytes(const struct record *record)
{
	return record_header_bytes(codec_needs_base(record->codec)) + record->body_bytes;
}

/* What it adds to a pack, with its entry in the table of contents. */
static inline size_t record_footprint(const struct record *record)
{
	return record_header_bytes(codec_needs_base(record->codec)) + record_bytes(record);
}

/* Gives the header's size. */
size_t record_encode(const struct record *record, uint8_t *out);

/* False if the bytes are no sound header. Leaves `offset` alone. */
bool record_decode(struct cursor *in, struct record *record);
