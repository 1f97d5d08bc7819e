/* Reads the tables each time, since a share may come and go under a long job. */
#include "client/remote/mount.h"

#include <errno.h>
#include <limits.h>
#include <mntent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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
