/* A checkpoint's JSON description as the C API shows it. */
#pragma once

#include "client/lib/core/api.h"
#include "proto/arena.h"

#include <jansson.h>

/* Everything that `info` points at is in `arena`. */
int info_from_json(const json_t *json, struct arena *arena, struct ckpt_info *info,
		   struct error *err);

/* Makes the C API's list from an array of descriptions. */
int list_from_json(const json_t *items, ckpt_list **list, struct error *err);
