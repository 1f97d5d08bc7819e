#include "client/files/model/floats.h"

#include <math.h>
#include <string.h>
#include <sys/param.h>

#define DOUBLE_MANTISSA_BITS 52
#define DOUBLE_EXPONENT_BIAS 1023

const struct dtype *floats_dtype(const struct tensor *tensor)
{
	const struct dtype *dtype = dtype_find(tensor->dtype);
	return dtype && dtype->class == DTYPE_FLOAT && dtype->size == tensor->element_size ? dtype
											   : NULL;
}

void floats_load(const struct dtype *dtype, const uint8_t *bytes, size_t count, double *out)
{
	float single;
	uint16_t half;
	if (dtype->size == sizeof(*out)) {
		memcpy(out, bytes, count * sizeof(*out));
	} else if (dtype->size == sizeof(single)) {
		for (size_t i = 0; i < count; i++) {
			memcpy(&single, bytes + i * sizeof(single), sizeof(single));
			out[i] = single;
		}
	} else if (strcmp(dtype->name, "bfloat16") == 0) {
		for (size_t i = 0; i < count; i++) {
			memcpy(&half, bytes + i * sizeof(half), sizeof(half));
			uint32_t bits = (uint32_t)half << 16;
			memcpy(&single, &bits, sizeof(single));
			out[i] = single;
		}
	} else {
		for (size_t i = 0; i < count; i++) {
			half = dtype->size == 1 ? bytes[i] : bytes[2 * i] | bytes[2 * i + 1] << 8;
			out[i] = dtype_narrow_value(dtype, half);
		}
	}
}

/* The bits of a narrow float's exponent and mantissa that are nearest to a double's magnitude. The
 * result may lie past the dtype's largest value. Going by way of a float would round twice. */
static uint64_t magnitude_round(struct dtype dtype, uint64_t bits)
{
	uint64_t one = (uint64_t)1 << DOUBLE_MANTISSA_BITS;
	uint64_t mantissa = (bits & (one - 1)) | one;
	int exponent = (int)(bits << 1 >> (DOUBLE_MANTISSA_BITS + 1)) - DOUBLE_EXPONENT_BIAS +
		       dtype.exponent_bias;

	/* Below the lowest exponent, a subnormal keeps fewer bits. A dtype without a mantissa has
	 * no subnormals, and so uses the exponent 0 too. */
	int lowest = dtype.mantissa_bits ? 1 : 0;
	int shift = MIN(DOUBLE_MANTISSA_BITS - dtype.mantissa_bits + MAX(lowest - exponent, 0), 62);
	uint64_t half = (uint64_t)1 << (shift - 1);
	uint64_t rounded = (mantissa + half - 1 + (mantissa >> shift & 1)) >> shift;

	/* The leading one of `rounded` carries into the exponent. */
	int64_t code = (int64_t)(MAX(exponent, lowest) - 1) * (1 << dtype.mantissa_bits) +
		       (int64_t)rounded;
	return (uint64_t)MAX(code, 0);
}

static bool narrow_store(struct dtype dtype, const double *values, size_t count, uint8_t *out)
{
	uint32_t sign = 1U << (dtype.exponent_bits + dtype.mantissa_bits), all_ones = sign - 1;
	bool has_negative_zero = dtype.nan != NAN_NEGATIVE_ZERO;
	uint32_t nan = has_negative_zero ? all_ones : sign;
	uint32_t too_large = dtype.nan == NAN_IEEE
				     ? all_ones >> dtype.mantissa_bits << dtype.mantissa_bits
				     : nan;
	bool fits = true;
	for (size_t i = 0; i < count; i++) {
		uint64_t bits;
		memcpy(&bits, &values[i], sizeof(bits));
		uint64_t code = magnitude_round(dtype, bits);
		if (code >= too_large) {
			fits &= !isfinite(values[i]);
			code = isnan(values[i]) ? nan : too_large;
		}
		code |= (bits >> 63) * (code || has_negative_zero ? sign : 0);
		*out++ = (uint8_t)code;
		if (dtype.size == 2)
			*out++ = (uint8_t)(code >> 8);
	}
	return fits;
}

bool floats_store(const struct dtype *dtype, const double *values, size_t count, uint8_t *out)
{
	if (dtype->size == sizeof(*values)) {
		memcpy(out, values, count * sizeof(*values));
		return true;
	}
	if (dtype->size != sizeof(float))
		return narrow_store(*dtype, values, count, out);
	bool fits = true;
	for (size_t i = 0; i < count; i++) {
		float single = (float)values[i];
		if (isinf(single))
			fits &= !isfinite(values[i]);
		memcpy(out + i * sizeof(single), &single, sizeof(single));
	}
	return fits;
}
