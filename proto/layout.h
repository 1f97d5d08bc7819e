/* What one part of a checkpoint holds: blobs, and either a tree of views of them or files made
 * from them. The client writes it, the daemon keeps it in the part's manifest.
 *
 * The blobs end to end, without padding, are the part's *stream*. Saves send the stream and
 * restores ask for ranges of it. */
#pragma once

#include "proto/dtype.h"
#include "proto/tree.h"

struct blob {
	const char *dtype;	/* "" for plain bytes, which get content-defined chunks */
	uint32_t element_size;	/* 1 for plain bytes */
	uint64_t size_bytes;	/* a multiple of element_size */
	const char *key;	/* of the first tensor that views it, or "": names it in messages,
				   and finds the same tensor in another checkpoint */
	uint64_t stream_offset; /* set by layout_place and layout_decode */
};

struct extent {
	uint32_t blob;
	uint64_t offset;
	uint64_t size_bytes;
};

enum file_kind {
	FILE_REGULAR = 0,
	FILE_FOLDER = 1,
};

/* A recipe: the file is its extents end to end. */
struct file {
	const char *name; /* relative, with '/', and no empty, "." or ".." component */
	enum file_kind kind;
	uint32_t mode;	     /* permission bits */
	uint64_t size_bytes; /* the sum of the extents */
	uint32_t extent_count;
	struct extent *extents;
};

enum layout_kind {
	LAYOUT_TREE = 0,
	LAYOUT_FILE = 1,   /* one file that was put by itself */
	LAYOUT_FOLDER = 2, /* the contents of a folder */
};

struct layout {
	struct arena arena; /* owns everything below */
	enum layout_kind kind;
	uint32_t blob_count;
	struct blob *blobs;
	uint32_t file_count;
	struct file *files;
	struct node *root; /* NULL unless a tree */
	uint64_t stream_bytes;
};

void layout_free(struct layout *layout);

/* Each is ERROR_INVALID past its limit, which it names. */
int layout_check_blobs(uint64_t count, struct error *err);
int layout_check_bytes(uint64_t encoded_bytes, struct error *err);

/* Checks the blobs and gives each its place in the stream. */
int layout_place(struct layout *layout, struct error *err);

/* NULL unless the blob names a listed type, and has elements of its size. */
const struct dtype *blob_dtype(const struct blob *blob);

/* The blob that holds a byte of the stream. */
uint32_t layout_blob_at(const struct layout *layout, uint64_t stream_offset);

/* Gives, for each blob of `own`, the same tensor in `other`, or NULL. Blobs of a listed type are
 * matched by key, type and size, and then by order. The array lies in the arena of `own`. */
int layout_match_blobs(struct layout *own, const struct layout *other, const struct blob ***twins,
		       struct error *err);

int layout_encode(const struct layout *layout, struct buffer *out, struct error *err);

/* Fills a zeroed layout from untrusted bytes. Afterwards every piece and extent lies inside its
 * blob and every file name is safe to create. Without `with_tree` the tree is neither decoded
 * nor checked. */
int layout_decode(const void *bytes, size_t size, bool with_tree, struct layout *layout,
		  struct error *err);

/* Drops the blobs that no tensor or file uses, and renumbers the rest. If `origins` is given, it
 * has room for the old count and receives each remaining blob's old number. */
int layout_drop_unused(struct layout *layout, uint32_t *origins, struct error *err);

bool file_name_is_safe(const char *name);

/* What a user would call a blob. Either may be "". */
struct blob_name {
	const char *key;
	const char *file;
};

struct blob_name blob_name(const struct layout *layout, uint32_t blob);

/* Puts the tensor or file that has a damaged byte of the stream in front of the message. */
void layout_blame(const struct layout *layout, uint64_t stream_offset, struct error *err);
