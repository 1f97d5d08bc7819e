/* Parses JSON as Python writes it, with NaN, Infinity and integers of any size. */
#pragma once

#include "client/formats/scan.h"

#include <jansson.h>

#define JSON_VALUES_MAX (1U << 23)

/* Parses a whole storage. The caller owns the result. */
json_t *json_tree_parse(struct scan *scan, const struct storage *from);

/* For a text that no scan reads. Such numbers become strings. NULL if it is no JSON, or too large.
 */
json_t *json_load_lenient(struct buffer *text);

struct node *json_tree_build(struct scan *scan, json_t *json);

/* False unless it is an array of at most TENSOR_DIMS_MAX sizes. */
bool json_tree_shape(const json_t *json, struct shape *shape);

/* The member `key` if it is a string; else "". */
const char *json_tree_text(const json_t *object, const char *key);
