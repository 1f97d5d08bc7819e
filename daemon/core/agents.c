#include "daemon/core/agents.h"

#include "proto/field.h"

#include <stdlib.h>
#include <sys/param.h>

struct agent_seat {
	LIST_ENTRY(agent_seat) link;
	uint64_t run;
	const struct caller *agent; /* or NULL */
	int64_t news, waited;	    /* the tickets of the last change, and of the last waiter */
	json_t *report;
};

void agents_init(struct agents *agents)
{
	*agents = (struct agents){ .mutex = PTHREAD_MUTEX_INITIALIZER,
				   .changed = PTHREAD_COND_INITIALIZER };
	agents->news = agents_ticket(agents);
}

void agents_free(struct agents *agents)
{
	for (struct agent_seat *seat = LIST_FIRST(&agents->seats), *next; seat; seat = next) {
		next = LIST_NEXT(seat, link);
		json_decref(seat->report);
		free(seat);
	}
	LIST_INIT(&agents->seats);
}

/* Takes the lock, and gives the run's seat or NULL. */
static struct agent_seat *seat_lock(struct agents *agents, uint64_t run, bool make)
{
	struct agent_seat *seat;
	pthread_mutex_lock(&agents->mutex);
	LIST_FOREACH(seat, &agents->seats, link)
		if (seat->run == run)
			return seat;
	if (make && (seat = calloc(1, sizeof(*seat)))) {
		*seat = (struct agent_seat){ .run = run,
					     .news = agents->news,
					     .report = json_object() };
		LIST_INSERT_HEAD(&agents->seats, seat, link);
	}
	return seat;
}

static void unlock_and_wake(struct agents *agents)
{
	pthread_cond_broadcast(&agents->changed);
	pthread_mutex_unlock(&agents->mutex);
}

static bool has_agent(const struct agent_seat *seat)
{
	return seat && seat->agent && !seat->agent->gone;
}

static bool is_waited_for(const struct agent_seat *seat)
{
	return seat && seat->waited > field_integer(seat->report, "ticket");
}

/* Tickets follow the clock, so a client's ticket stays good when the daemon is restarted. */
static int64_t next_ticket(struct agents *agents)
{
	agents->last_ticket = MAX(agents->last_ticket + 1, clock_monotonic_ms() * 1000);
	return agents->last_ticket;
}

int64_t agents_ticket(struct agents *agents)
{
	pthread_mutex_lock(&agents->mutex);
	int64_t ticket = next_ticket(agents);
	pthread_mutex_unlock(&agents->mutex);
	return ticket;
}

void agents_notify(struct agents *agents, uint64_t run)
{
	struct agent_seat *seat = seat_lock(agents, run, false);
	agents->news = next_ticket(agents);
	if (seat)
		seat->news = agents->news;
	unlock_and_wake(agents);
}

bool agents_include(struct agents *agents, const struct caller *caller)
{
	bool found = false;
	struct agent_seat *seat;
	pthread_mutex_lock(&agents->mutex);
	LIST_FOREACH(seat, &agents->seats, link)
		found |= has_agent(seat) && caller->pid > 0 && seat->agent->pid == caller->pid;
	pthread_mutex_unlock(&agents->mutex);
	return found;
}

void agents_release(struct agents *agents, const struct caller *caller)
{
	struct agent_seat *seat;
	pthread_mutex_lock(&agents->mutex);
	LIST_FOREACH(seat, &agents->seats, link)
		if (seat->agent == caller)
			seat->agent = NULL;
	unlock_and_wake(agents);
}

int agent_enter(struct agents *agents, uint64_t run, const struct caller *caller, struct error *err)
{
	struct agent_seat *seat = seat_lock(agents, run, true);
	int rc = seat ? 0 : error_memory(err);
	if (has_agent(seat) && !field_present(seat->report, "error") &&
	    !release_is_older(seat->agent->release, caller->release))
		rc = error_set(err, ERROR_BUSY, "process %d is copying the run to its mirror",
			       seat->agent->pid);
	if (rc == 0) {
		seat->agent = caller;
		json_object_clear(seat->report);
	}
	unlock_and_wake(agents);
	return rc;
}

void agent_report(struct agents *agents, uint64_t run, const struct caller *caller, json_t *report)
{
	struct agent_seat *seat = seat_lock(agents, run, false);
	if (seat && seat->agent == caller)
		json_object_update_new(seat->report, json_deep_copy(report));
	unlock_and_wake(agents);
}

enum agent_turn agent_await(struct agents *agents, uint64_t run, const struct caller *caller,
			    int64_t ticket, bool may_leave, struct deadline deadline)
{
	struct agent_seat *seat = seat_lock(agents, run, false);
	enum agent_turn turn;
	do {
		if (seat && seat->agent == caller && is_waited_for(seat))
			turn = TURN_URGENT;
		else if (seat && seat->agent == caller && seat->news > ticket)
			turn = TURN_WORK;
		else
			turn = !seat || seat->agent != caller || may_leave ? TURN_LEAVE : TURN_NONE;
	} while (turn == TURN_NONE && deadline_wait(deadline, &agents->changed, &agents->mutex));
	if (turn == TURN_LEAVE && seat && seat->agent == caller)
		seat->agent = NULL;
	pthread_mutex_unlock(&agents->mutex);
	return turn;
}

json_t *agent_describe(struct agents *agents, uint64_t run)
{
	struct agent_seat *seat = seat_lock(agents, run, false);
	json_t *description = json_pack("{s:b,s:s*,s:b,s:o*}", "present", has_agent(seat),
					"release", has_agent(seat) ? seat->agent->release : NULL,
					"waited", is_waited_for(seat), "report",
					seat ? json_deep_copy(seat->report) : NULL);
	pthread_mutex_unlock(&agents->mutex);
	return description;
}

void agent_wait(struct agents *agents, uint64_t run, int64_t ticket, struct deadline deadline)
{
	struct agent_seat *seat = seat_lock(agents, run, true);
	if (seat && ticket > seat->waited) {
		seat->waited = MIN(ticket, next_ticket(agents));
		pthread_cond_broadcast(&agents->changed);
	}
	while (has_agent(seat) && field_integer(seat->report, "ticket") < ticket &&
	       deadline_wait(deadline, &agents->changed, &agents->mutex))
		continue;
	pthread_mutex_unlock(&agents->mutex);
}

bool agents_have_news(struct agents *agents, uint64_t run, int64_t ticket)
{
	struct agent_seat *seat = seat_lock(agents, run, true);
	bool has_news = !seat || seat->news > ticket;
	pthread_mutex_unlock(&agents->mutex);
	return has_news;
}

bool agents_await_news(struct agents *agents, int64_t ticket, struct deadline deadline)
{
	pthread_mutex_lock(&agents->mutex);
	while (agents->news <= ticket && deadline_wait(deadline, &agents->changed, &agents->mutex))
		continue;
	bool has_news = agents->news > ticket;
	pthread_mutex_unlock(&agents->mutex);
	return has_news;
}
