/* Statements about manifests. A manifest's row says how many of its chunks it has counted, and
 * moves in the same transaction as their counts, so counting can stop anywhere and go on later. */
#include "daemon/index/chunk_row.h"

#define SELECT_MANIFEST "SELECT number, uid, cited, counted, run FROM manifest "

static int select_manifests(struct index *index, const char *sql, const struct sql_value *args,
			    struct buffer *manifests, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		manifests->size = 0;
		for (sqlite3_stmt *row = txn_query(&txn, sql, args); txn_row(&txn, row);) {
			struct indexed_manifest manifest = {
				(uint64_t)sqlite3_column_int64(row, 0),
				(uid_t)sqlite3_column_int64(row, 1),
				sqlite3_column_int(row, 2),
				(uint64_t)sqlite3_column_int64(row, 3),
				(uint64_t)sqlite3_column_int64(row, 4),
			};
			txn_collect(&txn, manifests, &manifest, sizeof(manifest));
		}
	}
	return txn.rc;
}

int index_manifests_unsettled(struct index *index, struct buffer *manifests, struct error *err)
{
	return select_manifests(index,
				SELECT_MANIFEST "INDEXED BY manifest_unsettled"
						" WHERE NOT cited OR counted != chunks"
						" ORDER BY cited DESC",
				NULL, manifests, err);
}

int index_manifests_cited(struct index *index, uid_t uid, bool only_damaged,
			  struct buffer *manifests, struct error *err)
{
	const char *sql = only_damaged ? SELECT_MANIFEST
				  "WHERE damaged AND cited AND uid BETWEEN ? AND ?"
				       : SELECT_MANIFEST "WHERE cited AND uid BETWEEN ? AND ?";
	return select_manifests(index, sql, SQL_ARGS(sql_uids(uid)), manifests, err);
}

/* Adds a reference to a chunk or takes one, and gives the bytes by which the run grows. */
static int64_t count_reference(struct txn *txn, const struct indexed_manifest *manifest,
			       const struct digest *digest)
{
	int change = manifest->cited ? 1 : -1;
	struct chunk_row chunk =
		(manifest->cited ? chunk_row_need : chunk_row_find)(txn, manifest->uid, digest);
	txn_run(txn, "UPDATE OR FAIL chunk SET refs = refs + ? WHERE row = ?",
		SQL_ARGS(sql_int(change), sql_int(chunk.row)));

	const char *sql = manifest->cited
				  ? "INSERT OR IGNORE INTO share VALUES (?, ?, 1)"
				  : "DELETE FROM share WHERE chunk = ? AND run = ? AND refs = 1";
	if (txn_run(txn, sql, SQL_ARGS(sql_int(chunk.row), sql_int(manifest->run))))
		return change * chunk.footprint;
	txn_run(txn, "UPDATE OR FAIL share SET refs = refs + ? WHERE chunk = ? AND run = ?",
		SQL_ARGS(sql_int(change), sql_int(chunk.row), sql_int(manifest->run)));
	return 0;
}

int index_manifest_count(struct index *index, struct indexed_manifest *manifest,
			 const struct manifest *file, const struct digest *chunks, size_t count,
			 struct error *err)
{
	uint64_t counted = manifest->cited ? manifest->counted + count : manifest->counted - count;
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		if (!txn_run(&txn,
			     "UPDATE manifest SET counted = ?, chunks = ?, file_bytes = ?"
			     " WHERE number = ? AND counted = ? AND cited = ?",
			     SQL_ARGS(sql_int(counted), sql_int(file->chunk_count),
				      sql_int(file->file_bytes), sql_int(manifest->number),
				      sql_int(manifest->counted), sql_int(manifest->cited))))
			txn_refuse(&txn, ERROR_NOT_FOUND, "the index was rebuilt meanwhile");
		int64_t growth_bytes = 0;
		for (size_t i = 0; txn.rc == 0 && i < count; i++)
			growth_bytes += count_reference(&txn, manifest, &chunks[i]);
		if (growth_bytes != 0)
			txn_run(&txn, "INSERT INTO run_growth VALUES (?, ?)",
				SQL_ARGS(sql_int(manifest->run), sql_int(growth_bytes)));
	}
	if (txn.rc == 0)
		manifest->counted = counted;
	return txn.rc;
}

int index_manifest_set_damaged(struct index *index, uint64_t number, bool damaged,
			       struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		txn_run(&txn,
			"UPDATE manifest SET damaged = ?1 WHERE number = ?2 AND damaged != ?1",
			SQL_ARGS(sql_int(damaged), sql_int(number)));
	return txn.rc;
}

int index_manifest_remove(struct index *index, uint64_t number, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		if (!txn_run(&txn,
			     "DELETE FROM manifest WHERE number = ? AND NOT cited AND counted = 0",
			     SQL_ARGS(sql_int(number))))
			txn_refuse(&txn, ERROR_NOT_FOUND, "the index was rebuilt meanwhile");
	return txn.rc;
}

int index_find_uncounted(struct index *index, uint64_t *run, int64_t *id, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		sqlite3_stmt *row =
			txn_first(&txn,
				  "SELECT run, id FROM checkpoint WHERE unreadable UNION ALL"
				  " SELECT run, id FROM manifest INDEXED BY manifest_unsettled"
				  " WHERE (NOT cited OR counted != chunks) AND cited",
				  NULL);
		if (row) {
			*run = (uint64_t)sqlite3_column_int64(row, 0);
			*id = sqlite3_column_int64(row, 1);
		}
	}
	return txn.rc;
}
