/* Statements about checkpoints and their tags. */
#include "daemon/index/txn.h"

#include <stdlib.h>

/* Of the checkpoint `c`. */
#define IS_DAMAGED                                                                                 \
	"(c.unreadable OR EXISTS (SELECT 1 FROM manifest m INDEXED BY manifest_checkpoint"         \
	" WHERE m.run = c.run AND m.id = c.id AND m.cited AND m.damaged))"

static void remove_row(struct txn *txn, uint64_t run, int64_t id)
{
	txn_run(txn, "DELETE FROM checkpoint WHERE run = ? AND id = ?",
		SQL_ARGS(sql_int(run), sql_int(id)));
}

static void insert_details(struct txn *txn, const struct commit *commit)
{
	const char *tag;
	json_t *number;
	json_object_foreach(commit->tags, tag, number)
		txn_run(txn, "INSERT INTO tag VALUES (?, ?, ?, ?)",
			SQL_ARGS(sql_int(commit->run), sql_int(commit->id), sql_text(tag),
				 sql_int(json_integer_value(number))));
	for (size_t i = 0; i < commit_part_count(commit); i++)
		txn_run(txn,
			"INSERT INTO manifest(number, uid, run, id, cited) VALUES (?, ?, ?, ?, 1)"
			" ON CONFLICT DO UPDATE SET cited = 1",
			SQL_ARGS(sql_int(commit_part_at(commit, i)->manifest), sql_int(commit->uid),
				 sql_int(commit->run), sql_int(commit->id)));
}

int index_checkpoint_put(struct index *index, const struct commit *commit, int64_t mark,
			 struct error *err)
{
	json_t *object = commit_to_json(commit);
	char *file = json_dumps(object, JSON_COMPACT);
	char *metrics = json_dumps(json_object_get(commit->facts, "metrics"), JSON_COMPACT);
	bool nan = commit->nan_elsewhere || commit_nan_count(commit) > 0;

	struct txn txn = TXN(index, err);
	bool dumped = file && (metrics || !json_object_get(commit->facts, "metrics"));
	while (dumped && txn_attempt(&txn)) {
		remove_row(&txn, commit->run, commit->id);
		txn_run(&txn,
			"INSERT INTO checkpoint VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0)",
			SQL_ARGS(sql_int(commit->run), sql_int(commit->id), sql_int(commit->step),
				 sql_text(commit->uuid), sql_real(commit->time_s),
				 sql_int(commit->complete), sql_int(nan),
				 sql_int(commit_is_thinned(commit)), sql_int(commit->unreadable),
				 sql_int(commit_logical_bytes(commit)), sql_int(mark),
				 sql_text(metrics), sql_text(file)));
		insert_details(&txn, commit);

		/* The file may yet be read again, so what it was known to cite is kept. */
		if (commit->unreadable)
			txn_run(&txn, "UPDATE manifest SET cited = 1 WHERE run = ? AND id = ?",
				SQL_ARGS(sql_int(commit->run), sql_int(commit->id)));
	}
	free(metrics);
	free(file);
	json_decref(object);
	return dumped ? txn.rc : error_memory(err);
}

int index_checkpoint_remove(struct index *index, uint64_t run, int64_t id, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		remove_row(&txn, run, id);
		history_note_removal(&txn, run, id);
	}
	return txn.rc;
}

int index_checkpoint_get(struct index *index, uint64_t run, int64_t id, struct commit *commit,
			 struct error *err)
{
	static const char sql[] =
		"SELECT file, unreadable, " IS_DAMAGED ", c.complete AND EXISTS ("
		" SELECT 1 FROM checkpoint n INDEXED BY checkpoint_step WHERE n.run = c.run"
		" AND n.step = c.step AND n.complete = 1 AND n.id > c.id)"
		" FROM checkpoint c WHERE run = ? AND id = ?";
	json_t *object = NULL;
	bool unreadable = false, damaged = false, superseded = false;
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		sqlite3_stmt *row = txn_first(&txn, sql, SQL_ARGS(sql_int(run), sql_int(id)));
		if (!row)
			continue;
		json_decref(object);
		object = txn_json(&txn, row, 0);
		unreadable = sqlite3_column_int(row, 1);
		damaged = sqlite3_column_int(row, 2);
		superseded = sqlite3_column_int(row, 3);
	}
	int rc = txn.rc < 0 ? txn.rc : commit_from_json(object, run, id, commit, err);
	json_decref(object);
	if (rc == 0) {
		commit->unreadable = unreadable;
		commit->damaged = damaged;
		commit->superseded = superseded;
	}
	return rc;
}

