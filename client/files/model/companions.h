/* The files that go with a model's weights: its configuration, its tokenizer and its own code. They
 * are small, and are held in memory. */
#pragma once

#include "client/files/export.h"

struct companion {
	const char *name;
	struct buffer bytes;
};

/* A zeroed set is empty. A file replaces an earlier one of the same name. */
struct companions {
	struct arena arena;
	struct buffer files; /* struct companion */
	bool of_adapter; /* the weights are a PEFT adapter's, so its configuration belongs too */
	uint64_t size_bytes;
	uint32_t withheld; /* the permission bits that any of the files lacks */
};

/* Takes those that a source has beside the file `weights`, or in the folders above it. */
int companions_take(struct companions *companions, struct source *source, const char *weights,
		    struct error *err);

/* Takes a file of any name, unless it holds weights, or the companions that a folder has. */
int companions_add_path(struct companions *companions, const char *path, struct error *err);

/* NULL if there is no such file. */
struct buffer *companions_find(const struct companions *companions, const char *name);
void companions_free(struct companions *companions);

/* Appends a file of a folder, or a plain file of a saved folder. If there is none, does nothing. */
int plain_file_read(struct source *source, const char *name, struct buffer *out, struct error *err);
