/* Matches keys with fnmatch, in a fixed locale so that every process gives the same answer. */
#include "proto/key_pattern.h"

#include <fnmatch.h>
#include <locale.h>
#include <pthread.h>
#include <stdbool.h>
#include <string.h>

#define WILDCARDS "*?[\\"
#define PATTERN_BYTES_MAX 4096 /* of a pattern that has wildcards */

static locale_t ascii_locale, utf8_locale;

/* A locale that cannot be made stays 0, with which uselocale changes nothing. */
static void locales_make(void)
{
	ascii_locale = newlocale(LC_ALL_MASK, "C", 0);
	utf8_locale = newlocale(LC_CTYPE_MASK, "C.UTF-8", 0);
}

static bool is_ascii(const char *text)
{
	while (*text && !(*text & 0x80))
		text++;
	return !*text;
}

static bool wildcards_match(const char *glob, const char *key)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, locales_make);

	/* In UTF-8, fnmatch first converts both strings, which ASCII does not need. */
	locale_t previous = uselocale(is_ascii(key) && is_ascii(glob) ? ascii_locale : utf8_locale);
	int result = fnmatch(glob, key, 0);
	if (result < 0) { /* an older glibc fails on a name that is not UTF-8, so match its bytes */
		uselocale(ascii_locale);
		result = fnmatch(glob, key, 0);
	}
	uselocale(previous);
	return result == 0;
}

static unsigned match(const char *glob, const char *key, char separator, bool or_above)
{
	size_t size = strlen(glob);
	if (size > 0 && glob[size - 1] == separator && (size == 1 || glob[size - 2] != '\\'))
		size--;
	bool named = strncmp(glob, key, size) == 0 &&
		     (!key[size] || (key[size] == separator && (or_above || !key[size + 1])));
	if (!strpbrk(glob, WILDCARDS) || size > PATTERN_BYTES_MAX)
		return named ? KEY_MATCH_WILDCARD : 0;

	char own[PATTERN_BYTES_MAX + sizeof(".*")];
	memcpy(own, glob, size);
	own[size] = '\0';
	if (wildcards_match(own, key))
		return KEY_MATCH_WILDCARD;
	memcpy(own + size, (char[]){ separator, '*', '\0' }, sizeof(".*"));
	if (or_above && wildcards_match(own, key))
		return KEY_MATCH_WILDCARD;
	return named ? KEY_MATCH_NAME : 0;
}

unsigned key_matches(const char *glob, const char *key, char separator)
{
	return match(glob, key, separator, true);
}

unsigned key_matches_whole(const char *glob, const char *key)
{
	return match(glob, key, '.', false);
}

/* The "]" that closes the set which opens at `set`, or NULL. A "]" that comes first is a member. */
static const char *set_end(const char *set)
{
	const char *at = set + 1;
	at += *at == '!' || *at == '^';
	for (at += *at == ']'; *at && *at != ']'; at++)
		at += at[0] == '\\' && at[1];
	return *at ? at : NULL;
}

int key_pattern_check(const char *glob, struct error *err)
{
	if (strpbrk(glob, WILDCARDS) && strlen(glob) > PATTERN_BYTES_MAX)
		return error_set(err, ERROR_INVALID,
				 "the pattern \"%.40s...\" is over %d bytes long", glob,
				 PATTERN_BYTES_MAX);
	for (const char *at = glob; *at; at++) {
		bool opens_set = *at == '[';
		if (*at == '\\' && !*++at)
			return error_set(err, ERROR_INVALID,
					 "the pattern \"%s\" ends in a backslash, which escapes "
					 "nothing; write \\\\ for the character itself",
					 glob);
		if (opens_set && !(at = set_end(at)))
			return error_set(err, ERROR_INVALID,
					 "the pattern \"%s\" has a [ that is never closed; write "
					 "[[] for the character itself",
					 glob);
	}
	return 0;
}

int key_pattern_check_seen(const char *glob, unsigned seen, struct error *err)
{
	if (seen != (KEY_MATCH_NAME | KEY_MATCH_WILDCARD))
		return 0;
	return error_set(err, ERROR_INVALID,
			 "the pattern \"%s\" is ambiguous: it is the name of one key, and as "
			 "wildcards it matches another; write [[] for each [ of the name, or spell "
			 "out the other key",
			 glob);
}
