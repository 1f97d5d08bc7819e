/* Several files as one input. Each is a piece: its name, a newline and its bytes. */
#pragma once

#include "tests/unit/formats/sample.h"

/* Adds the files as a seed, and frees the sample. */
void bundle_seed(struct sample *sample);

/* Leaves out what has no name that a folder could hold. */
struct sample *bundle_open(const uint8_t *bytes, size_t size);

/* Reads the files and their blobs, and frees the sample. */
void bundle_read(struct sample *sample);
