#include "client/cli/output.h"

#include "client/cli/json_write.h"
#include "client/cli/text.h"

#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#define TERMINAL_COLUMNS_DEFAULT 80

/* The first failure on stdout. stdio keeps only the fact, and not the cause. */
static int write_failure;

static void remember_failure(int code)
{
	if (!write_failure)
		write_failure = code;
}

static void emit(const void *bytes, size_t size)
{
	if (size > 0 && !write_failure && fwrite(bytes, 1, size, stdout) != size)
		remember_failure(errno ? -errno : -EIO);
}

static void emit_and_free(struct buffer *text)
{
	if (text->failed)
		remember_failure(-ENOMEM);
	emit(text->data, text->size);
	buffer_free(text);
}

static int report_failure(struct error *err)
{
	return write_failure ? error_errno(err, write_failure, "write to standard output") : 0;
}

static bool stdout_is_terminal(void)
{
	static int known = -1;
	if (known < 0)
		known = isatty(STDOUT_FILENO);
	return known;
}

static bool colour_wanted(void)
{
	if (!stdout_is_terminal())
		return false;
	const char *no_colour = getenv("NO_COLOR"), *terminal = getenv("TERM");
	return !(no_colour && *no_colour) && !(terminal && strcmp(terminal, "dumb") == 0);
}

void print(enum style style, const char *format, ...)
{
	static const int codes[] = {
		[STYLE_BOLD] = 1,   [STYLE_DIM] = 2,	 [STYLE_RED] = 31,
		[STYLE_GREEN] = 32, [STYLE_YELLOW] = 33, [STYLE_CYAN] = 36,
	};
	bool styled = style != STYLE_PLAIN && colour_wanted();
	struct buffer text = { 0 };
	if (styled)
		buffer_printf(&text, "\033[%dm", codes[style]);
	va_list arguments;
	va_start(arguments, format);
	text_escape_format(&text, format, arguments);
	va_end(arguments);
	if (styled)
		buffer_printf(&text, "\033[0m");
	emit_and_free(&text);
}

void print_line(const char *format, ...)
{
	struct buffer text = { 0 };
	va_list arguments;
	va_start(arguments, format);
	text_escape_format(&text, format, arguments);
	va_end(arguments);
	buffer_u8(&text, '\n');
	emit_and_free(&text);
}

void print_newline(void)
{
	emit("\n", 1);
}

static int emit_json(json_t *json, bool on_one_line, struct error *err)
{
	if (!json)
		return error_memory(err);
	struct buffer text = { 0 };
	json_write(&text, json);
	json_decref(json);
	for (size_t i = 0; on_one_line && i < text.size; i++)
		text.data[i] = text.data[i] == '\n' ? ' ' : text.data[i];
	buffer_u8(&text, '\n');
	emit_and_free(&text);
	return report_failure(err);
}

int print_json(json_t *json, struct error *err)
{
	return emit_json(json, false, err);
}

int print_json_line(json_t *json, struct error *err)
{
	return emit_json(json, true, err);
}

int print_bytes(const void *bytes, size_t size, struct error *err)
{
	emit(bytes, size);
	return report_failure(err);
}

void print_exact(const char *text, size_t size)
{
	if (!stdout_is_terminal()) {
		emit(text, size);
		return;
	}
	struct buffer escaped = { 0 };
	text_escape(&escaped, text, size);
	emit_and_free(&escaped);
}

static void flush(void)
{
	if (fflush(stdout) != 0)
		remember_failure(-errno);
}

void print_diagnostic(const char *format, ...)
{
	struct buffer text = { 0 };
	va_list arguments;
	va_start(arguments, format);
	text_escape_format(&text, format, arguments);
	va_end(arguments);
	flush(); /* keeps the order where both streams go to one log */
	fprintf(stderr, "ckpt: %s\n", text.failed ? "out of memory" : buffer_text(&text));
	buffer_free(&text);
}

size_t terminal_columns(FILE *stream)
{
	struct winsize size;
	if (!isatty(fileno(stream)))
		return 0;
	if (ioctl(fileno(stream), TIOCGWINSZ, &size) < 0 || size.ws_col == 0)
		return TERMINAL_COLUMNS_DEFAULT;
	return size.ws_col;
}

int output_finish(struct error *err)
{
	flush();
	return report_failure(err);
}
