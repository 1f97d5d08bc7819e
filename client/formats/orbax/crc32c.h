/* CRC-32C, which ends OCDBT's nodes and zarr's chunks and indexes. zlib has only the other CRC-32.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define CRC32C_BYTES 4

/* Carries on from `crc`, which is 0 at first. */
uint32_t crc32c(uint32_t crc, const void *bytes, size_t size);

/* Whether the last four bytes are the little-endian checksum of those before them. */
bool crc32c_matches_trailer(const uint8_t *bytes, size_t size);
