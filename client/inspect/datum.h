/* Turns the nodes of a tree into text and JSON, and compares scalars. Reads no tensor. */
#pragma once

#include "proto/frame.h"
#include "proto/tree.h"

/* "dict", "int", "tensor", ... */
const char *datum_kind(const struct node *node);

/* Appends a node as Python spells it, and a tensor as "float32 [33, 16]". Cuts it off with "..."
 * after about `limit` bytes. */
void datum_text(const struct node *node, size_t limit, struct buffer *out);

/* Whether a node is reported as one thing: a tensor, a scalar, something empty, or a sequence of
 * scalars alone. */
bool datum_is_leaf(const struct node *node);

/* Compares two leaves that are not tensors. A list equals a tuple of the same items. */
bool datum_equal(const struct node *a, const struct node *b);

/* Each gives NULL when memory runs out. */
json_t *datum_json(const struct node *node);
json_t *datum_json_shape(const struct tensor *tensor);
json_t *datum_json_text(const char *text); /* null for NULL */

/* Appends an item, which it takes. If either is NULL or memory runs out, `*array` ends as NULL,
 * so that whoever builds a document checks once. */
void datum_json_append(json_t **array, json_t *item);

/* Likewise for the members of an object. */
void datum_json_set(json_t **object, const char *name, json_t *item);

/* Ends such a build. Moves `json` to `out`, unless `rc` is a failure or `json` is NULL, in which
 * case it frees `json` and returns the failure. */
int datum_json_finish(int rc, json_t *json, json_t **out, struct error *err);

/* NULL when memory runs out. */
struct node *datum_from_json(struct arena *arena, json_t *json);
