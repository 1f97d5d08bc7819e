/* Reads a configuration file as people save one: with CRLF, a BOM, stray spaces and quotes. */
#include "daemon/config.h"

#include "proto/buffer.h"
#include "proto/limits.h"

#include <stdio.h>
#include <string.h>

#define CONFIG_BYTES_MAX MIB
#define NO_BREAK_SPACE "\xc2\xa0"

static char *trim(char *text)
{
	for (char *space; (space = strstr(text, NO_BREAK_SPACE));)
		memset(space, ' ', 2);
	text += strspn(text, " \t");
	for (size_t size = strlen(text); size > 0 && strchr(" \t", text[size - 1]);)
		text[--size] = '\0';
	return text;
}

/* A '#' begins a comment at the start of a word, outside quotes. */
static void cut_comment(char *line)
{
	char quote = 0;
	for (char *at = line; *at; at++) {
		bool starts_word = at == line || strchr(" \t=", at[-1]);
		if (*at == quote)
			quote = 0;
		else if (!quote && starts_word && strchr("'\"", *at))
			quote = *at;
		else if (!quote && starts_word && *at == '#')
			at[0] = '\0';
		if (!*at)
			return;
	}
}

static char *unquote(char *value)
{
	size_t size = strlen(value);
	if (size < 2 || !strchr("'\"", value[0]) || value[size - 1] != value[0])
		return value;
	value[size - 1] = '\0';
	return value + 1;
}

struct seen {
	const char *key;
	size_t line;
};

static int read_line(struct config *config, char *line, size_t number, struct buffer *seen,
		     struct error *err)
{
	line = trim(line);
	cut_comment(line);
	if (!line[0] || line[0] == ';')
		return 0;
	char *equals = strchr(line, '=');
	if (!equals)
		return error_set(err, ERROR_INVALID, "expected \"key = value\", not \"%s\"", line);
	*equals = '\0';

	struct seen own = { trim(line), number };
	for (size_t i = 0; i < BUFFER_COUNT(seen, struct seen); i++)
		if (config_keys_equal(own.key, BUFFER_ITEMS(seen, struct seen)[i].key))
			return error_set(err, ERROR_INVALID, "%s is already set on line %zu",
					 own.key, BUFFER_ITEMS(seen, struct seen)[i].line);
	buffer_put(seen, &own, sizeof(own));
	return config_set(config, own.key, unquote(trim(equals + 1)), err);
}

static int read_lines(struct config *config, const char *path, char *text, struct error *err)
{
	struct buffer seen = { 0 };
	int rc = 0;
	if (strncmp(text, "\xef\xbb\xbf", 3) == 0)
		text += 3;
	for (size_t number = 1; rc == 0 && *text; number++) {
		char *line = text, *end = text + strcspn(text, "\r\n");
		text = end + (strncmp(end, "\r\n", 2) == 0 ? 2 : *end != '\0');
		*end = '\0';
		if (read_line(config, line, number, &seen, err) < 0)
			rc = error_prefix(err, "%s:%zu", path, number);
	}
	buffer_free(&seen);
	return rc;
}

int config_read(struct config *config, const char *path, struct error *err)
{
	FILE *file = fopen(path, "re");
	if (!file)
		return error_errno(err, -errno, "open %s", path);

	struct buffer bytes = { 0 };
	char *text = buffer_extend(&bytes, CONFIG_BYTES_MAX + 1);
	size_t size = text ? fread(text, 1, CONFIG_BYTES_MAX, file) : 0;
	int rc;
	if (!text) {
		rc = error_memory(err);
	} else if (ferror(file)) {
		rc = error_errno(err, -errno, "read %s", path);
	} else if (size == CONFIG_BYTES_MAX || memchr(text, 0, size)) {
		rc = error_set(
			err, ERROR_INVALID,
			"%s:1: this is not a short UTF-8 text file; if it is UTF-16, save it as "
			"UTF-8",
			path);
	} else {
		text[size] = '\0';
		rc = read_lines(config, path, text, err);
	}
	buffer_free(&bytes);
	fclose(file);
	return rc;
}
