/* What the threads of a mount share. Each FUSE request runs on a thread of its own. */
#pragma once

#include "client/mount/mount.h"

#include <stdatomic.h>
#include <sys/queue.h>

struct mount {
	struct mount_options options;
	ckpt_client *client;
	ckpt_client *passive_client; /* never starts a daemon */
	struct fuse_session *session;
	double started_s;
	atomic_int_fast64_t stalled_until_ms; /* see patience.c */

	/* Guards the rest, and is never held while the daemon is asked anything. */
	pthread_mutex_t lock;
	pthread_cond_t changed; /* a reader or a block is no longer busy */
	void *inodes_by_key, *inodes_by_number;
	uint64_t last_number;
	LIST_HEAD(, inode) pinned;
	LIST_HEAD(, visit) visits;
	LIST_HEAD(, handle) handles;
	struct reader *readers;
	struct block *blocks;
	json_t *runs; /* the root's last listing */
	int64_t runs_ms;
	struct error last_failure;
};
