/* Opens a checkpoint in a store, or on a remote, for reading. */
#pragma once

#include "client/lib/core/client.h"
#include "client/tensor/source.h"

/* Which checkpoint to open, and which of its parts. */
struct source_ref {
	const char *run;
	const char *which; /* NULL: latest */
	const char *owner; /* a user's name or number; NULL: the caller */
	bool unthinned;
	const char *remote; /* has the parts that the store lacks; may be NULL */
	bool remote_only;   /* the store is not asked at all */
	bool partial;	    /* these three are as in struct ckpt_open_options */
	uint32_t rank, ranks;
};

/* Pins the checkpoint until source_close. `deadline` holds for every later call too. A part that
 * is not in the store is -ENODATA. */
int source_open_stored(ckpt_client *client, const struct source_ref *ref, struct deadline deadline,
		       struct source **source, struct error *err);
