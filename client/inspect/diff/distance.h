/* Compares two tensors, in bounded memory. Neither is read if their digests are equal. */
#pragma once

#include "client/inspect/view.h"

/* Whether dtypes, shapes and bits are the same. Stops reading at the first difference. */
int distance_is_zero(struct view a, struct view b, bool *same, struct error *err);

struct distance {
	uint64_t changed_elements; /* by their bits, or between two dtypes by their values */
	bool measured;		   /* false if a dtype is opaque */
	double max_abs;	 /* the largest difference; NaN if only one of two elements is NaN */
	double relative; /* the L2 norm of the difference over that of the first tensor */
};

/* Measures how far `b` is from `a`. Their shapes must be equal. */
int distance_measure(struct view a, struct view b, struct distance *distance, struct error *err);
