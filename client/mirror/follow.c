#include "client/mirror/follow.h"

#include "client/lib/core/info.h"
#include "client/lib/core/process.h"
#include "client/lib/read/pin.h"
#include "client/mirror/merge.h"
#include "client/mirror/session.h"
#include "client/mirror/view.h"
#include "client/remote/commit.h"
#include "client/remote/hold.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* Between two listings of the remote it pauses for this share of the time that it has waited, so
 * that it is as prompt for steps that take a second as it is cheap for steps that take an hour. */
#define PAUSE_DIVISOR 20
#define PAUSE_MIN_MS 100
#define PAUSE_MAX_MS 5000

/* How long the daemon and the remote may take to answer, beyond what they are asked to wait. */
#define ANSWER_PATIENCE_MS 120000

/* How often it looks again, even past its deadline, when retention takes what it has chosen. */
#define MISSES_MAX 4

struct ckpt_follower {
	ckpt_client *client;
	struct follow_order order;
	struct mirror_session *session; /* it has the run's name */
	uint64_t generation;		/* of the process that opened it */

	struct channel watch;
	int64_t ticket;		     /* of the daemon, from before the last look at the store */
	struct remote_run remote;    /* its `remote` may be NULL */
	json_t *commits;	     /* the remote's listing of them, from before the last look */
	int64_t list_at_ms;	     /* when the next such listing is due */
	int64_t waits_since_ms;	     /* 0 while it holds a checkpoint */
	bool has_looked, is_current; /* the last look found nothing, and there is no news since */
	struct error outage;	     /* of the remote, if its code is not 0 */
	bool has_found_remote, has_told_hold;

	json_t *last; /* the checkpoint that it gave last, or NULL */
	struct channel pin;
	struct hold *hold; /* NULL without a remote */
	struct arena arena;
	struct ckpt_info info;
};

int follower_open(ckpt_client *client, struct follow_order order, ckpt_follower **follower,
		  struct error *err)
{
	ckpt_follower *self = malloc(sizeof(*self));
	if (!self)
		return error_memory(err);
	*self = (ckpt_follower){ client, order, .generation = process_generation() };
	channel_open(&self->watch, client);
	channel_open(&self->pin, client);
	int rc = session_find(client, order.run, &self->session, err);
	if (rc == 0 && order.remote &&
	    (rc = remote_open(order.remote, DEADLINE_NEVER, &self->remote.remote, err)) == 0 &&
	    (rc = remote_run_init(&self->remote, self->remote.remote, self->session->run, err)) ==
		    0) {
		self->remote.remote->known_commits = json_object();
		self->remote.remote->known_bundles = json_object();
		rc = hold_open(order.remote, self->session->run, HOLD_LEASE_S, &self->hold, err);
	}
	if (rc < 0)
		ckpt_follow_close(self);
	else
		*follower = self;
	return rc;
}

/* A forked child has neither the hold's thread nor a right to the hold. */
void ckpt_follow_close(ckpt_follower *self)
{
	if (!self || self->generation != process_generation())
		return;
	hold_close(self->hold);
	remote_close(self->remote.remote);
	channel_close(&self->watch);
	channel_close(&self->pin);
	json_decref(self->commits);
	json_decref(self->last);
	arena_free(&self->arena);
	free(self);
}

static void unpin(ckpt_follower *self)
{
	channel_close(&self->pin);
	channel_open(&self->pin, self->client);
}

/* Waits until the store changes, the remote is to be listed again, or the deadline passes. Clears
 * `is_current` if either place has changed. */
