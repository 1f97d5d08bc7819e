/* What a kind of source gives to source.c. Every range has been checked against its blob or file,
 * and a batch of blob reads is sorted by blob and offset. */
#pragma once

#include "client/lib/read/source.h"

#define NO_BLOB UINT32_MAX

struct source_ops {
	void (*close)(struct source *source);
	uint64_t (*bytes_read)(const struct source *source);

	/* For a source of files. Small reads of the first kind are cheap. */
	int (*read_file)(struct source *source, uint32_t file, uint64_t offset, void *out,
			 size_t size, struct error *err);
	int (*read_files)(struct source *source, const struct file_read *reads, size_t count,
			  struct error *err);

	/* The rest is for a stored source, and NULL on disk. It is about the blobs in the store,
	 * which are the source's own only if it is a tree. */
	int (*read_blobs)(struct source *source, const struct blob_read *reads, size_t count,
			  struct error *err);
	int (*facts)(struct source *source, const struct blob_facts **facts, struct error *err);
	uint64_t (*nan_count)(const struct source *source, uint32_t blob);

	/* The stored blob that is exactly this range of a file, or NO_BLOB. */
	uint32_t (*blob_at)(const struct source *source, uint32_t file, uint64_t offset,
			    uint64_t size);
};

/* The first member of each kind's own state, which is one allocation that source_close frees. A
 * tree comes with its document and blobs already set. */
struct source_backend {
	struct source source;
	const struct source_ops *ops;
	struct arena arena;

	bool parsed;
	struct file_set files;
	struct reading reading;
	struct storage_reader *storages;
	struct node *root;
	const struct blob_facts *facts;
};

/* Zeroed, of `size` bytes; NULL if memory runs out. */
void *source_backend_new(size_t size, const struct source_ops *ops);

/* For qsort: by blob, then by offset. */
int blob_read_compare(const void *left, const void *right);
