/* Keys lie in a digest's random order, so each one that is touched costs a page of its own. Three
 * things spare most of those. Chunks tend to be met in the order of their rows. The keys of removed
 * rows are dropped later, one band of neighbouring keys after another. And recovery holds new keys
 * back, to write them in order. */
#include "daemon/index/chunk_row.h"

#include "daemon/index/database.h"

#define KEY_BAND_SHIFT 25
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
	const struct key_table *held = &txn->index->held_keys;
	int64_t *last = &txn->index->last_found_row;
	struct chunk_row found = { 0 };
	if (*last)
		found = select_row(txn, by_row, *last + 1, uid, digest);
	size_t probes = 0;
	for (uint32_t row; !found.row && (row = key_table_next(held, digest_key(digest), &probes));)
		found = select_row(txn, by_row, row, uid, digest);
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

#define sql_key(key) sql_int((key) >> KEY_BAND_SHIFT), sql_int(key)

static void write_key(struct txn *txn, uint32_t key, int64_t row)
{
	/* A chunk that was removed and is saved again can get its old row, and so its old key. */
	if (!txn_run(txn, "INSERT OR IGNORE INTO chunk_key VALUES (?, ?)",
		     SQL_ARGS(sql_int(key), sql_int(row))))
		txn_run(txn, "DELETE FROM dead_key WHERE band = ? AND key = ? AND row = ?",
			SQL_ARGS(sql_key(key), sql_int(row)));
}

static void write_held_keys(struct txn *txn)
{
	struct key_table *held = &txn->index->held_keys;
	for (size_t i = 0; i < held->slot_count; i++)
		if (held->slots[i].row)
			write_key(txn, held->slots[i].key, held->slots[i].row);
	key_table_free(held);
}

static void add_key(struct txn *txn, uint32_t key, int64_t row)
{
	if (txn->index->holding_keys && row <= UINT32_MAX &&
	    key_table_add(&txn->index->held_keys, (struct key_slot){ key, (uint32_t)row }))
		return;
	write_held_keys(txn);
	write_key(txn, key, row);
}

void index_keys_hold(struct index *index)
{
	index->holding_keys = true;
}

int index_keys_release(struct index *index, int rc, struct error *err)
{
	struct error later;
	index->holding_keys = false;
	struct txn txn = TXN(index, rc < 0 ? &later : err);
	while (txn_attempt(&txn))
		write_held_keys(&txn);
	return rc < 0 ? rc : txn.rc;
}

/* Here and in other statements that run for each chunk, OR FAIL spares SQLite a copy of every page
 * for undoing that one statement. */
void chunk_row_add(struct txn *txn, uid_t uid, uint64_t pack, const struct record *record,
		   const struct digest *base)
{
	const struct digest *digest = &record->digest;
	if (txn_run(txn,
		    "INSERT OR FAIL INTO chunk VALUES (NULL, ?, ?, 0, ?, ?, ?, ?, ?, ?3 = 0, 0)",
		    SQL_ARGS(sql_int(uid), sql_digest(digest), sql_int(pack),
			     sql_int(record->offset), sql_int(pack ? record_footprint(record) : 0),
			     sql_digest(base), sql_int(base ? digest_key(base) : 0))))
		add_key(txn, digest_key(digest), sqlite3_last_insert_rowid(txn->index->db));
}

bool chunk_row_remove(struct txn *txn, int64_t row, uid_t uid, const struct digest *digest)
{
	return txn_run(txn,
		       "DELETE FROM chunk WHERE row = ? AND NOT EXISTS"
		       " (SELECT 1 FROM chunk INDEXED BY chunk_base WHERE uid = ? AND base = ?)",
		       SQL_ARGS(sql_int(row), sql_int(uid), sql_digest(digest))) &&
	       txn_run(txn, "INSERT OR FAIL INTO dead_key(band, key, row) VALUES (?, ?, ?)",
		       SQL_ARGS(sql_key(digest_key(digest)), sql_int(row)));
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
