/* The runs, links and checkpoints that the kernel knows of. A checkpoint's inode stands for bytes
 * that never change: a step that is saved again, thinned or annotated gets another inode, so the
 * kernel may cache files for as long as it likes. These functions take the mount's lock. */
#pragma once

#include "client/lib/core/channel.h"
#include "client/lib/read/source.h"
#include "client/mount/state.h"
#include "proto/name.h"

enum inode_kind {
	INODE_RUN,
	INODE_LINK,
	INODE_CHECKPOINT
};

struct inode {
	enum inode_kind kind;
	uint64_t number; /* never 0, and never used again */
	char *key;
	json_t *facts; /* {run, time}; `which` of a link; what tells a checkpoint from others */
	uint64_t references; /* the kernel's lookups of it and of its files, and the mount's own */

	pthread_mutex_t pinning; /* guards `pins` and `pin`; taken before the mount's lock */
	unsigned pins;
	struct channel pin;
	LIST_ENTRY(inode) link; /* while it has pins */
};

/* Finds or makes an inode, and adds a reference. `about` is a RUN for a run, {run, which, time} for
 * a link, and a CHECKPOINT for a checkpoint. `name` is its name in its folder. */
int inode_get(struct mount *mount, enum inode_kind kind, const char *name, const json_t *about,
	      struct inode **inode, struct error *err);

/* The kernel names only inodes to which it holds a reference. */
struct inode *inode_numbered(struct mount *mount, uint64_t number);

void inode_keep(struct mount *mount, struct inode *inode);
void inode_release(struct mount *mount, struct inode *inode, uint64_t references);
void inodes_free(struct mount *mount);

/* How to open the inode's checkpoint. `which` is room for the text. */
struct source_ref inode_ref(const struct mount *mount, const struct inode *inode,
			    struct id_name *which);

/* Takes `rc`, the result of opening inode_ref, and gives -ESTALE if the checkpoint is gone or
 * `opened` has other contents. */
int inode_check_opened(const struct inode *inode, int rc, const json_t *opened, struct error *err);

/* A pin keeps the checkpoint from retention, and counts as a reference. */
int inode_pin(struct mount *mount, struct inode *inode, struct error *err);
void inode_unpin(struct mount *mount, struct inode *inode);

/* Pins end with the daemon. This takes them again from the next one. */
void inodes_renew_pins(struct mount *mount);
