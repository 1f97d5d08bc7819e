/* Writes a set of files into a folder, all or none. Each is written without a name, or under a
 * hidden one, and they get their names only once all are durable. A failure takes back what was
 * made. A crash leaves at worst empty folders, hidden files, or some whole files. */
#pragma once

#include "client/lib/core/api.h"
#include "proto/layout.h"

#include <sys/types.h>

struct target_plan {
	const char *folder;
	const struct file *files; /* a folder comes before its contents; extents are not used */
	size_t file_count;
	bool keep_modes; /* else files get what the umask leaves */
	mode_t withheld; /* permission bits that files do not get, unless `keep_modes` */
	bool overwrite;

	/* Gives the next bytes of all the files, end to end: at least one, and at most `capacity`.
	 * Runs on the caller's thread, while the bytes before them are being written. */
	int (*fill)(void *context, uint8_t *out, size_t capacity, size_t *size, struct error *err);
	void *context;
	struct progress progress;
};

/* -EEXIST, before anything is written, if a name is taken. */
int target_write(const struct target_plan *plan, struct error *err);
