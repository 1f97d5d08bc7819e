/* Fills a snapshot, and runs an untrusted query on it. */
#include "daemon/index/snapshot.h"

#include "daemon/index/txn.h"
#include "proto/deadline.h"
#include "proto/frame.h"
#include "proto/policy.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define QUERY_MS_MAX 30000
#define QUERY_MEMORY_BYTES_MAX (96 * MIB)
#define RESULT_BYTES_MAX (48 * MIB)
#define VALUE_BYTES_MAX (2 * MIB)
#define CELL_OVERHEAD_BYTES 40

enum table {
	RUNS,
	CHECKPOINTS,
	METRICS,
	TAGS,
	TABLES
};

static const char schema[] =
	"PRAGMA temp_store = MEMORY; PRAGMA journal_mode = OFF;"
	"CREATE TABLE runs(run TEXT, owner TEXT, uid INTEGER, checkpoints INTEGER,"
	" newest_step INTEGER, last_saved REAL, logical_bytes INTEGER, policy TEXT);"
	"CREATE TABLE checkpoints(run TEXT, owner TEXT, uid INTEGER, id INTEGER, step INTEGER,"
	" time REAL, uuid TEXT, kind TEXT, complete INTEGER, healthy INTEGER, damaged INTEGER,"
	" nan_count INTEGER, superseded INTEGER, thinned INTEGER, ranks INTEGER,"
	" logical_bytes INTEGER, host TEXT, meta TEXT);"
	"CREATE TABLE metrics(run TEXT, owner TEXT, id INTEGER, step INTEGER, name TEXT, value "
	"REAL);"
	"CREATE TABLE tags(run TEXT, owner TEXT, id INTEGER, step INTEGER, tag TEXT);";

/* A parameter is named for the field of the description that fills it, or else for `extra`. */
static const char *const inserts[TABLES] = {
	"INSERT INTO runs VALUES (:run, :owner, :uid, :checkpoints, :newest_step, :time,"
	" :logical_bytes, @policy)",
	"INSERT INTO checkpoints VALUES (:run, :owner, :uid, :id, :step, :time, :uuid, :kind,"
	" :complete, :healthy, :damaged, :nan_count, :superseded, :thinned, :ranks,"
	" :logical_bytes, :host, @meta)",
	"INSERT INTO metrics VALUES (:run, :owner, :id, :step, @name, @value)",
	"INSERT INTO tags VALUES (:run, :owner, :id, :step, @tag)",
};

struct snapshot {
	sqlite3 *db;
	sqlite3_stmt *inserts[TABLES];
	const atomic_bool *cancelled;
	struct deadline deadline;
	int64_t memory_bytes_max;
	const char *interruption;
};

static int failed(struct snapshot *snapshot, int code, struct error *err)
{
	return error_set(err, code, "SQL: %s",
			 snapshot->interruption ? snapshot->interruption
						: sqlite3_errmsg(snapshot->db));
}

int snapshot_new(struct snapshot **snapshot, struct error *err)
{
	struct snapshot *made = calloc(1, sizeof(*made));
	if (!made)
		return error_memory(err);
	int rc = sqlite3_open_v2(":memory:", &made->db, SQLITE_OPEN_READWRITE | SQLITE_OPEN_NOMUTEX,
				 NULL);
	if (rc == SQLITE_OK)
		rc = sqlite3_exec(made->db, schema, NULL, NULL, NULL);
	for (enum table table = 0; rc == SQLITE_OK && table < TABLES; table++)
		rc = sqlite3_prepare_v2(made->db, inserts[table], -1, &made->inserts[table], NULL);
	if (rc != SQLITE_OK) {
		rc = failed(made, -ENOMEM, err);
		snapshot_free(made);
		return rc;
	}
	*snapshot = made;
	return 0;
}

void snapshot_free(struct snapshot *snapshot)
{
	if (!snapshot)
		return;
	for (enum table table = 0; table < TABLES; table++)
		sqlite3_finalize(snapshot->inserts[table]);
	sqlite3_close(snapshot->db);
	free(snapshot);
}

