#include "client/inspect/outline.h"

#include "proto/key.h"
#include "proto/quantity.h"

#include <search.h>
#include <string.h>

#define SPLIT_DEPTH_MAX 64 /* dots further down stay in the name */

struct builder {
	struct catalog *catalog;
	size_t next_leaf, row_count;
	const struct document *document;
	void *levels; /* the implied rows, for tsearch */
	struct buffer name;
};

static int compare_levels(const void *left, const void *right)
{
	const struct row *a = left, *b = right;
	if (a->parent != b->parent)
		return (uintptr_t)a->parent < (uintptr_t)b->parent ? -1 : 1;
	return strcmp(a->name, b->name);
}

static struct row *add_row(struct builder *builder, struct row *parent, const char *name)
{
	struct arena *arena = &builder->catalog->arena;
	struct row *row =
		++builder->row_count > CATALOG_KEYS_MAX ? NULL : arena_array(arena, 1, sizeof *row);
	if (!row || !(row->name = arena_string(arena, name)))
		return NULL;
	row->document = builder->document;
	row->repeats = 1;
	if (!parent)
		return row;
	row->parent = parent;
	row->depth = parent->depth + 1;
	*(parent->last ? &parent->last->next : &parent->first) = row;
	parent->last = row;
	parent->child_count++;
	return row;
}

static struct row *find_level(struct builder *builder, struct row *parent, const char *name)
{
	struct row wanted = { .parent = parent, .name = name };
	struct row **found = tfind(&wanted, &builder->levels, compare_levels);
	if (found)
		return *found;
	struct row *row = add_row(builder, parent, name);
	return row && tsearch(row, &builder->levels, compare_levels) ? row : NULL;
}

static struct row *add_child(struct builder *builder, struct row *parent, const struct node *child,
			     uint32_t index)
{
	builder->name.size = 0;
	key_component(child, index, &builder->name);
	buffer_u8(&builder->name, 0);
	if (builder->name.failed)
		return NULL;
	char *name = (char *)builder->name.data;
	bool splits = child->key && child->key->kind == NODE_STRING;
	while (splits && parent && parent->depth < SPLIT_DEPTH_MAX) {
		char *dot = strchr(name, '.');
		if (!dot || dot == name || !dot[1])
			break;
		*dot = '\0';
		parent = find_level(builder, parent, name);
		name = dot + 1;
	}
	return parent ? add_row(builder, parent, name) : NULL;
}

static bool fill_row(struct builder *builder, struct row *row, const struct node *node)
{
	const struct catalog *catalog = builder->catalog;
	row->node = node;
	if (builder->next_leaf < catalog->count &&
	    catalog->leaves[builder->next_leaf].node == node) {
		row->leaf = &catalog->leaves[builder->next_leaf++];
		if (node->kind != NODE_CODE)
			return true;
	}
	uint32_t index = 0;
	node_foreach(child, node) {
		struct row *below = add_child(builder, row, child, index++);
		if (!below || !fill_row(builder, below, child))
			return false;
	}
	return true;
}

static void add_up(struct row *row)
{
	if (row->leaf && row->leaf->tensor) {
		row->tensor_count = 1;
		row->implied_bytes = bytes_add(0, tensor_bytes(row->leaf->tensor));
	}
	row_foreach(child, row) {
		add_up(child);
		row->tensor_count += child->tensor_count;
		row->implied_bytes = bytes_add(row->implied_bytes, child->implied_bytes);
	}
}

static void keep_row(void *row)
{
	(void)row;
}

int outline_build(struct catalog *catalog, struct row **root, struct error *err)
{
	struct builder builder = { .catalog = catalog };
	struct row *top = add_row(&builder, NULL, "");
	bool built = top != NULL;
	for (uint32_t i = 0; built && i < catalog->source->document_count; i++) {
		builder.document = &catalog->source->documents[i];
		struct row *tree = top;
		if (catalog->many_trees)
			tree = find_level(&builder, top,
					  catalog_tree_name(catalog, builder.document));
		built = tree && fill_row(&builder, tree, builder.document->root);
		if (built) {
			tree->is_tree = true;
			tree->document = builder.document;
		}
	}
	tdestroy(builder.levels, keep_row);
	buffer_free(&builder.name);
	if (!built)
		return builder.row_count > CATALOG_KEYS_MAX
			       ? catalog_refuse_size(catalog->source, err)
			       : error_memory(err);
	add_up(top);
	*root = top;
	return 0;
}

void row_key(const struct row *row, struct buffer *out)
{
	if (row->is_tree || !row->parent)
		return;
	row_key(row->parent, out);
	buffer_printf(out, "%s%s", row->parent->is_tree ? "" : ".", row->name);
}

const struct row *row_child(const struct row *row, const char *name)
{
	row_foreach(child, row)
		if (strcmp(child->name, name) == 0)
			return child;
	return NULL;
}
