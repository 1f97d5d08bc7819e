/* Starts a store's daemon on demand. Any number of processes may try at once: the store's lock
 * lets one daemon through. */
#pragma once

#include "proto/deadline.h"
#include "proto/error.h"

/* 0 once the new daemon listens; ERROR_BUSY if another holds the store, and may be starting or
 * stopping. With a NULL `program`, looks for ckptd. */
int launch_daemon(const char *program, const char *store, struct deadline deadline,
		  struct error *err);
