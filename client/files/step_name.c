/* A wrong step is worse than none, so a number counts only after a word that introduces steps, or
 * as the whole name. The C library's classes of characters would depend on the locale. */
#include "client/files/step_name.h"

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define DIGITS "0123456789"
#define STEP_DIGITS_MAX 18
#define TIMESTAMP_DIGITS_MIN 10

static bool is_digit(char c)
{
	return c >= '0' && c <= '9';
}

static bool is_letter(char c)
{
	return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

static bool is_joint(char c)
{
	return c == '-' || c == '_' || c == '=' || c == '.';
}

/* Whether the number looks like a date (20240131, 2024-01-31), a Unix time, or the first of
 * several numbers ("1-of-3"). */
static bool is_something_else(const char *number, size_t digits)
{
	const char *after = number + digits;
	if (digits >= TIMESTAMP_DIGITS_MIN || strncmp(after, "-of-", 4) == 0 ||
	    (is_joint(after[0]) && is_digit(after[1])))
		return true;
	int64_t value = strtoll(number, NULL, 10);
	int64_t year = value / 10000, month = value / 100 % 100, day = value % 100;
	return year >= 1990 && year <= 2099 && month >= 1 && month <= 12 && day >= 1 && day <= 31;
}

/* After a `sure` word, the number is a step however much it looks like a date. */
static int64_t number_read(const char *number, bool sure)
{
	size_t digits = strspn(number, DIGITS);
	const char *after = number + digits;
	if (digits == 0 || digits > STEP_DIGITS_MAX || is_letter(after[0]) ||
	    (after[0] == '.' && is_digit(after[1])) || (!sure && is_something_else(number, digits)))
		return -1;
	return strtoll(number, NULL, 10);
}

static int64_t number_after(const char *name, const char *word, bool sure)
{
	size_t size = strlen(word);
	for (const char *at = name; *at; at++) {
		if ((at > name && is_letter(at[-1])) || strncasecmp(at, word, size) != 0)
			continue;
		int64_t step = number_read(at + size + is_joint(at[size]), sure);
		if (step >= 0)
			return step;
	}
	return -1;
}

int64_t step_from_name(const char *name)
{
	static const struct {
		const char *word;
		bool sure;
	} words[] = {
		{ "step", true },      { "steps", true },	{ "iter", true },
		{ "iteration", true }, { "checkpoint", false }, { "ckpt", false },
	};
	for (size_t i = 0; i < sizeof(words) / sizeof(*words); i++) {
		int64_t step = number_after(name, words[i].word, words[i].sure);
		if (step >= 0)
			return step;
	}
	char after = name[strspn(name, DIGITS)];
	return after == '\0' || after == '.' ? number_read(name, false) : -1;
}

int64_t step_from_path(const char *path)
{
	char *copy = strdup(path);
	if (!copy)
		return -1;
	for (size_t size = strlen(copy); size > 1 && copy[size - 1] == '/'; size--)
		copy[size - 1] = '\0';
	if (strcmp(basename(copy), ".") == 0 || strcmp(basename(copy), "..") == 0) {
		free(copy);
		copy = realpath(path, NULL);
	}
	int64_t step = copy ? step_from_name(basename(copy)) : -1;
	free(copy);
	return step;
}
