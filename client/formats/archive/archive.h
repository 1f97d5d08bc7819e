/* Opens tar, zip and gzip files, whose members are then read as the files of a folder are. */
#pragma once

#include "client/formats/archive/members.h"
#include "client/formats/reader.h"

struct archive_format {
	const char *name;
	bool is_stream; /* it has one member, without a name */

	/* Appends a struct member for each regular file. */
	int (*list)(struct scan *scan, uint32_t file, struct buffer *members);
};

/* NULL unless the file begins as an archive. */
const struct archive_format *archive_recognize(const struct probe *probe);

/* Makes the members the scan's files [*first, *end), sorted by name. Each name is `prefix` and the
 * member's path, less a top folder that all the paths share. */
int archive_open(struct scan *scan, const struct archive_format *format, uint32_t file,
		 const char *prefix, uint32_t *first, uint32_t *end);

int tar_list(struct scan *scan, uint32_t file, struct buffer *members);
