/* Eight bytes at a time: tables[n] holds the CRC of a byte that n zeros follow. */
#include "client/formats/orbax/crc32c.h"

#include <pthread.h>
#include <string.h>

#define POLYNOMIAL 0x82f63b78U /* reflected */

static uint32_t tables[8][256];

static void make_tables(void)
{
	for (uint32_t byte = 0; byte < 256; byte++) {
		uint32_t crc = byte;

		for (int zeros = 0; zeros < 8; zeros++) {
			for (int bit = 0; bit < 8; bit++)
				crc = crc >> 1 ^ (crc & 1 ? POLYNOMIAL : 0);
			tables[zeros][byte] = crc;
		}
	}
}

uint32_t crc32c(uint32_t crc, const void *bytes, size_t size)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	const uint8_t *at = bytes;

	pthread_once(&once, make_tables);
	for (crc = ~crc; size >= 8; at += 8, size -= 8) {
		uint64_t word;

		memcpy(&word, at, sizeof(word));
		word ^= crc;
		crc = 0;
#pragma GCC unroll 8
		for (int i = 0; i < 8; i++)
			crc ^= tables[7 - i][word >> 8 * i & 0xff];
	}
	for (; size > 0; size--)
		crc = crc >> 8 ^ tables[0][(crc ^ *at++) & 0xff];
	return ~crc;
}

bool crc32c_matches_trailer(const uint8_t *bytes, size_t size)
{
	uint32_t stated;

	if (size < CRC32C_BYTES)
		return false;
	memcpy(&stated, bytes + size - CRC32C_BYTES, sizeof(stated));
	return crc32c(0, bytes, size - CRC32C_BYTES) == stated;
}
