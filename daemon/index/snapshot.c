/* A snapshot travels as descriptions in JSON, and the query's process makes the tables. Red Hat's
 * SQLite is built without the calls that would pass a whole database. */
#include "daemon/index/snapshot.h"

#include "daemon/index/txn.h"
#include "proto/frame.h"
#include "proto/rules/policy.h"

#include <stdlib.h>
#include <string.h>

enum table {
	RUNS,
	CHECKPOINTS,
	METRICS,
	TAGS,
	OWNERS,
	TABLES
};

static const char schema[] =
	"PRAGMA journal_mode = OFF;"
	"CREATE TABLE runs(run TEXT, owner TEXT, uid INTEGER, checkpoints INTEGER,"
	" newest_step INTEGER, last_saved REAL, logical_bytes INTEGER, policy TEXT,"
	" mirror TEXT, unmirrored INTEGER, unmirrored_since REAL, stored_bytes INTEGER,"
	" trouble TEXT);"
	"CREATE TABLE checkpoints(run TEXT, owner TEXT, uid INTEGER, id INTEGER, step INTEGER,"
	" time REAL, uuid TEXT, kind TEXT, complete INTEGER, healthy INTEGER, damaged INTEGER,"
	" nan_count INTEGER, superseded INTEGER, thinned INTEGER, ranks INTEGER,"
	" logical_bytes INTEGER, host TEXT, meta TEXT, abandoned INTEGER, mirrored INTEGER);"
	"CREATE TABLE metrics(run TEXT, owner TEXT, id INTEGER, step INTEGER, name TEXT, value "
	"REAL);"
	"CREATE TABLE tags(run TEXT, owner TEXT, id INTEGER, step INTEGER, tag TEXT);"
	"CREATE TABLE owners(owner TEXT, uid INTEGER, runs INTEGER, checkpoints INTEGER,"
	" logical_bytes INTEGER, stored_bytes INTEGER, headroom_bytes INTEGER);";

/* A parameter :NAME is bound to that field of the JSON description, and @NAME to the next value of
 * `extra`. */
static const char *const inserts[TABLES] = {
	"INSERT INTO runs VALUES (:run, :owner, :uid, :checkpoints, :newest_step, :time,"
	" :logical_bytes, @policy, :mirror, :unmirrored, :unmirrored_since, :stored_bytes, "
	"@trouble)",
	"INSERT INTO checkpoints VALUES (:run, :owner, :uid, :id, :step, :time, :uuid, :kind,"
	" :complete, :healthy, :damaged, :nan_count, :superseded, :thinned, :ranks,"
	" :logical_bytes, :host, @meta, :abandoned, :mirrored)",
	"INSERT INTO metrics VALUES (:run, :owner, :id, :step, @name, @value)",
	"INSERT INTO tags VALUES (:run, :owner, :id, :step, @tag)",
	"INSERT INTO owners VALUES (:owner, :uid, :runs, :checkpoints, :logical_bytes,"
	" :stored_bytes, :headroom_bytes)",
};

/* Each record is the number of its table in one byte, a description, and a NUL. */
struct snapshot {
	struct buffer records;
};

int snapshot_new(struct snapshot **snapshot, struct error *err)
{
	*snapshot = calloc(1, sizeof(**snapshot));
	return *snapshot ? 0 : error_memory(err);
}

void snapshot_free(struct snapshot *snapshot)
{
	if (snapshot)
		buffer_free(&snapshot->records);
	free(snapshot);
}

static int add(struct snapshot *snapshot, uint8_t table, json_t *description, struct error *err)
{
	char *text = json_dumps(description, JSON_COMPACT);
	if (!text)
		return error_memory(err);
	buffer_put(&snapshot->records, &table, 1);
	buffer_put(&snapshot->records, text, strlen(text) + 1);
	free(text);
	return snapshot->records.failed ? error_memory(err) : 0;
}

int snapshot_add_run(struct snapshot *snapshot, json_t *run, struct error *err)
{
	return add(snapshot, RUNS, run, err);
}

int snapshot_add_checkpoint(struct snapshot *snapshot, json_t *checkpoint, struct error *err)
{
	return add(snapshot, CHECKPOINTS, checkpoint, err);
}