static struct sql_value value_of(const json_t *field)
{
	if (json_is_string(field))
		return sql_text(json_string_value(field));
	if (json_is_real(field))
		return sql_real(json_real_value(field));
	if (json_is_integer(field) || json_is_boolean(field))
		return sql_int(json_integer_value(field) + json_is_true(field));
	return (struct sql_value){ .type = SQL_NULL };
}

static int insert(struct snapshot *snapshot, enum table table, const json_t *description,
		  const struct sql_value *extra, struct error *err)
{
	sqlite3_stmt *statement = snapshot->inserts[table];
	struct sql_value args[24] = { 0 };
	for (int i = 0; i < sqlite3_bind_parameter_count(statement); i++) {
		const char *name = sqlite3_bind_parameter_name(statement, i + 1);
		args[i] = name[0] == '@' ? *extra++
					 : value_of(json_object_get(description, name + 1));
	}
	bool done =
		sql_bind(statement, args) == SQLITE_OK && sqlite3_step(statement) == SQLITE_DONE;
	int rc = done ? 0 : failed(snapshot, -ENOMEM, err);
	sqlite3_reset(statement);
	return rc;
}

int snapshot_add_run(struct snapshot *snapshot, json_t *run, struct error *err)
{
	struct buffer policy = { 0 };
	policy_format(json_object_get(run, "policy"), &policy);
	int rc = insert(snapshot, RUNS, run, SQL_ARGS(sql_text(buffer_text(&policy))), err);
	buffer_free(&policy);
	return rc;
}

int snapshot_add_checkpoint(struct snapshot *snapshot, json_t *checkpoint, struct error *err)
{
	char *meta = json_dumps(json_object_get(checkpoint, "meta"), JSON_COMPACT);
	int rc = insert(snapshot, CHECKPOINTS, checkpoint, SQL_ARGS(sql_text(meta)), err);
	free(meta);

	const char *name;
	json_t *value;
	json_object_foreach(json_object_get(checkpoint, "metrics"), name, value)
		if (rc == 0)
			rc = insert(snapshot, METRICS, checkpoint,
				    SQL_ARGS(sql_text(name), sql_real(json_metric_value(value))),
				    err);
	const json_t *tags = json_object_get(checkpoint, "tags");
	for (size_t i = 0; rc == 0 && i < json_array_size(tags); i++)
		rc = insert(snapshot, TAGS, checkpoint, SQL_ARGS(value_of(json_array_get(tags, i))),
			    err);
	return rc;
}

static int authorize(void *context, int action, const char *first, const char *second,
		     const char *database, const char *trigger)
{
	(void)first, (void)database, (void)trigger;
	struct snapshot *snapshot = context;
	bool harmless =
		action == SQLITE_SELECT || action == SQLITE_READ || action == SQLITE_RECURSIVE;

	/* These two hand out or take addresses in the daemon. */
	if (action == SQLITE_FUNCTION)
		harmless = strcmp(second, "load_extension") != 0 &&
			   strcmp(second, "fts3_tokenizer") != 0;

	/* Table functions such as json_each declare themselves through the schema table, which no
	 * statement can really write. */
	if (action == SQLITE_UPDATE && strcmp(first, "sqlite_master") == 0)
		harmless = true;
	if (!harmless)
		snapshot->interruption = "queries are read-only: only SELECT is allowed";
	return harmless ? SQLITE_OK : SQLITE_DENY;
}

static int watch(void *context)
{
	struct snapshot *snapshot = context;
	if (*snapshot->cancelled)
		snapshot->interruption = "the query was cancelled";
	else if (deadline_passed(snapshot->deadline))
		snapshot->interruption = "the query took more than its limit of 30 seconds";
	else if (sqlite3_memory_used() > snapshot->memory_bytes_max)
		snapshot->interruption = "the query needs more than its limit of 96 MiB of memory";
	return snapshot->interruption != NULL;
}

