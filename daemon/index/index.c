/* The index's one connection: opening it, and replacing it when it fails. */
#include "daemon/index/database.h"
#include "daemon/io_priority.h"
#include "daemon/log.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#define INDEX_NAME "index.db"

static const char *const file_names[] = { INDEX_NAME, INDEX_NAME "-wal", INDEX_NAME "-journal" };

void index_lock(struct index *index)
{
	io_priority_raise();
	pthread_mutex_lock(&index->lock);
}

void index_unlock(struct index *index)
{
	pthread_mutex_unlock(&index->lock);
	io_priority_restore();
}

static void disconnect(struct index *index)
{
	for (size_t i = 0; i < STATEMENT_SLOTS; i++) {
		sqlite3_finalize(index->statements[i].prepared);
		index->statements[i].prepared = NULL;
		index->statements[i].sql = NULL;
	}
	sqlite3_close(index->db);
	index->db = NULL;
	index->holding_keys = false;
	key_table_free(&index->held_keys);
}

static int read_version(void *version, int columns, char **values, char **names)
{
	(void)columns, (void)names;
	*(long *)version = strtol(values[0], NULL, 10);
	return 0;
}

static int create_tables(sqlite3 *db)
{
	char finish[64];
	snprintf(finish, sizeof(finish), "PRAGMA user_version = %d; COMMIT", INDEX_SCHEMA_VERSION);
	int rc = sqlite3_exec(db, "BEGIN", NULL, NULL, NULL);
	if (rc == SQLITE_OK)
		rc = sqlite3_exec(db, index_schema, NULL, NULL, NULL);
	return rc == SQLITE_OK ? sqlite3_exec(db, finish, NULL, NULL, NULL) : rc;
}

/* A power cut may lose the last transactions, which recovery finds again in the files, but cannot
 * leave half of one. */
static const char settings[] =
	"PRAGMA locking_mode = EXCLUSIVE;"
	"PRAGMA page_size = 4096;"
	"PRAGMA auto_vacuum = INCREMENTAL;"
	"PRAGMA journal_mode = WAL;"
	"PRAGMA synchronous = NORMAL;"
	"PRAGMA secure_delete = OFF;"
	"PRAGMA temp_store = MEMORY;"
	"PRAGMA mmap_size = 0;" USUAL_CACHE "PRAGMA wal_autocheckpoint = 4096;"
	"PRAGMA journal_size_limit = 16777216;";

/* Keeps the end of each page free for its checksum. SQLite 3.32 changed the call for that, and the
 * library may be newer than the header that this was compiled with. */
static int reserve_checksums(sqlite3 *db)
{
	int bytes = CHECKED_RESERVE_BYTES;
	if (sqlite3_libversion_number() < 3032000)
		return sqlite3_test_control(SQLITE_TESTCTRL_RESERVE, db, bytes);
	return sqlite3_file_control(db, "main", SQLITE_FCNTL_RESERVE_BYTES, &bytes);
}

static int connect_to(struct index *index, bool in_memory, struct error *err)
{
	char path[64] = ":memory:";
	if (!in_memory)
		snprintf(path, sizeof(path), "/proc/self/fd/%d/" INDEX_NAME, index->store_fd);
	index->in_memory = in_memory;

	int flags = SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE | SQLITE_OPEN_NOMUTEX;
	int rc = sqlite3_open_v2(path, &index->db, flags, checked_vfs_register());
	long version = 0;
	if (rc == SQLITE_OK)
		rc = reserve_checksums(index->db);
	if (rc == SQLITE_OK)
		rc = sqlite3_exec(index->db, settings, NULL, NULL, NULL);
	if (rc == SQLITE_OK)
		rc = sqlite3_exec(index->db, "PRAGMA user_version", read_version, &version, NULL);
	if (rc == SQLITE_OK && version == 0)
		rc = create_tables(index->db);
	else if (rc == SQLITE_OK && version != INDEX_SCHEMA_VERSION)
		rc = SQLITE_SCHEMA;
	if (rc == SQLITE_OK)
		return 0;
	disconnect(index);
	return error_set(err, ERROR_INDEX, "%s", sqlite3_errstr(rc));
}

