/* The differences between two sources, as the JSON that `ckpt diff` gives. */
#pragma once

#include "client/cli/inspect/catalog.h"

int comparison_make(struct catalog *before, struct catalog *after, json_t **report,
		    struct error *err);
