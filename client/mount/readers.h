/* The few checkpoints that are open for reading. Each has a layout in memory and a window, so their
 * number is bounded however many files are open, and one that was closed is opened again. */
#pragma once

#include "client/files/contents.h"
#include "client/mount/inodes.h"

struct reader {
	struct inode *inode; /* with a reference; NULL if the slot is free */
	struct source *source;
	const uint64_t *bytes_read; /* by the source, so far */
	struct contents contents;
	bool is_busy;
	int64_t used_ms;
};

int readers_init(struct mount *mount, struct error *err);

/* Gives the calling thread sole use of the checkpoint's reader, until reader_return. -ESTALE if the
 * checkpoint is gone. */
int reader_borrow(struct mount *mount, struct inode *inode, struct reader **reader,
		  struct error *err);
void reader_return(struct mount *mount, struct reader *reader);

/* Closes those that are no longer in use by then, since each pins its checkpoint. */
void readers_expire(struct mount *mount, int64_t now_ms);
