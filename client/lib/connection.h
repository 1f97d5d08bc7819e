/* One socket to the daemon: a request, then its reply. One thread uses it at a time. In a forked
 * child it is closed, and every call fails. */
#pragma once

#include "proto/buffer.h"
#include "proto/deadline.h"
#include "proto/frame.h"

struct connection;

struct request {
	json_t *json; /* taken; NULL is taken for a failed json_pack */
	const void *body;
	size_t body_bytes;
	const int *fd; /* a descriptor to pass, or NULL */
};

/* An error reply gives its code and message. ERROR_DISCONNECTED and ERROR_TIMEOUT leave the
 * connection unusable. `reply` and `body` may be NULL; the reply's body is appended to `body`. */
int connection_call(struct connection *connection, struct request request, struct deadline deadline,
		    json_t **reply, struct buffer *body, struct error *err);

void connection_close(struct connection *connection);
