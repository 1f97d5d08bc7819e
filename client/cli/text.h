/* Text that is safe on a terminal, and how wide it is there. */
#pragma once

#include "proto/buffer.h"

#include <stdarg.h>

/* Whether a character is a control, a line separator, or a mark that reorders text. */
bool code_point_is_unsafe(uint32_t code_point);

/* Appends `text`, spelling out unsafe characters and bytes that are not UTF-8: \n, \x1b, \u202e. */
void text_escape(struct buffer *out, const char *text, size_t size);

/* Formats, then appends as text_escape does. */
void text_escape_format(struct buffer *out, const char *format, va_list arguments)
	__attribute__((format(printf, 2, 0)));

/* The columns that escaped text fills. */
size_t text_width(const char *text);

struct number_text {
	char text[32];
};

/* The fewest digits that read back as `value`; "nan", "inf" or "-inf" if it is not finite. */
struct number_text number_text(double value);

/* "" for one, else "s". */
const char *plural(uint64_t count);
