/* Tags and removes one checkpoint of a remote. Either may run beside pushes and prunes. A removal
 * that is killed leaves parts without a commit, which a prune sweeps once a newer one is complete.
 */
#pragma once

#include "client/remote/objects.h"

struct revision {
	const char *run;
	const char *which; /* NULL: latest */
	const char *uuid;  /* ERROR_CONFLICT if `which` names another; may be NULL */

	/* Otherwise a removal from a mirrored run marks the checkpoint as one not to be copied
	 * again. */
	bool leaves_no_mark;
};

/* Each gives the checkpoint's description. */
int revise_tag(struct remote *remote, struct revision revision, const char *tag, bool deleting,
	       json_t **checkpoint, struct error *err);

/* Takes over the annotations of `other`, another description of it, where they are later. */
int revise_annotate(struct remote *remote, struct revision revision, const json_t *other,
		    json_t **checkpoint, struct error *err);

/* One that is tagged needs `force`. */
int revise_remove(struct remote *remote, struct revision revision, bool force, json_t **checkpoint,
		  struct error *err);
