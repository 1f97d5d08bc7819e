/* The settings, their defaults and the meaning of their values. */
#include "daemon/config.h"

#include "proto/buffer.h"
#include "proto/limits.h"
#include "proto/quantity.h"
#include "proto/rules/policy.h"

#include <grp.h>
#include <limits.h>
#include <sched.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORKERS_MAX 256
#define DEFAULT_CORES_MAX 12

/* The least of `bytes` and the limits of a cgroup and of all above it. A container may have its own
 * cgroup mounted in the root's place, so a folder that is missing does not end the walk. */
static uint64_t cgroup_limit(const char *mount, const char *group, const char *name, uint64_t bytes)
{
	for (const char *end = strchr(group, '\0'); end;
	     end = memrchr(group, '/', (size_t)(end - group))) {
		char path[PATH_MAX], text[32];
		snprintf(path, sizeof(path), "%s%.*s/%s", mount, (int)(end - group), group, name);
		FILE *file = fopen(path, "re");
		if (!file)
			continue;
		uint64_t limit = fgets(text, sizeof(text), file) ? strtoull(text, NULL, 10) : 0;
		bytes = limit && limit < bytes ? limit : bytes;
		fclose(file);
	}
	return bytes;
}

/* The machine's memory, or that of the job or the container if that is less. */
static uint64_t memory_bytes(void)
{
	uint64_t bytes = (uint64_t)sysconf(_SC_PHYS_PAGES) * (uint64_t)sysconf(_SC_PAGESIZE);
	FILE *groups = fopen("/proc/self/cgroup", "re");
	if (!groups)
		return bytes;

	/* Each line is "NUMBER:CONTROLLERS:PATH", and version 2 names no controllers. */
	for (char line[PATH_MAX]; fgets(line, sizeof(line), groups);) {
		char *group = line;
		line[strcspn(line, "\n")] = '\0';
		strsep(&group, ":");
		const char *controllers = strsep(&group, ":");
		if (group && !*controllers)
			bytes = cgroup_limit("/sys/fs/cgroup", group, "memory.max", bytes);
		else if (group && strstr(controllers, "memory"))
			bytes = cgroup_limit("/sys/fs/cgroup/memory", group,
					     "memory.limit_in_bytes", bytes);
	}
	fclose(groups);
	return bytes;
}

void config_init(struct config *config)
{
	cpu_set_t cpus;
	int cores = sched_getaffinity(0, sizeof(cpus), &cpus) == 0 ? CPU_COUNT(&cpus)
								   : DEFAULT_CORES_MAX;
	*config = (struct config){
		.min_free_bytes = MIN_FREE_DEFAULT,
		.staging_bytes = memory_bytes() / 4,
		/* A worker waits for its own direct I/O, so two more keep every core busy. */
		.workers = (uint64_t)(cores < DEFAULT_CORES_MAX ? cores : DEFAULT_CORES_MAX) + 2,
		.background_idle = true,
		.compaction = true,
		.operators = GID_NONE,
	};
}

void config_free(struct config *config)
{
	free(config->store);
	free(config->socket);
	json_decref(config->default_policy);
}

static bool is_one_of(const char *value, const char *words)
{
	char word[16];
	return snprintf(word, sizeof(word), " %s ", value) < (int)sizeof(word) &&
	       !strchr(value, ' ') && strcasestr(words, word);
}

static bool is_none(const char *value)
{
	return is_one_of(value, " none off never unlimited ");
}

static int set_path(void *field, const char *value, struct error *err)
{
	char **path = field;
	free(*path);
	*path = strdup(value);
	return *path ? 0 : error_memory(err);
}

static int set_size(void *field, const char *value, struct error *err)
{
	return size_parse(value, field, err);
}

static int set_limit(void *field, const char *value, struct error *err)
{
	return size_parse(is_none(value) ? "0" : value, field, err);
}

static int set_duration(void *field, const char *value, struct error *err)
{
	return duration_parse(is_none(value) ? "0" : value, field, err);
}

static int set_workers(void *field, const char *value, struct error *err)
{
	int64_t count;
	if (count_parse(value, &count, err) < 0 || count < 1 || count > WORKERS_MAX)
		return error_set(err, ERROR_INVALID, "\"%s\" is not a number from 1 to %d", value,
				 WORKERS_MAX);
	*(uint64_t *)field = (uint64_t)count;
	return 0;
}

static int set_switch(void *field, const char *value, struct error *err)
{
	*(bool *)field = is_one_of(value, " yes true on 1 ");
	if (!*(bool *)field && !is_one_of(value, " no false off 0 "))
		return error_set(err, ERROR_INVALID, "\"%s\" is neither yes nor no", value);
	return 0;
}

