/* Grows a tree from the paths of its leaves, as DCP and Orbax list them, in any order. */
#pragma once

#include "client/formats/scan.h"

/* A dict's key or, if `name` is NULL, a sequence's index. */
struct path_step {
	const char *name;
	uint64_t index;
};

struct path_tree {
	struct scan *scan;
	struct node *root;
	void *branches; /* for tsearch: every node but the root, by parent and step */
	struct arena arena;
	struct buffer sequences; /* of struct node *: dicts that may turn out to be lists */
};

void path_tree_free(struct path_tree *tree);

/* `leaf` may be the NULL of a failure. The names must last as long as `tree`. */
int path_tree_add(struct path_tree *tree, const struct path_step *path, size_t length,
		  struct node *leaf);

/* Returns the root. A sequence becomes a list, unless it has gaps: then it stays a dict by
 * index. */
struct node *path_tree_finish(struct path_tree *tree);
