/* Has a query answered in a process of its own, which ends at the limit of time or when no one
 * waits for it any more. */
#pragma once

#include "daemon/core/caller.h"
#include "daemon/index/snapshot.h"

/* Gives {columns, rows}. */
int sql_answer(struct snapshot *snapshot, const struct caller *caller, const char *sql,
	       json_t **result, struct error *err);
