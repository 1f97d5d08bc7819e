/* Statistics and a histogram of a tensor, in two passes over it. */
#pragma once

#include "client/inspect/view.h"

/* Gives {count, nan, inf, zeros, min, max, mean, std, histogram: [{from, to, count}]}. From `min`
 * on it covers the finite elements, and is null or empty if there are none. A complex number counts
 * as its magnitude. Call view_check_size first, or the passes may never end. */
int stats_report(struct view view, json_t **report, struct error *err);
