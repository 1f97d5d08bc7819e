/* The filesystems on which the daemon refuses a store, and a client therefore chooses none. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Whether another machine or mount could grant a lock on the same files. `type` is the f_type that
 * fstatfs gives for `fd`. */
bool filesystem_is_shared(int fd, uint32_t type);
