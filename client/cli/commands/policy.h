/* The POLICY options, for the commands that take them. */
#pragma once

#include "client/cli/command.h"

#include <jansson.h>

/* `*policy` is NULL if none of them was given. */
int policy_from_options(const struct invocation *call, json_t **policy, struct error *err);
