/* Statistics and a histogram of a tensor, in two passes over it. */
#pragma once

#include "client/inspect/view.h"

/* Of magnitudes, for a complex tensor. `about` is a JSON object to add to, and is taken; if it is
 * NULL, the statistics are printed for people. */
int stats_print(struct view view, json_t *about, struct error *err);
