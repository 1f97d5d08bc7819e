/* The folder that a get writes into. Its own path may lead through links, but no link below it is
 * followed. It remembers the folders that it made, to finish them or to take them back. */
#pragma once

#include "proto/layout.h"

struct folder {
	struct arena arena;
	const char *path;
	int fd;		      /* negative until it exists */
	struct buffer paths;  /* const char *: made on the way to `path` */
	struct buffer made;   /* struct file: made below it */
	struct buffer recent; /* the name that recent_fd has open */
	int recent_fd;
};

/* Changes nothing on disk. The folder need not exist. Close it after a failure too. */
int folder_open(struct folder *folder, const char *path, struct error *err);
void folder_close(struct folder *folder);

/* Makes the folder, and those that lead to it. */
int folder_make(struct folder *folder, struct error *err);

/* Makes the subfolder `file`, unless it exists. `file` must outlive `folder`. */
int folder_make_below(struct folder *folder, const struct file *file, struct error *err);

/* A descriptor of the folder that holds `name`, valid until the next call. -ENOENT if there is
 * none; -ENOTDIR if a file or a link stands in its way. */
int folder_parent(struct folder *folder, const char *name, struct error *err);

/* Makes durable the entries of the folder that holds `name`. */
int folder_sync_parent(struct folder *folder, const char *name, struct error *err);

/* Gives the folders that were made their modes, and makes them and the folder itself durable. */
int folder_finish(struct folder *folder, struct error *err);

/* Removes the folders that were made, if they are empty. */
void folder_undo(struct folder *folder);
