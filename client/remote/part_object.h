/* One rank's part as one object: a header, the layout and NaN counts, the list of chunks, and their
 * records. Each is checked before anything in it is believed.
 *
 * A part that shares also has sources, which are the parts of earlier checkpoints, and links to
 * records in them. A chunk's chain is its own record, if it has one, and then its links. Each
 * record of a chain is a delta on the next, but for the last, which is whole. */
#pragma once

#include "client/remote/objects.h"
#include "client/remote/sha256.h"
#include "proto/chunk_entry.h"

#define PART_HEADER_BYTES 204
#define PART_SOURCES_MAX 8
#define PART_SOURCES_HEADER_BYTES (20 + 64 * PART_SOURCES_MAX + 2 * SHA256_BYTES)

struct chunk_link {
	uint8_t digest[SHA256_BYTES]; /* of what the record decodes to */
	uint64_t chunk;		      /* whose chain this is in */
	uint64_t offset;	      /* of the record in its source's object */
	uint32_t record_bytes;
	uint32_t source;
};

_Static_assert(sizeof(struct chunk_link) == 56, "it is stored as it is in memory");

struct part_source {
	struct part_name name;
	uint64_t size_bytes;
};

/* A chunk's number, and where it begins in the stream, among the records and among the links. */
struct chunk_mark {
	uint64_t index, plain_at, record_at, link_at;
	uint64_t linked_bytes; /* of the records that the links before it name */
};

struct part_object {
	struct part_name name;
	uint32_t ranks;
	uint64_t stream_bytes, nan_count;
	uint64_t layout_bytes, contents_bytes, chunk_count, record_bytes;
	struct sha256 contents_digest, chunks_digest;

	/* Without sources these are zeros. Once the header is read, the part itself follows them.
	 */
	uint32_t source_count;
	struct part_source sources[PART_SOURCES_MAX + 1];
	uint64_t whole_bytes; /* of the object that it would be without sources */
	uint64_t link_count;
	struct sha256 links_digest;

	struct buffer contents; /* the layout, then a u64 count of NaNs for each blob */
	struct buffer chunks;	/* struct chunk_entry */
	struct buffer links;	/* struct chunk_link, by chunk */
	struct buffer marks;	/* struct chunk_mark, of one chunk in every few */
};

void part_object_free(struct part_object *part);

/* Where the records begin, and where they end. */
uint64_t part_object_head_bytes(const struct part_object *part);
uint64_t part_object_bytes(const struct part_object *part);

/* Given name, ranks, layout_bytes, contents, chunks and any sources and links, fills in the rest
 * and writes the header. */
int part_object_seal(struct part_object *part, struct buffer *header, struct error *err);

/* Each needs the header first, which needs only `name`. An object that is gone is -ESTALE. */
int part_object_read_header(const struct remote_run *run, struct part_object *part,
			    struct error *err);
int part_object_read_contents(const struct remote_run *run, struct part_object *part,
			      struct error *err);
int part_object_read_chunks(const struct remote_run *run, struct part_object *part,
			    struct error *err);

/* Reads from the object of one of `sources`. Unchecked, since only the daemon can decode it. */
int part_object_read_records(const struct remote_run *run, const struct part_object *part,
			     uint32_t source, struct download download, struct error *err);

/* Gives a chunk's chain, in which its own record has the source `source_count`. */
size_t part_object_chain(const struct part_object *part, struct chunk_mark chunk,
			 struct chunk_link chain[CHUNK_CHAIN_MAX]);

/* The chunk that holds a byte of the stream, or of the records. The byte must exist. */
struct chunk_mark part_object_find_plain(const struct part_object *part, uint64_t offset);
struct chunk_mark part_object_find_record(const struct part_object *part, uint64_t offset);

static inline const struct chunk_entry *part_object_entry(const struct part_object *part,
							  uint64_t index)
{
	return BUFFER_ITEMS(&part->chunks, struct chunk_entry) + index;
}

struct chunk_mark part_object_next(const struct part_object *part, struct chunk_mark mark);
