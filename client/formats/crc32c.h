/* CRC-32C, which ends OCDBT's nodes and zarr's shard indexes. zlib has only the other CRC-32. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CRC32C_BYTES 4

/* Whether the last four bytes are the little-endian checksum of those before them. */
bool crc32c_matches_trailer(const uint8_t *bytes, size_t size);
