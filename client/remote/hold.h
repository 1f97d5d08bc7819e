/* A hold keeps one checkpoint on a remote from being pruned while somebody reads it. A remote
 * cannot tell that a reader has died, so a hold is a lease: a small object that has its expiry in
 * its name, and that a thread replaces in time. */
#pragma once

#include "client/remote/objects.h"
#include "proto/name.h"

/* Long enough that the clocks of two nodes need not agree. */
#define HOLD_LEASE_S 600

struct hold;

/* Holds nothing yet. `run` must outlive the hold. */
int hold_open(const char *address, const char *run, int64_t lease_s, struct hold **hold,
	      struct error *err);

/* Lets go of the checkpoint that is held, and holds the one with that id, or with 0 none. The
 * caller then checks that it is still there. After a failure the thread goes on trying. */
int hold_move(struct hold *hold, int64_t id, struct error *err);
void hold_close(struct hold *hold);

/* {"id:ID": true} of the checkpoints that `objects`, a listing of the section of parts, holds. */
json_t *holds_find(json_t *objects);

static inline bool holds_include(const json_t *held, int64_t id)
{
	return json_object_get(held, id_name(id).text);
}

/* Deletes the holds in such a listing that have expired. */
int holds_sweep(const struct remote_run *run, json_t *objects, struct error *err);