static int set_priority(void *field, const char *value, struct error *err)
{
	*(bool *)field = is_one_of(value, " idle ");
	if (!is_one_of(value, " idle normal "))
		return error_set(err, ERROR_INVALID, "\"%s\" is neither idle nor normal", value);
	return 0;
}

static int set_group(void *field, const char *value, struct error *err)
{
	const struct group *group = getgrnam(value);
	int64_t number = GID_NONE;
	if (!group && !is_none(value) &&
	    (count_parse(value, &number, err) < 0 || number >= GID_NONE))
		return error_set(err, ERROR_INVALID, "there is no group \"%s\"", value);
	*(gid_t *)field = group ? group->gr_gid : (gid_t)number;
	return 0;
}

/* One "--rule value" or "--rule=value", without its dashes. The value may have spaces in it. */
static int add_rule(json_t *policy, char *text, struct error *err)
{
	char *value = text + strcspn(text, " \t=");
	if (*value)
		*value++ = '\0';
	value += strspn(value, " \t=");
	size_t size = strlen(value);
	while (size > 0 && strchr(" \t", value[size - 1]))
		value[--size] = '\0';
	if (size >= 2 && strchr("'\"", value[0]) && value[size - 1] == value[0]) {
		value[size - 1] = '\0';
		value++;
	}
	return policy_add(policy, text, value, err);
}

static int set_policy(void *field, const char *value, struct error *err)
{
	json_t **policy = field;
	json_decref(*policy);
	*policy = NULL;
	if (is_none(value))
		return 0;
	if (strncmp(value, "--", 2) != 0)
		return error_set(
			err, ERROR_INVALID,
			"write it as options of `ckpt policy`: --keep-last 5 --keep-within 36h");

	char *text = strdup(value);
	*policy = json_object();
	int rc = text && *policy ? 0 : error_memory(err);
	for (char *rule = text, *next; rc == 0 && rule; rule = next) {
		next = strstr(rule + 2, "--");
		while (next && !strchr(" \t", next[-1]))
			next = strstr(next + 2, "--");
		if (next)
			next[-1] = '\0';
		rc = add_rule(*policy, rule + 2, err);
	}
	free(text);
	return rc;
}

#define SETTING(key, field, set)                                                                   \
	{                                                                                          \
		key, offsetof(struct config, field), set                                           \
	}

static const struct setting {
	const char *key;
	size_t offset;
	int (*set)(void *field, const char *value, struct error *err);
} settings[] = {
	SETTING("store", store, set_path),
	SETTING("socket", socket, set_path),
	SETTING("max_size", max_size_bytes, set_limit),
	SETTING("min_free", min_free_bytes, set_limit),
	SETTING("user_quota", user_quota_bytes, set_limit),
	SETTING("staging", staging_bytes, set_size),
	SETTING("user_staging", user_staging_bytes, set_size),
	SETTING("workers", workers, set_workers),
	SETTING("background_priority", background_idle, set_priority),
	SETTING("compaction", compaction, set_switch),
	SETTING("operators", operators, set_group),
	SETTING("default_policy", default_policy, set_policy),
	SETTING("expire_idle_runs", expire_idle_runs_s, set_duration),
	SETTING("idle_exit", idle_exit_s, set_duration),
	SETTING("allow_network_store", allow_network_store, set_switch),
	{ 0 },
};

bool config_keys_equal(const char *a, const char *b)
{
	for (; *a && *b; a++, b++)
		if (strncasecmp(a, b, 1) != 0 && !(strchr("_- ", *a) && strchr("_- ", *b)))
			return false;
	return *a == *b;
}

int config_set(struct config *config, const char *key, const char *value, struct error *err)
{
	for (const struct setting *setting = settings; setting->key; setting++) {
		if (!config_keys_equal(key, setting->key))
			continue;
		if (!value[0])
			return error_set(err, ERROR_INVALID, "%s has no value", setting->key);
		if (setting->set((char *)config + setting->offset, value, err) < 0)
			return error_prefix(err, "%s", setting->key);
		return 0;
	}

	struct buffer keys = { 0 };
	for (const struct setting *setting = settings; setting->key; setting++)
		buffer_printf(&keys, "%s%s", keys.size ? ", " : "", setting->key);
	error_format(err, ERROR_INVALID, "\"%s\" is not a setting; they are %s", key,
		     buffer_text(&keys));
	buffer_free(&keys);
	return error_code(err);
}
