/* A pickle states no counts, so a long pickle is first surveyed: read without building anything. If
 * it is too large, it is then refused before it has taken any memory. */
#pragma once

#include "client/formats/stream.h"

/* Reads up to the pickle's end. Fails if it would pass a limit or the budget, or if its syntax is
 * bad. `*long_bytes` is the size of the text and bytes that are too long to become values. */
int pickle_survey(struct stream *in, uint64_t *long_bytes);
