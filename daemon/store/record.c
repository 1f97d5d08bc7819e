/* Record headers. docs/format.md has the fields. */
#include "daemon/store/record.h"

#include <string.h>

static const uint8_t magic[3] = { 'R', 'E', 'C' };

static uint8_t *put(uint8_t *out, const void *bytes, size_t size)
{
	return (uint8_t *)memcpy(out, bytes, size) + size;
}

size_t record_encode(const struct record *record, uint8_t *out)
{
	uint8_t *at = put(out, magic, sizeof(magic));
	*at++ = (uint8_t)record->codec;
	at = put(at, &record->plain_bytes, 4);
	at = put(at, &record->body_bytes, 4);
	at = put(at, &record->checksum, 8);
	at = put(at, &record->digest, DIGEST_BYTES);
	if (codec_needs_base(record->codec))
		at = put(at, &record->base, DIGEST_BYTES);
	uint32_t check = (uint32_t)checksum_of(out, (size_t)(at - out));
	return (size_t)(put(at, &check, 4) - out);
}

bool record_decode(struct cursor *in, struct record *record)
{
	const uint8_t *start = cursor_take(in, sizeof(magic));
	uint8_t codec = cursor_u8(in);
	if (in->overrun || memcmp(start, magic, sizeof(magic)) != 0 || codec >= CODEC_KINDS)
		return false;

	record->codec = codec;
	record->plain_bytes = cursor_u32(in);
	record->body_bytes = cursor_u32(in);
	record->checksum = cursor_u64(in);
	cursor_copy(in, &record->digest, DIGEST_BYTES);
	if (codec_needs_base(record->codec))
		cursor_copy(in, &record->base, DIGEST_BYTES);
	size_t size = (size_t)(in->at - start);
	uint32_t check = cursor_u32(in);
	return !in->overrun && check == (uint32_t)checksum_of(start, size) &&
	       record->plain_bytes <= CHUNK_BYTES_MAX &&
	       record->body_bytes <= CODEC_BOUND(CHUNK_BYTES_MAX);
}
