/* The policy engine: which checkpoints of one run stay, and why. It does no I/O, so the daemon
 * applies it to a store and the client to a remote.
 *
 * Whatever the policy, it never drops or thins the newest complete checkpoint, the newest healthy
 * one, the furthest step, the best, a tagged one, or one that is in use. */
#pragma once

#include "proto/rules/lineage.h"

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Why a checkpoint stays. With none of these it goes. */
enum keep_reason {
	KEEP_NEWEST = 1 << 0,
	KEEP_HEALTHY = 1 << 1,
	KEEP_BEST = 1 << 2,
	KEEP_TAGGED = 1 << 3,
	KEEP_IN_USE = 1 << 4,
	KEEP_UNFINISHED = 1 << 5, /* incomplete, and it may yet be the newest or a best */
	KEEP_LAST = 1 << 6,
	KEEP_EVERY = 1 << 7,
	KEEP_WITHIN = 1 << 8,
	KEEP_DAILY = 1 << 9,
	KEEP_ALL = 1 << 10,	 /* the policy has no keep rule */
	KEEP_FURTHEST = 1 << 11, /* the line has yet to reach its step again */
	KEEP_UNRANKED = 1 << 12, /* it may be the best, by a metric that the run does not have */
};

#define KEEP_PROTECTED                                                                             \
	(KEEP_NEWEST | KEEP_HEALTHY | KEEP_BEST | KEEP_TAGGED | KEEP_IN_USE | KEEP_UNFINISHED |    \
	 KEEP_FURTHEST | KEEP_UNRANKED)

struct retention_item {
	int64_t id;
	int64_t step;
	double time_s;
	bool complete, healthy, tagged, in_use;
	const json_t *metrics;
	int64_t position;
	enum standing standing;
	bool names_best; /* its framework has said which step is the best so far */
	int64_t best_step;

	/* An earlier job left it unmirrored, and it may be of no use: the rest of its parts may be
	 * lost. It is kept as a best, but displaces no other, and is never chosen as the best. */
	bool doubtful;

	/* Set by retention_decide. */
	bool superseded;     /* a newer complete checkpoint has its step */
	unsigned keep;	     /* enum keep_reason */
	uint32_t thin_rules; /* bit i: the policy's thin[i] applies */
};

static inline struct place retention_place(const struct retention_item *item)
{
	return (struct place){ item->position, item->step, item->id };
}

/* The item for a CHECKPOINT of a run whose newest complete one is `newest`, which may be NULL. It
 * points into `checkpoint`. */
struct retention_item retention_item_of(const json_t *checkpoint, const json_t *newest);

/* The step that a checkpoint's metadata names as the best so far, or -1. */
int64_t retention_best_step(const json_t *meta);

/* `items` are in the run's order. max_size is left to the caller, who knows the sizes: while the
 * run is too large, drop the oldest item that has no KEEP_PROTECTED reason. */
int retention_decide(const json_t *policy, double now_s, struct retention_item *items, size_t count,
		     struct error *err);

/* ERROR_INVALID if a keep_best rule names a metric that none of the items has. retention_decide
 * then keeps them all. */
int retention_check(const json_t *policy, const struct retention_item *items, size_t count,
		    struct error *err);

/* After retention_decide: whether such a rule is all that keeps some item. */
bool retention_is_held_up(const struct retention_item *items, size_t count);

/* The item that RUN@best names, or -1: the one that the framework calls the best, or else by the
 * policy's first keep_best rule, or else by the lowest value of retention_metric, if that is a
 * loss. Only a healthy item can be best, the newer of two equals is, and one from before a restart
 * is only if none since can be. */
ptrdiff_t retention_best(const json_t *policy, const struct retention_item *items, size_t count);

/* The metric that says how a run is doing: that of the first keep_best rule, else a validation
 * loss, else any loss, else the first in `metrics`. NULL if there is none. */
const char *retention_metric(const json_t *policy, const json_t *metrics);

/* ["newest", "keep-last"] for one that stays; for one that goes, a single reason such as
 * "superseded". */
json_t *retention_reasons(const struct retention_item *item);
