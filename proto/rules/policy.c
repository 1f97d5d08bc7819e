/* Parses, checks and prints policies. */
#include "proto/rules/policy.h"

#include "proto/key_pattern.h"
#include "proto/limits.h"
#include "proto/name.h"
#include "proto/quantity.h"

#include <stdlib.h>
#include <string.h>

enum rule_type {
	RULE_COUNT,
	RULE_DURATION,
	RULE_SIZE,
	RULE_BEST,
	RULE_THIN
};

static const struct rule {
	const char *field;
	const char *option;
	enum rule_type type;
} rules[] = {
	{ "keep_last", "keep-last", RULE_COUNT },
	{ "keep_every", "keep-every", RULE_COUNT },
	{ "keep_best", "keep-best", RULE_BEST },
	{ "keep_within", "keep-within", RULE_DURATION },
	{ "keep_daily", "keep-daily", RULE_COUNT },
	{ "max_size", "max-size", RULE_SIZE },
	{ "thin", "thin", RULE_THIN },
	{ 0 },
};

static int find_rule(const char *name, const struct rule **found, struct error *err)
{
	for (const struct rule *rule = rules; rule->field; rule++) {
		if (strcmp(name, rule->field) == 0 || strcmp(name, rule->option) == 0) {
			*found = rule;
			return 0;
		}
	}
	return error_set(err, ERROR_INVALID,
			 "\"%s\" is not a policy rule; they are keep-last, keep-every, keep-best, "
			 "keep-within, keep-daily, max-size and thin",
			 name);
}

/* Cuts ":N" off the end of `text`, if it is there. */
static bool cut_count(char *text, int64_t *count)
{
	struct error ignored;
	char *colon = strrchr(text, ':');
	if (!colon || count_parse(colon + 1, count, &ignored) < 0)
		return false;
	*colon = '\0';
	return true;
}

static int parse_best(char *text, json_t **entry, struct error *err)
{
	int64_t count = 1;
	cut_count(text, &count);

	const char *mode = "min";
	char *colon = strrchr(text, ':');
	if (colon && (strcmp(colon, ":min") == 0 || strcmp(colon, ":max") == 0)) {
		*colon = '\0';
		mode = colon + 1;
	} else if (colon || !strcasestr(text, "loss")) {
		return error_set(err, ERROR_INVALID,
				 "say whether the best \"%s\" is the lowest or the highest: write "
				 "METRIC:min or METRIC:max",
				 text);
	}
	int rc = label_check(text, "a metric's name", err);
	if (rc == 0)
		*entry = json_pack("{s:s,s:s,s:I}", "metric", text, "mode", mode, "count",
				   (json_int_t)count);
	return rc;
}

static int parse_thin(char *text, json_t **entry, struct error *err)
{
	int64_t keep;
	if (!cut_count(text, &keep))
		return error_set(err, ERROR_INVALID,
				 "\"%s\" lacks the number of checkpoints to leave whole: write "
				 "GLOB:N, such as 'optimizer*:2'",
				 text);
	int rc = label_check(text, "the pattern", err);
	if (rc == 0)
		rc = key_pattern_check(text, err);
	if (rc == 0)
		*entry = json_pack("{s:s,s:I}", "glob", text, "keep", (json_int_t)keep);
	return rc;
}

static int add_entry(json_t *policy, const struct rule *rule, const char *value, struct error *err)
{
	char *text = strdup(value);
	if (!text)
		return error_memory(err);
	json_t *entry = NULL;
	int rc = (rule->type == RULE_BEST ? parse_best : parse_thin)(text, &entry, err);
	free(text);
	if (rc < 0)
		return rc;
	if (!json_object_get(policy, rule->field))
		json_object_set_new(policy, rule->field, json_array());
	if (json_array_append_new(json_object_get(policy, rule->field), entry) < 0)
		return error_memory(err);
	return 0;
}

static int add_number(json_t *policy, const struct rule *rule, const char *value, struct error *err)
{
	int64_t count = 0;
	uint64_t amount = 0;
	int rc;
	if (rule->type == RULE_COUNT)
		rc = count_parse(value, &count, err);
	else
		rc = (rule->type == RULE_SIZE ? size_parse : duration_parse)(value, &amount, err);
	if (rc < 0)
		return rc;
	json_t *number = json_integer(rule->type == RULE_COUNT ? count : (int64_t)amount);
	return json_object_set_new(policy, rule->field, number) < 0 ? error_memory(err) : 0;
}

int policy_add(json_t *policy, const char *rule, const char *value, struct error *err)
{
	const struct rule *found;
	int rc = find_rule(rule, &found, err);
	if (rc < 0)
		return rc;
	rc = (found->type >= RULE_BEST ? add_entry : add_number)(policy, found, value, err);
	return rc < 0 ? error_prefix(err, "%s", found->option) : policy_check(policy, err);
}

