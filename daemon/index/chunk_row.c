/* Keys lie in a digest's random order, so each one that is touched costs a page of its own. Two
 * things spare most of those: chunks tend to be met in the order of their rows, and the keys of
 * removed rows are dropped later, one band of neighbouring keys after another. */
#include "daemon/index/chunk_row.h"

#include "daemon/index/database.h"

#define KEY_BAND_SHIFT 26
#define PURGE_BATCH 4096

static struct chunk_row select_row(struct txn *txn, const char *sql, int64_t clue, uid_t uid,
				   const struct digest *digest)
{
	sqlite3_stmt *row =
		txn_query(txn, sql, SQL_ARGS(sql_int(clue), sql_int(uid), sql_digest(digest)));
	struct chunk_row found = { 0 };
	if (txn_row(txn, row))
		found = (struct chunk_row){ sqlite3_column_int64(row, 0),
					    sqlite3_column_int64(row, 1) };
	sqlite3_reset(row);
	return found;
}

struct chunk_row chunk_row_find(struct txn *txn, uid_t uid, const struct digest *digest)
{
	static const char by_row[] =
		"SELECT row, footprint FROM chunk WHERE row = ? AND +uid = ? AND digest = ?";
	static const char by_key[] =
		"SELECT row, footprint FROM chunk_key CROSS JOIN chunk USING (row)"
		" WHERE key = ? AND +uid = ? AND digest = ?";
	int64_t *last = &txn->index->last_found_row;
	struct chunk_row found = { 0 };
	if (*last)
		found = select_row(txn, by_row, *last + 1, uid, digest);
	if (!found.row)
		found = select_row(txn, by_key, digest_key(digest), uid, digest);
	*last = found.row;
	return found;
}

struct chunk_row chunk_row_need(struct txn *txn, uid_t uid, const struct digest *digest)
{
	struct chunk_row found = chunk_row_find(txn, uid, digest);
	if (found.row)
		return found;
	chunk_row_add(txn, uid, 0, &(struct record){ .digest = *digest }, NULL);
	return chunk_row_find(txn, uid, digest);
}

#define sql_key(digest)                                                                            \
	sql_int((uint32_t)digest_key(digest) >> KEY_BAND_SHIFT), sql_int(digest_key(digest))

/* Here and in other statements that run for each chunk, OR FAIL spares SQLite a copy of every page
 * for undoing that one statement. */
void chunk_row_add(struct txn *txn, uid_t uid, uint64_t pack, const struct record *record,
		   const struct digest *base)
{
	const struct digest *digest = &record->digest;
	txn_run(txn, "INSERT OR FAIL INTO chunk VALUES (NULL, ?, ?, 0, ?, ?, ?, ?, ?, ?3 = 0, 0)",
		SQL_ARGS(sql_int(uid), sql_digest(digest), sql_int(pack), sql_int(record->offset),
			 sql_int(pack ? record_footprint(record) : 0), sql_digest(base),
			 sql_int(base ? digest_key(base) : 0)));

	/* A chunk that was removed and is saved again can get its old row, and so its old key. */
	if (!txn_run(txn, "INSERT OR IGNORE INTO chunk_key VALUES (?, last_insert_rowid())",
		     SQL_ARGS(sql_int(digest_key(digest)))))
		txn_run(txn,
			"DELETE FROM dead_key"
			" WHERE band = ? AND key = ? AND row = last_insert_rowid()",
			SQL_ARGS(sql_key(digest)));
}

bool chunk_row_remove(struct txn *txn, int64_t row, uid_t uid, const struct digest *digest)
{
	return txn_run(txn,
		       "DELETE FROM chunk WHERE row = ? AND NOT EXISTS"
		       " (SELECT 1 FROM chunk INDEXED BY chunk_base WHERE uid = ? AND base = ?)",
		       SQL_ARGS(sql_int(row), sql_int(uid), sql_digest(digest))) &&
	       txn_run(txn, "INSERT OR FAIL INTO dead_key(band, key, row) VALUES (?, ?, ?)",
		       SQL_ARGS(sql_key(digest), sql_int(row)));
}

bool chunk_keys_purge(struct txn *txn)
{
	txn_run(txn,
		"DELETE FROM chunk_key WHERE (key, row) IN"
		" (SELECT key, row FROM dead_key ORDER BY band, row, key LIMIT ?)",
		SQL_ARGS(sql_int(PURGE_BATCH)));
	return txn_run(txn,
		       "DELETE FROM dead_key WHERE (band, row, key) IN"
		       " (SELECT band, row, key FROM dead_key ORDER BY band, row, key LIMIT ?)",
		       SQL_ARGS(sql_int(PURGE_BATCH))) == PURGE_BATCH;
}
