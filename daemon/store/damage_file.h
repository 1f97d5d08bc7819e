/* Which records of a pack were found damaged, so that a rebuilt index knows too. */
#pragma once

#include "daemon/store/store.h"

/* Appends the u64 offsets. A pack without damage has no file, and gives none. */
int damage_file_read(struct store *store, uint64_t pack, struct buffer *offsets, struct error *err);

/* Replaces the list; an empty one removes the file. */
int damage_file_write(struct store *store, uint64_t pack, const struct buffer *offsets,
		      struct error *err);

/* Removes the damage files whose pack is gone. Sync the removal of the packs first. */
int damage_files_remove_orphans(struct store *store, struct error *err);
