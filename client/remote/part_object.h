/* One rank's part as one object: a header, the layout and NaN counts, the list of chunks, and their
 * records. Each is checked before anything in it is believed. */
#pragma once

#include "client/remote/objects.h"
#include "client/remote/sha256.h"
#include "proto/chunk_entry.h"

#define PART_HEADER_BYTES 204

/* A chunk's number, and where it begins in the stream and among the records. */
struct chunk_mark {
	uint64_t index, plain_at, record_at;
};

struct part_object {
	struct part_name name;
	uint32_t ranks;
	uint64_t stream_bytes, nan_count;
	uint64_t layout_bytes, contents_bytes, chunk_count, record_bytes;
	struct sha256 contents_digest, chunks_digest;

	struct buffer contents; /* the layout, then a u64 count of NaNs for each blob */
	struct buffer chunks;	/* struct chunk_entry */
	struct buffer marks;	/* struct chunk_mark, of one chunk in every few */
};

void part_object_free(struct part_object *part);

/* Where the records begin, and where they end. */
uint64_t part_object_head_bytes(const struct part_object *part);
uint64_t part_object_bytes(const struct part_object *part);

/* Given name, ranks, layout_bytes, contents and chunks, fills in the rest and appends the header.
 */
int part_object_seal(struct part_object *part, struct buffer *header, struct error *err);

/* Each needs the header first, which needs only `name`. An object that is gone is -ESTALE. */
int part_object_read_header(const struct remote_run *run, struct part_object *part,
			    struct error *err);
int part_object_read_contents(const struct remote_run *run, struct part_object *part,
			      struct error *err);
int part_object_read_chunks(const struct remote_run *run, struct part_object *part,
			    struct error *err);

/* Unchecked, since only the daemon can decode them. */
int part_object_read_records(const struct remote_run *run, const struct part_object *part,
			     uint64_t record_at, size_t size, uint8_t *out, struct error *err);

/* The chunk that holds a byte of the stream, or of the records. The byte must exist. */
struct chunk_mark part_object_find_plain(const struct part_object *part, uint64_t offset);
struct chunk_mark part_object_find_record(const struct part_object *part, uint64_t offset);

static inline const struct chunk_entry *part_object_entry(const struct part_object *part,
							  uint64_t index)
{
	return BUFFER_ITEMS(&part->chunks, struct chunk_entry) + index;
}

static inline struct chunk_mark part_object_next(const struct part_object *part,
						 struct chunk_mark mark)
{
	const struct chunk_entry *entry = part_object_entry(part, mark.index);
	return (struct chunk_mark){ mark.index + 1, mark.plain_at + entry->plain_bytes,
				    mark.record_at + entry->record_bytes };
}