static json_t *cell_json(sqlite3_stmt *row, int column)
{
	switch (sqlite3_column_type(row, column)) {
	case SQLITE_NULL:
		return json_null();
	case SQLITE_INTEGER:
		return json_integer(sqlite3_column_int64(row, column));
	case SQLITE_FLOAT:
		return json_metric(sqlite3_column_double(row, column));
	default: {
		const char *text = (const char *)sqlite3_column_text(row, column);
		return json_text(text ? text : "");
	}
	}
}

static int collect_rows(struct snapshot *snapshot, sqlite3_stmt *statement, json_t *result,
			struct error *err)
{
	int columns = sqlite3_column_count(statement), rc;
	for (int i = 0; i < columns; i++)
		json_array_append_new(json_object_get(result, "columns"),
				      json_text(sqlite3_column_name(statement, i)));

	size_t size = 0;
	while ((rc = sqlite3_step(statement)) == SQLITE_ROW && size <= RESULT_BYTES_MAX) {
		json_t *row = json_array();
		size += 3 * (size_t)CELL_OVERHEAD_BYTES;
		for (int i = 0; i < columns; i++) {
			json_t *cell = cell_json(statement, i);
			size += CELL_OVERHEAD_BYTES + json_string_length(cell);
			json_array_append_new(row, cell);
		}
		if (json_array_append_new(json_object_get(result, "rows"), row) < 0)
			return error_memory(err);
	}
	if (rc == SQLITE_ROW)
		snapshot->interruption = "the result is over its limit of 48 MiB; add a LIMIT";
	return rc == SQLITE_DONE ? 0 : failed(snapshot, ERROR_INVALID, err);
}

static int prepare_query(struct snapshot *snapshot, const char *sql, sqlite3_stmt **statement,
			 struct error *err)
{
	const char *rest;
	sqlite3_stmt *second = NULL;
	if (sqlite3_prepare_v2(snapshot->db, sql, -1, statement, &rest) != SQLITE_OK ||
	    sqlite3_prepare_v2(snapshot->db, rest, -1, &second, NULL) != SQLITE_OK)
		return failed(snapshot, ERROR_INVALID, err);
	sqlite3_finalize(second);
	if (!*statement || second || !sqlite3_stmt_readonly(*statement))
		return error_set(
			err, ERROR_INVALID,
			"SQL: give one read-only SELECT, over runs, checkpoints, metrics and "
			"tags");
	return 0;
}

int snapshot_query(struct snapshot *snapshot, const char *sql, const atomic_bool *cancelled,
		   json_t **result, struct error *err)
{
	snapshot->cancelled = cancelled;
	snapshot->deadline = deadline_in(QUERY_MS_MAX);
	snapshot->memory_bytes_max = sqlite3_memory_used() + (int64_t)QUERY_MEMORY_BYTES_MAX;
	sqlite3_limit(snapshot->db, SQLITE_LIMIT_LENGTH, VALUE_BYTES_MAX);
	sqlite3_limit(snapshot->db, SQLITE_LIMIT_COLUMN, 64);
	sqlite3_limit(snapshot->db, SQLITE_LIMIT_ATTACHED, 0);
	sqlite3_limit(snapshot->db, SQLITE_LIMIT_VDBE_OP, 25000);
	sqlite3_set_authorizer(snapshot->db, authorize, snapshot);
	sqlite3_progress_handler(snapshot->db, 100, watch, snapshot);

	sqlite3_stmt *statement = NULL;
	json_t *made = json_pack("{s:[],s:[]}", "columns", "rows");
	int rc = made ? prepare_query(snapshot, sql, &statement, err) : error_memory(err);
	if (rc == 0)
		rc = collect_rows(snapshot, statement, made, err);
	sqlite3_finalize(statement);
	if (rc < 0)
		json_decref(made);
	else
		*result = made;
	return rc;
}
