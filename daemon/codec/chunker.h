/* Content-defined boundaries for plain bytes, so that an insertion changes only nearby chunks. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define CHUNKER_BYTES_MIN ((size_t)64 << 10)
#define CHUNKER_BYTES_MAX ((size_t)1 << 20)

/* The length of the chunk that starts at `first`. The bytes come in two runs because a ring wraps;
 * where they are split changes nothing. Together they hold CHUNKER_BYTES_MAX bytes, or else all
 * that is left of the blob. */
size_t chunker_cut(const uint8_t *first, size_t first_size, const uint8_t *second,
		   size_t second_size);
