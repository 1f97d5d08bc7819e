/* What a client remembers of one run that it reads or writes with a mirror. writing.c and reading.c
 * share it. The process's lock guards every field but `run`. */
#pragma once

#include "client/lib/core/client.h"
#include "client/remote/objects.h"

struct mirror_session {
	struct mirror_session *next; /* of the same client */
	char *run;

	json_t *newest;	    /* the newest CHECKPOINT that it has heard of anywhere, or NULL */
	int64_t generation; /* the highest that it has heard of */
	int64_t stale_id;   /* the highest id of a stale checkpoint that it has seen, or 0 */
	json_t *spoilt;	    /* [UUID] of those whose bytes on the mirror have failed their check */

	bool has_floor;	     /* the store's ids have been moved above the mirror's */
	bool has_generation; /* and its generation has been chosen */
	bool holds_run;
	int64_t saved_id; /* of its last save since it resumed, or 0 */

	uint64_t changes, awaited; /* a wait has work while these differ */
	int64_t ticket;	   /* of a wait that is without a result since the last change, or 0 */
	bool has_launched; /* the run's agent */

	struct error notice;	   /* for the user, if its code is not 0 */
	struct error last_trouble; /* the agent's, which is told only once */
};

/* Makes it if need be. Fails for a bad name, and for a bad address of the client's mirror. */
int session_find(ckpt_client *client, const char *run, struct mirror_session **session,
		 struct error *err);

void session_tell(struct mirror_session *session, const struct error *notice);

/* Notes what a look at the run has found. `newest` may be NULL. */
void session_learn(struct mirror_session *session, const json_t *newest, int64_t generation);

/* The client's mirror, for one call. Close `run->remote` whatever this gives. */
int session_open_remote(ckpt_client *client, const struct mirror_session *session,
			struct deadline deadline, struct remote_run *run, struct error *err);

/* As view_remote. A folder that does not exist is how a first run begins, and also how a mistyped
 * name or a share that is not mounted looks. So it is an error wherever something tells them apart,
 * and otherwise a notice. For a trainer it is made, so that the next start finds it. */
int session_view_remote(struct mirror_session *session, const struct remote_run *run,
			const json_t *store, bool is_training, json_t **remote, struct error *err);

/* Notes a change that a wait is to cover, and sees that the run has an agent. A failure is only a
 * notice, since the change stands and the wait will try again. */
void session_touch(ckpt_client *client, struct mirror_session *session);

struct mirror_wait {
	const char *address; /* NULL: whichever the store has recorded */
	int64_t id;	     /* as in struct ckpt_mirror_options */
	bool whole, only_changes;
	struct deadline deadline;
	bool tells_overtaken; /* as a notice, if the client has saved nothing itself */
};

/* Has the run's agent bring the mirror up to date, and gives the agent's failure. */
int session_wait(ckpt_client *client, struct mirror_session *session, struct mirror_wait wait,
		 struct error *err);
