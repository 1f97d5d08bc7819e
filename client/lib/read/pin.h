/* Opens a checkpoint in the daemon. That pins it: the daemon neither removes nor thins a checkpoint
 * while a connection has it open. */
#pragma once

#include "client/lib/core/channel.h"
#include "client/lib/read/source.h"

/* Waits for the client's own saves of the run, then opens the checkpoint and sets the channel's
 * `pinned` to its description. The store may lack some of its parts. */
int pin_open(struct channel *channel, const struct source_ref *ref, struct deadline deadline,
	     struct error *err);

/* Whether a checkpoint's description says that the store has the part of `rank`. */
bool checkpoint_has_part(const json_t *checkpoint, uint32_t rank);
