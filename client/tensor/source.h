/* A source is a checkpoint that is open for reading: a tree in a store, files in a store, or
 * files on disk. Restoring and inspecting work on this one view. One thread uses a source at a
 * time.
 *
 * client/lib/read/source.h opens a stored checkpoint. client/files/source_files.h opens files on
 * disk, and has the functions that only inspection and export need. */
#pragma once

#include "client/tensor/document.h"

#include <jansson.h>

struct blob_read {
	uint32_t blob;
	uint64_t offset;
	uint64_t size_bytes;
	void *out;
};

struct source;

/* What differs between the kinds of source. Call these through the functions below. */
struct source_ops {
	int (*root)(struct source *source, struct node **root, struct error *err);

	/* Fails if damage has left tensors out of the root. NULL if that cannot happen. */
	int (*check_root)(const struct source *source, struct error *err);

	/* `reads` lie inside their blobs, and are sorted by blob and then by offset. */
	int (*read_blobs)(struct source *source, const struct blob_read *reads, size_t count,
			  struct error *err);
	uint64_t (*nan_count)(const struct source *source, uint32_t blob);
	void (*close)(struct source *source);
};

struct source {
	const struct source_ops *ops;
	const char *name; /* "gpt@1000", or the path */
	json_t *info;	  /* a stored checkpoint's description; NULL on disk */

	/* The files, if it is made of files. */
	enum layout_kind kind;
	uint32_t file_count;
	const struct file *files;

	/* For files, source_parse sets these. A stored tree is one document named "", of format
	 * "ckptd", with the shards of all its parts joined. A tensor's pieces index `blobs`. */
	uint32_t document_count;
	const struct document *documents;
	uint32_t blob_count;
	const struct blob *blobs;
	uint32_t problem_count;
	const struct problem *problems;
	uint32_t checksum_count;
	const struct checksum *checksums;
	const bool *claimed; /* as in struct reading; NULL for a stored tree */

	uint32_t copy_threads; /* for copies out of it; 0 or 1: only the caller's */
};

void source_close(struct source *source);

/* Gives one tree for the whole source. That is the tree of its only document, or else a dict of
 * the documents by name, in which the shards of a safetensors set count as one. If there is no
 * document, it fails with the message of the first problem. */
int source_root(struct source *source, struct node **root, struct error *err);

/* Reads in parallel and in any order, and may reorder `reads`. ERROR_DAMAGED names the tensor. */
int source_read_blobs(struct source *source, struct blob_read *reads, size_t count,
		      struct error *err);

/* How many NaNs and infinities the daemon counted in a blob when it was saved, or else 0. */
uint64_t source_nan_count(const struct source *source, uint32_t blob);
