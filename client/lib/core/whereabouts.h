/* A default store outside the home is one node's, and the next job may land on another node. So the
 * home, which every node sees, has a small file for each run that names the store it was last saved
 * to. For any other store, these do nothing. */
#pragma once

#include "client/lib/core/client.h"

/* A failure only costs a later check, so none is reported. */
void whereabouts_note(ckpt_client *client, const char *run);

/* For a run that the client's store lacks: ERROR_CONFLICT if it was saved to another store, or to
 * this one before it was wiped. */
int whereabouts_check(ckpt_client *client, const char *run, struct error *err);
