/* What the patterns of `only` select. Each must match something, so a misspelt one is no silent
 * omission. */
#pragma once

#include "client/lib/core/api.h"

struct selection {
	const char *const *globs; /* with none, everything is selected */
	size_t count;
	unsigned *seen; /* for each pattern, the union of its matches */
};

int selection_open(struct selection *selection, const struct ckpt_get_options *options,
		   struct error *err);
void selection_close(struct selection *selection);
bool selection_has(struct selection *selection, const char *name, char separator);

/* ERROR_NOT_FOUND if a pattern has matched nothing, and ERROR_INVALID if it has proved ambiguous.
 * `what` is "file" or "key". */
int selection_check(const struct selection *selection, const char *what, const char *source_name,
		    struct error *err);
