/* What an import of old checkpoints has to know of each, before it is put. */
#pragma once

#include "client/tensor/source.h"

/* Reads what a file or a folder says of itself. `step` is that of its name, or else that of its
 * contents, or else -1. `metrics` gets {NAME: number}. Contents that cannot be parsed say nothing.
 */
int import_describe(const char *path, int64_t *step, json_t **metrics, struct error *err);

/* Whether a stored checkpoint has the very bytes of the files at `path`, apart from those that were
 * thinned away. */
int import_compare(struct source *stored, const char *path, bool *is_same, struct error *err);
