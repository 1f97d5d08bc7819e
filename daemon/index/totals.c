/* Statements about the store as a whole. */
#include "daemon/index/txn.h"

int index_get_seal(struct index *index, int64_t *seal, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		*seal = txn_integer(&txn, "SELECT value FROM seal", NULL);
	return txn.rc;
}

int index_set_seal(struct index *index, int64_t seal, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		txn_run(&txn, "UPDATE seal SET value = ?", SQL_ARGS(sql_int(seal)));
	return txn.rc;
}

int index_files(struct index *index, enum section section, struct buffer *files, struct error *err)
{
	static const char *const queries[SECTIONS] = {
		[SECTION_PACKS] = "SELECT number, 0, mark FROM pack ORDER BY number",
		[SECTION_MANIFESTS] = "SELECT number, 0, 0 FROM manifest ORDER BY number",
		[SECTION_COMMITS] = "SELECT run, id, mark FROM checkpoint ORDER BY run, id",
		[SECTION_RUNS] = "SELECT number, 0, mark FROM run ORDER BY number",
	};
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		files->size = 0;
		for (sqlite3_stmt *row = txn_query(&txn, queries[section], NULL);
		     txn_row(&txn, row);) {
			struct indexed_file file = { { section,
						       (uint64_t)sqlite3_column_int64(row, 0),
						       sqlite3_column_int64(row, 1) },
						     sqlite3_column_int64(row, 2) };
			txn_collect(&txn, files, &file, sizeof(file));
		}
	}
	return txn.rc;
}

int index_highest_number(struct index *index, uint64_t *number, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		*number = (uint64_t)txn_integer(&txn,
						"SELECT max(n) FROM (SELECT max(number) n FROM pack"
						" UNION SELECT max(number) FROM manifest"
						" UNION SELECT max(number) FROM run)",
						NULL);
	return txn.rc;
}

int index_stored_bytes(struct index *index, uid_t uid, uint64_t *bytes, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		*bytes = (uint64_t)txn_integer(
			&txn, "SELECT sum(stored_bytes) FROM owner WHERE uid BETWEEN ? AND ?",
			SQL_ARGS(sql_uids(uid)));
	return txn.rc;
}

int index_store_totals(struct index *index, uid_t uid, struct store_totals *totals,
		       struct error *err)
{
	static const char sql[] =
		"SELECT count(*), sum(checkpoints), sum(logical_bytes),"
		" (SELECT count(*) FROM ("
		"   SELECT run, id FROM manifest WHERE damaged AND cited AND uid BETWEEN ?1 AND ?2"
		"   UNION SELECT run, id FROM checkpoint WHERE unreadable"
		"   AND (SELECT uid FROM run WHERE number = checkpoint.run) BETWEEN ?1 AND ?2)),"
		" (SELECT sum(capacity - live_bytes) FROM pack"
		"   WHERE live_bytes < capacity AND uid BETWEEN ?1 AND ?2)"
		" FROM run WHERE uid BETWEEN ?1 AND ?2";
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		sqlite3_stmt *row = txn_first(&txn, sql, SQL_ARGS(sql_uids(uid)));
		if (row)
			*totals = (struct store_totals){
				.runs = sqlite3_column_int64(row, 0),
				.checkpoints = sqlite3_column_int64(row, 1),
				.logical_bytes = sqlite3_column_int64(row, 2),
				.damaged = sqlite3_column_int64(row, 3),
				.reclaimable_bytes = sqlite3_column_int64(row, 4),
			};
	}
	return txn.rc;
}
