/* Exports the patterns and renames of proto/, so that no binding needs rules of its own. */
#include "client/lib/core/api.h"
#include "proto/key_pattern.h"
#include "proto/key_rename.h"

#include <string.h>

int ckpt_check_pattern(const char *pattern)
{
	return key_pattern_check(pattern, api_error());
}

int ckpt_match_key(const char *const *patterns, size_t count, const char *key, uint8_t *seen)
{
	bool any = false;
	for (size_t i = 0; i < count; i++) {
		unsigned match = key_matches(patterns[i], key, '.');
		if (!match)
			continue;
		any = true;
		seen[i] |= (uint8_t)match;
		int rc = key_pattern_check_seen(patterns[i], seen[i], api_error());
		if (rc < 0)
			return rc;
	}
	return any;
}

int ckpt_rename_key(const struct ckpt_pair *rules, size_t count, const char *key, bool *used,
		    char *renamed, uint32_t *origins, size_t capacity)
{
	struct error *err = api_error();
	struct key_parts parts;
	key_parts_split(key, &parts);
	int rc = 0;
	for (size_t i = 0; i < count; i++) {
		struct key_rule rule;
		if ((rc = key_rule_parse(rules[i].name, rules[i].value, &rule, err)) < 0)
			goto out;
		used[i] |= key_rule_apply(&rule, &parts);
	}

	const char *text = buffer_text(&parts.text);
	if (parts.text.failed || parts.origins.failed) {
		rc = error_memory(err);
	} else if (parts.text.size >= capacity) {
		rc = error_set(err, -ERANGE, "the renamed key needs %zu bytes",
			       parts.text.size + 1);
	} else {
		memcpy(renamed, text, parts.text.size + 1);
		if (parts.origins.size)
			memcpy(origins, parts.origins.data, parts.origins.size);
		rc = (int)BUFFER_COUNT(&parts.origins, uint32_t);
	}
out:
	key_parts_free(&parts);
	return rc;
}
