/* The table of element types, and the values of the narrow floats. */
#include "proto/dtype.h"

#include <math.h>
#include <stdbool.h>
#include <string.h>

static const struct dtype dtypes[] = {
	{ "float32", 4, DTYPE_FLOAT, 8, 23, 127, NAN_IEEE },
	{ "bfloat16", 2, DTYPE_FLOAT, 8, 7, 127, NAN_IEEE },
	{ "float16", 2, DTYPE_FLOAT, 5, 10, 15, NAN_IEEE },
	{ "float64", 8, DTYPE_FLOAT, 11, 52, 1023, NAN_IEEE },
	{ "int64", 8, DTYPE_SIGNED, 0, 0, 0, NAN_NEVER },
	{ "int32", 4, DTYPE_SIGNED, 0, 0, 0, NAN_NEVER },
	{ "int16", 2, DTYPE_SIGNED, 0, 0, 0, NAN_NEVER },
	{ "int8", 1, DTYPE_SIGNED, 0, 0, 0, NAN_NEVER },
	{ "uint64", 8, DTYPE_UNSIGNED, 0, 0, 0, NAN_NEVER },
	{ "uint32", 4, DTYPE_UNSIGNED, 0, 0, 0, NAN_NEVER },
	{ "uint16", 2, DTYPE_UNSIGNED, 0, 0, 0, NAN_NEVER },
	{ "uint8", 1, DTYPE_UNSIGNED, 0, 0, 0, NAN_NEVER },
	{ "bool", 1, DTYPE_BOOL, 0, 0, 0, NAN_NEVER },
	{ "complex32", 4, DTYPE_COMPLEX, 5, 10, 15, NAN_IEEE },
	{ "complex64", 8, DTYPE_COMPLEX, 8, 23, 127, NAN_IEEE },
	{ "complex128", 16, DTYPE_COMPLEX, 11, 52, 1023, NAN_IEEE },
	{ "float8_e4m3fn", 1, DTYPE_FLOAT, 4, 3, 7, NAN_ALL_ONES },
	{ "float8_e5m2", 1, DTYPE_FLOAT, 5, 2, 15, NAN_IEEE },
	{ "float8_e4m3fnuz", 1, DTYPE_FLOAT, 4, 3, 8, NAN_NEGATIVE_ZERO },
	{ "float8_e5m2fnuz", 1, DTYPE_FLOAT, 5, 2, 16, NAN_NEGATIVE_ZERO },
	{ "float8_e4m3b11fnuz", 1, DTYPE_FLOAT, 4, 3, 11, NAN_NEGATIVE_ZERO },
	{ "float8_e4m3", 1, DTYPE_FLOAT, 4, 3, 7, NAN_IEEE },
	{ "float8_e3m4", 1, DTYPE_FLOAT, 3, 4, 3, NAN_IEEE },
	/* A bare exponent: no sign, no zero and no denormals. */
	{ "float8_e8m0fnu", 1, DTYPE_FLOAT, 8, 0, 127, NAN_ALL_ONES },
};

const struct dtype *dtype_at(size_t index)
{
	return index < sizeof(dtypes) / sizeof(*dtypes) ? &dtypes[index] : NULL;
}

const struct dtype *dtype_find(const char *name)
{
	for (size_t i = 0; dtype_at(i); i++)
		if (strcmp(dtypes[i].name, name) == 0)
			return &dtypes[i];
	return NULL;
}

static double power_of_two(int exponent)
{
	uint64_t bits = (uint64_t)(exponent + 1023) << 52;
	double value;
	memcpy(&value, &bits, sizeof value);
	return value;
}

double dtype_narrow_value(const struct dtype *dtype, uint32_t bits)
{
	uint32_t mantissa_max = (1U << dtype->mantissa_bits) - 1;
	uint32_t exponent_max = (1U << dtype->exponent_bits) - 1;
	uint32_t mantissa = bits & mantissa_max;
	uint32_t exponent = (bits >> dtype->mantissa_bits) & exponent_max;
	bool negative = (bits >> (dtype->mantissa_bits + dtype->exponent_bits)) & 1;

	if (dtype->nan == NAN_IEEE && exponent == exponent_max)
		return mantissa ? NAN : negative ? -INFINITY : INFINITY;
	if (dtype->nan == NAN_ALL_ONES && exponent == exponent_max && mantissa == mantissa_max)
		return NAN;
	if (dtype->nan == NAN_NEGATIVE_ZERO && negative && !exponent && !mantissa)
		return NAN;

	/* A type without a mantissa has neither subnormals nor zero. */
	if (exponent || !dtype->mantissa_bits)
		mantissa += mantissa_max + 1;
	else
		exponent = 1;
	double value = mantissa *
		       power_of_two((int)exponent - dtype->exponent_bias - dtype->mantissa_bits);
	return negative ? -value : value;
}
