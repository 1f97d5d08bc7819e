/* What the mount tables say of a folder. */
#pragma once

#include <stdbool.h>

/* Whether /etc/fstab, or the table that LIBMOUNT_FSTAB names, has a filesystem for this folder, and
 * none is mounted there. False where that cannot be known. */
bool mount_is_missing(const char *folder);

/* Whether the folder, which must exist, is in a bucket that Mountpoint for Amazon S3 has mounted.
 */
bool mount_is_mountpoint_s3(const char *folder);
