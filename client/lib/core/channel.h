/* A channel is a connection to the daemon, with its window, that outlasts restarts of the daemon.
 * Saves, reads, pushes and pulls all go through one. It connects when first used. After a restart
 * it connects again and pins its checkpoint again, and its window keeps its contents.
 *
 * One thread uses a channel at a time, but any thread may interrupt it. */
#pragma once

#include "client/lib/core/client.h"
#include "client/lib/core/window.h"

#include <stdatomic.h>

struct channel {
	ckpt_client *client;
	uint64_t generation;	       /* of the process that opened the channel */
	struct connection *connection; /* or NULL */
	pthread_mutex_t mutex;	       /* guards changes of `connection` against an interrupt */
	atomic_bool interrupted;
	bool had_daemon; /* so a missing daemon is probably restarting, and worth a wait */
	bool background; /* connect in short tries, so that an interrupt is noticed soon */
	int tries;	 /* of channel_retry; a step that makes progress may set it back to 0 */

	/* The description of a checkpoint that every connection must pin, or NULL. Owned. */
	json_t *pinned;

	struct window window;
	bool attached; /* the present connection knows the window */

	/* What one save through this channel leaves for the next to know (submission.c). */
	uint64_t most_asked_bytes; /* the daemon may grant an earlier, larger window again */
	bool lent; /* the daemon may still be reading the window, so new bytes must not go there */
};

void channel_open(struct channel *channel, ckpt_client *client);

/* Accepts a zeroed channel. */
void channel_close(struct channel *channel);

/* Ends the request in progress, and keeps the channel from ever connecting again. */
void channel_interrupt(struct channel *channel);

/* Does nothing if the connection is alive. Gives ERROR_NOT_FOUND if the pinned checkpoint was
 * removed or thinned while no connection held it. */
int channel_connect(struct channel *channel, struct deadline deadline, struct error *err);

/* Makes the daemon abandon a save that it has not acknowledged, and take back its staging. */
void channel_disconnect(struct channel *channel);

/* Connects and runs `step`, and does both again, a few times, if `step` loses the daemon. */
int channel_retry(struct channel *channel, int (*step)(void *context, struct error *err),
		  void *context, struct deadline deadline, struct error *err);

/* As connection_call, under channel_retry, for a request that has no body and is safe to repeat. */
int channel_call(struct channel *channel, json_t *request, struct deadline deadline, json_t **reply,
		 struct buffer *body, struct error *err);

/* Gives the connected daemon a window of `size_bytes`, which the daemon must have granted. The
 * present window is kept if it has that size. */
int channel_attach(struct channel *channel, uint64_t size_bytes, struct deadline deadline,
		   struct error *err);
