/* The POLICY options, for the commands that take them. */
#pragma once

#include "client/cli/command.h"

#include <jansson.h>

/* `*policy` is NULL if none of them was given. */
int policy_from_options(const struct invocation *call, json_t **policy, struct error *err);

/* ERROR_INVALID if the run's checkpoints have metrics, but not one that a keep-best rule names.
 * Without `run`, if that is so of any run. */
int policy_check_metrics(struct invocation *call, const char *run, const json_t *policy,
			 struct error *err);
