/* The files that `get` would write for a stored checkpoint, to be read at any offset instead. */
#pragma once

#include "client/files/export.h"
#include "client/files/saved_folder.h"

struct contents {
	struct source *source;
	uint32_t count;
	struct contents_file *files; /* in the order of strcmp */

	/* For a tree, whose files are made as they are read. */
	struct saved_folder made;
	struct export_plan plan;
	struct buffer tree_json;
};

struct contents_file {
	struct file file; /* without extents */
	uint64_t place;	  /* its index in the source, or where it starts in `made` */
};

/* Fills zeroed contents, which need contents_close whatever the result. The source must outlast
 * them. */
int contents_open(struct contents *contents, struct source *source, struct error *err);
void contents_close(struct contents *contents);

/* The index of the first file whose name is not ordered before `name`; `count` if there is none. */
uint32_t contents_seek(const struct contents *contents, const char *name);

/* The range must lie inside the file. */
int contents_read(struct contents *contents, uint32_t file, uint64_t offset, uint8_t *out,
		  size_t size, struct error *err);
