/* The filters and the order of `ckpt ls`: --where, --tag, --healthy, --sort, --reverse, --limit. */
#pragma once

#include "client/cli/command.h"

#include <jansson.h>

enum listing_kind {
	LISTING_RUNS = 1,
	LISTING_CHECKPOINTS = 2,
};

/* Replaces `*items` with those that the options select, in their order. */
int selection_apply(struct invocation *call, enum listing_kind kind, json_t **items,
		    struct error *err);
