/* NumPy's npy format, which is also each member of an npz. */
#pragma once

#include "client/formats/scan.h"

/* The storage may be deflated; `size_bytes` is its decoded size. `*used` is the number of
 * those bytes that the array takes. */
struct node *npy_read(struct scan *scan, const struct storage *from, uint64_t size_bytes,
		      uint64_t *used);
