/* Writes a tensor's elements to stdout, in bounded memory. */
#pragma once

#include "client/inspect/view.h"

/* Prints nested brackets. Unless `all`, a large tensor shows only the ends of each dimension. */
int array_print(struct view view, bool all, struct error *err);

/* Prints nested JSON arrays, with no end of line. */
int array_print_json(struct view view, struct error *err);

/* Writes the elements' bytes, row-major and little-endian. */
int array_write_raw(struct view view, struct error *err);

/* Writes an npy file. Floats that npy has no type for are widened to 32 bits, which is exact. */
int array_write_npy(struct view view, struct error *err);
