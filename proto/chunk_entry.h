/* One chunk of a part that travels encoded, as frames and remote objects list it. Its *record* is
 * a byte that names a codec, then the encoded bytes; only the daemon looks inside. */
#pragma once

#include "proto/limits.h"

#define CHUNK_ENTRIES_MAX 4096 /* in one frame */
#define CHUNK_RECORD_BYTES_MAX (CHUNK_BYTES_MAX + 1)
#define CHUNK_BATCH_BYTES_MAX (16 * MIB) /* of one frame's records, and of what they decode to */

/* On a remote, the most records that make one chunk: four deltas and a whole one. */
#define CHUNK_CHAIN_MAX 5
#define CHUNK_CHAIN_BYTES_MAX WINDOW_BYTES_MIN

struct chunk_entry {
	uint8_t digest[32]; /* the SHA-256 of the plain bytes */
	uint32_t plain_bytes;
	uint32_t record_bytes;
};

_Static_assert(sizeof(struct chunk_entry) == 40, "it is sent and stored as it is in memory");
