/* Saves a round trip for each small tensor or file of a stored checkpoint. Parsers and comparisons
 * ask for one blob at a time, and each request would otherwise wait for the daemon or a remote. */
#pragma once

#include "client/lib/read/source_stored.h"

/* From now on, once many small reads have been made, one of them also fetches the like from the
 * blobs that follow. The source keeps up to about 16 MiB for that, until it is closed. */
int read_ahead_start(struct stored *stored, struct error *err);
