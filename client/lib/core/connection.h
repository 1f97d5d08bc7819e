/* One socket to the daemon, on which each request is followed by its reply. One thread uses it at a
 * time. It never reconnects; a channel does that. In a forked child every call fails. */
#pragma once

#include "proto/buffer.h"
#include "proto/deadline.h"
#include "proto/frame.h"

struct connection;

struct request {
	json_t *json; /* the call frees it; NULL stands for a failed json_pack */
	const void *body;
	size_t body_bytes;
	const int *fd; /* a descriptor to pass, or NULL */
};

/* An error reply gives its code and message. ERROR_DISCONNECTED and ERROR_TIMEOUT leave the
 * connection unusable. `reply` and `body` may be NULL; the reply's body is appended to `body`. */
int connection_call(struct connection *connection, struct request request, struct deadline deadline,
		    json_t **reply, struct buffer *body, struct error *err);

void connection_close(struct connection *connection);

/* Connects and shakes hands. -ECONNREFUSED if nothing listens at `path`. */
int connection_open(const char *path, struct deadline deadline, struct connection **connection,
		    struct error *err);

/* Whether the daemon is of an older release than this library. */
bool connection_has_older_daemon(const struct connection *connection);

/* Between calls: false if an earlier call broke it, or the daemon has hung up. Accepts NULL. */
bool connection_is_usable(const struct connection *connection);

/* From any thread: makes the call in progress, and all later ones, give ERROR_DISCONNECTED. */
void connection_interrupt(struct connection *connection);

/* Waits until `fd` has one of poll's `events`. Gives 0, ERROR_TIMEOUT or another negative errno. */
int descriptor_wait(int fd, short events, struct deadline deadline);
