/* Statements about chunks and the packs that hold them. */
#include "daemon/index/chunk_row.h"

#include <string.h>

#define SWEEP_BATCH 1024

bool sql_read_digest(sqlite3_stmt *row, int column, struct digest *digest)
{
	const void *bytes = sqlite3_column_blob(row, column);
	if (sqlite3_column_bytes(row, column) != DIGEST_BYTES)
		return false;
	memcpy(digest, bytes, DIGEST_BYTES);
	return true;
}

int index_chunk_get(struct index *index, uid_t uid, const struct digest *digest,
		    struct indexed_chunk *chunk, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		int64_t place = chunk_row_find(&txn, uid, digest).row;
		sqlite3_stmt *row =
			txn_first(&txn,
				  "SELECT refs, pack, offset, footprint, damaged, base, mark, tried"
				  " FROM chunk LEFT JOIN pack ON number = pack WHERE row = ?",
				  SQL_ARGS(sql_int(place)));
		if (!row)
			continue;
		struct indexed_chunk found = {
			.digest = *digest,
			.references = sqlite3_column_int64(row, 0),
			.pack = (uint64_t)sqlite3_column_int64(row, 1),
			.offset = (uint64_t)sqlite3_column_int64(row, 2),
			.footprint = (uint32_t)sqlite3_column_int64(row, 3),
			.damaged = sqlite3_column_int(row, 4),
			.pack_mark = sqlite3_column_int64(row, 6),
			.tried = (uint32_t)sqlite3_column_int64(row, 7),
		};
		found.has_base = sql_read_digest(row, 5, &found.base);
		if (found.pack)
			found.record_bytes =
				found.footprint - (uint32_t)record_header_bytes(found.has_base);
		*chunk = found;
	}
	return txn.rc;
}

/* Gives the bytes that the pack's row has yet to count as live. */
static uint64_t adopt(struct txn *txn, const struct pack_contents *contents,
		      const struct record *record, enum adoption adoption)
{
	const struct digest *base = codec_needs_base(record->codec) ? &record->base : NULL;
	int64_t row = chunk_row_find(txn, contents->uid, &record->digest).row;
	if (row)
		txn_run(txn,
			"UPDATE chunk SET pack = ?2, offset = ?3, footprint = ?4, base = ?5,"
			" base_key = ?6, damaged = 0 WHERE row = ?1"
			" AND (?7 OR pack = 0 OR (?5 IS NULL AND (damaged OR base IS NOT NULL)))",
			SQL_ARGS(sql_int(row), sql_int(contents->number), sql_int(record->offset),
				 sql_int(record_footprint(record)), sql_digest(base),
				 sql_int(base ? digest_key(base) : 0),
				 sql_int(adoption == ADOPT_ALWAYS)));
	else
		chunk_row_add(txn, contents->uid, contents->number, record, base);

	/* A base that is lost gets a row too, so that the loss is seen and a save can mend it. */
	if (base)
		chunk_row_need(txn, contents->uid, base);
	return row ? 0 : record_footprint(record);
}

int index_pack_add(struct index *index, const struct pack_contents *contents,
		   struct fs_status status, const enum adoption *adoptions, struct error *err)
{
	const struct record *records = BUFFER_ITEMS(&contents->records, struct record);
	size_t count = BUFFER_COUNT(&contents->records, struct record);

	/* Even the records that a scan has found must not make a damaged pack look full. */
	uint64_t capacity = contents->whole ? 0 : 1;
	for (size_t i = 0; i < count; i++)
		capacity += record_footprint(&records[i]);

	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		txn_run(&txn, "INSERT OR IGNORE INTO pack VALUES (?, ?, ?, ?, ?, ?, 0)",
			SQL_ARGS(sql_int(contents->number), sql_int(contents->uid),
				 sql_int(status.size_bytes), sql_int(capacity),
				 sql_int(contents->whole),
				 sql_int(contents->whole ? status.mark : 0)));
		uint64_t new_bytes = 0;
		for (size_t i = 0; i < count; i++) {
			enum adoption adoption = adoptions ? adoptions[i] : ADOPT_IF_BETTER;
			if (adoption != ADOPT_NEVER)
				new_bytes += adopt(&txn, contents, &records[i], adoption);
		}
		txn_run(&txn, "UPDATE pack SET live_bytes = live_bytes + ? WHERE number = ?",
			SQL_ARGS(sql_int(new_bytes), sql_int(contents->number)));
	}
	return txn.rc;
}

int index_pack_remove(struct index *index, uint64_t number, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		if (!txn_run(&txn, "DELETE FROM pack WHERE number = ? AND live_bytes = 0",
			     SQL_ARGS(sql_int(number))))
			txn_refuse(&txn, ERROR_BUSY, "the pack is still in use");
	return txn.rc;
}

