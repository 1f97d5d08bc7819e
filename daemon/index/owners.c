/* Statements about each owner's share of the store. */
#include "daemon/index/txn.h"

#define DAY_S (24 * 3600)

int index_owners(struct index *index, uid_t uid, double now_s, struct buffer *owners,
		 struct error *err)
{
	/* A run that has saved once, and has no policy, may be a single import. The small addition
	 * to a checkpoint's size is for what a save reserves beyond its plain bytes. */
	static const char sql[] =
		"SELECT uid, sum(runs), sum(checkpoints), sum(logical_bytes), sum(stored) AS size,"
		" sum(held), sum(wanted), sum(next * (saved > ?3)) + max(next * (saved > ?4)) FROM "
		"("
		"  SELECT uid, 1 AS runs, checkpoints, logical_bytes, 0 AS stored, 0 AS held,"
		"   0 AS wanted, saved, (largest + largest / 64 + 131072)"
		"   * (checkpoints > 0 AND (last_id > 1 OR policy IS NOT NULL)) AS next FROM run"
		"  UNION ALL SELECT uid, 0, 0, 0, stored_bytes, held, wanted, 0, 0 FROM owner"
		"   WHERE stored_bytes OR wanted)"
		" WHERE uid BETWEEN ?1 AND ?2 GROUP BY uid ORDER BY size, uid";
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		owners->size = 0;
		const struct sql_value *args = SQL_ARGS(sql_uids(uid), sql_real(now_s - DAY_S),
							sql_real(now_s - 7 * DAY_S));
		for (sqlite3_stmt *row = txn_query(&txn, sql, args); txn_row(&txn, row);) {
			struct indexed_owner owner = {
				.headroom = { (uid_t)sqlite3_column_int64(row, 0),
					      sqlite3_column_int64(row, 5),
					      sqlite3_column_int64(row, 6) },
				.runs = sqlite3_column_int64(row, 1),
				.checkpoints = sqlite3_column_int64(row, 2),
				.logical_bytes = sqlite3_column_int64(row, 3),
				.stored_bytes = sqlite3_column_int64(row, 4),
				.next_saves_bytes = sqlite3_column_int64(row, 7),
			};
			txn_collect(&txn, owners, &owner, sizeof(owner));
		}
	}
	return txn.rc;
}

int index_headrooms(struct index *index, struct buffer *headrooms, struct error *err)
{
	static const char sql[] = "SELECT uid, held, wanted FROM owner WHERE held > 0";
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		headrooms->size = 0;
		for (sqlite3_stmt *row = txn_query(&txn, sql, NULL); txn_row(&txn, row);) {
			struct headroom headroom = { (uid_t)sqlite3_column_int64(row, 0),
						     sqlite3_column_int64(row, 1),
						     sqlite3_column_int64(row, 2) };
			txn_collect(&txn, headrooms, &headroom, sizeof(headroom));
		}
	}
	return txn.rc;
}

int index_headroom_set(struct index *index, struct headroom headroom, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		txn_run(&txn, "UPDATE owner SET held = ?, wanted = ? WHERE uid = ?",
			SQL_ARGS(sql_int(headroom.held_bytes), sql_int(headroom.wanted_bytes),
				 sql_int(headroom.uid)));
	return txn.rc;
}
