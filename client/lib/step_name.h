/* The step that a checkpoint's name tells. */
#pragma once

#include <stdint.h>

/* `name` is one component of a path. -1 if it tells none. */
int64_t step_from_name(const char *name);
