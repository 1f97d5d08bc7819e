/* A manifest is one part's layout, its NaN counts, and the chunks that make up its stream. The
 * list of chunks is written and read a checksummed block at a time, as it can have millions. A
 * manifest never changes; one that no commit file names is garbage. */
#pragma once

#include "daemon/codec/digest.h"
#include "daemon/store/store.h"
#include "proto/layout.h"

#define MANIFEST_BLOCK_CHUNKS 128

struct manifest_chunk {
	uint64_t end; /* in the stream; a chunk begins where the one before it ends */
	struct digest digest;
};

struct manifest_draft {
	const void *layout; /* encoded */
	size_t layout_bytes;
	const uint64_t *nan_counts;
	uint32_t blob_count;
	const struct manifest_chunk *chunks;
	uint64_t chunk_count;
};

/* Writes it as a draft, to be published on SECTION_MANIFESTS under the draft's number. */
int manifest_write(struct store *store, const struct manifest_draft *contents, struct draft *draft,
		   struct error *err);

/* An open manifest, for one thread at a time. */
struct manifest {
	struct store *store;
	uint64_t number;
	int fd;
	uint64_t file_bytes;
	uint64_t packed_bytes; /* of the layout and NaN counts, compressed */
	uint64_t layout_bytes;
	uint32_t blob_count;
	uint64_t chunk_count;

	uint64_t block_index; /* of `block`, or UINT64_MAX */
	struct {
		uint64_t start;
		struct manifest_chunk chunks[MANIFEST_BLOCK_CHUNKS];
		uint64_t room_for_checksum;
	} block;
};

int manifest_open(struct store *store, uint64_t number, struct manifest **manifest,
		  struct error *err);
void manifest_close(struct manifest *manifest);

/* Appends the encoded layout, then a u64 count of NaNs for each blob. */
int manifest_read_contents(struct manifest *manifest, struct buffer *out, struct error *err);

/* Fills a zeroed layout, and `nan_counts` unless it is NULL. They live in the layout's arena. */
int manifest_read_layout(struct manifest *manifest, bool with_tree, struct layout *layout,
			 uint64_t **nan_counts, struct error *err);

struct chunk_place {
	uint64_t index;
	uint64_t start, end; /* in the stream */
	struct digest digest;
};

int manifest_chunk_at(struct manifest *manifest, uint64_t index, struct chunk_place *chunk,
		      struct error *err);

/* The chunk that holds a byte of the stream; ERROR_INVALID past its end. */
int manifest_chunk_holding(struct manifest *manifest, uint64_t offset, struct chunk_place *chunk,
			   struct error *err);

/* Visits every chunk in order, and stops at a failure. */
int manifest_each_chunk(struct manifest *manifest,
			int (*visit)(const struct chunk_place *chunk, void *context,
				     struct error *err),
			void *context, struct error *err);

/* Visits the chunks in bytes [from, to) of the stream, which begin and end where chunks do. */
int manifest_each_in_range(struct manifest *manifest, uint64_t from, uint64_t to,
			   int (*visit)(const struct chunk_place *, void *, struct error *),
			   void *context, struct error *err);
