/* What the names REF and SRC of docs/cli.md stand for. */
#pragma once

#include "client/lib/read/source.h"

/* Whether it starts with "/", "./" or "../", and so can only be a path. */
bool src_is_path(const char *text);

/* Sets the run and the checkpoint of RUN[@WHICH]; `which` is NULL if there is no '@'. */
int src_parse_ref(const char *text, struct arena *arena, struct source_ref *ref, struct error *err);

/* Opens whichever of a path and a REF exists, and fails if both do. `place` has the owner and the
 * remote. The caller runs source_parse if it needs the trees, and source_close. */
int src_resolve(ckpt_client *client, const char *text, struct source_ref place,
		struct source **source, struct error *err);
