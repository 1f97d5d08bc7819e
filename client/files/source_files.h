/* What a source offers beyond restoring: its files, what is wrong with them, and facts about its
 * blobs. All but the functions that take a file's index also work on a stored tree. */
#pragma once

#include "client/formats/formats.h"
#include "client/lib/read/parts.h"

/* Opens a file or a folder on disk. Needs no daemon. */
int source_open_path(const char *path, struct source **source, struct error *err);

/* If `tree` stands for a framework's files, opens those, takes `tree` and gives 1. Otherwise 0. */
int source_open_made_files(struct source *tree, struct source **files, struct error *err);

/* Finds the trees in the files. Reads metadata only, and only the first time. It also turns on
 * read_ahead.h for a stored source, since whoever looks inside one reads it piece by piece. */
int source_parse(struct source *source, struct error *err);

/* Whether the trees lack something that the files hold, or should hold, because of this problem.
 * That is so for every problem but the mark of an unfinished save. */
bool problem_loses_data(const struct problem *problem);

/* Returns the problem's message as an error. */
int problem_error(const struct problem *problem, struct error *err);

/* Fails if the source has a problem that loses data. */
int source_check_whole(const struct source *source, struct error *err);

/* Fails if a CRC in the files does not match. With `blobs`, a flag for each blob, it compares only
 * the CRCs that cover those. */
int source_check_crcs(struct source *source, const bool *blobs, struct error *err);

/* checksum_verify, for one of `checksums`. */
int source_verify_checksum(struct source *source, const struct checksum *checksum, const char **key,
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

/* Orders the blobs of one parsed file as they lie in it. Not for a stored tree. */
uint64_t source_blob_offset(const struct source *source, uint32_t blob);

/* Gives an array by blob, which the source owns. Reads no tensor. */
int source_blob_facts(struct source *source, const struct blob_facts **facts, struct error *err);

/* Bytes of tensors and files that have been read so far. */
uint64_t source_bytes_read(const struct source *source);
