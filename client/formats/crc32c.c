/* A table of nibbles is fast enough for metadata, and cheap enough to make on each call. */
#include "client/formats/crc32c.h"

#include <string.h>

#define POLYNOMIAL 0x82f63b78U /* reflected */

bool crc32c_matches_trailer(const uint8_t *bytes, size_t size)
{
	uint32_t table[16], crc = UINT32_MAX, stated;

	if (size < CRC32C_BYTES)
		return false;
	for (uint32_t nibble = 0; nibble < 16; nibble++) {
		table[nibble] = nibble;
		for (int bit = 0; bit < 4; bit++)
			table[nibble] = table[nibble] >> 1 ^ (table[nibble] & 1 ? POLYNOMIAL : 0);
	}
	for (size_t i = 0; i < size - CRC32C_BYTES; i++) {
		crc ^= bytes[i];
		crc = crc >> 4 ^ table[crc & 15];
		crc = crc >> 4 ^ table[crc & 15];
	}
	memcpy(&stated, bytes + size - CRC32C_BYTES, sizeof(stated));
	return ~crc == stated;
}
