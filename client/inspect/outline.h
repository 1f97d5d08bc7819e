/* An outline is a source as a tree of rows, as people think of it: dotted names are split into
 * levels, so that a flat state_dict nests, and the shards of a set are one tree. */
#pragma once

#include "client/inspect/catalog.h"

struct row {
	const char *name;
	const struct node *node; /* NULL for a level that only a dotted name implies */
	const struct leaf *leaf; /* or NULL */
	const struct document *document;
	bool is_tree; /* a document's root, where keys begin */
	struct row *parent, *first, *last, *next;
	uint32_t child_count;
	uint32_t depth;

	/* Totals of the row and everything beneath it. */
	uint64_t tensor_count;
	uint64_t implied_bytes;
	uint64_t disk_bytes; /* set by usage.c */

	/* Set by fold_outline. */
	uint64_t signature;
	uint32_t repeats; /* how many siblings the row stands for; 0 if another stands for it */
	bool varies;	  /* its value or tie is not the same in all that it stands for */
};

#define row_foreach(child, parent)                                                                 \
	for (struct row *child = (parent)->first; (child); (child) = (child)->next)

/* Builds the rows in the catalog's arena. The root is the only tree, or has a child for each
 * tree. */
int outline_build(struct catalog *catalog, struct row **root, struct error *err);

void row_key(const struct row *row, struct buffer *out);
const struct row *row_child(const struct row *row, const char *name);
