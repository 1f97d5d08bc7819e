/* The tables of `ckpt ls`, from the RUN and CHECKPOINT objects of docs/protocol.md. */
#pragma once

#include "client/cli/command.h"
#include "client/cli/table.h"

#include <jansson.h>

void listing_trouble_cell(struct table *table, const json_t *run);

int listing_print_runs(const json_t *runs, struct error *err);

/* With the metrics that --metric names, or else the first few. */
int listing_print_checkpoints(const struct invocation *call, const json_t *checkpoints,
			      struct error *err);
