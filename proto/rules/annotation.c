#include "proto/rules/annotation.h"

#include "proto/deadline.h"
#include "proto/field.h"

#include <sys/param.h>

#define KINDS 2
static const char *const kinds[KINDS] = { "metrics", "meta" };

static json_t *times_of(const json_t *checkpoint, size_t kind)
{
	return json_object_get(json_object_get(checkpoint, "annotated"), kinds[kind]);
}

static bool is_later(const json_t *checkpoint, const json_t *other, size_t kind, const char *name)
{
	return field_integer(times_of(other, kind), name) >
		       field_integer(times_of(checkpoint, kind), name) &&
	       field_present(json_object_get(other, kinds[kind]), name);
}

bool annotations_lag(const json_t *checkpoint, const json_t *other)
{
	const char *name;
	json_t *time;
	for (size_t kind = 0; kind < KINDS; kind++)
		json_object_foreach(times_of(other, kind), name, time)
			if (is_later(checkpoint, other, kind, name))
				return true;
	return false;
}

static json_t *object_copy(json_t *object)
{
	return json_is_object(object) ? json_copy(object) : json_object();
}

int annotations_merge(json_t *checkpoint, const json_t *other, struct error *err)
{
	if (!annotations_lag(checkpoint, other))
		return 0;
	json_t *annotated = json_object();
	int failed = 0;
	for (size_t kind = 0; kind < KINDS; kind++) {
		json_t *values = object_copy(json_object_get(checkpoint, kinds[kind]));
		json_t *times = object_copy(times_of(checkpoint, kind)), *time;
		const json_t *others = json_object_get(other, kinds[kind]);
		const char *name;
		json_object_foreach(times_of(other, kind), name, time)
			if (is_later(checkpoint, other, kind, name))
				failed |= json_object_set_new(
						  values, name,
						  json_deep_copy(json_object_get(others, name))) |
					  json_object_set_new(times, name, json_deep_copy(time));
		failed |= json_object_set_new(checkpoint, kinds[kind], values) |
			  json_object_set_new(annotated, kinds[kind], times);
	}
	failed |= json_object_set_new(checkpoint, "annotated", annotated);
	return failed ? error_memory(err) : 0;
}

int annotations_set(json_t *checkpoint, const json_t *given, struct error *err)
{
	/* What a user says now outranks what is there, even if that came from a clock that is
	 * ahead.
	 */
	int64_t now_us = (int64_t)(clock_wall_s() * 1e6);
	now_us = MAX(now_us, MIN(annotations_latest(checkpoint), INT64_MAX - 1) + 1);
	json_t *dated =
		json_pack("{s:O*,s:O*,s:{s:{},s:{}}}", "metrics", json_object_get(given, "metrics"),
			  "meta", json_object_get(given, "meta"), "annotated", "metrics", "meta");
	int failed = !dated;
	const char *name;
	json_t *value;
	for (size_t kind = 0; kind < KINDS; kind++)
		json_object_foreach(json_object_get(given, kinds[kind]), name, value)
			failed |= json_object_set_new(times_of(dated, kind), name,
						      json_integer(now_us));
	int rc = failed ? error_memory(err) : annotations_merge(checkpoint, dated, err);
	json_decref(dated);
	return rc;
}

int64_t annotations_latest(const json_t *checkpoint)
{
	int64_t latest_us = 0;
	const char *name;
	json_t *time;
	for (size_t kind = 0; kind < KINDS; kind++)
		json_object_foreach(times_of(checkpoint, kind), name, time)
			latest_us = MAX(latest_us, json_integer_value(time));
	return latest_us;
}

bool annotations_include(const json_t *checkpoint, int64_t time_us)
{
	const char *name;
	json_t *time;
	for (size_t kind = 0; kind < KINDS; kind++)
		json_object_foreach(times_of(checkpoint, kind), name, time)
			if (json_integer_value(time) == time_us)
				return true;
	return false;
}
