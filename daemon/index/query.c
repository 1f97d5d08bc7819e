/* Runs an untrusted query on a snapshot. */
#include "daemon/index/query.h"

#include "daemon/index/snapshot.h"
#include "daemon/store/fs.h"
#include "proto/buffer.h"
#include "proto/frame.h"
#include "proto/limits.h"

#include <fcntl.h>
#include <signal.h>
#include <sqlite3.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

#define QUERY_MEMORY_BYTES_MAX (96 * MIB)
#define RESULT_BYTES_MAX (48 * MIB)
#define VALUE_BYTES_MAX (2 * MIB)
#define CELL_OVERHEAD_BYTES 40

struct query {
	sqlite3 *db;
	const char *refusal;
};

static int failed(const struct query *query, struct error *err)
{
	const char *reason = sqlite3_errcode(query->db) == SQLITE_NOMEM
				     ? "the query needs more than its limit of 96 MiB of memory"
				     : sqlite3_errmsg(query->db);
	if (sqlite3_errcode(query->db) == SQLITE_TOOBIG)
		reason = "a value is over its limit of 2 MiB";
	return error_set(err, ERROR_INVALID, "SQL: %s", query->refusal ? query->refusal : reason);
}

static int authorize(void *context, int action, const char *first, const char *second,
		     const char *database, const char *trigger)
{
	(void)first, (void)database, (void)trigger;
	struct query *query = context;
	bool harmless =
		action == SQLITE_SELECT || action == SQLITE_READ || action == SQLITE_RECURSIVE;

	/* These two hand out or take addresses in the process. */
	if (action == SQLITE_FUNCTION)
		harmless = strcmp(second, "load_extension") != 0 &&
			   strcmp(second, "fts3_tokenizer") != 0;

	/* Table functions such as json_each declare themselves through the schema table, which no
	 * statement can really write. */
	if (action == SQLITE_UPDATE && strcmp(first, "sqlite_master") == 0)
		harmless = true;
	if (!harmless)
		query->refusal = "queries are read-only: only SELECT is allowed";
	return harmless ? SQLITE_OK : SQLITE_DENY;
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

static int collect_rows(struct query *query, sqlite3_stmt *statement, json_t *result,
			struct error *err)
{
	int columns = sqlite3_column_count(statement), rc = SQLITE_ROW;
	for (int i = 0; i < columns; i++)
		json_array_append_new(json_object_get(result, "columns"),
				      json_text(sqlite3_column_name(statement, i)));

	size_t size = 0;
	while (size <= RESULT_BYTES_MAX && (rc = sqlite3_step(statement)) == SQLITE_ROW) {
		json_t *row = json_array();
		size += 3 * (size_t)CELL_OVERHEAD_BYTES;
		for (int i = 0; i < columns && size <= RESULT_BYTES_MAX; i++) {
			json_t *cell = cell_json(statement, i);
			size += CELL_OVERHEAD_BYTES + json_dumpb(cell, NULL, 0, JSON_ENCODE_ANY);
			json_array_append_new(row, cell);
		}
		if (json_array_append_new(json_object_get(result, "rows"), row) < 0)
			return error_memory(err);
	}
	if (rc == SQLITE_ROW)
		query->refusal = "the result is over its limit of 48 MiB; add a LIMIT";
	return rc == SQLITE_DONE ? 0 : failed(query, err);
}

static int prepare_query(struct query *query, const char *sql, sqlite3_stmt **statement,
			 struct error *err)
{
	const char *rest;
	sqlite3_stmt *second = NULL;
	if (sqlite3_prepare_v2(query->db, sql, -1, statement, &rest) != SQLITE_OK ||
	    sqlite3_prepare_v2(query->db, rest, -1, &second, NULL) != SQLITE_OK)
		return failed(query, err);
	sqlite3_finalize(second);
	if (!*statement || second || !sqlite3_stmt_readonly(*statement))
		return error_set(
			err, ERROR_INVALID,
			"SQL: give one read-only SELECT, over runs, checkpoints, metrics and "
			"tags");
	return 0;
}

/* SQLite has a hard limit of its own only from 3.31, so its allocator is wrapped. */
static sqlite3_mem_methods plain_memory;
static int64_t memory_bytes_max = INT64_MAX;

static void *limited_malloc(int size)
{
	return sqlite3_memory_used() + size > memory_bytes_max ? NULL : plain_memory.xMalloc(size);
}

static void *limited_realloc(void *old, int size)
{
	int64_t wanted = sqlite3_memory_used() - plain_memory.xSize(old) + size;
	return wanted > memory_bytes_max ? NULL : plain_memory.xRealloc(old, size);
}

static void wrap_allocator(void)
{
	/* With locks, the wrappers would ask for the one that their caller holds. */
	sqlite3_config(SQLITE_CONFIG_SINGLETHREAD);
	sqlite3_config(SQLITE_CONFIG_MEMSTATUS, 1);
	sqlite3_config(SQLITE_CONFIG_GETMALLOC, &plain_memory);
	sqlite3_mem_methods limited = plain_memory;
	limited.xMalloc = limited_malloc;
	limited.xRealloc = limited_realloc;
	sqlite3_config(SQLITE_CONFIG_MALLOC, &limited);
}

static int open_image(struct query *query, const char *image, size_t size, struct error *err)
{
	wrap_allocator();
	if (sqlite3_open(":memory:", &query->db) != SQLITE_OK ||
	    sqlite3_exec(query->db, "PRAGMA temp_store = MEMORY", NULL, NULL, NULL) != SQLITE_OK)
		return failed(query, err);
	int rc = snapshot_load(query->db, image, size, err);
	if (rc < 0)
		return rc;
	if (sqlite3_exec(query->db, "PRAGMA query_only = ON", NULL, NULL, NULL) != SQLITE_OK)
		return failed(query, err);
	memory_bytes_max = sqlite3_memory_used() + (int64_t)QUERY_MEMORY_BYTES_MAX;
	sqlite3_limit(query->db, SQLITE_LIMIT_LENGTH, VALUE_BYTES_MAX);
	sqlite3_limit(query->db, SQLITE_LIMIT_COLUMN, 64);
	sqlite3_limit(query->db, SQLITE_LIMIT_ATTACHED, 0);
	sqlite3_set_authorizer(query->db, authorize, query);
	return 0;
}

static int read_request(struct buffer *request, struct error *err)
{
	uint8_t bytes[64 * KIB];
	ssize_t size;
	while ((size = read(STDIN_FILENO, bytes, sizeof(bytes))) > 0)
		buffer_put(request, bytes, (size_t)size);
	if (request->failed)
		return error_memory(err);
	if (size < 0 || request->size == 0 || !memchr(request->data, '\0', request->size))
		return error_set(err, -EPROTO, "SQL: the query did not arrive");
	return 0;
}

static int answer(const struct buffer *request, json_t *result, struct error *err)
{
	const char *sql = (const char *)request->data;
	size_t sql_bytes = strlen(sql) + 1;
	struct query query = { 0 };
	sqlite3_stmt *statement = NULL;
	int rc = open_image(&query, sql + sql_bytes, request->size - sql_bytes, err);
	if (rc == 0 && (rc = prepare_query(&query, sql, &statement, err)) == 0)
		rc = collect_rows(&query, statement, result, err);
	sqlite3_finalize(statement);
	sqlite3_close(query.db);
	return rc;
}

/* A service manager may shield the daemon when memory runs out, and a child inherits that. Many
 * queries at once would then cost the node its trainers. */
static void be_first_to_be_killed(void)
{
	int fd = fs_open(AT_FDCWD, "/proc/self/oom_score_adj", O_WRONLY);
	if (fd >= 0)
		fs_write(fd, "1000", 4, 0);
	fs_close(fd);
}

int query_main(void)
{
	/* The daemon keeps the time, so this must not outlive it; and it may be dead already. */
	prctl(PR_SET_PDEATHSIG, SIGKILL);
	alarm(2 * QUERY_S_MAX);
	prctl(PR_SET_NAME, QUERY_PROGRAM_NAME);
	closefrom(STDERR_FILENO + 1);
	be_first_to_be_killed();

	struct buffer request = { 0 };
	struct error err;
	json_t *reply = json_pack("{s:[],s:[]}", "columns", "rows");
	if (read_request(&request, &err) < 0 || answer(&request, reply, &err) < 0) {
		json_decref(reply);
		reply = frame_error_encode(&err);
	}
	FILE *out = fdopen(STDIN_FILENO, "w");
	bool sent = out && json_dumpf(reply, out, JSON_COMPACT) == 0 && fflush(out) == 0;
	json_decref(reply);
	buffer_free(&request);
	return sent ? EXIT_SUCCESS : EXIT_FAILURE;
}
