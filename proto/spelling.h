/* Floats and shapes as Python prints them, for keys, listings and messages. */
#pragma once

#include "proto/buffer.h"

/* The fewest digits that read back as `value`, or with `single` as that float32; never looking like
 * an integer. */
void real_spell(double value, bool single, struct buffer *out);

/* Appends a shape, such as "[33, 16]". Extents are printed as signed numbers, so that a message
 * about a negative extent shows the value that the caller gave. */
void shape_spell(uint32_t dims, const uint64_t *shape, struct buffer *out);