/* The main file may be halfway through taking in the log, and would then pass every check with
 * tables of different ages. So the log must outlive it, even in a power cut. */
static int remove_files(int store_fd)
{
	int rc = fs_unlink(store_fd, file_names[0]);
	if (rc == 0 || rc == -ENOENT)
		rc = fs_sync(store_fd);
	for (size_t i = 1; rc == 0 && i < sizeof(file_names) / sizeof(*file_names); i++)
		if ((rc = fs_unlink(store_fd, file_names[i])) == -ENOENT)
			rc = 0;
	return rc;
}

static int start_afresh(struct index *index, bool in_memory, bool fill, struct error *err)
{
	disconnect(index);
	index->generation++;
	int rc = remove_files(index->store_fd);
	if (rc < 0 && !in_memory)
		return error_errno(err, rc, "remove " INDEX_NAME);
	rc = connect_to(index, in_memory, err);
	if (rc < 0 || !fill)
		return rc;

	index->filling = true;
	rc = index->fill(index->context, err);
	index->filling = false;

	/* GC must never see half an index. */
	if (rc < 0)
		disconnect(index);
	return rc;
}

static int replace(struct index *index, const char *reason, bool try_disk, bool fill,
		   struct error *err)
{
	log_write(LOG_WARNING, "rebuilding the index from the store's files: %s", reason);
	if (try_disk && start_afresh(index, false, fill, err) == 0)
		return 0;
	log_write(LOG_WARNING, "the index cannot be written, and is kept in memory");
	return start_afresh(index, true, fill, err) < 0 ? error_prefix(err, "rebuild the index")
							: 0;
}

int database_replace(struct index *index, const char *reason, bool try_disk, struct error *err)
{
	if (!index->filling)
		return replace(index, reason, try_disk, true, err);

	/* The whole batch has been undone, so the filling must fail whatever its caller makes of
	 * this one call. */
	disconnect(index);
	return error_set(err, ERROR_INDEX, "index: %s", reason);
}

int index_rebuild(struct index *index, const char *reason, struct error *err)
{
	index_lock(index);
	int rc = database_replace(index, reason, true, err);
	index_unlock(index);
	return rc;
}

int index_open(int store_fd, int (*fill)(void *context, struct error *err), void *context,
	       struct index **index, struct error *err)
{
	struct index *made = calloc(1, sizeof(*made));
	if (!made)
		return error_memory(err);
	made->lock = (pthread_mutex_t)PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
	made->store_fd = store_fd;
	made->fill = fill;
	made->context = context;

	struct error cause;
	if (connect_to(made, false, &cause) < 0 &&
	    replace(made, cause.message, true, false, err) < 0) {
		free(made);
		return error_code(err);
	}
	*index = made;
	return 0;
}

void index_close(struct index *index)
{
	if (index)
		disconnect(index);
	free(index);
}

uint64_t index_generation(const struct index *index)
{
	return index->generation;
}

bool index_is_in_memory(struct index *index)
{
	index_lock(index);
	bool in_memory = index->in_memory;
	index_unlock(index);
	return in_memory;
}

uint64_t index_disk_bytes(struct index *index)
{
	uint64_t total = 0;
	struct fs_status status;
	for (size_t i = 0; i < sizeof(file_names) / sizeof(*file_names); i++)
		if (fs_stat(index->store_fd, file_names[i], &status) == 0)
			total += status.size_bytes;
	return total;
}

int index_shrink(struct index *index, struct error *err)
{
	index_lock(index);
	struct txn txn = TXN(index, err);
	txn.must_commit = true;
	while (txn_attempt(&txn))
		txn_run(&txn, "PRAGMA incremental_vacuum(16384)", NULL);

	/* If this fails, the log merely stays until the next try. */
	if (index->db)
		sqlite3_wal_checkpoint_v2(index->db, NULL, SQLITE_CHECKPOINT_TRUNCATE, NULL, NULL);
	index_unlock(index);
	return txn.rc;
}
