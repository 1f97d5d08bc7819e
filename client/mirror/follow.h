/* A follower gives a run's checkpoints as they land, and holds the one that it gave last. The
 * daemon wakes it when the run changes in the store. A remote can only be asked again and again. */
#pragma once

#include "client/lib/core/client.h"

struct follow_order {
	const char *run;
	const char *remote; /* may be NULL */
	bool uses_store;

	/* Is told, once each time, that the remote is down or cannot hold a checkpoint. */
	void (*tell)(ckpt_client *client, const char *run, const struct error *trouble);
};

int follower_open(ckpt_client *client, struct follow_order order, ckpt_follower **follower,
		  struct error *err);

/* Gives a CHECKPOINT that is valid until the next call, or NULL once the deadline has passed. A
 * remote that is down at the first look is an error. Later it is waited for, and is
 * ERROR_UNREACHABLE only if it is still down at the deadline. */
int follower_next(ckpt_follower *follower, struct deadline deadline, const json_t **checkpoint,
		  struct error *err);
