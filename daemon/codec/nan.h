/* Counts the NaNs in a chunk. Infinities are not NaN. */
#pragma once

#include "proto/dtype.h"

/* 0 if `dtype` is NULL or has no NaN. */
uint64_t nan_count(const struct dtype *dtype, const uint8_t *elements, size_t size_bytes);