int index_checkpoint_find(struct index *index, uint64_t run, struct checkpoint_query query,
			  int64_t *id, struct error *err)
{
	static const char *const queries[] = {
		[QUERY_LATEST] = "SELECT id FROM checkpoint WHERE run = ?1 AND complete"
				 " AND NOT (thinned AND ?2) ORDER BY id DESC",
		[QUERY_HEALTHY] = "SELECT id FROM checkpoint c WHERE run = ?1 AND complete"
				  " AND NOT (thinned AND ?2) AND NOT nan AND NOT " IS_DAMAGED
				  " ORDER BY id DESC",
		[QUERY_STEP] = "SELECT id FROM checkpoint WHERE run = ?1 AND step = ?2"
			       " ORDER BY complete DESC, id DESC",
		[QUERY_TAG] = "SELECT id FROM tag WHERE run = ?1 AND tag = ?2"
			      " ORDER BY number DESC, id DESC",
		[QUERY_UUID] = "SELECT id FROM checkpoint WHERE run = ?1 AND uuid = ?2",
	};
	struct sql_value wanted = sql_int(query.by == QUERY_STEP ? query.step : query.unthinned);
	if (query.by == QUERY_TAG || query.by == QUERY_UUID)
		wanted = sql_text(query.text);

	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		sqlite3_stmt *row =
			txn_first(&txn, queries[query.by], SQL_ARGS(sql_int(run), wanted));
		if (row)
			*id = sqlite3_column_int64(row, 0);
	}
	return txn.rc;
}

int index_checkpoint_ids(struct index *index, uint64_t run, int64_t after, int limit,
			 struct buffer *ids, struct error *err)
{
	const char *sql = limit < 0 ? "SELECT id FROM (SELECT id FROM checkpoint WHERE run = ?"
				      " AND id > ? ORDER BY id DESC LIMIT ?) ORDER BY id"
				    : "SELECT id FROM checkpoint WHERE run = ? AND id > ?"
				      " ORDER BY id LIMIT ?";
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		txn_integers(&txn, sql, SQL_ARGS(sql_int(run), sql_int(after), sql_int(abs(limit))),
			     ids);
	return txn.rc;
}

void retention_items_free(struct buffer *items)
{
	for (size_t i = 0; i < BUFFER_COUNT(items, struct retention_item); i++)
		json_decref((json_t *)BUFFER_ITEMS(items, struct retention_item)[i].metrics);
	buffer_free(items);
}

int index_retention_items(struct index *index, uint64_t run, bool with_metrics,
			  struct buffer *items, struct error *err)
{
	/* An unreadable commit file may have had a tag, so only its owner can delete it. */
	static const char sql[] =
		"SELECT id, step, time, complete, NOT nan AND NOT " IS_DAMAGED ", unreadable OR"
		" EXISTS (SELECT 1 FROM tag t WHERE t.run = c.run AND t.id = c.id), metrics"
		" FROM checkpoint c WHERE run = ? ORDER BY id";
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		retention_items_free(items);
		sqlite3_stmt *row = txn_query(&txn, sql, SQL_ARGS(sql_int(run)));
		while (txn.rc == 0 && txn_row(&txn, row)) {
			struct retention_item item = {
				.id = sqlite3_column_int64(row, 0),
				.step = sqlite3_column_int64(row, 1),
				.time_s = sqlite3_column_double(row, 2),
				.complete = sqlite3_column_int(row, 3),
				.healthy = sqlite3_column_int(row, 4),
				.tagged = sqlite3_column_int(row, 5),
				.metrics = with_metrics ? txn_json(&txn, row, 6) : NULL,
			};
			txn_collect(&txn, items, &item, sizeof(item));
		}
	}
	return txn.rc;
}

int index_next_tag_number(struct index *index, uint64_t run, const char *tag, int64_t *number,
			  struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		*number = 1 + txn_integer(&txn,
					  "SELECT max(number) FROM tag WHERE run = ? AND tag = ?",
					  SQL_ARGS(sql_int(run), sql_text(tag)));
	return txn.rc;
}

int index_tag_names(struct index *index, uint64_t run, int limit, struct buffer *names,
		    struct error *err)
{
	static const char sql[] = "SELECT DISTINCT tag FROM tag WHERE run = ? ORDER BY tag LIMIT ?";
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		names->size = 0;
		sqlite3_stmt *row = txn_query(&txn, sql, SQL_ARGS(sql_int(run), sql_int(limit)));
		while (txn_row(&txn, row)) {
			const unsigned char *name = sqlite3_column_text(row, 0);
			if (name)
				txn_collect(&txn, names, name,
					    (size_t)sqlite3_column_bytes(row, 0) + 1);
		}
	}
	return txn.rc;
}
