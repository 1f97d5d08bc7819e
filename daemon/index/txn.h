/* Transactions, for the files of daemon/index alone:
 *
 *	struct txn txn = TXN(index, err);
 *	while (txn_attempt(&txn))
 *		txn_run(&txn, "DELETE FROM run WHERE number = ?", SQL_ARGS(sql_int(number)));
 *	return txn.rc;
 *
 * After a statement fails, the rest of that attempt does nothing. The body runs again if the index
 * had to be made anew, so it sets its outputs afresh, and is never left by break or return. */
#pragma once

#include "daemon/index/index.h"

#include <sqlite3.h>

struct txn {
	struct index *index;
	struct error *err;
	int rc;
	int attempts;
	int failure; /* SQLite's */
	uint32_t changes_before;
	bool must_commit; /* even in a batch, or if no row has changed */
	bool rebuild_in_memory;
};

#define TXN(of_index, to_err) ((struct txn){ .index = (of_index), .err = (to_err) })

/* The first call locks and begins. The next commits and unlocks, or else begins again. */
bool txn_attempt(struct txn *txn);

/* Sets the result to one that is no fault of SQLite's. */
void txn_refuse(struct txn *txn, int code, const char *message);

struct sql_value {
	enum {
		SQL_END,
		SQL_NULL,
		SQL_INT,
		SQL_REAL,
		SQL_TEXT,
		SQL_DIGEST
	} type;
	union {
		int64_t integer;
		double real;
		const void *bytes;
	};
};

#define SQL_ARGS(...) ((const struct sql_value[]){ __VA_ARGS__, { .type = SQL_END } })
#define sql_int(value) ((struct sql_value){ SQL_INT, .integer = (int64_t)(value) })
#define sql_real(value) ((struct sql_value){ SQL_REAL, .real = (value) })
#define sql_text(text) ((struct sql_value){ SQL_TEXT, .bytes = (text) })	 /* or NULL */
#define sql_digest(digest) ((struct sql_value){ SQL_DIGEST, .bytes = (digest) }) /* or NULL */

/* The owners from ?N to ?N+1: one, or all for UID_ANY. */
#define sql_uids(uid) sql_int((uid) == UID_ANY ? 0 : (uid)), sql_int(uid)

/* Statements are kept by the address of `sql`, so it must be a literal. `args` may be NULL, and
 * must outlive the rows. */
sqlite3_stmt *txn_query(struct txn *txn, const char *sql, const struct sql_value *args);
bool txn_row(struct txn *txn, sqlite3_stmt *rows);

/* Gives the number of rows changed. */
int txn_run(struct txn *txn, const char *sql, const struct sql_value *args);

/* The first row; or NULL, with the result set to ERROR_NOT_FOUND. */
sqlite3_stmt *txn_first(struct txn *txn, const char *sql, const struct sql_value *args);

/* The first column of the first row, or 0. */
int64_t txn_integer(struct txn *txn, const char *sql, const struct sql_value *args);

/* Sets `out` to the first column of every row, as int64. */
void txn_integers(struct txn *txn, const char *sql, const struct sql_value *args,
		  struct buffer *out);

/* buffer_put, whose failure becomes the result. */
void txn_collect(struct txn *txn, struct buffer *out, const void *item, size_t size);

/* NULL for a NULL column. */
json_t *txn_json(struct txn *txn, sqlite3_stmt *row, int column);

/* False unless the column holds one. */
bool sql_read_digest(sqlite3_stmt *row, int column, struct digest *digest);

/* The run's order, which place_compare defines. */
#define OLDEST_FIRST " ORDER BY position, step, id"
#define NEWEST_FIRST " ORDER BY position DESC, step DESC, id DESC"

/* Notes what a checkpoint's removal gives compaction to do. Call it before the row goes. */
void history_note_removal(struct txn *txn, uint64_t run, int64_t id);

int sql_bind(sqlite3_stmt *statement, const struct sql_value *args);
