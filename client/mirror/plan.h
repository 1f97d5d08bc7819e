/* Decides the next thing to do to bring a run's mirror up to date with one store. It is a pure
 * function of their views, so there is no queue to lose, and whoever asks next finishes the work.
 */
#pragma once

#include "client/mirror/merge.h"

/* What one round of work remembers from plan to plan. */
struct round {
	json_t *tried;	    /* {KEY: true} of the actions that it has taken, well or badly */
	bool is_waited_for; /* by a client */
	bool is_urgent;	    /* somebody waits, or the writer is gone and no newer save will come */
	double now_s;

	/* These begin as zeros. */
	bool gives_way;	   /* it has just pushed the newest, so the rest has a turn */
	bool is_pruned;	   /* since it last changed the mirror */
	int64_t pushed_id; /* the highest `pushed_id` of its plans */
	bool has_looked;
	int64_t first_id, first_serial; /* the store's last save and change at its first look */
};

enum action_kind {
	ACTION_NOTHING,
	ACTION_TAKE_GENERATION, /* the one that the store has assumed; with no subject, the first */
	ACTION_PUSH_NEWEST,
	ACTION_PUSH,
	ACTION_SEND,	 /* a tag or a removal that the store has recorded */
	ACTION_DISCARD,	 /* such a change, which the mirror has no use for */
	ACTION_FORGET,	 /* in the store, a checkpoint or a tag that another node has removed */
	ACTION_ANNOTATE, /* give the store's copy and the mirror's what either has */
	ACTION_ADOPT,	 /* the mirror's policy, as the run's own in the store */
	ACTION_PRUNE,
	ACTION_UNSHARE, /* push again whole, so that the sources of its parts can be pruned */
};

struct plan {
	enum action_kind kind;
	json_t *subject; /* the checkpoint, the change or the policy; valid as long as the plan */
	const char *tag; /* to forget, or NULL for the whole checkpoint */
	char key[96];	 /* for `tried` */

	json_t *wanted;	   /* [ID] of the uncommitted checkpoints that a prune must spare */
	json_t *waived;	   /* {UUID: true} of the store's that the mirror lacks and is not to get */
	json_t *owed;	   /* the newest of those for which this store has yet to do its share */
	int64_t pushed_id; /* the highest for which it has done so */
	bool expects_others;  /* other nodes have yet to do theirs for some */
	json_t *overtaken;    /* the first of the stale checkpoints in which the store's run ends */
	json_t *awaited;      /* a complete checkpoint that waits for other nodes' parts; or NULL */
	bool is_held;	      /* other saves wait until the other nodes have caught up */
	struct merged merged; /* of the two views */
};

/* The views must outlive the plan. Call plan_free whatever this gives. */
int plan_make(const json_t *store, const json_t *remote, struct round round, struct plan *plan,
	      struct error *err);
void plan_free(struct plan *plan);

/* A trainer may go on saving while somebody waits, and the round must still end. Once the mirror
 * has a checkpoint as new as any that the wait covers, this takes the later saves and removals out
 * of the view `store`, which leaves them for the next round. Call it before each plan. */
void round_narrow(struct round *round, json_t *store);

/* Call it after each plan, whether or not its action has succeeded. */
void round_advance(struct round *round, const struct plan *plan);

static inline bool plan_pushes(const struct plan *plan)
{
	return plan->kind == ACTION_PUSH || plan->kind == ACTION_PUSH_NEWEST ||
	       plan->kind == ACTION_UNSHARE;
}

/* Whether other stores have parts of a checkpoint. */
bool plan_is_spread(const json_t *checkpoint);
