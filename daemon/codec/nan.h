/* Counts the values of a chunk that are not finite. */
#pragma once

#include "proto/dtype.h"

struct nonfinite {
	uint64_t nan;
	uint64_t positive, negative; /* infinities */
};

static inline uint64_t nonfinite_total(struct nonfinite counts)
{
	return counts.nan + counts.positive + counts.negative;
}

static inline void nonfinite_add(struct nonfinite *sum, struct nonfinite counts)
{
	sum->nan += counts.nan;
	sum->positive += counts.positive;
	sum->negative += counts.negative;
}

/* A complex element counts once, as NaN if either half is. All are 0 if `dtype` is NULL. */
struct nonfinite nonfinite_count(const struct dtype *dtype, const uint8_t *elements,
				 size_t size_bytes);
