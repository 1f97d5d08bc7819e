/* What a writer knows of its place in a run: what it has restored and saved. The daemon decides
 * from that what each save continues. A client keeps a lineage for each run that it uses, and a
 * binding may keep its own. Any thread may call. */
#pragma once

#include "client/lib/core/client.h"

/* The client's own lineage of `run`, which lives as long as the client. NULL if memory runs out. */
ckpt_lineage *client_lineage(ckpt_client *client, const char *run);

/* Frees those of a client, from the first on. */
void lineages_free(ckpt_lineage *first);

/* As ckpt_lineage_note. `checkpoint` may be NULL, and so may `lineage`. */
void lineage_note(ckpt_lineage *lineage, enum ckpt_event event, const json_t *checkpoint);

/* For a reader that has found no checkpoint in `run`, and whose program may now start at step 0. */
void lineage_note_absence(ckpt_client *client, const char *run);

/* Adds the origin and `continues` to the description of a save. Fails as ckpt_lineage_check does if
 * the writer has taken the run for new. */
int lineage_describe(ckpt_client *client, ckpt_lineage *lineage,
		     const struct ckpt_save_options *options, json_t *description,
		     struct error *err);

/* Follows each lineage_describe that succeeds. `save` has been staged, or is NULL if that failed.
 */
void lineage_note_save(ckpt_lineage *lineage, const ckpt_save *save);

/* Keeps a lineage, which may be NULL, beyond its owner's ckpt_lineage_free, until one more. */
ckpt_lineage *lineage_hold(ckpt_lineage *lineage);
