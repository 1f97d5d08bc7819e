/* Runs statements, and tries a transaction again on a new index when SQLite fails. */
#include "daemon/index/database.h"

/* A batch is committed after this many changes to rows. */
#define BATCH_CHANGES 32768
#define LARGE_BATCH_CHANGES 1000000

static _Thread_local struct index_batch *open_batch;

static void note(struct txn *txn, int rc)
{
	if (rc == SQLITE_OK || rc == SQLITE_ROW || rc == SQLITE_DONE || txn->failure)
		return;
	txn->failure = rc;
	sqlite3 *db = txn->index->db;
	error_format(txn->err, ERROR_INDEX, "%s",
		     db && sqlite3_errcode(db) == rc ? sqlite3_errmsg(db) : sqlite3_errstr(rc));
}

void txn_refuse(struct txn *txn, int code, const char *message)
{
	if (!txn->failure && txn->rc == 0)
		txn->rc = error_set(txn->err, code, "%s", message);
}

/* The count wraps around, so only differences mean anything. */
static uint32_t total_changes(const struct index *index)
{
	return index->db ? (uint32_t)sqlite3_total_changes(index->db) : 0;
}

static void end_transaction(struct txn *txn, bool commit)
{
	sqlite3 *db = txn->index->db;
	for (sqlite3_stmt *at = NULL; db && (at = sqlite3_next_stmt(db, at));)
		if (sqlite3_stmt_busy(at))
			sqlite3_reset(at);
	if (commit)
		txn_run(txn, "COMMIT", NULL);
	if (db && !sqlite3_get_autocommit(db))
		sqlite3_exec(db, "ROLLBACK", NULL, NULL, NULL);
}

static bool is_due(const struct txn *txn)
{
	uint32_t changes = total_changes(txn->index);
	if (open_batch && !txn->must_commit)
		return changes - txn->index->committed_changes >=
		       (open_batch->large ? LARGE_BATCH_CHANGES : BATCH_CHANGES);
	return txn->must_commit || changes != txn->changes_before;
}

/* SQLite's transaction stays open while it has only read, as ending it costs more than a lookup.
 * There is no other connection to keep waiting. */
static void finish(struct txn *txn)
{
	struct index *index = txn->index;
	bool undo = txn->rc < 0 && total_changes(index) != txn->changes_before;

	/* What a batch has left uncommitted is undone with it. */
	if (undo && txn->changes_before != index->committed_changes)
		note(txn, SQLITE_ABORT);

	if (undo || txn->failure)
		end_transaction(txn, false);
	else if (is_due(txn))
		end_transaction(txn, true);
}

/* True if the attempt failed in SQLite, and there is a new index to try it on. */
static bool recover(struct txn *txn)
{
	if (!txn->failure)
		return false;
	if (txn->attempts > 2) {
		txn->rc = error_prefix(txn->err, "index");
		return false;
	}
	bool try_disk =
		txn->attempts == 1 && txn->failure != SQLITE_FULL && !txn->rebuild_in_memory;
	struct error cause = *txn->err;
	txn->rc = database_replace(txn->index, cause.message, try_disk, txn->err);
	txn->failure = 0;
	return txn->rc == 0;
}

bool txn_attempt(struct txn *txn)
{
	if (txn->attempts == 0) {
		index_lock(txn->index);
	} else {
		finish(txn);
		if (!recover(txn)) {
			index_unlock(txn->index);
			return false;
		}
	}
	txn->attempts++;
	if (!txn->index->db || sqlite3_get_autocommit(txn->index->db)) {
		txn->index->committed_changes = total_changes(txn->index);
		txn_run(txn, "BEGIN", NULL);
	}
	txn->changes_before = total_changes(txn->index);
	return true;
}

void index_batch_begin(struct index *index, struct index_batch *batch)
{
	batch->outer = open_batch;
	batch->large |= open_batch && open_batch->large;
	open_batch = batch;
	if (batch->large && index->db)
		sqlite3_exec(index->db, BATCH_CACHE, NULL, NULL, NULL);
}

