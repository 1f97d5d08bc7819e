/* The magic, version and required features with which every file of a store begins. */
#pragma once

#include "proto/buffer.h"
#include "proto/cursor.h"
#include "proto/error.h"

#define STORE_FORMAT_VERSION 1
#define STORE_FORMAT_FEATURES 0 /* the required-feature bits that this build knows */

#define STAMP_BYTES 24

/* `magic` has 8 characters. */
void stamp_put(struct buffer *out, const char *magic);

/* ERROR_UNSUPPORTED if a newer ckptd wrote the file. The stamp has its own checksum, so that a
 * flipped bit is ERROR_DAMAGED and is not taken for that. */
int stamp_check(struct cursor *in, const char *magic, struct error *err);

/* Appends a checksum of what `out` holds from byte `from` on. */
void checksum_put(struct buffer *out, size_t from);

/* Whether the last 8 of `size` bytes are the checksum of the others. */
bool checksum_holds(const uint8_t *bytes, size_t size);