static int await_news(ckpt_follower *self, struct deadline deadline, struct error *err)
{
	struct remote *remote = self->remote.remote;
	if (remote)
		deadline.at_ms = MIN(deadline.at_ms, self->list_at_ms);
	if (!self->is_current && !self->outage.code)
		deadline = deadline_in(0);
	if (self->order.uses_store) {
		int64_t patience_ms =
			MIN(MAX(0, deadline.at_ms - clock_monotonic_ms()), ANSWER_PATIENCE_MS);
		json_t *reply;
		int rc = channel_call(
			&self->watch,
			json_pack("{s:s,s:s,s:I,s:I}", "op", "watch", "run", self->session->run,
				  "ticket", (json_int_t)self->ticket, "patience_ms",
				  (json_int_t)patience_ms),
			deadline_in(patience_ms + ANSWER_PATIENCE_MS), &reply, NULL, err);
		if (rc < 0)
			return rc;
		self->is_current &= !field_flag(reply, "changed");
		self->ticket = field_integer(reply, "ticket");
		json_decref(reply);
	}
	while (!self->order.uses_store && !deadline_passed(deadline))
		poll(NULL, 0, deadline_left_ms(deadline));

	int64_t now_ms = clock_monotonic_ms();
	if (remote)
		remote->deadline = deadline_in(ANSWER_PATIENCE_MS);
	if (!remote || now_ms < self->list_at_ms)
		return 0;
	int64_t pause_ms = (now_ms - self->waits_since_ms) / PAUSE_DIVISOR;
	self->list_at_ms = now_ms + MIN(PAUSE_MAX_MS, MAX(PAUSE_MIN_MS, pause_ms));
	bool is_missing = remote_is_missing(remote);
	if (is_missing && self->has_found_remote)
		return error_set(err, ERROR_UNREACHABLE, "%s is gone; mount its share",
				 remote->address);
	self->has_found_remote = !is_missing;
	json_t *commits;
	int rc = section_list(&self->remote, LIST_OBJECTS, SECTION_OF_COMMITS, 0, &commits, err);
	if (rc < 0)
		return rc;
	self->is_current &= json_equal(commits, self->commits) != 0;
	self->outage.code = 0;
	json_decref(self->commits);
	self->commits = commits;
	return 0;
}

/* Of the checkpoints on the line that can be read, the first after the last that was given, or at
 * first the newest. A run that was removed and begun again has lower ids, but later times. */
static json_t *find_next(const ckpt_follower *self, const struct merged *merged)
{
	json_t *entry, *newest = NULL;
	size_t index;
	json_array_foreach(merged->checkpoints, index, entry) {
		if (!field_flag(entry, "complete") || field_flag(entry, "abandoned") ||
		    !field_present(entry, "uuid") ||
		    (!field_flag(entry, "remote") &&
		     json_array_size(json_object_get(entry, "lacking")) > 0))
			continue;
		if (self->last &&
		    place_compare(checkpoint_place(entry), checkpoint_place(self->last)) > 0)
			return entry;
		newest = entry;
	}
	bool is_later =
		!self->last || json_number_value(json_object_get(newest, "time")) >
				       json_number_value(json_object_get(self->last, "time"));
	return is_later ? newest : NULL;
}

/* Holds the copy that a reader will use. -ESTALE if retention has taken it since the look. */
static int take(ckpt_follower *self, const json_t *entry, struct error *err)
{
	int64_t id = field_integer(entry, "id");
	bool reads_store = field_flag(entry, "local") && !field_flag(entry, "prefers_mirror");
	bool reads_remote = !reads_store || json_array_size(json_object_get(entry, "lacking")) > 0;
	int rc = 0;
	unpin(self);
	if (reads_store) {
		struct id_name which = id_name(id);
		struct source_ref ref = { .run = self->session->run, .which = which.text };
		rc = pin_open(&self->pin, &ref, deadline_in(ANSWER_PATIENCE_MS), err);
	}

	/* A follower that may only read the remote is still of use. */
	struct error trouble;
	if (rc == 0 && self->hold && hold_move(self->hold, reads_remote ? id : 0, &trouble) < 0 &&
	    !self->has_told_hold) {
		self->has_told_hold = true;
		error_format_prefix(&trouble, "%s may prune a checkpoint while it is being read",
				    self->remote.remote->address);
		self->order.tell(self->client, self->session->run, &trouble);
	}
	json_t *commit = NULL;
	if (rc == 0 && reads_remote)
		rc = commit_object_read(&self->remote, id, &commit, err);
	json_decref(commit);
	return rc == ERROR_NOT_FOUND || rc == -ENOENT ? -ESTALE : rc;
}

