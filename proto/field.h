/* Fields of a JSON object. One that is missing, or of another type, is "", 0 or false. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>

static inline const char *field_text(const json_t *object, const char *name)
{
	const char *text = json_string_value(json_object_get(object, name));
	return text ? text : "";
}

static inline long long field_integer(const json_t *object, const char *name)
{
	return json_integer_value(json_object_get(object, name));
}

static inline double field_number(const json_t *object, const char *name)
{
	return json_number_value(json_object_get(object, name));
}

static inline bool field_flag(const json_t *object, const char *name)
{
	return json_is_true(json_object_get(object, name));
}

/* Whether it is there and not null. */
static inline bool field_present(const json_t *object, const char *name)
{
	const json_t *value = json_object_get(object, name);
	return value && !json_is_null(value);
}
