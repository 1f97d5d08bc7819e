/* A connection pins the checkpoint that it has opened, until it closes. */
#pragma once

#include "client/lib/read/source.h"

/* Gives the description of the checkpoint, of which the store may lack parts. */
int pin_open(struct connection *connection, const struct source_ref *ref, struct deadline deadline,
	     json_t **checkpoint, struct error *err);

/* On a new connection, after the daemon has restarted. ERROR_NOT_FOUND if it was removed or thinned
 * meanwhile. */
int pin_again(struct connection *connection, const json_t *checkpoint, struct deadline deadline,
	      struct error *err);

/* Whether a checkpoint's description has the part of `rank` in the store. */
bool checkpoint_has_part(const json_t *checkpoint, uint32_t rank);
