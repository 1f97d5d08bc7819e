/* Reads the training step out of a name such as "checkpoint-500". */
#pragma once

#include <stdint.h>

/* `name` is one component of a path. -1 if it tells none. */
int64_t step_from_name(const char *name);

/* Likewise for the file or folder that a path leads to. */
int64_t step_from_path(const char *path);
