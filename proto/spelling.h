/* Floats and shapes as Python prints them, for keys, listings and messages. */
#pragma once

#include "proto/buffer.h"

/* The fewest digits that read back as `value`, or with `single` as that float32; never looking like
 * an integer. */
void real_spell(double value, bool single, struct buffer *out);

/* "[33, 16]". A caller's negative extent shows as that. */
void shape_spell(uint32_t dims, const uint64_t *shape, struct buffer *out);
