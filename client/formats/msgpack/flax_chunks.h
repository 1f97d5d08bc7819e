/* Flax cuts an array of over 1 GiB into flat chunks, and writes a dict in its place. */
#pragma once

#include "client/formats/scan.h"

/* The array, if the dict stands for one; else the dict itself. */
struct node *flax_chunks_join(struct scan *scan, struct node *dict);
