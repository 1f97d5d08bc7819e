/* Where the bytes of a source of files come from: the disk (source_disk.c), a store
 * (source_stored_files.c) or a tree (source_made_files.c). source_files.c does the rest, and has
 * checked every range against its file before it calls a backend. */
#pragma once

#include "client/files/source_files.h"
#include "client/lib/read/source_stored.h"

#define NO_BLOB UINT32_MAX

struct backend_ops {
	void (*close)(struct source *source);
	uint64_t (*bytes_read)(const struct source *source);

	/* The parsers make many small reads with read_file, so it has to make those cheap. */
	int (*read_file)(struct source *source, uint32_t file, uint64_t offset, void *out,
			 size_t size, struct error *err);
	int (*read_files)(struct source *source, const struct file_read *reads, size_t count,
			  struct error *err);

	/* The store's blob that is exactly this range of a file, or NO_BLOB. Optional. */
	uint32_t (*blob_at)(const struct source *source, uint32_t file, uint64_t offset,
			    uint64_t size);
};

/* The first member of each backend's own state, which is one allocation that source_close frees. */
struct source_backend {
	struct source source;
	const struct backend_ops *ops;
	struct stored *stored; /* the blobs that the files are made of, if they were put */
	struct arena arena;

	bool parsed;
	struct file_set files;
	struct reading reading;
	struct storage_reader *storages;
	struct node *root;
	const struct blob_facts *facts;
};

/* Zeroed, of `size` bytes; NULL if memory runs out. */
void *source_backend_new(size_t size, const struct backend_ops *ops);

/* Opens the files whose blobs `stored` reads. Takes `stored`, also on failure. */
int source_open_stored_files(struct stored *stored, struct source **source, struct error *err);
