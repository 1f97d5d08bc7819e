/* Statements for compaction: what depends on what, and what is left to do. Only the bases mirror
 * files. The rest saves work, and a new index has it all done again. */
#include "daemon/index/chunk_row.h"

static void collect_chunks(struct txn *txn, const char *sql, const struct sql_value *args,
			   struct buffer *chunks)
{
	chunks->size = 0;
	for (sqlite3_stmt *row = txn_query(txn, sql, args); txn_row(txn, row);) {
		struct brief_chunk chunk = { .uid = (uid_t)sqlite3_column_int64(row, 1),
					     .references = sqlite3_column_int64(row, 2),
					     .footprint = (uint32_t)sqlite3_column_int64(row, 3) };
		if (sql_read_digest(row, 0, &chunk.digest))
			txn_collect(txn, chunks, &chunk, sizeof(chunk));
	}
}

int index_chunk_dependants(struct index *index, uid_t uid, const struct digest *digest,
			   struct buffer *chunks, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		collect_chunks(&txn,
			       "SELECT digest, uid, refs, footprint FROM chunk"
			       " INDEXED BY chunk_base WHERE uid = ? AND base = ?",
			       SQL_ARGS(sql_int(uid), sql_digest(digest)), chunks);
	return txn.rc;
}

int index_unused_bases(struct index *index, struct buffer *chunks, struct error *err)
{
	static const char sql[] =
		"SELECT digest, uid, refs, footprint FROM chunk c INDEXED BY chunk_unused"
		" WHERE refs = 0 AND EXISTS (SELECT 1 FROM chunk INDEXED BY chunk_base"
		"   WHERE uid = c.uid AND base = c.digest)"
		" AND NOT EXISTS (SELECT 1 FROM chunk_key CROSS JOIN chunk USING (row)"
		"   WHERE key = c.base_key AND +uid = c.uid AND digest = c.base AND +refs = 0)"
		" ORDER BY uid, pack, offset";
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		collect_chunks(&txn, sql, NULL, chunks);
	return txn.rc;
}

int index_owners_with_unknown_bases(struct index *index, bool any_unlisted, struct buffer *owners,
				    struct error *err)
{
	static const char sql[] =
		"WITH RECURSIVE above(uid, digest, refs) AS ("
		" SELECT uid, digest, refs FROM chunk INDEXED BY chunk_damaged"
		"   WHERE damaged AND pack = 0 AND (? OR uid IN (SELECT uid FROM pack WHERE NOT "
		"whole))"
		" UNION SELECT c.uid, c.digest, c.refs FROM above a CROSS JOIN chunk c"
		"   INDEXED BY chunk_base ON c.uid = a.uid AND c.base = a.digest WHERE a.refs = 0)"
		" SELECT DISTINCT uid FROM above WHERE refs > 0";
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		txn_integers(&txn, sql, SQL_ARGS(sql_int(any_unlisted)), owners);
	return txn.rc;
}

int index_chunk_set_tried(struct index *index, uid_t uid, const struct digest *digest,
			  uint32_t tried, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		txn_run(&txn, "UPDATE chunk SET tried = ? WHERE row = ?",
			SQL_ARGS(sql_int(tried), sql_int(chunk_row_find(&txn, uid, digest).row)));
	return txn.rc;
}

int index_runs_with_news(struct index *index, struct buffer *runs, struct error *err)
{
	static const char sql[] =
		"SELECT number, news, exposures FROM run WHERE news + exposures > 0";
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		/* A new index has seen no removal, but a gap in the last ids shows that there was
		 * one. */
		txn_run(&txn,
			"UPDATE run SET exposures = ?1 > (SELECT count(*) FROM checkpoint"
			" WHERE run = number AND id > last_id - ?1 AND complete) WHERE exposures "
			"IS NULL",
			SQL_ARGS(sql_int(HISTORY_INDEPENDENT)));
		runs->size = 0;
		for (sqlite3_stmt *row = txn_query(&txn, sql, NULL); txn_row(&txn, row);) {
			struct run_news news = { (uint64_t)sqlite3_column_int64(row, 0),
						 sqlite3_column_int64(row, 1),
						 sqlite3_column_int64(row, 2) };
			txn_collect(&txn, runs, &news, sizeof(news));
		}
	}
	return txn.rc;
}

