/* Checks names and parses references. */
#include "proto/name.h"

#include "proto/limits.h"
#include "proto/quantity.h"

#include <string.h>

size_t utf8_sequence(const char *text, size_t size, uint32_t *code_point)
{
	static const uint32_t least[] = { 0, 0, 0x80, 0x800, 0x10000 };
	if (size == 0)
		return 0;
	uint8_t first = (uint8_t)text[0];
	if (first < 0x80) {
		*code_point = first;
		return 1;
	}
	size_t length = first >= 0xf0 ? 4 : first >= 0xe0 ? 3 : 2;
	if (first < 0xc0 || first > 0xf4 || length > size)
		return 0;

	uint32_t value = first & (0x7fU >> length);
	for (size_t i = 1; i < length; i++) {
		if (((uint8_t)text[i] & 0xc0) != 0x80)
			return 0;
		value = value << 6 | ((uint8_t)text[i] & 0x3f);
	}
	if (value < least[length] || value > 0x10ffff || (value >= 0xd800 && value < 0xe000))
		return 0;
	*code_point = value;
	return length;
}

bool code_point_is_control(uint32_t code_point)
{
	return code_point < 0x20 || (code_point >= 0x7f && code_point < 0xa0);
}

static int text_check(const char *text, size_t limit, const char *what, struct error *err)
{
	size_t size = text ? strlen(text) : 0;
	if (size == 0)
		return error_set(err, ERROR_INVALID, "%s cannot be empty", what);
	if (size > limit)
		return error_set(err, ERROR_INVALID, "%s has %zu bytes; the limit is %zu", what,
				 size, limit);
	for (size_t at = 0, length; at < size; at += length) {
		uint32_t code_point;
		length = utf8_sequence(text + at, size - at, &code_point);
		if (length == 0)
			return error_set(err, ERROR_INVALID,
					 "%s must be UTF-8 text; byte %zu is not", what, at + 1);
		if (code_point_is_control(code_point))
			return error_set(err, ERROR_INVALID,
					 "%s cannot hold the control character U+%04X", what,
					 code_point);
	}
	return 0;
}

int label_check(const char *label, const char *what, struct error *err)
{
	return text_check(label, LABEL_BYTES_MAX, what, err);
}

int run_name_check(const char *name, struct error *err)
{
	int rc = text_check(name, RUN_NAME_BYTES_MAX, "a run's name", err);
	if (rc == 0 && strchr(name, '@'))
		return error_set(err, ERROR_INVALID,
				 "a run's name cannot hold '@', which picks a checkpoint: \"%s\"",
				 name);
	return rc;
}

static bool is_digits(const char *text)
{
	return text[0] && !text[strspn(text, "0123456789")];
}

int which_parse(const char *text, struct which *which, struct error *err)
{
	static const char *const words[] = {
		[WHICH_LATEST] = "latest", [WHICH_HEALTHY] = "healthy", [WHICH_BEST] = "best"
	};
	for (enum which_kind kind = WHICH_LATEST; kind <= WHICH_BEST; kind++) {
		if (strcmp(text, words[kind]) == 0) {
			*which = (struct which){ kind, 0 };
			return 0;
		}
	}
	if (text[0] == '-' && is_digits(text + 1))
		return error_set(err, ERROR_INVALID,
				 "a step cannot be negative (%s); the newest is \"latest\"", text);

	bool is_id = strncmp(text, "id:", 3) == 0;
	if (is_id || is_digits(text)) {
		which->kind = is_id ? WHICH_ID : WHICH_STEP;
		return count_parse(is_id ? text + 3 : text, &which->number, err);
	}
	*which = (struct which){ WHICH_TAG, 0 };
	return label_check(text, "the step or tag after '@'", err);
}

int tag_check(const char *tag, struct error *err)
{
	int rc = label_check(tag, "a tag", err);
	if (rc < 0)
		return rc;
	if (strchr(tag, '@'))
		return error_set(err, ERROR_INVALID, "a tag cannot hold '@': \"%s\"", tag);
	struct which which;
	if (which_parse(tag, &which, err) < 0 || which.kind != WHICH_TAG)
		return error_set(err, ERROR_INVALID,
				 "\"%s\" cannot be a tag: it reads as a step, an id, or one of "
				 "latest, healthy and best",
				 tag);
	return 0;
}
