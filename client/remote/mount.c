/* Reads the tables each time, since a share may come and go under a long job. */
#include "client/remote/mount.h"

#include <errno.h>
#include <limits.h>
#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/vfs.h>

#define FUSE_TYPE 0x65735546

/* By name alone: resolving an entry would hang on any share whose server is away. */
static bool names_match(const char *entry, const char *folder)
{
	size_t length = strlen(folder);
	return strncmp(entry, folder, length) == 0 && !entry[length + strspn(entry + length, "/")];
}

/* 1 if it has either name, 0 if not, or a negative errno. */
static int table_has(const char *path, const char *folder, const char *resolved)
{
	FILE *table = setmntent(path, "re");
	if (!table)
		return -errno;
	struct mntent entry;
	char line[2 * PATH_MAX];
	bool found = false;
	while (!found && getmntent_r(table, &entry, line, sizeof(line)))
		found = names_match(entry.mnt_dir, folder) || names_match(entry.mnt_dir, resolved);
	endmntent(table);
	return found;
}

bool mount_is_missing(const char *folder)
{
	const char *fstab = secure_getenv("LIBMOUNT_FSTAB");
	char resolved[PATH_MAX];
	return realpath(folder, resolved) && strcmp(resolved, "/") != 0 &&
	       table_has(fstab ? fstab : _PATH_MNTTAB, folder, resolved) == 1 &&
	       table_has("/proc/self/mounts", folder, resolved) == 0;
}

bool mount_is_mountpoint_s3(const char *folder)
{
	struct statfs status;
	char resolved[PATH_MAX], line[2 * PATH_MAX];
	if (statfs(folder, &status) < 0 || status.f_type != FUSE_TYPE ||
	    !realpath(folder, resolved))
		return false;
	FILE *table = setmntent("/proc/self/mounts", "re");
	if (!table)
		return false;

	/* Of the mounts at or above the folder, the deepest counts, and among those the last. */
	bool found = false;
	size_t deepest = 0;
	for (struct mntent entry; getmntent_r(table, &entry, line, sizeof(line));) {
		size_t length = strlen(entry.mnt_dir);
		if (length >= deepest && strncmp(entry.mnt_dir, resolved, length) == 0 &&
		    strchr("/", resolved[length])) {
			deepest = length;
			found = strcmp(entry.mnt_fsname, "mountpoint-s3") == 0;
		}
	}
	endmntent(table);
	return found;
}
