/* Turns the daemon's description of a checkpoint into a struct ckpt_info. */
#include "client/lib/core/info.h"

#include "proto/field.h"
#include "proto/frame.h"

#include <stdlib.h>

static bool copy_metrics(json_t *json, struct arena *arena, struct ckpt_info *info)
{
	struct ckpt_metric *metrics = arena_array(arena, json_object_size(json), sizeof(*metrics));
	if (!metrics)
		return false;
	info->metrics = metrics;

	const char *name;
	json_t *value;
	json_object_foreach(json, name, value) {
		struct ckpt_metric *metric = &metrics[info->metric_count++];
		*metric =
			(struct ckpt_metric){ arena_string(arena, name), json_metric_value(value) };
		if (!metric->name)
			return false;
	}
	return true;
}

static bool copy_tags(const json_t *json, struct arena *arena, struct ckpt_info *info)
{
	const char **tags = arena_array(arena, json_array_size(json), sizeof(*tags));
	if (!tags)
		return false;
	info->tags = tags;

	for (size_t i = 0; i < json_array_size(json); i++) {
		const char *tag = json_string_value(json_array_get(json, i));
		if (tag && !(tags[info->tag_count++] = arena_string(arena, tag)))
			return false;
	}
	return true;
}

static bool copy_parts(const json_t *json, struct arena *arena, struct ckpt_info *info)
{
	uint32_t *parts = arena_array(arena, json_array_size(json), sizeof(*parts));
	for (size_t i = 0; parts && i < json_array_size(json); i++)
		parts[info->part_count++] = (uint32_t)json_integer_value(json_array_get(json, i));
	info->parts = parts;
	return parts != NULL;
}

int info_from_json(const json_t *json, struct arena *arena, struct ckpt_info *info,
		   struct error *err)
{
	if (!json_is_integer(json_object_get(json, "id")))
		return error_set(err, -EPROTO, "the daemon described a checkpoint without an id");

	char *text = json_dumps(json, JSON_COMPACT);
	struct ckpt_info made = {
		.id = json_integer_value(json_object_get(json, "id")),
		.step = json_integer_value(json_object_get(json, "step")),
		.time = json_number_value(json_object_get(json, "time")),
		.complete = json_is_true(json_object_get(json, "complete")),
		.healthy = json_is_true(json_object_get(json, "healthy")),
		.thinned = json_is_true(json_object_get(json, "thinned")),
		.logical_bytes = json_integer_value(json_object_get(json, "logical_bytes")),
		.json = text ? arena_string(arena, text) : NULL,
		.uuid = arena_string(arena, field_text(json, "uuid")),
		.ranks = (uint32_t)field_integer(json, "ranks"),
		.abandoned = field_flag(json, "abandoned"),
		.damaged = field_flag(json, "damaged"),
	};
	free(text);
	if (!made.json || !made.uuid || !copy_parts(json_object_get(json, "parts"), arena, &made) ||
	    !copy_metrics(json_object_get(json, "metrics"), arena, &made) ||
	    !copy_tags(json_object_get(json, "tags"), arena, &made))
		return error_memory(err);
	*info = made;
	return 0;
}
