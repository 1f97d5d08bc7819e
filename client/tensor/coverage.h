/* Whether the pieces of a tensor hold every element of a box. Pieces may overlap. */
#pragma once

#include "proto/tree.h"

bool piece_meets(const struct piece *piece, uint32_t dims, const uint64_t *start,
		 const uint64_t *shape);

/* ERROR_INVALID if the box leaves the tensor; -ENODATA, naming one, if elements are missing;
 * ERROR_UNSUPPORTED if telling would take far more work than the pieces account for. */
int coverage_check(const struct tensor *tensor, const uint64_t *start, const uint64_t *shape,
		   struct error *err);
