/* The differences between two sources, as the JSON that `ckpt diff` gives. */
#pragma once

#include "client/inspect/catalog.h"

/* Gives {added, removed, renamed, changed, same, versions, files, bytes_read}. Reads only the
 * tensors whose digests do not prove them equal. Fails if either source has lost data. */
int comparison_make(struct catalog *before, struct catalog *after, json_t **report,
		    struct error *err);
