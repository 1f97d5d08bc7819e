/* Stamps and checksums of store files. */
#include "daemon/store/stamp.h"

#include "daemon/codec/digest.h"

#include <string.h>

void checksum_put(struct buffer *out, size_t from)
{
	if (!out->failed)
		buffer_u64(out, checksum_of(out->data + from, out->size - from));
}

bool checksum_holds(const uint8_t *bytes, size_t size)
{
	if (!bytes || size < 8)
		return false;
	uint64_t checksum = checksum_of(bytes, size - 8);
	return memcmp(&checksum, bytes + size - 8, 8) == 0;
}

void stamp_put(struct buffer *out, const char *magic)
{
	size_t from = out->size;
	buffer_put(out, magic, 8);
	buffer_u32(out, STORE_FORMAT_VERSION);
	buffer_u32(out, STORE_FORMAT_FEATURES);
	checksum_put(out, from);
}

int stamp_check(struct cursor *in, const char *magic, struct error *err)
{
	const uint8_t *bytes = cursor_take(in, STAMP_BYTES);
	if (!checksum_holds(bytes, STAMP_BYTES) || memcmp(bytes, magic, 8) != 0)
		return error_set(err, ERROR_DAMAGED, "its header is damaged");

	struct cursor fields = cursor_over(bytes + 8, 8);
	uint32_t version = cursor_u32(&fields);
	uint32_t features = cursor_u32(&fields);
	if (version != STORE_FORMAT_VERSION || features & ~(uint32_t)STORE_FORMAT_FEATURES)
		return error_set(err, ERROR_UNSUPPORTED,
				 "it has format %u with features %#x, and this ckptd knows format "
				 "%d; upgrade ckptd",
				 version, features, STORE_FORMAT_VERSION);
	return 0;
}
