/* Turns the keys of weights into the names that are written. */
#include "client/files/model/weights.h"

#include "proto/key_rename.h"

#include <string.h>

const char *wrapper_origin(const char *component, size_t size)
{
	static const char *const wrappers[][2] = {
		{ "_orig_mod", "torch.compile" },
		{ "module", "DistributedDataParallel or DataParallel" },
		{ "_fsdp_wrapped_module", "FullyShardedDataParallel" },
		{ "_checkpoint_wrapped_module", "activation checkpointing" },
		{ "_forward_module", "Lightning's module wrapper" },
	};
	for (size_t i = 0; i < sizeof wrappers / sizeof *wrappers; i++)
		if (strlen(wrappers[i][0]) == size && memcmp(wrappers[i][0], component, size) == 0)
			return wrappers[i][1];
	return NULL;
}

struct name {
	const char *text;
	uint32_t prefix_count; /* of its first components, which are to be stripped */
};

struct rule {
	struct key_rule parsed;
	bool matched;
};

/* What follows the first `count` components. */
static const char *after(const char *key, uint32_t count)
{
	for (; count > 0 && *key; count--) {
		key += strcspn(key, ".");
		key += *key == '.';
	}
	return key;
}

/* How many of the first components that a rule has made are still those of the prefix. */
static uint32_t prefix_left(struct name before, struct key_parts *parts)
{
	const uint32_t *origins = BUFFER_ITEMS(&parts->origins, uint32_t);
	uint32_t count = 0;
	for (; count < BUFFER_COUNT(&parts->origins, uint32_t); count++) {
		const char *old = after(before.text, origins[count]);
		if (origins[count] >= before.prefix_count ||
		    strncmp(old, after(buffer_text(&parts->text), count), strcspn(old, ".") + 1) !=
			    0)
			break;
	}
	return count;
}

/* A rule sees the key with its prefix, as `ckpt show` lists it. Since the prefix is to go, "^" may
 * also stand for any place within it, or for its end. The text is NULL if memory runs out. */
static struct name rule_apply(struct rule *rule, struct name name, struct arena *arena)
{
	uint32_t last = rule->parsed.anchored ? name.prefix_count : 0;
	bool matched = false;
	for (uint32_t skipped = rule->parsed.old_size ? 0 : last; !matched && skipped <= last;
	     skipped++) {
		struct name rest = { after(name.text, skipped), name.prefix_count - skipped };
		struct key_parts parts;
		key_parts_split(rest.text, &parts);
		matched = key_rule_apply(&rule->parsed, &parts);
		if (matched)
			name = (struct name){ arena_string(arena, buffer_text(&parts.text)),
					      prefix_left(rest, &parts) };
		bool failed = parts.text.failed || parts.origins.failed;
		key_parts_free(&parts);
		if (failed)
			return (struct name){ 0 };
	}
	rule->matched |= matched;
	return name;
}

/* A model's own attribute may be called "module", so that wrapper goes only with the prefix. */
static const char *name_strip(struct name name, struct arena *arena)
{
	char *stripped = arena_string(arena, after(name.text, name.prefix_count));
	for (char *at = stripped, *dot; at && (dot = strchr(at, '.'));) {
		if (*at == '_' && wrapper_origin(at, (size_t)(dot - at)))
			memmove(at, dot + 1, strlen(dot + 1) + 1);
		else
			at = dot + 1;
	}
	return stripped;
}

static int rule_parse(const char *text, struct arena *arena, struct rule *rule, struct error *err)
{
	const char *equals = strchr(text, '=');
	const char *old = equals ? arena_copy(arena, text, (size_t)(equals - text)) : NULL;
	int rc = !equals ? error_set(err, ERROR_INVALID, "write OLD=NEW; NEW may be empty")
		 : old	 ? key_rule_parse(old, equals + 1, &rule->parsed, err)
			 : error_memory(err);
	return rc < 0 ? error_prefix(err, "--rename %s", text) : 0;
}

/* `keys` has the key of each name that is taken. */
static int name_take(json_t *keys, struct export_entry *entry, const char *name, struct error *err)
{
	const char *other = json_string_value(json_object_get(keys, name));
	if (other)
		return error_set(err, ERROR_INVALID, "\"%s\" and \"%s\" would both be named \"%s\"",
				 other, entry->name, name);
	if (!*name || strcmp(name, EXPORT_METADATA_NAME) == 0 ||
	    json_object_set_new(keys, name, json_string(entry->name)) < 0)
		return error_set(err, ERROR_INVALID,
				 "\"%s\" would be named \"%s\", which safetensors does not allow",
				 entry->name, name);
	entry->name = name;
	return 0;
}

int weights_rename(struct weights *weights, const char *const *texts, size_t rule_count,
		   bool strips, struct error *err)
{
	struct export_plan *plan = &weights->plan;
	struct rule *rules = arena_array(&plan->arena, rule_count + 1, sizeof(*rules));
	json_t *keys = json_object();
	int rc = rules && keys ? 0 : error_memory(err);
	for (size_t i = 0; rc == 0 && i < rule_count; i++)
		rc = rule_parse(texts[i], &plan->arena, &rules[i], err);

	uint32_t prefix_count = 0;
	while (strips && *after(weights->prefix, prefix_count))
		prefix_count++;
	struct export_entry *entries = BUFFER_ITEMS(&plan->entries, struct export_entry);
	const char *example = plan->count ? entries->name : "";
	for (size_t i = 0; rc == 0 && i < plan->count; i++) {
		struct name name = { entries[i].name, prefix_count };
		for (size_t r = 0; name.text && r < rule_count; r++)
			name = rule_apply(&rules[r], name, &plan->arena);
		const char *text = name.text && strips ? name_strip(name, &plan->arena) : name.text;
		rc = text ? name_take(keys, &entries[i], text, err) : error_memory(err);
	}
	for (size_t i = 0; rc == 0 && i < rule_count; i++)
		if (!rules[i].matched)
			rc = error_set(err, ERROR_NOT_FOUND,
				       "--rename %s matches none of the keys, such as \"%s\"",
				       texts[i], example);
	json_decref(keys);
	return rc;
}
