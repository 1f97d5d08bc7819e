/* The table of element types. */
#include "proto/dtype.h"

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
