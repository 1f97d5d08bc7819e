/* Converts arrays of any DTYPE_FLOAT of proto/dtype.h to and from doubles. Elements are
 * little-endian and need no alignment. */
#pragma once

#include "proto/dtype.h"
#include "proto/tree.h"

/* NULL unless the tensor's elements are real floats. */
const struct dtype *floats_dtype(const struct tensor *tensor);

void floats_load(const struct dtype *dtype, const uint8_t *bytes, size_t count, double *out);

/* Rounds each value once, to the nearest, with ties to even. Gives false if a finite value was too
 * large, and so became an infinity, or NaN in a dtype that has no infinity. */
bool floats_store(const struct dtype *dtype, const double *values, size_t count, uint8_t *out);
