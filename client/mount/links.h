/* A link such as RUN/best moves while the run trains, and a loader follows it anew for each file.
 * The loader must not get the shards of two steps, nor find that retention has taken its step
 * between two files. So each process that follows a link begins a *visit*, which pins the
 * checkpoint.
 *
 * Once the process has opened a file there, the link stands still for that process. The visit ends
 * when the process pauses, or when it opens its first file again, which is how a new load begins.
 */
#pragma once

#include "client/mount/folders.h"

/* The process that a thread belongs to. */
pid_t process_of(pid_t thread);

/* Where the link leads for this process. */
int link_follow(struct mount *mount, struct inode *link, pid_t process, struct entry_name *target,
		struct error *err);

/* Call before the process opens a file of a checkpoint. Gives -ESTALE if that begins a new load and
 * the link has moved; the kernel then follows the path once more. */
int visits_note_open(struct mount *mount, const struct inode *checkpoint, uint32_t file,
		     pid_t process, struct error *err);

/* The process has read one of the checkpoint's files, or has closed it. */
void visits_note_use(struct mount *mount, const struct inode *checkpoint, uint32_t file,
		     pid_t process, bool closes);

/* Ends the visits whose time is up by then. */
void visits_expire(struct mount *mount, int64_t now_ms);
