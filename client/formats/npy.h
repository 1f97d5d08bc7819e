/* NumPy's npy format, which is also each member of an npz. */
#pragma once

#include "client/formats/scan.h"

/* The storage may be deflated; `size_bytes` is its decoded size. */
struct node *npy_read(struct scan *scan, const struct storage *from, uint64_t size_bytes);
