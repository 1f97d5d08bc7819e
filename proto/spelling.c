/* Spells floats and shapes. */
#include "proto/spelling.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

void real_spell(double value, bool single, struct buffer *out)
{
	if (!isfinite(value)) {
		buffer_printf(out, "%s", isnan(value) ? "nan" : value < 0 ? "-inf" : "inf");
		return;
	}
	if (value == trunc(value) && fabs(value) < 1e16) {
		buffer_printf(out, "%.1f", value);
		return;
	}
	char text[32];
	for (int digits = single ? FLT_DIG : DBL_DIG; digits <= DBL_DECIMAL_DIG; digits++) {
		snprintf(text, sizeof text, "%.*g", digits, value);
		if (single ? strtof(text, NULL) == (float)value : strtod(text, NULL) == value)
			break;
	}
	buffer_printf(out, "%s", text);
}

void shape_spell(uint32_t dims, const uint64_t *shape, struct buffer *out)
{
	buffer_u8(out, '[');
	for (uint32_t d = 0; d < dims; d++)
		buffer_printf(out, "%s%" PRId64, d ? ", " : "", (int64_t)shape[d]);
	buffer_u8(out, ']');
}
