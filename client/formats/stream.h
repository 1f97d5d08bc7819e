/* Reads a storage forwards, through a small buffer. Skipping in an uncompressed storage reads
 * nothing, so a parser passes over gigabytes of array data for free. */
#pragma once

#include "client/formats/scan.h"

#define STREAM_BUFFER_BYTES 4096

struct stream {
	struct scan *scan;
	struct storage span;
	struct decoder *decoder; /* if set, it gives the bytes, and the span only their count */
	uint64_t position;
	uint64_t buffer_start, buffer_end;
	uint8_t buffer[STREAM_BUFFER_BYTES];
};

void stream_open(struct stream *stream, struct scan *scan, const struct storage *span);

static inline uint64_t stream_left(const struct stream *stream)
{
	return stream->span.stored_bytes - stream->position;
}

/* The position in the file, for messages. */
static inline uintmax_t stream_place(const struct stream *stream)
{
	return stream->span.offset + stream->position;
}

/* Gives the next `size` bytes, at most STREAM_BUFFER_BYTES. They are valid until the next call. */
const uint8_t *stream_take(struct stream *stream, size_t size);

/* An unsigned integer of at most 8 bytes. */
int stream_little(struct stream *stream, size_t size, uint64_t *value);
int stream_big(struct stream *stream, size_t size, uint64_t *value);

/* Passes over bytes, and says where they are if `skipped` is given. */
int stream_skip(struct stream *stream, uint64_t size, struct storage *skipped);

/* Text up to a delimiter, which is consumed and replaced by a NUL. */
int stream_until(struct stream *stream, char delimiter, char *out, size_t capacity);

/* The value of the low `size` bytes as two's complement. */
int64_t bits_to_signed(uint64_t bits, size_t size);

/* The value of an IEEE float of 4 or 8 bytes. */
double bits_to_float(uint64_t bits, size_t size);
