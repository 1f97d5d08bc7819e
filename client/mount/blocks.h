/* The kernel asks for 128 KiB at a time, and the daemon decodes whole chunks of a MiB or so, many
 * at once. So files are read in blocks, which start small and grow while a file is read in order. A
 * fixed number of blocks serves all files. */
#pragma once

#include "client/mount/inodes.h"

struct open_file {
	struct inode *inode; /* with a pin */
	uint32_t file;
	uint64_t size_bytes;
	pid_t process;
};

int blocks_init(struct mount *mount, struct error *err);

/* The range must lie inside the file. */
int blocks_read(struct mount *mount, const struct open_file *file, uint64_t offset, uint8_t *out,
		size_t size, struct error *err);

/* If the file is being read in order, loads the block after the one that has `offset`. Call it
 * after the reply, so that the daemon decodes while the program reads. */
void blocks_read_ahead(struct mount *mount, const struct open_file *file, uint64_t offset);

/* Gives back the memory of those that are no longer in use by then. */
void blocks_expire(struct mount *mount, int64_t now_ms);