int index_batch_end(struct index *index, struct index_batch *batch, int rc, struct error *err)
{
	struct error later;
	open_batch = batch->outer;
	struct txn txn = TXN(index, rc < 0 ? &later : err);
	txn.must_commit = true;
	while (txn_attempt(&txn))
		continue;
	if (batch->large && !(open_batch && open_batch->large) && index->db)
		sqlite3_exec(index->db, USUAL_CACHE, NULL, NULL, NULL);
	return rc < 0 ? rc : txn.rc;
}

int sql_bind(sqlite3_stmt *statement, const struct sql_value *args)
{
	int rc = SQLITE_OK;
	for (int i = 0; rc == SQLITE_OK && args && args[i].type != SQL_END; i++) {
		const struct sql_value *arg = &args[i];
		if (arg->type == SQL_INT)
			rc = sqlite3_bind_int64(statement, i + 1, arg->integer);
		else if (arg->type == SQL_REAL)
			rc = sqlite3_bind_double(statement, i + 1, arg->real);
		else if (arg->type == SQL_TEXT)
			rc = sqlite3_bind_text(statement, i + 1, arg->bytes, -1, SQLITE_STATIC);
		else if (arg->type == SQL_DIGEST)
			rc = sqlite3_bind_blob(statement, i + 1, arg->bytes, DIGEST_BYTES,
					       SQLITE_STATIC);
		else
			rc = sqlite3_bind_null(statement, i + 1);
	}
	return rc;
}

sqlite3_stmt *txn_query(struct txn *txn, const char *sql, const struct sql_value *args)
{
	struct index *index = txn->index;
	if (!index->db)
		note(txn, SQLITE_CANTOPEN);
	if (txn->failure)
		return NULL;

	size_t slot = (uintptr_t)sql * 0x9e3779b97f4a7c15 >> 56;
	while (index->statements[slot].sql && index->statements[slot].sql != sql)
		slot = (slot + 1) % STATEMENT_SLOTS;
	sqlite3_stmt **prepared = &index->statements[slot].prepared;
	index->statements[slot].sql = sql;
	if (!*prepared)
		note(txn, sqlite3_prepare_v3(index->db, sql, -1, SQLITE_PREPARE_PERSISTENT,
					     prepared, NULL));
	if (txn->failure)
		return NULL;
	sqlite3_reset(*prepared);
	note(txn, sql_bind(*prepared, args));
	return *prepared;
}

bool txn_row(struct txn *txn, sqlite3_stmt *rows)
{
	if (txn->failure)
		return false;
	int rc = sqlite3_step(rows);
	note(txn, rc);
	return rc == SQLITE_ROW;
}

int txn_run(struct txn *txn, const char *sql, const struct sql_value *args)
{
	sqlite3_stmt *rows = txn_query(txn, sql, args);
	while (txn_row(txn, rows))
		continue;
	return txn->failure ? 0 : sqlite3_changes(txn->index->db);
}

sqlite3_stmt *txn_first(struct txn *txn, const char *sql, const struct sql_value *args)
{
	sqlite3_stmt *rows = txn_query(txn, sql, args);
	if (txn_row(txn, rows))
		return rows;
	txn_refuse(txn, ERROR_NOT_FOUND, "it is not in the store, or no longer");
	return NULL;
}

int64_t txn_integer(struct txn *txn, const char *sql, const struct sql_value *args)
{
	sqlite3_stmt *rows = txn_query(txn, sql, args);
	return txn_row(txn, rows) ? sqlite3_column_int64(rows, 0) : 0;
}

void txn_collect(struct txn *txn, struct buffer *out, const void *item, size_t size)
{
	buffer_put(out, item, size);
	if (out->failed)
		txn_refuse(txn, -ENOMEM, "out of memory");
}

void txn_integers(struct txn *txn, const char *sql, const struct sql_value *args,
		  struct buffer *out)
{
	out->size = 0;
	for (sqlite3_stmt *rows = txn_query(txn, sql, args); txn_row(txn, rows);) {
		int64_t value = sqlite3_column_int64(rows, 0);
		txn_collect(txn, out, &value, sizeof(value));
	}
}

json_t *txn_json(struct txn *txn, sqlite3_stmt *row, int column)
{
	const char *text = (const char *)sqlite3_column_text(row, column);
	json_t *value = text ? json_loads(text, 0, NULL) : NULL;
	if (text && !value)
		txn_refuse(txn, -ENOMEM, "out of memory");
	return value;
}
