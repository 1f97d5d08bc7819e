/* Stores a changed copy of a checkpoint, and never changes the original. Call edit_begin on a
 * zeroed edit, then the functions of rewrite.h on its `rewrite`, then edit_save, and always
 * edit_free. Blobs are sent whole, so the copy shares their chunks with whatever the store already
 * holds. */
#pragma once

#include "client/inspect/catalog.h"
#include "client/inspect/edit/rewrite.h"
#include "client/lib/core/api.h"

struct edit {
	struct rewrite rewrite;
	int64_t step; /* of the copy: the source's, unless the caller changes it */

	/* The rest is private. */
	const struct catalog *catalog;
	struct layout layout;
	uint32_t *origins; /* each blob's number in the source or the rewrite */
	struct error *err;
};

/* Refuses a damaged source. The edit changes the catalog's trees in memory, so close it after. */
int edit_begin(struct edit *edit, const struct catalog *catalog, struct error *err);

/* Returns once the copy is durable in `run`, with the source's metrics and metadata and the tags of
 * `options`. Gives {checkpoint, new_bytes, renamed, dropped, set}. */
int edit_save(struct edit *edit, ckpt_client *client, const char *run,
	      const struct ckpt_save_options *options, struct progress progress, json_t **report,
	      struct error *err);
void edit_free(struct edit *edit);