static int check_positive(const json_t *number, struct error *err)
{
	if (json_integer_value(number) < 1)
		return error_set(err, ERROR_INVALID, "the number must be 1 or more");
	return 0;
}

static int check_entry(const struct rule *rule, const json_t *entry, struct error *err)
{
	bool best = rule->type == RULE_BEST;
	const char *mode = json_string_value(json_object_get(entry, "mode"));
	if (best && (!mode || (strcmp(mode, "min") != 0 && strcmp(mode, "max") != 0)))
		return error_set(err, ERROR_INVALID, "the mode must be min or max");
	if (json_object_size(entry) != (best ? 3 : 2))
		return error_set(err, ERROR_INVALID, "its fields are %s",
				 best ? "metric, mode and count" : "glob and keep");
	const json_t *name = json_object_get(entry, best ? "metric" : "glob");
	int rc =
		label_check(json_string_value(name), best ? "a metric's name" : "the pattern", err);
	return rc < 0 ? rc : check_positive(json_object_get(entry, best ? "count" : "keep"), err);
}

static int check_value(const struct rule *rule, const json_t *value, struct error *err)
{
	if (rule->type < RULE_BEST)
		return check_positive(value, err);
	if (json_array_size(value) < 1 || json_array_size(value) > POLICY_ENTRIES_MAX)
		return error_set(err, ERROR_INVALID, "it can be given 1 to %d times",
				 POLICY_ENTRIES_MAX);
	int rc = 0;
	for (size_t i = 0; rc == 0 && i < json_array_size(value); i++)
		rc = check_entry(rule, json_array_get(value, i), err);
	return rc;
}

int policy_check(const json_t *policy, struct error *err)
{
	if (!json_is_object(policy))
		return error_set(err, ERROR_INVALID, "a policy must be an object");
	const char *field;
	json_t *value;
	json_object_foreach((json_t *)policy, field, value) {
		/* A rule that was passed over could delete what it was meant to keep. */
		const struct rule *rule;
		int rc = find_rule(field, &rule, err);
		if (rc < 0)
			return rc;
		if (strcmp(field, rule->field) != 0)
			return error_set(err, ERROR_INVALID, "write %s as %s", field, rule->field);
		if (check_value(rule, value, err) < 0)
			return error_prefix(err, "%s", rule->option);
	}
	return 0;
}

struct unit {
	const char *name;
	uint64_t factor;
};

static const struct unit size_units[] = {
	{ "TB", 1000000000000 }, { "TiB", TIB },    { "GB", 1000000000 },
	{ "GiB", GIB },		 { "MB", 1000000 }, { "MiB", MIB },
	{ "kB", 1000 },		 { "KiB", KIB },    { "B", 1 },
};
static const struct unit duration_units[] = {
	{ "d", 86400 }, { "h", 3600 }, { "min", 60 }, { "s", 1 }
};
static const struct unit no_units[] = { { "", 1 } };

/* In the largest unit that is exact. */
static void format_number(const struct rule *rule, const json_t *value, struct buffer *out)
{
	const struct unit *unit = no_units;
	if (rule->type != RULE_COUNT)
		unit = rule->type == RULE_SIZE ? size_units : duration_units;
	uint64_t number = (uint64_t)json_integer_value(value);
	while (number % unit->factor != 0)
		unit++;
	buffer_printf(out, "%llu%s", (unsigned long long)(number / unit->factor), unit->name);
}

/* Quoted as a shell needs it. */
static void format_entry(const json_t *entry, struct buffer *out)
{
	const char *name = "", *mode = NULL;
	json_int_t count = 0;
	json_unpack((json_t *)entry, "{s?s,s?s,s?s,s?I,s?I}", "metric", &name, "glob", &name,
		    "mode", &mode, "count", &count, "keep", &count);
	bool quote = strpbrk(name, " !\"#$&'()*;<>?[\\]^`{|}~");
	buffer_printf(out, "%s", quote ? "'" : "");
	for (const char *at = name; *at; at++)
		buffer_put(out, *at == '\'' ? "'\\''" : at, *at == '\'' ? 4 : 1);
	buffer_printf(out, "%s%s:%lld%s", mode ? ":" : "", mode ? mode : "", count,
		      quote ? "'" : "");
}

void policy_format(const json_t *policy, struct buffer *out)
{
	const char *space = "";
	for (const struct rule *rule = rules; rule->field; rule++) {
		const json_t *value = json_object_get(policy, rule->field);
		size_t count = rule->type >= RULE_BEST ? json_array_size(value) : value != NULL;
		for (size_t i = 0; i < count; i++, space = " ") {
			buffer_printf(out, "%s--%s ", space, rule->option);
			if (rule->type >= RULE_BEST)
				format_entry(json_array_get(value, i), out);
			else
				format_number(rule, value, out);
		}
	}
}
