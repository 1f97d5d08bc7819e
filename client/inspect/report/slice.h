/* Slices as Python writes them: "0:2,0:4", "-1", "::2", "3,...,::-1". */
#pragma once

#include "proto/tree.h"

/* Gives a view of the same blobs, made in `arena`. Reads nothing. */
int slice_apply(const struct tensor *tensor, const char *text, struct arena *arena,
		const struct tensor **sliced, struct error *err);
