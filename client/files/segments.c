#include "client/files/segments.h"

#include "proto/limits.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <zlib.h>

#define CRC_STEP_BYTES (4 * MIB)

struct segment *segments_add(struct segments *segments, struct segment given)
{
	struct segment *segment = arena_array(&segments->arena, 1, sizeof(*segment));
	if (!segment)
		return NULL;
	*segment = given;
	segment->start = segments->size_bytes;
	segments->size_bytes += given.size_bytes;
	if (given.crc_of)
		given.crc_of->has_crc = true;
	if (given.size_bytes)
		buffer_put(&segments->list, (const void *)&segment, sizeof(struct segment *));
	return segments->list.failed ? NULL : segment;
}

void segments_free(struct segments *segments)
{
	arena_free(&segments->arena);
	buffer_free(&segments->list);
}

/* Reads a range of a tensor's bytes, which may begin or end inside an element. */
static int tensor_read_range(struct source *source, const struct tensor *tensor, uint64_t offset,
			     uint8_t *out, size_t size, struct error *err)
{
	size_t skip = offset % tensor->element_size;
	size_t capacity = roundup(skip + size, tensor->element_size), filled;
	uint8_t *whole = capacity == size ? out : malloc(capacity);
	if (!whole)
		return error_memory(err);
	struct tensor_cursor cursor = { .reads = &(struct tensor_read){ .tensor = tensor },
					.count = 1,
					.done_elements = offset / tensor->element_size };
	int rc = tensor_cursor_read(source, &cursor, whole, capacity, &filled, err);
	if (whole != out) {
		if (rc == 0)
			memcpy(out, whole + skip, size);
		free(whole);
	}
	return rc;
}

/* Extends the segment's CRC, if these bytes of it go on from those that the CRC covers. */
static void crc_extend(struct segment *segment, uint64_t offset, const uint8_t *bytes, size_t size)
{
	uint64_t known = segment->crc_bytes - offset;
	if (!segment->has_crc || offset > segment->crc_bytes || known >= size)
		return;
	segment->crc = (uint32_t)crc32_z(segment->crc, bytes + known, size - known);
	segment->crc_bytes = offset + size;
}

static int crc_finish(struct source *source, struct segment *segment, struct error *err)
{
	if (segment->crc_bytes == segment->size_bytes)
		return 0;
	uint8_t *bytes = malloc(MIN(CRC_STEP_BYTES, segment->size_bytes));
	int rc = bytes ? 0 : error_memory(err);
	while (rc == 0 && segment->crc_bytes < segment->size_bytes) {
		size_t size = MIN(CRC_STEP_BYTES, segment->size_bytes - segment->crc_bytes);
		rc = tensor_read_range(source, segment->tensor, segment->crc_bytes, bytes, size,
				       err);
		if (rc == 0)
			crc_extend(segment, segment->crc_bytes, bytes, size);
	}
	free(bytes);
	return rc;
}

/* The share that one segment has in a read. */
struct overlap {
	uint64_t offset; /* in the segment */
	size_t size;
	uint8_t *out;
};

static struct overlap overlap_of(const struct segment *segment, uint64_t offset, uint8_t *out,
				 size_t size)
{
	uint64_t from = MAX(offset, segment->start);
	uint64_t to = MIN(offset + size, segment->start + segment->size_bytes);
	return (struct overlap){ from - segment->start, to - from, out + (from - offset) };
}

/* The index of the segment that has that byte. */
static size_t segment_at(const struct segments *segments, uint64_t offset)
{
	struct segment **list = BUFFER_ITEMS(&segments->list, struct segment *);
	size_t low = 0, high = BUFFER_COUNT(&segments->list, struct segment *);
	while (low < high) {
		size_t middle = low + (high - low) / 2;
		if (list[middle]->start + list[middle]->size_bytes <= offset)
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

int segments_read(struct segments *segments, uint64_t offset, uint8_t *out, size_t size,
		  struct error *err)
{
	struct segment **list = BUFFER_ITEMS(&segments->list, struct segment *);
	size_t count = BUFFER_COUNT(&segments->list, struct segment *);
	size_t first = segment_at(segments, offset), end;

	/* The tensors come first, and those that are wanted whole come in one batch. */
	struct buffer batch = { 0 };
	int rc = 0;
	for (end = first; rc == 0 && end < count && list[end]->start < offset + size; end++) {
		struct overlap part = overlap_of(list[end], offset, out, size);
		struct tensor_read read = { .tensor = list[end]->tensor, .out = part.out };
		if (read.tensor && part.size == list[end]->size_bytes)
			buffer_put(&batch, &read, sizeof(read));
		else if (read.tensor)
			rc = tensor_read_range(segments->source, read.tensor, part.offset, part.out,
					       part.size, err);
	}
	if (rc == 0 && batch.failed)
		rc = error_memory(err);
	if (rc == 0)
		rc = tensor_read_many(segments->source, BUFFER_ITEMS(&batch, struct tensor_read),
				      BUFFER_COUNT(&batch, struct tensor_read), err);
	buffer_free(&batch);

	for (size_t i = first; rc == 0 && i < end; i++) {
		struct segment *segment = list[i];
		struct overlap part = overlap_of(segment, offset, out, size);
		if (segment->tensor)
			crc_extend(segment, part.offset, part.out, part.size);
		else if (segment->text)
			memcpy(part.out, segment->text + part.offset, part.size);
		else if ((rc = crc_finish(segments->source, segment->crc_of, err)) == 0)
			memcpy(part.out, (uint8_t *)&segment->crc_of->crc + part.offset, part.size);
	}
	return rc;
}

int segments_fill(void *context, uint8_t *out, size_t capacity, size_t *size, struct error *err)
{
	struct segments *segments = context;
	*size = MIN(capacity, segments->size_bytes - segments->filled_bytes);

	/* A read that ends inside an element would need a buffer of its own. */
	uint64_t end = segments->filled_bytes + *size;
	const struct segment *last =
		BUFFER_ITEMS(&segments->list, struct segment *)[segment_at(segments, end - 1)];
	size_t excess = last->tensor ? (end - last->start) % last->tensor->element_size : 0;
	*size -= excess < *size ? excess : 0;
	int rc = segments_read(segments, segments->filled_bytes, out, *size, err);
	segments->filled_bytes += *size;
	return rc;
}
