/* Element types, by the names that NumPy and ml_dtypes give them. Files and frames carry the name
 * and the size, so a type that is not listed here is still stored and restored. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum dtype_class {
	DTYPE_BOOL,
	DTYPE_SIGNED,
	DTYPE_UNSIGNED,
	DTYPE_FLOAT,
	DTYPE_COMPLEX, /* a pair of floats; the bit counts describe one of them */
};

/* Which bit patterns of a float are NaN. */
enum dtype_nan {
	NAN_NEVER,
	NAN_IEEE,	   /* exponent all ones, mantissa not zero */
	NAN_ALL_ONES,	   /* exponent and mantissa all ones: the "fn" types */
	NAN_NEGATIVE_ZERO, /* the sign bit alone: the "fnuz" types */
};

struct dtype {
	const char *name;
	uint8_t size;
	enum dtype_class class;
	uint8_t exponent_bits;
	uint8_t mantissa_bits;
	int16_t exponent_bias;
	enum dtype_nan nan;
};

/* NULL for a name that is not listed. */
const struct dtype *dtype_find(const char *name);

/* The listed types, by index; NULL past the last. */
const struct dtype *dtype_at(size_t index);

/* The value of any float of at most 16 bits. */
double dtype_narrow_value(const struct dtype *dtype, uint32_t bits);
