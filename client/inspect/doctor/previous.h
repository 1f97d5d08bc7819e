/* Finds the checkpoint that came before a source. */
#pragma once

#include "client/lib/read/source.h"

/* In a store, the run's newest complete checkpoint that is older and of another step. On disk, the
 * one sibling that is named alike but for its numbers and has the nearest lower step; or the file
 * of the same name in such a sibling of its folder. `previous` is NULL if there is none. */
int previous_open(ckpt_client *client, const struct source *source, struct source **previous,
		  struct error *err);
