/* Describes the program that is saving, as proto/rules/lineage.h defines an origin. */
#pragma once

#include "client/lib/core/api.h"

#include <jansson.h>

/* With no `options`, the program is this executable. NULL if memory runs out. */
json_t *origin_describe(const struct ckpt_lineage_options *options);

/* The id of the scheduler's job that this process is part of, or NULL. */
const char *origin_job(void);

/* Whether the scheduler has started that job before. */
bool origin_is_requeued(void);