int snapshot_add_owner(struct snapshot *snapshot, json_t *owner, struct error *err)
{
	return add(snapshot, OWNERS, owner, err);
}

int snapshot_image(struct snapshot *snapshot, struct buffer *out, struct error *err)
{
	buffer_put(out, snapshot->records.data, snapshot->records.size);
	buffer_free(&snapshot->records);
	return out->failed ? error_memory(err) : 0;
}

struct tables {
	sqlite3 *db;
	sqlite3_stmt *inserts[TABLES];
};

static int failed(struct tables *tables, struct error *err)
{
	return error_set(err, -ENOMEM, "SQL: %s", sqlite3_errmsg(tables->db));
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

static int insert(struct tables *tables, enum table table, const json_t *description,
		  const struct sql_value *extra, struct error *err)
{
	sqlite3_stmt *statement = tables->inserts[table];
	struct sql_value args[24] = { 0 };
	for (int i = 0; i < sqlite3_bind_parameter_count(statement); i++) {
		const char *name = sqlite3_bind_parameter_name(statement, i + 1);
		args[i] = name[0] == '@' ? *extra++
					 : value_of(json_object_get(description, name + 1));
	}
	bool done =
		sql_bind(statement, args) == SQLITE_OK && sqlite3_step(statement) == SQLITE_DONE;
	int rc = done ? 0 : failed(tables, err);
	sqlite3_reset(statement);
	return rc;
}

static int insert_run(struct tables *tables, json_t *run, struct error *err)
{
	struct buffer policy = { 0 }, trouble = { 0 };
	policy_format(json_object_get(run, "policy"), &policy);
	size_t index;
	json_t *kind;
	json_array_foreach(json_object_get(run, "trouble"), index, kind)
		buffer_printf(&trouble, "%s%s", index ? "," : "", json_string_value(kind));
	int rc = insert(tables, RUNS, run,
			SQL_ARGS(sql_text(buffer_text(&policy)), sql_text(buffer_text(&trouble))),
			err);
	buffer_free(&policy);
	buffer_free(&trouble);
	return rc;
}

static int insert_checkpoint(struct tables *tables, json_t *checkpoint, struct error *err)
{
	char *meta = json_dumps(json_object_get(checkpoint, "meta"), JSON_COMPACT);
	int rc = insert(tables, CHECKPOINTS, checkpoint, SQL_ARGS(sql_text(meta)), err);
	free(meta);

	const char *name;
	json_t *value;
	json_object_foreach(json_object_get(checkpoint, "metrics"), name, value)
		if (rc == 0)
			rc = insert(tables, METRICS, checkpoint,
				    SQL_ARGS(sql_text(name), sql_real(json_metric_value(value))),
				    err);
	const json_t *tags = json_object_get(checkpoint, "tags");
	for (size_t i = 0; rc == 0 && i < json_array_size(tags); i++)
		rc = insert(tables, TAGS, checkpoint, SQL_ARGS(value_of(json_array_get(tags, i))),
			    err);
	return rc;
}

int snapshot_load(sqlite3 *db, const char *image, size_t size, struct error *err)
{
	struct tables tables = { .db = db };
	int rc = sqlite3_exec(db, schema, NULL, NULL, NULL);
	for (enum table table = 0; rc == SQLITE_OK && table < TABLES; table++)
		rc = sqlite3_prepare_v2(db, inserts[table], -1, &tables.inserts[table], NULL);
	if (rc != SQLITE_OK)
		rc = failed(&tables, err);

	for (size_t at = 0; rc == 0 && at < size;) {
		size_t length = strnlen(image + at + 1, size - at - 1);
		json_t *description = json_loadb(image + at + 1, length, JSON_ALLOW_NUL, NULL);
		if (!description)
			rc = error_memory(err);
		else if (image[at] == RUNS)
			rc = insert_run(&tables, description, err);
		else if (image[at] == OWNERS)
			rc = insert(&tables, OWNERS, description, SQL_ARGS(sql_text(NULL)), err);
		else
			rc = insert_checkpoint(&tables, description, err);
		json_decref(description);
		at += length + 2;
	}
	for (enum table table = 0; table < TABLES; table++)
		sqlite3_finalize(tables.inserts[table]);
	return rc;
}
