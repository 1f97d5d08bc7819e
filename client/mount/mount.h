/* A store's runs as a read-only filesystem, through FUSE:
 *
 *	RUN/STEP/		what `get` would write
 *	RUN/id:N/		likewise; listed only if a later save has taken over its step
 *	RUN/latest, healthy, best and each tag, which are links to those */
#pragma once

#include "client/lib/core/client.h"

struct mount_options {
	const char *folder;
	const char *owner;  /* a user's name or number */
	int64_t timeout_ms; /* how long a silent daemon is waited for */

	/* `warn` hears why a request failed, since the program that made it gets only EIO. */
	void (*ready)(void *context);
	void (*warn)(void *context, const char *message);
	void *context;
};

/* Serves until the folder is unmounted, or the process gets SIGINT, SIGTERM or SIGHUP. A process
 * may call it once. */
int mount_serve(ckpt_client *client, struct mount_options options, struct error *err);