int index_packs_with_dead_bytes(struct index *index, struct buffer *packs, struct error *err)
{
	/* What could not be read of a damaged pack may be the very chunks that have no record. */
	static const char sql[] =
		"SELECT number, file_bytes, live_bytes, capacity - live_bytes FROM pack"
		" WHERE live_bytes < capacity AND (whole OR NOT EXISTS"
		" (SELECT 1 FROM chunk WHERE damaged AND pack = 0)) ORDER BY live_bytes";
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		packs->size = 0;
		for (sqlite3_stmt *row = txn_query(&txn, sql, NULL); txn_row(&txn, row);) {
			struct indexed_pack pack = { (uint64_t)sqlite3_column_int64(row, 0),
						     (uint64_t)sqlite3_column_int64(row, 1),
						     (uint64_t)sqlite3_column_int64(row, 2),
						     (uint64_t)sqlite3_column_int64(row, 3) };
			txn_collect(&txn, packs, &pack, sizeof(pack));
		}
	}
	return txn.rc;
}

struct unused_chunk {
	int64_t row, uid;
	struct digest digest;
	bool has_base;
};

static size_t select_unused(struct txn *txn, int64_t after_row, struct unused_chunk *chunks)
{
	sqlite3_stmt *row =
		txn_query(txn,
			  "SELECT uid, digest, base IS NOT NULL, row FROM chunk"
			  " INDEXED BY chunk_unused WHERE refs = 0 AND row > ? ORDER BY row",
			  SQL_ARGS(sql_int(after_row)));
	size_t count = 0;
	while (count < SWEEP_BATCH && txn_row(txn, row)) {
		chunks[count].row = sqlite3_column_int64(row, 3);
		chunks[count].uid = sqlite3_column_int64(row, 0);
		chunks[count].has_base = sqlite3_column_int(row, 2);
		count += sql_read_digest(row, 1, &chunks[count].digest);
	}
	sqlite3_reset(row);
	return count;
}

static bool forget(struct txn *txn, const struct sweep *sweep, const struct unused_chunk *chunk)
{
	return !sweep->is_pinned((uid_t)chunk->uid, &chunk->digest, sweep->context) &&
	       chunk_row_remove(txn, chunk->row, (uid_t)chunk->uid, &chunk->digest);
}

static void sweep_rows(struct txn *txn, const struct sweep *sweep, struct sweep_progress *progress)
{
	struct unused_chunk chunks[SWEEP_BATCH];
	size_t count = select_unused(txn, progress->after_row, chunks);
	for (size_t i = 0; i < count; i++)
		progress->freed_a_base |= forget(txn, sweep, &chunks[i]) && chunks[i].has_base;

	progress->after_row = count == SWEEP_BATCH ? chunks[count - 1].row : 0;
	if (progress->after_row == 0) {
		progress->rows_done = !progress->freed_a_base;
		progress->freed_a_base = false;
	}
}

/* No file tells of a sweep, so a rebuild brings back all that it has forgotten. */
int index_sweep(struct index *index, struct sweep *sweep, struct error *err)
{
	struct sweep_progress progress = sweep->progress;
	if (progress.generation != sweep->generation)
		progress = (struct sweep_progress){ .generation = sweep->generation };
	bool done = false;
	struct txn txn = TXN(index, err);

	/* Or a disk with room for an index, but not for sweeping it, would be tried for ever. */
	txn.rebuild_in_memory = sweep->was_undone;
	while (txn_attempt(&txn)) {
		/* A rebuild may have met a file that forbids sweeping; the caller looks again. */
		if (index_generation(index) != sweep->generation)
			txn_refuse(&txn, -EAGAIN, "the index was rebuilt meanwhile");
		else if (progress.rows_done)
			done = !chunk_keys_purge(&txn);
		else
			sweep_rows(&txn, sweep, &progress);
	}
	if (txn.rc < 0) {
		sweep->was_undone = true;
		return txn.rc == -EAGAIN ? 0 : txn.rc;
	}
	sweep->progress = progress;
	sweep->done = done;
	return 0;
}

int index_chunk_set_damaged(struct index *index, uid_t uid, const struct indexed_chunk *chunk,
			    bool damaged, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		txn_run(&txn,
			"UPDATE chunk SET damaged = ? WHERE row = ? AND pack = ? AND offset = ?",
			SQL_ARGS(sql_int(damaged),
				 sql_int(chunk_row_find(&txn, uid, &chunk->digest).row),
				 sql_int(chunk->pack), sql_int(chunk->offset)));
	return txn.rc;
}

int index_pack_damage(struct index *index, uint64_t pack, struct buffer *offsets, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		txn_integers(&txn, "SELECT offset FROM chunk WHERE damaged AND pack = ? ORDER BY 1",
			     SQL_ARGS(sql_int(pack)), offsets);
	return txn.rc;
}

int index_has_damage(struct index *index, uid_t uid, bool *any, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		*any = txn_integer(&txn,
				   "SELECT 1 FROM chunk INDEXED BY chunk_damaged"
				   " WHERE damaged AND uid BETWEEN ? AND ?",
				   SQL_ARGS(sql_uids(uid)));
	return txn.rc;
}
