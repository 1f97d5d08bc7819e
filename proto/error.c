/* Writes error messages. One that is too long is cut. */
#include "proto/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* An argument may point into err->message, so the text is built apart from it. */
static void compose(struct error *err, const char *tail, const char *format, va_list args)
	__attribute__((format(printf, 3, 0)));

static void compose(struct error *err, const char *tail, const char *format, va_list args)
{
	char text[sizeof(err->message)];
	vsnprintf(text, sizeof(text), format, args);
	size_t used = strlen(text);
	if (tail)
		snprintf(text + used, sizeof(text) - used, ": %s", tail);
	snprintf(err->message, sizeof(err->message), "%s", text);
}

void error_format(struct error *err, int code, const char *format, ...)
{
	va_list args;
	va_start(args, format);
	compose(err, NULL, format, args);
	va_end(args);
	err->code = code < 0 ? code : -EIO;
}

void error_format_errno(struct error *err, int code, const char *format, ...)
{
	char scratch[128];
	va_list args;
	va_start(args, format);
	compose(err, strerror_r(-code, scratch, sizeof(scratch)), format, args);
	va_end(args);
	if (code == -EDQUOT)
		code = ERROR_FULL;
	err->code = code < 0 ? code : -EIO;
}

void error_format_prefix(struct error *err, const char *format, ...)
{
	va_list args;
	va_start(args, format);
	compose(err, err->message, format, args);
	va_end(args);
}
