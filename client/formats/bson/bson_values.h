/* Parses BSON into the values of value.h. Binary data stays in the file. */
#pragma once

#include "client/formats/value.h"

/* BSON.jl's own nesting is up to this many times that of the tree it stands for. */
#define BSON_NESTING_MAX (4 * NESTING_MAX)

bool bson_type_is_known(uint8_t type);

/* Reads the BSON document at the start of the pool's span as a dict, and gives its size. */
struct value *bson_values_read(struct value_pool *pool, uint64_t *size);
