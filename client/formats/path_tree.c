/* Every container grows as a dict, since a sequence's items may come in any order. A search tree
 * finds children, of which one dict may have 100,000. */
#include "client/formats/path_tree.h"

#include <search.h>
#include <string.h>

struct branch {
	const struct node *parent;
	struct path_step step;
	struct node *node;
	bool is_leaf;
};

static int compare_branches(const void *left, const void *right)
{
	const struct branch *a = left, *b = right;

	if (a->parent != b->parent)
		return (uintptr_t)a->parent < (uintptr_t)b->parent ? -1 : 1;
	if (a->step.name && b->step.name)
		return strcmp(a->step.name, b->step.name);
	if (a->step.name || b->step.name)
		return a->step.name ? 1 : -1;
	return (a->step.index > b->step.index) - (a->step.index < b->step.index);
}

static void leave_to_arena(void *branch)
{
	(void)branch;
}

void path_tree_free(struct path_tree *tree)
{
	tdestroy(tree->branches, leave_to_arena);
	arena_free(&tree->arena);
	buffer_free(&tree->sequences);
}

static struct node *new_container(struct path_tree *tree, struct path_step first_step)
{
	struct node *node = scan_node(tree->scan, NODE_DICT, NULL);

	if (node && !first_step.name)
		buffer_put(&tree->sequences, (void *)&node, sizeof(void *));
	return tree->sequences.failed ? scan_check_memory(tree->scan, NULL) : node;
}

static int attach(struct path_tree *tree, struct node *parent, const struct branch *branch)
{
	struct scan *scan = tree->scan;
	struct branch *kept = arena_array(&tree->arena, 1, sizeof(*kept));

	if (!branch->node)
		return scan_failure(scan);
	if (!kept)
		return error_memory(scan->err);
	*kept = *branch;
	if (!tsearch(kept, &tree->branches, compare_branches))
		return error_memory(scan->err);
	if (kept->step.name)
		return scan_put(scan, parent, kept->step.name, kept->node);
	return scan_append(scan, parent, scan_integer(scan, NODE_INT, (int64_t)kept->step.index),
			   kept->node);
}

int path_tree_add(struct path_tree *tree, const struct path_step *path, size_t length,
		  struct node *leaf)
{
	if (!leaf)
		return scan_failure(tree->scan);
	if (!tree->root)
		tree->root = new_container(tree, path[0]);

	struct node *parent = tree->root;
	for (size_t i = 0; parent && i < length; i++) {
		struct branch branch = { parent, path[i], .is_leaf = i + 1 == length };
		struct branch **found = tfind(&branch, &tree->branches, compare_branches);

		if (found && (branch.is_leaf || (*found)->is_leaf))
			return scan_fail(tree->scan, FAULT_DAMAGED, "two values have one path");
		if (found) {
			parent = (*found)->node;
			continue;
		}
		branch.node = branch.is_leaf ? leaf : new_container(tree, path[i + 1]);

		int rc = attach(tree, parent, &branch);
		if (rc < 0)
			return rc;
		parent = branch.node;
	}
	return parent ? 0 : scan_failure(tree->scan);
}

/* The keys are distinct, so if all are below the count they are a permutation. */
static int make_list(struct path_tree *tree, struct node *dict)
{
	uint32_t count = dict->child_count;
	struct node **items = arena_array(&tree->arena, count, sizeof(void *));

	if (!items)
		return error_memory(tree->scan->err);
	node_foreach(child, dict) {
		if (child->key->kind != NODE_INT || (uint64_t)child->key->integer >= count)
			return 0;
		items[child->key->integer] = child;
	}
	*dict = (struct node){ .kind = NODE_LIST, .key = dict->key, .next = dict->next };
	for (uint32_t i = 0; i < count; i++)
		node_append(dict, NULL, items[i]);
	return 0;
}

struct node *path_tree_finish(struct path_tree *tree)
{
	for (size_t i = 0; i < BUFFER_COUNT(&tree->sequences, void *); i++)
		if (make_list(tree, BUFFER_ITEMS(&tree->sequences, struct node *)[i]) < 0)
			return NULL;
	return tree->root ? tree->root : scan_node(tree->scan, NODE_DICT, NULL);
}
