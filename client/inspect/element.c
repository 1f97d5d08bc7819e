#include "client/inspect/element.h"

#include "client/files/model/floats.h"
#include "proto/spelling.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const struct dtype *element_dtype(const struct tensor *tensor)
{
	const struct dtype *dtype = dtype_find(tensor->dtype);
	return dtype && dtype->size == tensor->element_size ? dtype : NULL;
}

bool element_is_inexact(const struct dtype *dtype)
{
	return dtype && (dtype->class == DTYPE_FLOAT || dtype->class == DTYPE_COMPLEX);
}

static uint64_t load_unsigned(const uint8_t *bytes, size_t size)
{
	uint64_t value = 0;
	for (size_t i = 0; i < size && i < sizeof value; i++)
		value |= (uint64_t)bytes[i] << (8 * i);
	return value;
}

static uint64_t load_integer(const struct dtype *dtype, const uint8_t *bytes)
{
	unsigned spare = 64 - 8U * dtype->size;
	uint64_t top = load_unsigned(bytes, dtype->size) << spare;
	return dtype->class == DTYPE_SIGNED ? (uint64_t)((int64_t)top >> spare) : top >> spare;
}

static size_t part_size(const struct dtype *dtype)
{
	return dtype->class == DTYPE_COMPLEX ? dtype->size / 2U : dtype->size;
}

static double load_float(const struct dtype *dtype, const uint8_t *bytes)
{
	float single;
	double wide;
	switch (part_size(dtype)) {
	case sizeof single:
		memcpy(&single, bytes, sizeof single);
		return single;
	case sizeof wide:
		memcpy(&wide, bytes, sizeof wide);
		return wide;
	default:
		return dtype_narrow_value(dtype, (uint32_t)load_unsigned(bytes, part_size(dtype)));
	}
}

static double real_part(const struct dtype *dtype, const uint8_t *bytes)
{
	switch (dtype->class) {
	case DTYPE_BOOL:
		return bytes[0] != 0;
	case DTYPE_SIGNED:
		return (double)(int64_t)load_integer(dtype, bytes);
	case DTYPE_UNSIGNED:
		return (double)load_integer(dtype, bytes);
	default:
		return load_float(dtype, bytes);
	}
}

static double imaginary_part(const struct dtype *dtype, const uint8_t *bytes)
{
	return dtype->class == DTYPE_COMPLEX ? load_float(dtype, bytes + part_size(dtype)) : 0;
}

static double magnitude(double real, double imaginary)
{
	if (imaginary == 0)
		return fabs(real);
	return isnan(real) || isnan(imaginary) ? NAN : hypot(real, imaginary);
}

double element_number(const struct dtype *dtype, const uint8_t *bytes)
{
	double real = real_part(dtype, bytes);
	return dtype->class == DTYPE_COMPLEX ? magnitude(real, imaginary_part(dtype, bytes)) : real;
}

void element_numbers(const struct dtype *dtype, const uint8_t *bytes, size_t count, double *out)
{
	if (dtype->class == DTYPE_FLOAT)
		floats_load(dtype, bytes, count, out);
	for (size_t i = 0; dtype->class != DTYPE_FLOAT && i < count; i++)
		out[i] = element_number(dtype, bytes + i * dtype->size);
}

double element_distance(const struct dtype *dtype_a, const uint8_t *a, const struct dtype *dtype_b,
			const uint8_t *b)
{
	return magnitude(real_part(dtype_a, a) - real_part(dtype_b, b),
			 imaginary_part(dtype_a, a) - imaginary_part(dtype_b, b));
}

/* JSON readers take numbers as doubles, so JSON gets the digits of the exact value. */
static void part_text(const struct dtype *dtype, double value, bool json, struct buffer *out)
{
	const char *quote = json && !isfinite(value) ? "\"" : "";
	buffer_printf(out, "%s", quote);
	real_spell(value, !json && part_size(dtype) < sizeof(double), out);
	buffer_printf(out, "%s", quote);
}

void element_text(const struct dtype *dtype, const uint8_t *bytes, size_t size, bool json,
		  struct buffer *out)
{
	static const char *const truths[2][2] = { { "False", "True" }, { "false", "true" } };
	if (!dtype) {
		buffer_printf(out, "%s", json ? "\"" : "");
		for (size_t i = 0; i < size; i++)
			buffer_printf(out, "%02x", bytes[i]);
		buffer_printf(out, "%s", json ? "\"" : "");
	} else if (dtype->class == DTYPE_BOOL) {
		buffer_printf(out, "%s", truths[json][bytes[0] != 0]);
	} else if (dtype->class == DTYPE_SIGNED) {
		buffer_printf(out, "%" PRId64, (int64_t)load_integer(dtype, bytes));
	} else if (dtype->class == DTYPE_UNSIGNED) {
		buffer_printf(out, "%" PRIu64, load_integer(dtype, bytes));
	} else if (dtype->class == DTYPE_FLOAT) {
		part_text(dtype, load_float(dtype, bytes), json, out);
	} else {
		double imaginary = imaginary_part(dtype, bytes);
		buffer_printf(out, "%s", json ? "[" : "");
		part_text(dtype, real_part(dtype, bytes), json, out);
		buffer_printf(out, "%s",
			      json					? ", "
			      : signbit(imaginary) && !isnan(imaginary) ? ""
									: "+");
		part_text(dtype, imaginary, json, out);
		buffer_printf(out, "%s", json ? "]" : "j");
	}
}

/* The imaginary part of a complex number stays 0. */
static bool encode_float(const struct dtype *dtype, double value, uint8_t *out)
{
	struct dtype part = *dtype;
	part.size = (uint8_t)part_size(dtype);
	bool has_sign = part.exponent_bits + part.mantissa_bits < 8 * part.size;
	return (has_sign || value > 0) && floats_store(&part, &value, 1, out);
}

static bool encode_integer(const struct dtype *dtype, int64_t value, uint8_t *out)
{
	memcpy(out, &value, dtype->size);
	if (dtype->class == DTYPE_BOOL)
		return value == 0 || value == 1;
	return (int64_t)load_integer(dtype, out) == value &&
	       (value >= 0 || dtype->class == DTYPE_SIGNED);
}

bool element_encode(const struct dtype *dtype, const struct node *number, uint8_t *out)
{
	bool is_float = number->kind == NODE_FLOAT;
	double real = is_float ? number->number.real : (double)number->integer;
	memset(out, 0, dtype->size);
	if (element_is_inexact(dtype))
		return encode_float(dtype, real, out);
	if (!is_float)
		return encode_integer(dtype, number->integer, out);
	return real == trunc(real) && fabs(real) < 0x1p63 &&
	       encode_integer(dtype, (int64_t)real, out);
}
