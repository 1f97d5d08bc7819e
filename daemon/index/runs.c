/* Statements about runs. */
#include "daemon/index/txn.h"

#include <stdio.h>
#include <stdlib.h>

#define JOBS_REMEMBERED 1000 /* for each user */

#define SELECT_RUN "SELECT number, uid, name, last_id, policy, mirror FROM run "

int index_run_put(struct index *index, const struct run *run, int64_t mark, struct error *err)
{
	char *policy = json_dumps(run->policy, JSON_COMPACT);
	char *mirror = json_dumps(run->mirror, JSON_COMPACT);
	bool dumped = (policy || !run->policy) && (mirror || !run->mirror);
	struct txn txn = TXN(index, err);
	while (dumped && txn_attempt(&txn))
		txn_run(&txn,
			"INSERT INTO run(number, uid, name, last_id, policy, mark, mirror)"
			" VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT(number) DO UPDATE"
			" SET uid = ?2, name = ?3, last_id = max(last_id, ?4), policy = ?5,"
			" mark = ?6, mirror = ?7, news = news + 1",
			SQL_ARGS(sql_int(run->number), sql_int(run->uid), sql_text(run->name),
				 sql_int(run->last_id), sql_text(policy), sql_int(mark),
				 sql_text(mirror)));
	free(policy);
	free(mirror);
	if (!dumped)
		return error_memory(err);
	return txn.rc;
}

int index_run_remove(struct index *index, uint64_t number, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		txn_run(&txn, "DELETE FROM run WHERE number = ? AND checkpoints = 0",
			SQL_ARGS(sql_int(number)));
	return txn.rc;
}

static int select_run(struct index *index, const char *sql, const struct sql_value *args,
		      struct run *run, struct error *err)
{
	struct run found = { 0 };
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		run_free(&found);
		sqlite3_stmt *row = txn_first(&txn, sql, args);
		if (!row)
			continue;
		found.number = (uint64_t)sqlite3_column_int64(row, 0);
		found.uid = (uid_t)sqlite3_column_int64(row, 1);
		snprintf(found.name, sizeof(found.name), "%s", sqlite3_column_text(row, 2));
		found.last_id = sqlite3_column_int64(row, 3);
		found.policy = txn_json(&txn, row, 4);
		found.mirror = txn_json(&txn, row, 5);
	}
	if (txn.rc < 0)
		run_free(&found);
	else
		*run = found;
	return txn.rc;
}

int index_run_get(struct index *index, uint64_t number, struct run *run, struct error *err)
{
	return select_run(index, SELECT_RUN "WHERE number = ?", SQL_ARGS(sql_int(number)), run,
			  err);
}

int index_run_find(struct index *index, uid_t uid, const char *name, struct run *run,
		   struct error *err)
{
	return select_run(index, SELECT_RUN "WHERE name = ? AND uid = ? ORDER BY number DESC",
			  SQL_ARGS(sql_text(name), sql_int(uid)), run, err);
}

int index_run_numbers(struct index *index, uid_t uid, const char *name, uint64_t after,
		      struct buffer *numbers, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		txn_integers(&txn,
			     "SELECT number FROM run WHERE number > ?1 AND uid BETWEEN ?2 AND ?3"
			     " AND (?4 IS NULL OR name = ?4) ORDER BY number",
			     SQL_ARGS(sql_int(after), sql_uids(uid), sql_text(name)), numbers);
	return txn.rc;
}

int index_run_pass_id(struct index *index, uid_t uid, const char *name, int64_t id,
		      struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn))
		txn_run(&txn, "UPDATE run SET last_id = max(last_id, ?) WHERE name = ? AND uid = ?",
			SQL_ARGS(sql_int(id), sql_text(name), sql_int(uid)));
	return txn.rc;
}

int index_job_meet(struct index *index, uid_t uid, const char *job, bool note, bool *known,
		   struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		*known = txn_integer(&txn, "SELECT 1 FROM job WHERE uid = ? AND name = ?",
				     SQL_ARGS(sql_int(uid), sql_text(job)));
		if (*known || !note)
			continue;
		txn_run(&txn, "INSERT INTO job VALUES (?, ?)",
			SQL_ARGS(sql_int(uid), sql_text(job)));
		txn_run(&txn,
			"DELETE FROM job WHERE rowid IN (SELECT rowid FROM job WHERE uid = ?"
			" ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
			SQL_ARGS(sql_int(uid), sql_int(JOBS_REMEMBERED)));
	}
	return txn.rc;
}

int index_run_totals(struct index *index, uint64_t run, struct run_totals *totals,
		     struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		sqlite3_stmt *row =
			txn_first(&txn,
				  "SELECT checkpoints, logical_bytes, bytes FROM run"
				  " LEFT JOIN run_size ON run = number WHERE number = ?",
				  SQL_ARGS(sql_int(run)));
		if (row)
			*totals = (struct run_totals){ sqlite3_column_int64(row, 0),
						       sqlite3_column_int64(row, 1),
						       sqlite3_column_int64(row, 2) };
	}
	return txn.rc;
}
