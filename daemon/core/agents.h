/* An agent is the `ckpt mirror` process that copies one run to its mirror. It has the user's
 * credentials, which the daemon never sees. Here the daemon lets one agent at a time work on a run,
 * wakes it when the run changes, and hands its results to the clients that wait. Nothing here is
 * stored: an agent works out what is left to do from the store and the mirror.
 *
 * An agent works in rounds. A ticket is a point in time, so a round that began at or after a
 * waiter's ticket has seen all that the waiter had done. */
#pragma once

#include "daemon/core/caller.h"
#include "proto/deadline.h"

#include <pthread.h>
#include <sys/queue.h>

struct agents {
	pthread_mutex_t mutex;
	pthread_cond_t changed;
	int64_t last_ticket;
	int64_t news;		       /* the ticket of the last change of any run */
	LIST_HEAD(, agent_seat) seats; /* one for each run that has had an agent or a waiter */
};

void agents_init(struct agents *agents);
void agents_free(struct agents *agents);

/* The run has changed, so its agent and its followers are to look again. */
void agents_notify(struct agents *agents, uint64_t run);

/* Whether the caller is any connection of an agent's process. */
bool agents_include(struct agents *agents, const struct caller *caller);

/* For a connection that closes. */
void agents_release(struct agents *agents, const struct caller *caller);

/* ---- For an agent ---- */

/* Makes the caller the run's agent. ERROR_BUSY if there is one, unless that is of an older release,
 * or its last round failed: a new process may have better credentials. */
int agent_enter(struct agents *agents, uint64_t run, const struct caller *caller,
		struct error *err);

/* Takes the fields of an agent's report, as docs/protocol.md has them. */
void agent_report(struct agents *agents, uint64_t run, const struct caller *caller, json_t *report);

enum agent_turn {
	TURN_NONE,   /* nothing has happened */
	TURN_WORK,   /* there is news */
	TURN_URGENT, /* and somebody waits */
	TURN_LEAVE,  /* the caller is no longer the agent */
};

/* Waits until the deadline for news since the round with that ticket began. With `may_leave`, an
 * agent that has no news gives up its place, in the same step, so that no news is lost. */
enum agent_turn agent_await(struct agents *agents, uint64_t run, const struct caller *caller,
			    int64_t ticket, bool may_leave, struct deadline deadline);

int64_t agents_ticket(struct agents *agents);

/* ---- For other clients ---- */

/* {present, release, waited, report}: whether the run has an agent, of which release, whether
 * somebody waits for it, and what it has last reported. */
json_t *agent_describe(struct agents *agents, uint64_t run);

/* Asks for a round, and waits until the deadline for one with that ticket or a later one to end. It
 * returns early if the run has no agent. */
void agent_wait(struct agents *agents, uint64_t run, int64_t ticket, struct deadline deadline);

/* Whether the run may have changed since that ticket. */
bool agents_have_news(struct agents *agents, uint64_t run, int64_t ticket);

/* Waits until the deadline for any run to change after that ticket, and gives whether one has. */
bool agents_await_news(struct agents *agents, int64_t ticket, struct deadline deadline);
