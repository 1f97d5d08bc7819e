/* The key-value store under zarr arrays: the files of a folder, or an OCDBT database in it. */
#pragma once

#include "client/formats/scan.h"

struct keyspace_entry {
	const char *key;
	struct storage value; /* plain */
	bool lost;	      /* its file is missing or short, and a problem says so */
	bool used;	      /* as the description of an array */
};

struct keyspace {
	struct scan *scan;
	struct arena arena;
	uint64_t held_bytes;
	struct buffer entries; /* of struct keyspace_entry, by key once opened */
};

/* Each fills a keyspace that has only its `scan` set. Close it even after a failure. */
int keyspace_open_folder(struct keyspace *keyspace, const char *folder);
int keyspace_open_ocdbt(struct keyspace *keyspace, const char *folder, uint32_t manifest);
void keyspace_close(struct keyspace *keyspace);

struct keyspace_entry *keyspace_find(const struct keyspace *keyspace, const char *key);

/* The two open functions add entries with this, in rising order of key. The key is not copied. */
int keyspace_add(struct keyspace *keyspace, const struct keyspace_entry *entry);
