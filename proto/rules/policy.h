/* What a run keeps. A policy is a JSON object, on the wire and on disk; {} keeps everything.
 *
 *   {"keep_last": 3, "keep_every": 1000, "keep_within": SECONDS, "keep_daily": 7,
 *    "keep_best": [{"metric": "val_loss", "mode": "min", "count": 1}],
 *    "max_size": BYTES, "thin": [{"glob": "optimizer.*", "keep": 2}]} */
#pragma once

#include "proto/buffer.h"
#include "proto/error.h"

#include <jansson.h>

/* Adds one rule as a user types it: ("keep-best", "accuracy:max:3"). '_' may stand for '-' in
 * the name. keep-best and thin add up; another rule replaces its earlier value. After a failure
 * the policy may hold the bad rule, and is only to be freed. */
int policy_add(json_t *policy, const char *rule, const char *value, struct error *err);

/* For a policy that came from a socket or a file. */
int policy_check(const json_t *policy, struct error *err);

/* As the options that would set it: "--keep-last 3 --keep-best val_loss:min:1". */
void policy_format(const json_t *policy, struct buffer *out);
