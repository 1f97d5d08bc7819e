/* How the index's statements find a chunk's row from its digest, and add or remove one. */
#pragma once

#include "daemon/index/txn.h"

#include <string.h>

/* Of 31 bits, which SQLite stores in four bytes. */
static inline uint32_t digest_key(const struct digest *digest)
{
	uint32_t key;
	memcpy(&key, digest, sizeof(key));
	return key >> 1;
}

struct chunk_row {
	int64_t row; /* 0 if there is none */
	int64_t footprint;
};

struct chunk_row chunk_row_find(struct txn *txn, uid_t uid, const struct digest *digest);

/* If there is none, adds one that has no record. */
struct chunk_row chunk_row_need(struct txn *txn, uid_t uid, const struct digest *digest);

/* For a chunk that has no row. `base` may be NULL. */
void chunk_row_add(struct txn *txn, uid_t uid, uint64_t pack, const struct record *record,
		   const struct digest *base);

/* False if the chunk stays, as the base of another. Its key waits for chunk_keys_purge. */
bool chunk_row_remove(struct txn *txn, int64_t row, uid_t uid, const struct digest *digest);

/* Drops some keys of removed rows, and says whether more may be left. */
bool chunk_keys_purge(struct txn *txn);
