/* Carries out one action of a plan, on the store or on the mirror. Each action may be repeated, and
 * may be cut short at any point. */
#pragma once

#include "client/lib/core/client.h"
#include "client/mirror/plan.h"
#include "client/remote/objects.h"

struct actor {
	ckpt_client *client;
	const char *name;      /* of the run */
	struct remote_run run; /* its remote is opened by actor_look, and closed by the owner */
};

/* Gives the view of the mirror that the view `store` names, and notes in the store what it has. */
int actor_look(struct actor *actor, const json_t *store, json_t **remote, struct error *err);

/* Tells the store which of its checkpoints the mirror is not meant to have. */
int actor_note_waived(const struct actor *actor, const json_t *store, const struct plan *plan,
		      struct error *err);

int actor_act(const struct actor *actor, const struct plan *plan, const json_t *remote,
	      struct error *err);
