/* NumPy's npy format, which is also each member of an npz. */
#pragma once

#include "client/formats/scan.h"

/* Reads one array. The storage may be deflated; `size_bytes` is its decoded size, and `*used` is
 * how many of those bytes the array takes. */
struct node *npy_read(struct scan *scan, const struct storage *from, uint64_t size_bytes,
		      uint64_t *used);