int index_run_news_handled(struct index *index, struct run_news handled, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		txn_run(&txn,
			"UPDATE run SET news = CASE news WHEN ?2 THEN 0 ELSE news END,"
			" exposures = CASE exposures WHEN ?3 THEN 0 ELSE exposures END"
			" WHERE number = ?1",
			SQL_ARGS(sql_int(handled.run), sql_int(handled.changes),
				 sql_int(handled.exposures)));
	return txn.rc;
}

int index_checkpoint_stages(struct index *index, uint64_t run, struct buffer *stages,
			    struct error *err)
{
	static const char sql[] =
		"SELECT id, mark, stage FROM checkpoint WHERE run = ?" OLDEST_FIRST;
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		stages->size = 0;
		sqlite3_stmt *row = txn_query(&txn, sql, SQL_ARGS(sql_int(run)));
		while (txn_row(&txn, row)) {
			struct staged_checkpoint staged = {
				sqlite3_column_int64(row, 0),
				sqlite3_column_int64(row, 1),
				(enum stage)sqlite3_column_int(row, 2),
			};
			txn_collect(&txn, stages, &staged, sizeof(staged));
		}
	}
	return txn.rc;
}

int index_checkpoint_set_stage(struct index *index, uint64_t run,
			       const struct staged_checkpoint *staged, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		txn_run(&txn,
			"UPDATE checkpoint SET stage = ?4"
			" WHERE run = ?1 AND id = ?2 AND (?3 = 0 OR mark = ?3)",
			SQL_ARGS(sql_int(run), sql_int(staged->id), sql_int(staged->mark),
				 sql_int(staged->stage)));
	return txn.rc;
}

int index_newest_ids(struct index *index, uint64_t run, int count, struct buffer *ids,
		     struct error *err)
{
	static const char sql[] =
		"WITH oldest AS (SELECT position, step, id FROM checkpoint INDEXED BY "
		"checkpoint_order"
		"   WHERE run = ?1 AND complete" NEWEST_FIRST " LIMIT 1 OFFSET ?2 - 1)"
		" SELECT id FROM checkpoint INDEXED BY checkpoint_order WHERE run = ?1"
		" AND position >= ifnull((SELECT position FROM oldest), 0)"
		" AND ifnull((position, step, id) >= (SELECT * FROM oldest), 1)" OLDEST_FIRST;
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		txn_integers(&txn, sql, SQL_ARGS(sql_int(run), sql_int(count)), ids);
	return txn.rc;
}

void history_note_removal(struct txn *txn, uint64_t run, int64_t id)
{
	txn_run(txn,
		"UPDATE run SET exposures = ifnull(exposures, 0) + 1 WHERE number = ?1 AND ?3 >"
		" (SELECT count(*) FROM (SELECT 1 FROM checkpoint INDEXED BY checkpoint_order"
		"   WHERE run = ?1 AND complete AND (position, step, id) > (SELECT position, step, "
		"id"
		"     FROM checkpoint WHERE run = ?1 AND id = ?2) LIMIT ?3))",
		SQL_ARGS(sql_int(run), sql_int(id), sql_int(HISTORY_INDEPENDENT)));
	txn_run(txn,
		"UPDATE checkpoint SET stage = min(stage, ?4) WHERE run = ?1 AND id IN"
		" (SELECT id FROM checkpoint WHERE run = ?1 AND id < ?2 ORDER BY id DESC LIMIT ?3)",
		SQL_ARGS(sql_int(run), sql_int(id), sql_int(HISTORY_REACH),
			 sql_int(STAGE_WAITING)));
}
