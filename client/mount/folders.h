/* The two upper levels of the mount: the runs, and each run's steps and links. They always come
 * from the daemon, so they follow a run that is being trained. */
#pragma once

#include "client/mount/inodes.h"

#include <linux/limits.h>

/* A run's name or a tag, as a file's name. "/" becomes "%2F", and the first dot of "." and ".."
 * becomes "%2E". A "%" becomes "%25" where a "2" follows it. A name that is too long is cut, and
 * ends in "@" and a digest; no run or tag has an "@". */
struct entry_name {
	char text[NAME_MAX + 1];
};

struct entry_name entry_name(const char *name);

/* A CHECKPOINT's name in its run's folder. */
struct entry_name checkpoint_name(const json_t *checkpoint);

/* Describes a checkpoint as it is now, without waiting for the run's saves. */
int checkpoint_find(struct mount *mount, const char *run, const char *which, json_t **checkpoint,
		    struct error *err);

/* `run` is NULL for the root. A listing is {NAME: whether it is a link}. */
int folder_list(struct mount *mount, const struct inode *run, json_t **names, struct error *err);

/* Adds a reference to the inode. ERROR_NOT_FOUND if there is none. */
int folder_look_up(struct mount *mount, const struct inode *run, const char *name,
		   struct inode **inode, struct error *err);
