/* How the index's statements find a chunk's row. */
#pragma once

#include "daemon/index/txn.h"

#include <string.h>

/* Of the chunk `c`, with sql_chunk as the first arguments. The plus keeps SQLite from choosing an
 * index by owner. */
#define IS_CHUNK "c.key = ?1 AND +c.uid = ?2 AND c.digest = ?3"
#define sql_chunk(uid, digest) sql_int(digest_key(digest)), sql_int(uid), sql_digest(digest)

static inline int32_t digest_key(const struct digest *digest)
{
	int32_t key;
	memcpy(&key, digest, sizeof(key));
	return key;
}

struct chunk_row {
	int64_t row; /* 0 if there is none */
	int64_t footprint;
};

struct chunk_row chunk_row_find(struct txn *txn, uid_t uid, const struct digest *digest);

/* If there is none, adds one that has no record. */
struct chunk_row chunk_row_need(struct txn *txn, uid_t uid, const struct digest *digest);
