/* Starts a store's daemon, or a mirror's agent, on demand. Any number of processes may try at once:
 * the store's lock lets one daemon through, and the daemon one agent. */
#pragma once

#include "proto/deadline.h"
#include "proto/error.h"

/* The program forks into the background, and writes here "ready", "locked" or "error: WHY". */
#define LAUNCH_READY_FD 3

/* Gives 0 once it is ready, and ERROR_BUSY if another process has its place. With a NULL `program`,
 * it looks for one called arguments[0]. `purpose`, such as "to serve /store", is for messages. */
int launch_program(const char *program, const char *const *arguments, const char *purpose,
		   struct deadline deadline, struct error *err);

/* The daemon takes the place of an older one that was started on demand. */
int launch_daemon(const char *program, const char *store, struct deadline deadline,
		  struct error *err);
