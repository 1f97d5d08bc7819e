/* Copies checkpoints between the store and a remote. */
#pragma once

#include "client/lib/read/source.h"

struct transfer_order {
	struct source_ref ref; /* with its `remote` */
	struct ckpt_remote_options options;
	struct progress progress; /* called from any thread, one at a time */

	/* For a push. */
	bool parts, commit;
	bool force;    /* upload also the parts that the remote has, and share nothing */
	bool unshares; /* likewise, but only the parts that have sources there */

	/* The mirror's agent pushes. It works in small steps, so that the daemon can pause it for a
	 * trainer, and it does not take back the mark of a removal. */
	bool is_mirroring;

	/* For a pull: beside those that the checkpoint has. */
	const char *const *tags;
	size_t tag_count;

	/* For a pull of many: the commit that `ref` names, which spares a survey. One that the
	 * run's policy deletes as it arrives is then -ECANCELED. */
	json_t *restores;
};

/* `result` is the checkpoint's description, with the "transferred_bytes" that crossed the wire. A
 * push adds whether it "made_folder". A pull of "healthy" adds "passed_over", the messages about
 * newer ones whose bytes failed their check. */
int push_checkpoint(ckpt_client *client, const struct transfer_order *order, json_t **result,
		    struct error *err);
int pull_checkpoint(ckpt_client *client, const struct transfer_order *order, json_t **result,
		    struct error *err);

/* Reads back the checkpoint that `ref` names, or all of a run, or with no run all of the remote.
 * `result` is as the daemon's reply to "verify". */
struct remote;
int verify_remote(ckpt_client *client, struct remote *remote, const struct source_ref *ref,
		  json_t **result, struct error *err);

/* ---- Between the two ---- */

/* Holds a checkpoint against the order's UUID and rank. */
int transfer_check(const struct transfer_order *order, const json_t *checkpoint, struct error *err);

static inline bool transfer_wants(const struct transfer_order *order, uint32_t rank)
{
	return !order->options.one_rank || order->options.rank == rank;
}

int transfer_result(json_t *checkpoint, uint64_t transferred_bytes, json_t **result,
		    struct error *err);
