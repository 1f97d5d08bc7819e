/* What index.c and txn.c share. */
#pragma once

#include "daemon/index/key_table.h"
#include "daemon/index/txn.h"

#include <pthread.h>

#define STATEMENT_SLOTS 256 /* well above the number of statements */

/* In KiB. The larger holds the keys of several million chunks. */
#define USUAL_CACHE "PRAGMA cache_size = -32768;"
#define BATCH_CACHE "PRAGMA cache_size = -98304;"

struct index {
	pthread_mutex_t lock; /* recursive */
	int store_fd;
	sqlite3 *db; /* NULL if not even a rebuild worked */
	bool in_memory;
	bool filling;
	uint64_t generation;
	uint32_t committed_changes; /* SQLite's count of changed rows before this transaction */
	int64_t last_found_row;	    /* of a chunk; only a guess at where the next will be */
	bool holding_keys;
	struct key_table held_keys;
	int (*fill)(void *context, struct error *err);
	void *context;
	struct {
		const char *sql;
		sqlite3_stmt *prepared;
	} statements[STATEMENT_SLOTS];
};

/* Makes and fills a new database, in memory if it must. Needs the lock; fails while filling. */
int database_replace(struct index *index, const char *reason, bool try_disk, struct error *err);

/* The name of the VFS that checks every page. */
const char *checked_vfs_register(void);

#define CHECKED_PAGE_BYTES 4096
#define CHECKED_RESERVE_BYTES 8

#ifndef SQLITE_FCNTL_RESERVE_BYTES
#define SQLITE_FCNTL_RESERVE_BYTES 38 /* SQLite 3.32 */
#endif

extern const char index_schema[];
#define INDEX_SCHEMA_VERSION 9
