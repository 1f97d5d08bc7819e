/* Tells a share from the bare folder that it is to be mounted on. */
#pragma once

#include <stdbool.h>

/* Whether /etc/fstab, or the table that LIBMOUNT_FSTAB names, has a filesystem for this folder, and
 * none is mounted there. False where that cannot be known. */
bool mount_is_missing(const char *folder);
