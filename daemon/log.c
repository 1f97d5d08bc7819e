/* Writes log lines, each with one write(2), so that threads do not mix them. */
#include "daemon/log.h"

#include "proto/buffer.h"
#include "proto/name.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

static int threshold = LOG_INFO;
static bool to_journal;

void log_open(int level)
{
	threshold = level;

	/* A child inherits the variable, so it counts only if it names this very stream. */
	const char *stream = getenv("JOURNAL_STREAM");
	struct stat own;
	char name[48];
	if (stream && fstat(STDERR_FILENO, &own) == 0) {
		snprintf(name, sizeof(name), "%lu:%lu", (unsigned long)own.st_dev,
			 (unsigned long)own.st_ino);
		to_journal = strcmp(stream, name) == 0;
	}
}

static void put_prefix(struct buffer *line, int level)
{
	if (to_journal) {
		buffer_printf(line, "<%d>", level);
		return;
	}
	char stamp[32];
	struct tm parts;
	time_t now = time(NULL);
	strftime(stamp, sizeof(stamp), "%FT%TZ", gmtime_r(&now, &parts));
	buffer_printf(line, "%s ckptd: %s%s", stamp, level <= LOG_ERR ? "error: " : "",
		      level == LOG_WARNING ? "warning: " : "");
}

void log_write(int level, const char *format, ...)
{
	if (level > threshold)
		return;
	char text[2048];
	va_list args;
	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);

	struct buffer line = { 0 };
	put_prefix(&line, level);
	for (size_t at = 0, size = strlen(text); at < size;) {
		uint32_t code_point;
		size_t length = utf8_sequence(text + at, size - at, &code_point);
		if (length == 0 || code_point_is_control(code_point)) {
			buffer_printf(&line, "\\x%02x", (uint8_t)text[at++]);
			continue;
		}
		buffer_put(&line, text + at, length);
		at += length;
	}
	buffer_u8(&line, '\n');

	/* A log on a full disk must not stop the work. */
	(void)!write(STDERR_FILENO, line.data, line.size);
	buffer_free(&line);
}

void log_abort(const char *condition, const char *file, int line)
{
	log_write(LOG_CRIT, "%s:%d: broken invariant: %s", file, line, condition);
	abort();
}
