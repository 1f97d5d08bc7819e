/* A draft is a file that is being written and does not have its final name yet. Until it is
 * published it has no name at all, or else a hidden name in the same folder, which a crash
 * leaves behind. */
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

/* Creates the draft. With `nameless`, and where the filesystem allows, it has no name, so a
 * crash leaves no trace of it; the price is a descriptor that stays open until it is published. */
int draft_create(struct draft *draft, struct folder *folder, mode_t mode, bool nameless,
		 struct error *err);
int draft_write(struct draft *draft, const struct folder *folder, uint64_t offset,
		const uint8_t *bytes, size_t size, struct error *err);

/* Call this after the last write. It closes a draft that has a hidden name, to spare
 * descriptors. */
int draft_rest(struct draft *draft, const struct folder *folder, struct error *err);
int draft_sync(struct draft *draft, struct folder *folder, bool set_mode, struct error *err);

/* Gives the draft its final name. The caller syncs the folder. */
int draft_publish(struct draft *draft, struct folder *folder, bool overwrite, struct error *err);

/* Removes a draft that was not published. With `undo` it also removes a published file, unless
 * that replaced another. */
void draft_close(struct draft *draft, struct folder *folder, bool undo);

/* The error for a name that is taken. */
int draft_collision(const struct folder *folder, const char *name, struct error *err);
