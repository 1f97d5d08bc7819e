/* Flax cuts an array of over 1 GiB into flat chunks, and writes a dict in its place. */
#pragma once

#include "client/formats/scan.h"

/* Returns the whole array if `dict` stands for one, and else `dict` itself. */
struct node *flax_chunks_join(struct scan *scan, struct node *dict);
