/* Keys: the path through a tree, joined with dots ("optimizer.state.0.exp_avg"). */
#pragma once

#include "proto/tree.h"

struct key_visit {
	struct node *node;
	const struct key_visit *parent; /* NULL at the root */
	uint32_t index;			/* among its siblings */
	uint32_t depth;
	const char *key; /* dotted; "" at the root. Valid until the visitor returns. */
};

#define KEY_SKIP 1 /* from a visitor: do not go below this node */

/* Visits every node, parents first. Stops at a negative return and gives it back; may give
 * -ENOMEM itself. A visitor may change the children of the node it is given. */
int key_walk(struct node *root, int (*visitor)(const struct key_visit *visit, void *context),
	     void *context);

/* Appends one component: a string as it is, an integer in decimal, a child without a key as its
 * index, and other keys as Python spells them. */
void key_component(const struct node *child, uint32_t index, struct buffer *out);

/* Finds a dotted key, or one given as a JSON array of components. ERROR_NOT_FOUND if there is
 * none; ERROR_INVALID, naming the arrays to choose from, if there are several. */
int key_find(struct node *root, const char *key, struct node **found, struct error *err);
