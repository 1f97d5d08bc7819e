/* Renames the components of one key. */
#include "proto/key_rename.h"

#include <string.h>
#include <sys/param.h>

static const char *without_end_dots(const char *text, size_t *size)
{
	text += strspn(text, ".");
	*size = strlen(text);
	while (*size && text[*size - 1] == '.')
		--*size;
	return text;
}

int key_rule_parse(const char *old, const char *new, struct key_rule *rule, struct error *err)
{
	struct key_rule made = { .anchored = old[0] == '^' };
	made.old = without_end_dots(old + made.anchored, &made.old_size);
	made.new = without_end_dots(new, &made.new_size);
	if (!made.old_size && !(made.anchored && made.new_size))
		return error_set(err, ERROR_INVALID,
				 "cannot rename \"%s\" to \"%s\": OLD is empty; to put a prefix on "
				 "every key, rename \"^\" to the prefix",
				 old, new);
	if (new[0] == '^')
		return error_set(err, ERROR_INVALID,
				 "cannot rename \"%s\" to \"%s\": ^ belongs only in front of OLD",
				 old, new);
	*rule = made;
	return 0;
}

static size_t component_count(const char *text, size_t size)
{
	size_t count = size > 0;
	for (size_t i = 0; i < size; i++)
		count += text[i] == '.';
	return count;
}

/* Appends the component that `text` starts with, and returns what follows its dot. */
static const char *append(struct key_parts *parts, const char *text, uint32_t origin)
{
	size_t size = strcspn(text, ".");
	if (parts->origins.size)
		buffer_u8(&parts->text, '.');
	buffer_put(&parts->text, text, size);
	buffer_put(&parts->origins, &origin, sizeof(origin));
	return text + size + (text[size] == '.');
}

void key_parts_split(const char *key, struct key_parts *parts)
{
	*parts = (struct key_parts){ 0 };
	size_t count = MAX(component_count(key, strlen(key)), 1);
	for (uint32_t i = 0; i < count; i++)
		key = append(parts, key, i);
}

void key_parts_free(struct key_parts *parts)
{
	buffer_free(&parts->text);
	buffer_free(&parts->origins);
}

/* How many leading components OLD and NEW share. */
static size_t shared_count(const struct key_rule *rule)
{
	size_t count = 0;
	for (size_t i = 0; rule->old_size && i <= MIN(rule->old_size, rule->new_size); i++) {
		int old = i < rule->old_size ? rule->old[i] : '.';
		int new = i < rule->new_size ? rule->new[i] : '.';
		if (old != new)
			break;
		count += old == '.';
	}
	return count;
}

bool key_rule_apply(const struct key_rule *rule, struct key_parts *parts)
{
	const char *rest = buffer_text(&parts->text);
	if (parts->text.failed || parts->origins.failed)
		return false;
	const uint32_t *origins = BUFFER_ITEMS(&parts->origins, uint32_t);
	size_t count = BUFFER_COUNT(&parts->origins, uint32_t);
	size_t old_count = component_count(rule->old, rule->old_size);
	size_t new_count = component_count(rule->new, rule->new_size);

	/* Components that are replaced one for one keep their origins, as do those that OLD and NEW
	 * share. The rest of NEW takes the origin of the first component that differs. */
	size_t kept = old_count == new_count ? new_count : shared_count(rule);

	struct key_parts made = { 0 };
	bool matched = false;
	for (size_t at = 0; at < count;) {
		bool here = !(rule->anchored && (at || matched)) &&
			    strncmp(rest, rule->old, rule->old_size) == 0 &&
			    (!old_count || !rest[rule->old_size] || rest[rule->old_size] == '.');
		if (!here) {
			rest = append(&made, rest, origins[at++]);
			continue;
		}
		const char *new = rule->new;
		for (size_t i = 0; i < new_count; i++)
			new = append(&made, new, origins[MIN(at + MIN(i, kept), count - 1)]);
		if (old_count)
			rest += rule->old_size + (rest[rule->old_size] == '.');
		at += old_count;
		matched = true;
	}
	key_parts_free(parts);
	*parts = made;
	return matched;
}
