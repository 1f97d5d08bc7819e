/* Parses and prints quantities. Numbers are read by hand, so the locale changes nothing. */
#include "proto/quantity.h"

#include <ctype.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

/* Also the no-break spaces that word processors put before a unit. */
static const char *skip_spaces(const char *at)
{
	for (;;) {
		if (*at == ' ' || *at == '\t')
			at++;
		else if (strncmp(at, "\xc2\xa0", 2) == 0)
			at += 2;
		else if (strncmp(at, "\xe2\x80\xaf", 3) == 0)
			at += 3;
		else
			return at;
	}
}

struct term {
	long double number;
	char unit[12];
};

/* A number and the letters after it. Returns what follows, or NULL. */
static const char *read_term(const char *at, struct term *term)
{
	*term = (struct term){ 0 };
	long double scale = 1;
	bool digits = false, point = false;
	for (at = skip_spaces(at); isdigit((uint8_t)*at) || (*at == '.' && !point); at++) {
		if (*at == '.') {
			point = true;
			continue;
		}
		digits = true;
		term->number = term->number * 10 + (*at - '0');
		scale *= point ? 10 : 1;
	}
	term->number /= scale;

	at = skip_spaces(at);
	for (size_t i = 0; isalpha((uint8_t)*at) && i + 1 < sizeof(term->unit); i++)
		term->unit[i] = *at++;
	return digits ? skip_spaces(at) : NULL;
}

static long double size_unit(const char *unit)
{
	static const char prefixes[] = "kmgtp";
	if (!unit[0] || strcasecmp(unit, "b") == 0 || strcasecmp(unit, "bytes") == 0)
		return 1;
	const char *prefix = strchr(prefixes, unit[0] | 0x20);
	bool decimal = strcasecmp(unit + 1, "b") == 0;
	if (!prefix || !(decimal || !unit[1] || strcasecmp(unit + 1, "ib") == 0 ||
			 strcasecmp(unit + 1, "i") == 0))
		return 0;
	long double factor = 1;
	for (const char *at = prefixes; at <= prefix; at++)
		factor *= decimal ? 1000 : 1024;
	return factor;
}

int size_parse(const char *text, uint64_t *size_bytes, struct error *err)
{
	struct term term;
	const char *rest = read_term(text, &term);
	long double unit = size_unit(term.unit);
	if (!rest || *rest || unit == 0)
		return error_set(err, ERROR_INVALID,
				 "\"%s\" is not a size; write one like 500MB, 1.5 GiB or 2TB",
				 text);
	if (!(term.number * unit < 0x1p62L))
		return error_set(err, ERROR_INVALID, "the size \"%s\" is too large", text);
	*size_bytes = (uint64_t)(term.number * unit + 0.5L);
	return 0;
}

static unsigned duration_unit(const char *unit)
{
	static const struct {
		const char *names;
		unsigned seconds;
	} units[] = {
		{ " s sec secs second seconds ", 1 }, { " m min mins minute minutes ", 60 },
		{ " h hr hrs hour hours ", 3600 },    { " d day days ", 86400 },
		{ " w week weeks ", 7 * 86400 },
	};
	char word[16];
	snprintf(word, sizeof(word), " %s ", unit);
	/* To some tools "M" is months, and reading it as minutes would delete too much. */
	for (size_t i = 0; strcmp(unit, "M") != 0 && i < sizeof(units) / sizeof(*units); i++)
		if (strcasestr(units[i].names, word))
			return units[i].seconds;
	return 0;
}

int duration_parse(const char *text, uint64_t *seconds, struct error *err)
{
	long double total = 0;
	const char *at = text;
	do {
		struct term term;
		at = read_term(at, &term);
		unsigned unit = duration_unit(term.unit);
		if (!at || (unit == 0 && (term.number != 0 || term.unit[0])))
			return error_set(
				err, ERROR_INVALID,
				"\"%s\" is not a duration; write one like 90s, 15min, 36h, "
				"7d or 2w",
				text);
		total += term.number * unit;
	} while (*at);
	if (!(total < 0x1p40L))
		return error_set(err, ERROR_INVALID, "the duration \"%s\" is too long", text);
	*seconds = (uint64_t)(total + 0.999L);
	return 0;
}

int count_parse(const char *text, int64_t *count, struct error *err)
{
	int64_t value = 0;
	const char *first = skip_spaces(text), *at = first;
	for (; isdigit((uint8_t)*at); at++)
		if (__builtin_mul_overflow(value, 10, &value) ||
		    __builtin_add_overflow(value, *at - '0', &value))
			return error_set(err, ERROR_INVALID, "the number %s is too large", text);
	if (at == first || *skip_spaces(at))
		return error_set(err, ERROR_INVALID, "\"%s\" is not a whole number of 0 or more",
				 text);
	*count = value;
	return 0;
}

struct quantity_text size_text(uint64_t size_bytes)
{
	static const char *const units[] = { "B", "kB", "MB", "GB", "TB", "PB", "EB" };
	double value = (double)size_bytes;
	size_t unit = 0;
	for (; value >= 999.5; unit++)
		value /= 1000;
	struct quantity_text out;
	snprintf(out.text, sizeof(out.text), "%.*f %s", unit > 0 && value < 99.95, value,
		 units[unit]);
	return out;
}

struct quantity_text duration_text(double seconds)
{
	struct quantity_text out;
	long long whole = seconds > 0 && seconds < 1e15 ? (long long)seconds : 0;
	if (whole < 120)
		snprintf(out.text, sizeof(out.text), "%llds", whole);
	else if (whole < 7200)
		snprintf(out.text, sizeof(out.text), "%lldm", whole / 60);
	else if (whole < 172800)
		snprintf(out.text, sizeof(out.text), "%lldh", whole / 3600);
	else
		snprintf(out.text, sizeof(out.text), "%lldd", whole / 86400);
	return out;
}
