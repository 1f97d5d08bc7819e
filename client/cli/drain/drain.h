/* `push --all` and `pull --all`. The caller's own runs lie in REMOTE as a plain push leaves them,
 * and each other user's in REMOTE/~USER, which is a remote of its own. Beside each run's commits is
 * a *listing* of what the store held, so that a restore does not bring back what was deleted
 * between two backups. Neither command keeps any state: each looks at what is still missing. */
#pragma once

#include "client/cli/command.h"
#include "client/remote/objects.h"
#include "client/remote/transfer/transfer.h"

int drain_push(struct invocation *call, struct error *err);
int drain_pull(struct invocation *call, struct error *err);

/* ---- Between the three files ---- */

struct drain {
	struct invocation *call;
	const char *address;
	json_t *status; /* the daemon's, with `user`, `is_operator` and `owner` */

	json_t *runs;	  /* {run, owner, checkpoints} of each that was reached */
	json_t *failures; /* messages */
	long long transferred_bytes;
};

/* Call drain_end whatever this gives. */
int drain_begin(struct drain *drain, struct invocation *call, struct error *err);

/* Prints the summary, and gives the command's result. */
int drain_end(struct drain *drain, int rc, struct error *err);

/* Reports a failure and gives 0, so that the rest goes on; or gives it back if nothing else could
 * succeed either. `run` may be NULL. */
int drain_go_on(struct drain *drain, const char *owner, const char *run, int rc, struct error *err);

void drain_count_run(struct drain *drain, const char *owner, const char *run, size_t checkpoints);

/* A push or a pull, with a progress bar. `result` may be NULL. */
int drain_transfer(struct drain *drain, ckpt_client *client, struct transfer_order *order,
		   json_t **result, struct error *err);

/* The address of that user's folder. It lasts as long as the command; NULL if memory runs out. */
const char *drain_owner_address(struct drain *drain, const char *owner);

/* The reverse, for the name of a folder that starts with '~'. */
const char *drain_folder_owner(struct drain *drain, const char *folder);

/* A listing is {policy, checkpoints: {UUID: [TAG]}, tagged: {TAG: ID}, deleted: {UUID: true}}.
 * `tagged` has what a tag names if several checkpoints have it. Reading gives NULL if there is
 * none. */
int listing_write(const struct remote_run *run, const json_t *listing, struct error *err);
int listing_read(const struct remote_run *run, json_t **listing, struct error *err);

/* ERROR_CONFLICT if the store and the remote both have CHECKPOINTs of a run, and share none. Either
 * list may be NULL. */
int drain_check_same_run(const json_t *stored, const json_t *copies, struct error *err);

/* Gives {UUID: CHECKPOINT} for an array of them. */
json_t *checkpoints_by_uuid(const json_t *checkpoints);
