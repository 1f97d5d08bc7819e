/* A connection's share of the staging budget, and the ring of memory behind it. The client can
 * write to a shared window at any time, so nothing is trusted until it has been copied out. */
#pragma once

#include "daemon/core/service.h"

struct window {
	LIST_ENTRY(window) link;
	struct service *service;
	atomic_uint references;
	uid_t uid;
	uint64_t size_bytes;
	uint8_t *bytes; /* NULL until attached */
	bool shared;
	atomic_uint dense_saves; /* saves in a row that shared almost no chunk */

	/* For kept.c, and under the service's lock. */
	struct kept *kept; /* what its last save has left in it, or NULL */
	bool is_orphan;	   /* its connection has closed */
	bool is_spare;	   /* it is kept only for a restart, and takes none of the budget */
};

struct window_wish {
	uint64_t transfer_bytes;
	uint64_t most_bytes;
	bool whole; /* -EAGAIN rather than a ring */
};

/* Leaves `*window` as it is if it will do, or else replaces it with a larger one. */
int window_grant(struct service *service, uid_t uid, struct window_wish wish,
		 struct window **window, struct error *err);

/* Maps the client's memfd; with a negative descriptor, private memory. Does not take `fd`. */
int window_attach(struct window *window, int fd, struct error *err);

struct window *window_keep(struct window *window);
void window_release(struct window *window);

/* The total size of the windows that one user, or UID_ANY, has in use. */
uint64_t windows_bytes(struct service *service, uid_t uid);

/* The memory of a stream's byte, and how many of `size` bytes follow it before the ring wraps. */
uint8_t *window_at(const struct window *window, uint64_t offset, size_t size, size_t *run_bytes);
void window_read(const struct window *window, uint64_t offset, uint8_t *out, size_t size);
void window_write(const struct window *window, uint64_t offset, const uint8_t *bytes, size_t size);

/* A stretch is the range of a stream that one worker is busy with. They are listed in order, so
 * everything before the first is done. */
struct stretch {
	TAILQ_ENTRY(stretch) link;
	uint64_t from;
};

TAILQ_HEAD(stretches, stretch);

static inline uint64_t stretches_done(const struct stretches *stretches, uint64_t taken)
{
	return TAILQ_EMPTY(stretches) ? taken : TAILQ_FIRST(stretches)->from;
}
