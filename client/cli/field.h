/* Fields of the daemon's replies. */
#pragma once

#include "proto/deadline.h"
#include "proto/field.h"

/* Seconds since the "time" of a run or a checkpoint; 0 if a clock put that in the future. */
static inline double field_age_s(const json_t *object)
{
	double age_s = clock_wall_s() - field_number(object, "time");
	return age_s > 0 ? age_s : 0;
}
