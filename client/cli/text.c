#include "client/cli/text.h"

#include "proto/name.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

bool code_point_is_unsafe(uint32_t code_point)
{
	return code_point_is_control(code_point) || code_point == 0x061c || code_point == 0x200e ||
	       code_point == 0x200f || (code_point >= 0x2028 && code_point <= 0x202e) ||
	       (code_point >= 0x2066 && code_point <= 0x2069);
}

static void spell_out(struct buffer *out, uint32_t code_point)
{
	if (code_point == '\n')
		buffer_put(out, "\\n", 2);
	else if (code_point == '\t')
		buffer_put(out, "\\t", 2);
	else if (code_point == '\r')
		buffer_put(out, "\\r", 2);
	else
		buffer_printf(out, code_point < 0x80 ? "\\x%02x" : "\\u%04x", code_point);
}

void text_escape(struct buffer *out, const char *text, size_t size)
{
	for (size_t at = 0; at < size;) {
		uint32_t code_point;
		size_t length = utf8_sequence(text + at, size - at, &code_point);
		if (length == 0)
			buffer_printf(out, "\\x%02x", (uint8_t)text[at++]);
		else if (code_point_is_unsafe(code_point))
			spell_out(out, code_point);
		else
			buffer_put(out, text + at, length);
		at += length;
	}
}

void text_escape_format(struct buffer *out, const char *format, va_list arguments)
{
	char *text;
	int size = vasprintf(&text, format, arguments);
	if (size < 0) {
		out->failed = true;
		return;
	}
	text_escape(out, text, size);
	free(text);
}

size_t text_width(const char *text)
{
	size_t width = 0;
	for (size_t at = 0, size = strlen(text); at < size;) {
		uint32_t code_point;
		size_t length = utf8_sequence(text + at, size - at, &code_point);
		int columns = length ? wcwidth((wchar_t)code_point) : 1;
		width += columns < 0 ? 1 : columns;
		at += length ? length : 1;
	}
	return width;
}

struct number_text number_text(double value)
{
	struct number_text out;
	if (isnan(value))
		return (struct number_text){ "nan" };
	/* %g drops trailing zeros, so a number of under 15 digits comes out short at once. */
	for (int digits = 15; digits <= 17; digits++) {
		snprintf(out.text, sizeof(out.text), "%.*g", digits, value);
		if (strtod(out.text, NULL) == value)
			break;
	}
	return out;
}

const char *plural(uint64_t count)
{
	return count == 1 ? "" : "s";
}
