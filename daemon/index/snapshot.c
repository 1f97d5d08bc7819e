/* Fills a snapshot. */
#include "daemon/index/snapshot.h"

#include "daemon/index/txn.h"
#include "proto/frame.h"
#include "proto/policy.h"

#include <stdlib.h>

enum table {
	RUNS,
	CHECKPOINTS,
	METRICS,
	TAGS,
	TABLES
};

static const char schema[] =
	"PRAGMA journal_mode = OFF;"
	"CREATE TABLE runs(run TEXT, owner TEXT, uid INTEGER, checkpoints INTEGER,"
	" newest_step INTEGER, last_saved REAL, logical_bytes INTEGER, policy TEXT,"
	" mirror TEXT, unmirrored INTEGER, unmirrored_since REAL);"
	"CREATE TABLE checkpoints(run TEXT, owner TEXT, uid INTEGER, id INTEGER, step INTEGER,"
	" time REAL, uuid TEXT, kind TEXT, complete INTEGER, healthy INTEGER, damaged INTEGER,"
	" nan_count INTEGER, superseded INTEGER, thinned INTEGER, ranks INTEGER,"
	" logical_bytes INTEGER, host TEXT, meta TEXT, abandoned INTEGER, mirrored INTEGER);"
	"CREATE TABLE metrics(run TEXT, owner TEXT, id INTEGER, step INTEGER, name TEXT, value "
	"REAL);"
	"CREATE TABLE tags(run TEXT, owner TEXT, id INTEGER, step INTEGER, tag TEXT);";

/* A parameter is named for the field of the description that fills it, or else for `extra`. */
static const char *const inserts[TABLES] = {
	"INSERT INTO runs VALUES (:run, :owner, :uid, :checkpoints, :newest_step, :time,"
	" :logical_bytes, @policy, :mirror, :unmirrored, :unmirrored_since)",
	"INSERT INTO checkpoints VALUES (:run, :owner, :uid, :id, :step, :time, :uuid, :kind,"
	" :complete, :healthy, :damaged, :nan_count, :superseded, :thinned, :ranks,"
	" :logical_bytes, :host, @meta, :abandoned, :mirrored)",
	"INSERT INTO metrics VALUES (:run, :owner, :id, :step, @name, @value)",
	"INSERT INTO tags VALUES (:run, :owner, :id, :step, @tag)",
};

struct snapshot {
	sqlite3 *db;
	sqlite3_stmt *inserts[TABLES];
};

static int failed(struct snapshot *snapshot, struct error *err)
{
	return error_set(err, -ENOMEM, "SQL: %s", sqlite3_errmsg(snapshot->db));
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
		rc = failed(made, err);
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
	int rc = done ? 0 : failed(snapshot, err);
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

int snapshot_image(struct snapshot *snapshot, struct buffer *out, struct error *err)
{
	sqlite3_int64 size;
	unsigned char *image = sqlite3_serialize(snapshot->db, "main", &size, 0);
	if (!image)
		return error_memory(err);
	buffer_put(out, image, (size_t)size);
	sqlite3_free(image);
	return out->failed ? error_memory(err) : 0;
}
