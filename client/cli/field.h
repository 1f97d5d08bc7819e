/* Fields of the daemon's replies. */
#pragma once

#include "proto/deadline.h"
#include "proto/field.h"

#include <string.h>

/* Seconds since the "time" of a run or a checkpoint; 0 if a clock put that in the future. */
static inline double field_age_s(const json_t *object)
{
	double age_s = clock_wall_s() - field_number(object, "time");
	return age_s > 0 ? age_s : 0;
}

/* Whether a field is a list of strings that has this one. */
static inline bool field_has_word(const json_t *object, const char *name, const char *word)
{
	size_t index;
	json_t *each;
	json_array_foreach(json_object_get(object, name), index, each)
		if (json_is_string(each) && strcmp(json_string_value(each), word) == 0)
			return true;
	return false;
}

/* Whether a run has trouble beyond lacking a mirror, as many runs are meant to. */
static inline bool field_trouble_is_grave(const json_t *run)
{
	size_t mild = field_has_word(run, "trouble", "unmirrored") && !field_present(run, "mirror");
	return json_array_size(json_object_get(run, "trouble")) > mild;
}

/* Whether a list of runs needs their owners to tell them apart. */
static inline bool field_owners_differ(const json_t *runs)
{
	for (size_t i = 1; i < json_array_size(runs); i++)
		if (strcmp(field_text(json_array_get(runs, i), "owner"),
			   field_text(json_array_get(runs, 0), "owner")) != 0)
			return true;
	return false;
}
