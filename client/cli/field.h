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

/* Whether a list of runs needs their owners to tell them apart. */
static inline bool field_owners_differ(const json_t *runs)
{
	for (size_t i = 1; i < json_array_size(runs); i++)
		if (strcmp(field_text(json_array_get(runs, i), "owner"),
			   field_text(json_array_get(runs, 0), "owner")) != 0)
			return true;
	return false;
}
