/* Changes that a user asks for by hand. Each is durable on return. */
#pragma once

#include "daemon/core/service.h"

struct reference {
	uid_t uid;
	const char *run;
	const char *which; /* NULL: latest */
	bool is_local;	   /* a tag or a removal is not to reach the run's mirror */
	int64_t above_id;  /* a checkpoint with this id or a lower one is not found */
};

/* Each gives the checkpoint's description. */
int amend_tag(struct service *service, struct reference reference, const char *tag, bool delete,
	      json_t **description, struct error *err);

/* `given` has `metrics` and `meta`. If it has `annotated` too, it comes from another copy of the
 * checkpoint, and only what is later there is taken. */
int amend_annotate(struct service *service, struct reference reference, const json_t *given,
		   json_t **description, struct error *err);
int amend_remove(struct service *service, struct reference reference, bool force,
		 json_t **description, struct error *err);

/* Notes that every rank's part is durable, on whichever node. */
int amend_complete(struct service *service, struct reference reference, const char *uuid, bool nan,
		   json_t **description, struct error *err);

int amend_remove_run(struct service *service, struct reference reference, bool force,
		     int64_t *removed, struct error *err);

/* Makes the run if need be. NULL unsets. */
int amend_policy(struct service *service, struct reference reference, json_t *policy,
		 struct error *err);
