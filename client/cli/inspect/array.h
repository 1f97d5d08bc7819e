/* Writes a tensor's elements to stdout, in bounded memory. */
#pragma once

#include "client/inspect/view.h"

/* In nested brackets. Unless `all`, a large tensor shows only the ends of each dimension. */
int array_print(struct view view, bool all, struct error *err);

/* As nested JSON arrays, with no end of line. */
int array_print_json(struct view view, struct error *err);

/* Row-major and little-endian. */
int array_write_raw(struct view view, struct error *err);

/* Floats for which the format has no name are widened to 32 bits, which is exact. */
int array_write_npy(struct view view, struct error *err);
