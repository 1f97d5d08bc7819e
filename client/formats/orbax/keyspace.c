/* A keyspace is a sorted list of keys. A folder fills one here, and a database in ocdbt.c. */
#include "client/formats/orbax/keyspace.h"

#include <stdlib.h>
#include <string.h>

int keyspace_add(struct keyspace *keyspace, const struct keyspace_entry *entry)
{
	struct scan *scan = keyspace->scan;
	size_t count = BUFFER_COUNT(&keyspace->entries, struct keyspace_entry);
	const struct keyspace_entry *entries =
		BUFFER_ITEMS(&keyspace->entries, struct keyspace_entry);

	if (count >= BLOBS_MAX)
		return scan_fail(scan, FAULT_TOO_LARGE, "there are more than %u arrays and chunks",
				 BLOBS_MAX);
	if (count > 0 && strcmp(entries[count - 1].key, entry->key) >= 0)
		return scan_fail(scan, FAULT_DAMAGED, "the key \"%.200s\" is out of order",
				 entry->key);
	if (scan_hold(scan, sizeof(*entry), &keyspace->held_bytes) < 0)
		return scan_failure(scan);
	buffer_put(&keyspace->entries, entry, sizeof(*entry));
	return keyspace->entries.failed ? error_memory(scan->err) : 0;
}

int keyspace_open_folder(struct keyspace *keyspace, const char *folder)
{
	struct scan *scan = keyspace->scan;
	uint32_t first, end;
	int rc = 0;

	scan_folder_range(scan, folder, &first, &end);
	for (uint32_t file = first; rc == 0 && file < end; file++) {
		struct keyspace_entry entry = { .key = scan_name(scan, file) + strlen(folder),
						.value = scan_whole_file(scan, file) };

		if (scan->files->files[file].kind == FILE_REGULAR)
			rc = keyspace_add(keyspace, &entry);
	}
	return rc;
}

void keyspace_close(struct keyspace *keyspace)
{
	scan_release(keyspace->scan, keyspace->held_bytes);
	arena_free(&keyspace->arena);
	buffer_free(&keyspace->entries);
}

static int compare_key(const void *key, const void *entry)
{
	return strcmp(key, ((const struct keyspace_entry *)entry)->key);
}

struct keyspace_entry *keyspace_find(const struct keyspace *keyspace, const char *key)
{
	size_t count = BUFFER_COUNT(&keyspace->entries, struct keyspace_entry);

	return count ? bsearch(key, keyspace->entries.data, count, sizeof(struct keyspace_entry),
			       compare_key)
		     : NULL;
}
