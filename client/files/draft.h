/* A file that is being written and does not have its name yet. */
#pragma once

#include "client/files/folder.h"

#include <sys/types.h>

/* Set the first two fields and zero the rest. */
struct draft {
	const struct file *file;
	uint64_t token; /* makes its hidden name */

	int fd;
	bool is_open;
	bool hidden;	/* it exists under its hidden name */
	bool published; /* under a name that was free */
};

/* With `nameless`, and where the filesystem can, a crash leaves no trace of it, but it stays open
 * until it is published. */
int draft_create(struct draft *draft, struct folder *folder, mode_t mode, bool nameless,
		 struct error *err);
int draft_write(struct draft *draft, const struct folder *folder, uint64_t offset,
		const uint8_t *bytes, size_t size, struct error *err);

/* After the last write: gives up the descriptor, if it can be had again. */
int draft_rest(struct draft *draft, const struct folder *folder, struct error *err);
int draft_sync(struct draft *draft, struct folder *folder, bool set_mode, struct error *err);

/* Gives it its name. The caller syncs the folder. */
int draft_publish(struct draft *draft, struct folder *folder, bool overwrite, struct error *err);

/* With `undo`, also takes back a name that was free. */
void draft_close(struct draft *draft, struct folder *folder, bool undo);

/* The error for a name that is taken. */
int draft_collision(const struct folder *folder, const char *name, struct error *err);
