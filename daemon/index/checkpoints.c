/* Statements about checkpoints and their tags. */
#include "daemon/index/txn.h"
#include "proto/field.h"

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
			" ON CONFLICT(number) DO UPDATE SET cited = 1",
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
	const json_t *lineage = json_object_get(commit->facts, "lineage");
	bool has_cuts = json_array_size(json_object_get(lineage, "cuts")) > 0;
	char *cuts = has_cuts ? json_dumps(lineage, JSON_COMPACT) : NULL;

	struct txn txn = TXN(index, err);
	bool dumped = file && (cuts || !has_cuts) &&
		      (metrics || !json_object_get(commit->facts, "metrics"));
	while (dumped && txn_attempt(&txn)) {
		remove_row(&txn, commit->run, commit->id);
		txn_run(&txn,
			"INSERT INTO checkpoint"
			" VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, 0, ?, ?, ?, ?)",
			SQL_ARGS(sql_int(commit->run), sql_int(commit->id), sql_int(commit->step),
				 sql_text(commit->uuid), sql_real(commit->time_s),
				 sql_int(commit->complete), sql_int(nan),
				 sql_int(commit_is_thinned(commit)), sql_int(commit->unreadable),
				 sql_int(commit_logical_bytes(commit)), sql_int(mark),
				 sql_text(metrics), sql_text(file),
				 sql_int(commit_place(commit).position), sql_text(cuts),
				 sql_int(retention_best_step(
					 json_object_get(commit->facts, "meta"))),
				 sql_int(commit_part_count(commit) < commit->ranks)));
		insert_details(&txn, commit);

		/* The file may yet be read again, so what it was known to cite is kept. */
		if (commit->unreadable)
			txn_run(&txn, "UPDATE manifest SET cited = 1 WHERE run = ? AND id = ?",
				SQL_ARGS(sql_int(commit->run), sql_int(commit->id)));
	}
	free(cuts);
	free(metrics);
	free(file);
	json_decref(object);
	return dumped ? txn.rc : error_memory(err);
}

int index_checkpoint_remove(struct index *index, uint64_t run, int64_t id, struct error *err)
{
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		history_note_removal(&txn, run, id);
		remove_row(&txn, run, id);
	}
	return txn.rc;
}

/* That of the run's newest complete checkpoint, or NULL if nothing is abandoned. */
static json_t *newest_lineage(struct txn *txn, uint64_t run)
{
	sqlite3_stmt *row = txn_query(txn,
				      "SELECT lineage FROM checkpoint INDEXED BY checkpoint_order"
				      " WHERE run = ? AND complete" NEWEST_FIRST " LIMIT 1",
				      SQL_ARGS(sql_int(run)));
	return txn_row(txn, row) ? txn_json(txn, row, 0) : NULL;
}

/* Of a row that begins with these columns. */
#define PLACE "position, step, id"

static struct place place_of(sqlite3_stmt *row)
{
	return (struct place){ sqlite3_column_int64(row, 0), sqlite3_column_int64(row, 1),
			       sqlite3_column_int64(row, 2) };
}

/* The id that a query means, or 0. */
static int64_t find_id(struct txn *txn, uint64_t run, const json_t *newest,
		       struct checkpoint_query query)
{
	static const char *const queries[] = {
		[QUERY_LATEST] =
			"SELECT " PLACE ", 1 FROM checkpoint INDEXED BY checkpoint_order"
			" WHERE run = ?1 AND complete AND NOT (thinned AND ?2)" NEWEST_FIRST,
		[QUERY_HEALTHY] =
			"SELECT " PLACE ", 1 FROM checkpoint c INDEXED BY checkpoint_order"
			" WHERE run = ?1 AND complete AND NOT (thinned AND ?2) AND NOT nan"
			" AND NOT " IS_DAMAGED NEWEST_FIRST,
		[QUERY_STEP] =
			"SELECT " PLACE ", complete FROM checkpoint INDEXED BY checkpoint_step"
			" WHERE run = ?1 AND step = ?2 ORDER BY complete DESC, id DESC",
		[QUERY_IDS] = "SELECT " PLACE ", 0 FROM checkpoint"
			      " WHERE run = ?1 AND id BETWEEN ?2 AND ?3 ORDER BY id DESC",
		[QUERY_TAG] = "SELECT 0, 0, id, 0 FROM tag WHERE run = ?1 AND tag = ?2"
			      " ORDER BY number DESC, id DESC",
		[QUERY_UUID] = "SELECT 0, 0, id, 0 FROM checkpoint WHERE run = ?1 AND uuid = ?2",
	};
	struct sql_value args[4] = { sql_int(run), sql_int(query.unthinned) };
	if (query.by == QUERY_STEP)
		args[1] = sql_int(query.step);
	if (query.by == QUERY_TAG || query.by == QUERY_UUID)
		args[1] = sql_text(query.text);
	if (query.by == QUERY_IDS) {
		args[1] = sql_int(query.first_id);
		args[2] = sql_int(query.last_id);
	}

	/* The last column says whether the row is to be passed over if it is abandoned. */
	int64_t first = 0;
	for (sqlite3_stmt *row = txn_query(txn, queries[query.by], args); txn_row(txn, row);) {
		struct place place = place_of(row);
		first = first ? first : place.id;
		if (!sqlite3_column_int(row, 3))
			return first;
		if (lineage_standing(newest, place) == ON_LINE)
			return place.id;
	}
	return query.by == QUERY_STEP ? first : 0;
}

