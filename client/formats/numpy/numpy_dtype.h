/* NumPy's spellings of element types, which npy, pickles, Flax and zarr all use. */
#pragma once

#include "client/formats/scan.h"

/* Takes a type string ("<f4", "|b1", "U8", "<M8[ns]") or a name ("bfloat16"). 1 if it describes
 * elements of a fixed size, else 0. */
int numpy_dtype_parse(struct scan *scan, const char *text, struct element *element);
