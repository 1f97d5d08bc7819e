/* A stream has one small buffer, which is refilled only when a value lies past its end. */
#include "client/formats/stream.h"

#include <string.h>

void stream_open(struct stream *stream, struct scan *scan, const struct storage *span)
{
	stream->scan = scan;
	stream->span = *span;
	stream->decoder = NULL;
	stream->position = stream->buffer_start = stream->buffer_end = 0;
}

int stream_skip(struct stream *stream, uint64_t size, struct storage *skipped)
{
	if (size > stream_left(stream))
		return scan_fail(
			stream->scan, FAULT_TRUNCATED,
			"the data ends at byte %ju, inside a value of %ju bytes at byte %ju",
			stream_place(stream) + stream_left(stream), (uintmax_t)size,
			stream_place(stream));
	if (skipped)
		*skipped = storage_slice(&stream->span, stream->position, size);
	stream->position += size;
	return 0;
}

/* What is there already is kept, since a decoder cannot go back. */
static int refill(struct stream *stream, uint64_t at)
{
	uint64_t left = stream->span.stored_bytes - at;
	size_t fill = left < sizeof(stream->buffer) ? left : sizeof(stream->buffer);
	size_t kept = at < stream->buffer_end ? stream->buffer_end - at : 0, got = fill - kept;

	if (kept > 0)
		memmove(stream->buffer, stream->buffer + (at - stream->buffer_start), kept);
	stream->buffer_start = at;
	stream->buffer_end = at + fill;
	if (!stream->decoder)
		return scan_read(stream->scan, &stream->span, at + kept, stream->buffer + kept,
				 got);

	int rc = scan_decode(stream->scan, stream->decoder, at + kept, stream->buffer + kept, got,
			     &got);
	if (rc == 0 && kept + got < fill)
		return scan_fail(stream->scan, FAULT_DAMAGED, "it changed while it was read");
	return rc;
}

const uint8_t *stream_take(struct stream *stream, size_t size)
{
	uint64_t at = stream->position;

	if (stream_skip(stream, size, NULL) < 0 ||
	    (at + size > stream->buffer_end && refill(stream, at) < 0))
		return NULL;
	return stream->buffer + (at - stream->buffer_start);
}

int stream_little(struct stream *stream, size_t size, uint64_t *value)
{
	const uint8_t *bytes = stream_take(stream, size);

	if (!bytes)
		return scan_failure(stream->scan);
	*value = 0;
	for (size_t i = 0; i < size; i++)
		*value |= (uint64_t)bytes[i] << (8 * i);
	return 0;
}

int stream_big(struct stream *stream, size_t size, uint64_t *value)
{
	int rc = stream_little(stream, size, value);

	if (rc == 0 && size > 0)
		*value = __builtin_bswap64(*value) >> (64 - 8 * size);
	return rc;
}

int stream_until(struct stream *stream, char delimiter, char *out, size_t capacity)
{
	for (size_t size = 0; size < capacity; size++) {
		const uint8_t *byte = stream_take(stream, 1);

		if (!byte)
			return scan_failure(stream->scan);
		out[size] = (char)*byte;
		if (out[size] == delimiter) {
			out[size] = '\0';
			return 0;
		}
	}
	return scan_fail(stream->scan, FAULT_DAMAGED, "the name before byte %ju has no end",
			 stream_place(stream));
}

int64_t bits_to_signed(uint64_t bits, size_t size)
{
	if (size > 0 && size < 8 && bits >> (8 * size - 1))
		bits |= UINT64_MAX << (8 * size);
	return (int64_t)bits;
}

double bits_to_float(uint64_t bits, size_t size)
{
	float narrow;
	double wide;

	memcpy(&narrow, &bits, sizeof(narrow));
	memcpy(&wide, &bits, sizeof(wide));
	return size == sizeof(narrow) ? narrow : wide;
}