int index_checkpoint_get(struct index *index, uint64_t run, int64_t id, struct commit *commit,
			 struct error *err)
{
	static const char sql[] = "SELECT " PLACE ", file, complete, unreadable, " IS_DAMAGED
				  " FROM checkpoint c WHERE run = ? AND id = ?";
	json_t *object = NULL;
	struct commit state = { 0 };
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		sqlite3_stmt *row = txn_first(&txn, sql, SQL_ARGS(sql_int(run), sql_int(id)));
		if (!row)
			continue;
		json_decref(object);
		object = txn_json(&txn, row, 3);
		struct place place = place_of(row);
		state.complete = sqlite3_column_int(row, 4);
		state.unreadable = sqlite3_column_int(row, 5);
		state.damaged = sqlite3_column_int(row, 6);

		json_t *newest = newest_lineage(&txn, run);
		struct checkpoint_query of_step = { QUERY_STEP, .step = place.step };
		state.abandoned = lineage_standing(newest, place) != ON_LINE;
		state.superseded = state.complete && find_id(&txn, run, newest, of_step) != id;
		json_decref(newest);
	}
	int rc = txn.rc < 0 ? txn.rc : commit_from_json(object, run, id, commit, err);
	json_decref(object);
	if (rc == 0) {
		commit->unreadable = state.unreadable;
		commit->damaged = state.damaged;
		commit->superseded = state.superseded;
		commit->abandoned = state.abandoned;
	}
	return rc;
}

int index_checkpoint_find(struct index *index, uint64_t run, struct checkpoint_query query,
			  int64_t *id, struct error *err)
{
	int64_t found = 0;
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		json_t *newest = newest_lineage(&txn, run);
		found = find_id(&txn, run, newest, query);
		json_decref(newest);
	}
	if (txn.rc == 0 && !found)
		return error_set(err, ERROR_NOT_FOUND, "there is no such checkpoint");
	if (txn.rc == 0)
		*id = found;
	return txn.rc;
}

int index_run_health(struct index *index, uint64_t run, int64_t newest_id,
		     struct run_health *health, struct error *err)
{
	/* Both indexes hold only what is damaged, so a long run costs no more than a short one. */
	static const char sql[] =
		"SELECT count(*), (SELECT nan FROM checkpoint WHERE id = ?1 AND run = ?2) FROM ("
		" SELECT id FROM manifest INDEXED BY manifest_damaged"
		"  WHERE damaged AND uid >= 0 AND cited AND run = ?2"
		" UNION SELECT id FROM checkpoint INDEXED BY checkpoint_unreadable"
		"  WHERE unreadable AND run = ?2)";
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		sqlite3_stmt *row =
			txn_first(&txn, sql, SQL_ARGS(sql_int(newest_id), sql_int(run)));
		if (row)
			*health = (struct run_health){ sqlite3_column_int64(row, 0),
						       sqlite3_column_int(row, 1) };
	}
	return txn.rc;
}

int index_checkpoint_ids(struct index *index, uint64_t run, int64_t after, int limit,
			 struct buffer *ids, struct error *err)
{
	const char *sql =
		limit < 0 ? "SELECT id FROM (SELECT " PLACE " FROM checkpoint"
			    " INDEXED BY checkpoint_order WHERE run = ? AND id > ?" NEWEST_FIRST
			    " LIMIT ?)" OLDEST_FIRST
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

int index_retention_items(struct index *index, const struct run *run, bool with_metrics,
			  struct buffer *items, struct error *err)
{
	/* An unreadable commit file may have had a tag, so only its owner can delete it. */
	static const char sql[] =
		"SELECT " PLACE ", time, complete, NOT nan AND NOT " IS_DAMAGED ", unreadable OR"
		" EXISTS (SELECT 1 FROM tag t WHERE t.run = c.run AND t.id = c.id), metrics,"
		" best_step, partial FROM checkpoint c WHERE run = ?" OLDEST_FIRST;
	struct txn txn = TXN(index, err);
	while (txn_attempt(&txn)) {
		retention_items_free(items);
		json_t *newest = newest_lineage(&txn, run->number);
		sqlite3_stmt *row = txn_query(&txn, sql, SQL_ARGS(sql_int(run->number)));
		while (txn.rc == 0 && txn_row(&txn, row)) {
			struct place place = place_of(row);
			struct retention_item item = {
				.id = place.id,
				.step = place.step,
				.position = place.position,
				.standing = lineage_standing(newest, place),
				.time_s = sqlite3_column_double(row, 3),
				.complete = sqlite3_column_int(row, 4),
				.healthy = sqlite3_column_int(row, 5),
				.tagged = sqlite3_column_int(row, 6),
				.metrics = with_metrics ? txn_json(&txn, row, 7) : NULL,
				.best_step = sqlite3_column_int64(row, 8),
				.names_best = sqlite3_column_int64(row, 8) >= 0,
			};
			item.doubtful = position_generation(place.position) <
						field_integer(newest, "generation") &&
					!run_has_copied(run, place.id) &&
					(sqlite3_column_int(row, 9) || item.standing == ABANDONED);
			txn_collect(&txn, items, &item, sizeof(item));
		}
		json_decref(newest);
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
