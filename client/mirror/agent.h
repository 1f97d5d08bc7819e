/* The agent carries out the plan for one run, round after round. Clients start it on demand, as
 * `ckpt mirror --agent`, so that copying goes on when they have gone. It keeps nothing of its own:
 * if it is killed, the next one finds the same work. It never starts a daemon. */
#pragma once

#include "client/lib/core/client.h"

struct agent;

/* ERROR_BUSY if the run has an agent. `run` must outlive the result. */
int agent_open(ckpt_client *client, const char *run, struct agent **agent, struct error *err);

/* Returns once nothing is left to do and the run has no writer, or the daemon has gone. */
void agent_serve(struct agent *agent);
void agent_close(struct agent *agent);
