/* A tree as JSON that loses nothing, as docs/files.md describes it. */
#pragma once

#include "client/files/export.h"

/* The two files that stand for a tree. */
#define TREE_JSON_NAME "tree.json"
#define TREE_TENSORS_NAME "tensors.safetensors"

/* Appends the source's description and its one tree. Tensors are named as in `plan`. */
int tree_json_write(const struct source *source, const struct export_plan *plan, struct buffer *out,
		    struct error *err);

/* Appends a JSON string. What is not UTF-8 becomes U+FFFD. */
void json_quote(struct buffer *out, const char *text);