/* Makes the next checkpoint `last`, if there is one, and then sets `has_found`. */
static int look(ckpt_follower *self, bool *has_found, struct error *err)
{
	json_t *store = NULL, *remote = NULL, *stores = NULL;
	struct merged merged = { 0 };
	int rc = self->order.uses_store ? view_store(self->client, self->session->run, false,
						     deadline_in(ANSWER_PATIENCE_MS), &store, err)
					: 0;
	if (rc == 0 && self->remote.remote &&
	    (rc = session_view_remote(self->session, &self->remote, store, false, &remote, err)) <
		    0)
		goto out;
	stores = json_pack("[O?]", store);
	if (rc < 0 || (rc = merge_views(stores, remote, &merged, err)) < 0 ||
	    (rc = merged_check_owner(&merged, remote, err)) < 0)
		goto out;
	json_t *next = find_next(self, &merged);
	if (next && (rc = take(self, next, err)) == 0) {
		merged_entry_strip(next);
		json_decref(self->last);
		self->last = json_deep_copy(next);
		*has_found = true;
	}
out:
	merged_free(&merged);
	json_decref(stores);
	json_decref(store);
	json_decref(remote);
	return rc;
}

int follower_next(ckpt_follower *self, struct deadline deadline, const json_t **checkpoint,
		  struct error *err)
{
	if (self->generation != process_generation())
		return error_set(err, ERROR_INVALID,
				 "this run was followed before a fork; follow it again here");
	if (!self->waits_since_ms) {
		self->waits_since_ms = clock_monotonic_ms();
		self->list_at_ms = 0;
	}
	int rc, misses = 0;
	do {
		bool has_found = false, was_out = self->outage.code;
		rc = await_news(self, deadline, err);
		if (rc == 0 && !self->is_current && !self->outage.code) {
			rc = look(self, &has_found, err);
			self->is_current = rc == 0 && !has_found;
		}
		if (self->has_looked && self->hold && (remote_is_down(rc) || rc == ERROR_BUSY))
			self->outage = *err;
		else if (rc < 0 && rc != -ESTALE)
			return rc;
		self->has_looked = true;
		if (has_found) {
			self->waits_since_ms = 0;
			*checkpoint = self->last;
			return 0;
		}
		if (self->outage.code && !was_out)
			self->order.tell(self->client, self->session->run, &self->outage);

		/* Nothing is held while the follower only waits. */
		unpin(self);
		if (self->hold && self->is_current)
			hold_move(self->hold, 0, &(struct error){ 0 });
	} while ((rc == -ESTALE && ++misses < MISSES_MAX) || !deadline_passed(deadline));
	if (self->outage.code)
		return error_set(err, ERROR_UNREACHABLE, "%s", self->outage.message);
	*checkpoint = NULL;
	return 0;
}

static void tell_client(ckpt_client *client, const char *run, const struct error *trouble)
{
	struct mirror_session *session;
	if (session_find(client, run, &session, &(struct error){ 0 }) == 0)
		session_tell(session, trouble);
}

int ckpt_follow_open(ckpt_client *client, const char *run, ckpt_follower **follower)
{
	if (!client || !follower)
		return error_set(api_error(), ERROR_INVALID,
				 "ckpt_follow_open: `client` or `follower` is NULL");
	struct follow_order order = { run, client_mirror(client), true, tell_client };
	return follower_open(client, order, follower, api_error());
}

int ckpt_follow_next(ckpt_follower *follower, int64_t timeout_ms, const struct ckpt_info **info)
{
	struct error *err = api_error();
	if (!follower || !info)
		return error_set(err, ERROR_INVALID,
				 "ckpt_follow_next: `follower` or `info` is NULL");
	const json_t *checkpoint;
	int rc = follower_next(follower, deadline_in(timeout_ms), &checkpoint, err);
	if (rc < 0)
		return rc;
	arena_free(&follower->arena);
	if (checkpoint &&
	    (rc = info_from_json(checkpoint, &follower->arena, &follower->info, err)) < 0)
		return rc;
	*info = checkpoint ? &follower->info : NULL;
	return 0;
}
