/* An inventory lists a file, or everything under a folder, and can tell later whether any of it
 * has changed. Links are followed, so it has only files and folders. Listing opens no file, and
 * so never blocks on a FIFO. */
#pragma once

#include "proto/layout.h"

#include <sys/stat.h>

/* The fields of a file's status that change when the file does. */
struct stamp {
	dev_t device;
	ino_t inode;
	int64_t size_bytes;
	struct timespec modified, changed;
};

struct stamp stamp_of(const struct stat *status);

struct inventory_options {
	/* Fail on a dangling link, a loop, a socket, a FIFO or a device; else pass over them. */
	bool strict;
	const struct stamp *left_out; /* a folder to pass over, or NULL */
};

struct inventory {
	struct arena arena;
	const char *path; /* as given, less the slashes at its end */
	int fd;		  /* of the folder, or AT_FDCWD for a single file */
	enum layout_kind kind;
	uint32_t count;
	struct file *files; /* sorted by name; without extents */
	struct stamp *stamps;
	const char *left_out; /* the name of that folder, if it was met */
};

int inventory_open(struct inventory *inventory, const char *path, struct inventory_options options,
		   struct error *err);

/* Accepts a zeroed inventory. */
void inventory_close(struct inventory *inventory);

/* Returned by value, so that `inventory_path(inventory, name).text` can stand in a message. */
struct inventory_path {
	char text[768];
};

struct inventory_path inventory_path(const struct inventory *inventory, const char *name);

/* A descriptor to read one of the files. Fails if the file has changed since the inventory. */
int inventory_open_file(const struct inventory *inventory, uint32_t file, struct error *err);

/* Fails if the open file was written to since it was listed. It may have been renamed or
 * removed. */
int inventory_check_open(const struct inventory *inventory, uint32_t file, int fd,
			 struct error *err);

/* The error for a file that is not as the inventory saw it; `how` is "changed", "appeared", ... */
int inventory_changed(const struct inventory *inventory, const char *name, const char *how,
		      struct error *err);

/* Lists again, and fails if a file has changed, appeared or vanished. */
int inventory_confirm(const struct inventory *inventory, struct inventory_options options,
		      struct error *err);
