/* A connection and the window that goes with it, kept from one save to the next. One thread uses
 * it at a time; any may interrupt it. */
#pragma once

#include "client/lib/core/client.h"
#include "client/lib/core/window.h"

#include <stdatomic.h>

struct channel {
	ckpt_client *client;
	struct connection *connection;
	struct window window;
	bool attached;		   /* to this connection */
	uint64_t most_asked_bytes; /* a daemon may grant an earlier, larger window again */

	/* A daemon may be reading the window for a save that it will finish, so new bytes there
	 * would end up in that checkpoint. */
	bool lent;

	/* While `resending`, a window that has to be replaced moves to `original`. */
	bool resending;
	struct window original;

	bool had_daemon;
	atomic_bool interrupted;
	pthread_mutex_t mutex; /* for changes of `connection` */
};

void channel_open(struct channel *channel, ckpt_client *client);
void channel_close(struct channel *channel);

/* Ends the request in progress; from then on nothing connects. */
void channel_interrupt(struct channel *channel);

/* Abandons a save that is not yet acknowledged, and gives the staging back to the daemon. */
void channel_disconnect(struct channel *channel);

/* Connects if need be, and attaches a window for a stream: one that holds it all if the daemon and
 * `limit_bytes` allow, else a ring, or -EAGAIN if it has to be `whole`. */
int channel_prepare(struct channel *channel, uint64_t stream_bytes, uint64_t limit_bytes,
		    bool whole, struct deadline deadline, struct error *err);

/* Makes the window the size that a reply's "window" grants. */
int channel_accept(struct channel *channel, const json_t *reply, uint64_t stream_bytes,
		   struct deadline deadline, struct error *err);

/* What channel_prepare asks for: enough that a state that grows a little keeps its window. */
uint64_t channel_window_bytes(uint64_t stream_bytes, uint64_t limit_bytes);
