/* A source is a checkpoint to read, wherever it is: in a store as a tree or as files, or on disk.
 * Every command that inspects or restores works on this one view. One thread uses it at a time. */
#pragma once

#include "client/formats/formats.h"
#include "client/lib/core/client.h"

struct source_backend;

struct source {
	const char *name; /* "gpt@1000", or the path */
	json_t *info;	  /* a stored checkpoint's description; NULL on disk */

	/* The files, if it is made of files. */
	enum layout_kind kind;
	uint32_t file_count;
	const struct file *files;

	/* Set by source_parse. A stored tree is one document named "", of format "ckptd", with the
	 * shards of all its parts joined. Pieces index `blobs`. */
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
	struct source_backend *backend;
};

struct source_ref {
	const char *run;
	const char *which; /* NULL: latest */
	const char *owner; /* a user's name or number; NULL: the caller */
	bool unthinned;
	const char *remote; /* has the parts that the store lacks; may be NULL */
	bool remote_only;   /* the store is not asked at all */
	bool partial;	    /* these three are as in struct ckpt_open_options */
	uint32_t rank, ranks;
};

/* Pins the checkpoint until source_close. `deadline` holds for every later call too. A part that
 * is not in the store is -ENODATA. */
int source_open_stored(ckpt_client *client, const struct source_ref *ref, struct deadline deadline,
		       struct source **source, struct error *err);

/* Needs no daemon. */
int source_open_path(const char *path, struct source **source, struct error *err);
void source_close(struct source *source);

/* Finds the trees. Reads metadata only, and only the first time. */
int source_parse(struct source *source, struct error *err);

/* One tree for the whole source: that of its only document; the shards of a safetensors set as
 * one dict; several documents as a dict by name. Fails with the first problem's message if there
 * is no document. */
int source_root(struct source *source, struct node **root, struct error *err);

/* Whether it leaves the trees short of what the files hold, or should hold. Every problem does, but
 * for the mark of an unfinished save. Whatever compares, copies or loads a source goes by this. */
bool problem_loses_data(const struct problem *problem);

/* Returns its message as an error. */
int problem_error(const struct problem *problem, struct error *err);

/* Fails if the source has a problem that loses data. */
int source_check_whole(const struct source *source, struct error *err);

/* Fails if a CRC in the files does not match. With `blobs`, a flag for each blob, it compares only
 * the CRCs that cover those. */
int source_check_crcs(struct source *source, const bool *blobs, struct error *err);

/* checksum_verify, for one of `checksums`. */
int source_verify_checksum(struct source *source, const struct checksum *checksum, const char **key,
			   struct error *err);

struct blob_read {
	uint32_t blob;
	uint64_t offset;
	uint64_t size_bytes;
	void *out;
};

/* Reads in parallel and in any order, and may reorder `reads`. ERROR_DAMAGED names the tensor. */
int source_read_blobs(struct source *source, struct blob_read *reads, size_t count,
		      struct error *err);

int source_read_file(struct source *source, uint32_t file, uint64_t offset, void *out, size_t size,
		     struct error *err);

struct file_read {
	uint32_t file;
	uint64_t offset;
	uint64_t size_bytes;
	void *out;
};

/* As source_read_blobs: however many ranges, a store sends them in one transfer. */
int source_read_files(struct source *source, const struct file_read *reads, size_t count,
		      struct error *err);

struct blob_facts {
	bool known;	    /* false on disk, and for a blob that is encoded inside a stored file */
	uint8_t digest[32]; /* equal digests mean equal bytes */
	uint64_t nan_count;
	uint64_t stored_bytes; /* what it takes in the store or, known or not, in its file */
	uint64_t own_bytes;    /* of those, what no other checkpoint shares */
};

/* One for each blob, owned by the source. Reads no tensor. */
int source_blob_facts(struct source *source, const struct blob_facts **facts, struct error *err);

/* The nan_count of a blob's facts, or 0 where they are not known, without asking the daemon. */
uint64_t source_nan_count(const struct source *source, uint32_t blob);

/* Bytes of tensors and files that have been read so far. */
uint64_t source_bytes_read(const struct source *source);
