/* Converts single tensor elements, of any dtype in proto/dtype.h, to and from numbers and text.
 * Elements are little-endian and need no alignment. */
#pragma once

#include "proto/buffer.h"
#include "proto/dtype.h"
#include "proto/tree.h"

/* As many numbers as suit a buffer on the stack. */
#define ELEMENT_BATCH ((size_t)1024)

/* NULL if the elements are opaque: the name is not listed, or is listed with another size. */
const struct dtype *element_dtype(const struct tensor *tensor);

/* Whether the dtype is a float or a complex one. `dtype` may be NULL. */
bool element_is_inexact(const struct dtype *dtype);

/* A complex number gives its magnitude. */
double element_number(const struct dtype *dtype, const uint8_t *bytes);

/* element_number of `count` elements, and much faster for the dtypes of weights. */
void element_numbers(const struct dtype *dtype, const uint8_t *bytes, size_t count, double *out);

/* The magnitude of the difference of two elements. */
double element_distance(const struct dtype *dtype_a, const uint8_t *a, const struct dtype *dtype_b,
			const uint8_t *b);

/* Appends an element as Python prints it, or as JSON. Without a dtype, its bytes in hexadecimal. */
void element_text(const struct dtype *dtype, const uint8_t *bytes, size_t size, bool json,
		  struct buffer *out);

/* Rounds a float to the nearest. False if the value is out of range, or if an integer dtype
 * cannot hold it exactly. `number` is an integer, a float or a bool. */
bool element_encode(const struct dtype *dtype, const struct node *number, uint8_t *out);
