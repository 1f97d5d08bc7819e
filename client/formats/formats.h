/* Readers of the files that frameworks write. They tell formats by content, read metadata only,
 * execute nothing, and do no I/O of their own, so they work alike on files on disk and in a store.
 * Every input is untrusted. */
#pragma once

#include "proto/layout.h"

/* One file, or the files under a folder. Only each file's name, kind and size are used. */
struct file_set {
	bool is_folder;
	uint32_t count;
	const struct file *files; /* sorted by name, as strcmp does */

	/* Reads exactly `size` bytes that lie inside the file. Small reads are cheap. */
	int (*read)(void *context, uint32_t file, uint64_t offset, void *out, size_t size,
		    struct error *err);
	void *context;
};

enum storage_encoding {
	STORAGE_RAW, /* the file's bytes are the elements */
	STORAGE_DEFLATE,
	STORAGE_ZSTD,
	STORAGE_LATIN1_IN_UTF8,
	STORAGE_MEMORY, /* decoded while reading metadata */
};

/* Where the bytes of a blob are. Raw storages of one file may overlap only in a hostile file. */
struct storage {
	enum storage_encoding encoding;
	uint32_t file;
	uint64_t offset; /* in the file */
	uint64_t stored_bytes;
	uint64_t skip_bytes;   /* of the decoded bytes, before the blob's first */
	const uint8_t *memory; /* STORAGE_MEMORY */
};

/* One tree. A file gives one; so does a whole DCP or Orbax folder. */
struct document {
	const char *name;   /* the file or subfolder; "" for a folder that is one document */
	const char *format; /* "safetensors", "pytorch", "orbax", ... */
	struct node *root;
	struct node *versions; /* a dict of what the file says about its writer, or NULL */
	const char *set;       /* for a shard of a safetensors set, the index file; else NULL */
};

/* Something wrong with the files. Other files are still read. */
struct problem {
	const char *kind;    /* "truncated", "damaged", "unfinished", "lfs-pointer", "html",
				"missing-file", "inconsistent", "unsupported", "too-large" */
	const char *file;
	const char *key;     /* or "" */
	const char *message; /* the format, the place, the cause, and what to do */
	bool unreadable;     /* no document came of it */
};

struct reading {
	struct arena arena; /* owns everything below */
	uint32_t document_count;
	struct document *documents;

	/* Pieces index both arrays, and lie inside their blob. A blob has the dtype of its
	 * elements (for big-endian ones, an unsigned type of that size) and its first key. */
	uint32_t blob_count;
	struct blob *blobs;
	struct storage *storages;

	uint32_t problem_count;
	struct problem *problems;
};

/* Fills a zeroed reading. A file of no known format gives neither a document nor a problem,
 * unless its name promises a checkpoint. Fails only if `read` does, or memory. */
int formats_read(const struct file_set *files, struct reading *reading, struct error *err);
void reading_free(struct reading *reading);

/* Reads ranges of blobs, whatever their encoding, in bounded memory. Ranges of one blob in
 * rising order cost one pass over it. */
struct storage_reader;

struct storage_reader *storage_reader_new(const struct file_set *files,
					  const struct reading *reading);
void storage_reader_free(struct storage_reader *reader);
int storage_read(struct storage_reader *reader, uint32_t blob, uint64_t offset, void *out,
		 size_t size, struct error *err);
