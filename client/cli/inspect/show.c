/* ckpt show: the tree of a checkpoint, from its metadata and its single numbers. */
#include "client/inspect/report/show.h"
#include "client/cli/inspect/operand.h"
#include "client/cli/table.h"
#include "client/cli/text.h"
#include "client/inspect/datum.h"
#include "client/inspect/report/fold.h"
#include "proto/quantity.h"
#include "proto/spelling.h"

#include <inttypes.h>
#include <string.h>

#define VALUE_BYTES_SHOWN 48
#define SCALAR_SIBLINGS_SHOWN 16

struct listing {
	struct source *source;
	struct table table;
	struct buffer text;
	int64_t depth_max;
	bool all;
};

static const char *type_text(const struct row *row)
{
	if (row->is_tree && row->parent)
		return row->document->format;
	if (!row->node)
		return "";
	if (row->node->kind == NODE_TENSOR)
		return row->node->tensor->dtype;
	if (!row->node->type || row->node->kind == NODE_CODE)
		return datum_kind(row->node);
	const char *dot = strrchr(row->node->type, '.');
	return dot ? dot + 1 : row->node->type;
}

static bool is_folded(const struct row *row)
{
	return row && (row->repeats > 1 || is_folded(row->parent));
}

/* A step is often a tensor without dimensions. If it cannot be read, doctor says why. */
static void describe_tensor(struct source *source, const struct row *row, struct buffer *out)
{
	struct error ignored;
	const struct node *device = node_child(row->node->notes, "device");
	if (row->node->tensor->dims || is_folded(row) ||
	    view_scalar_text((struct view){ source, row->node->tensor }, out, &ignored) < 0)
		shape_spell(row->node->tensor->dims, row->node->tensor->shape, out);
	if (device && device->kind == NODE_STRING && strcmp(device->text.bytes, "cpu") != 0)
		buffer_printf(out, " on %s", device->text.bytes);
	if (row->leaf->tie)
		buffer_printf(out, " tied to %s", row->leaf->tie->key);
}

/* A folder's configuration would push its weights off the screen. */
static bool is_one_line(const struct listing *listing, const struct row *row)
{
	return !listing->all && row->is_tree && row->parent && document_is_json(row->document);
}

static void add_line(struct listing *listing, const struct row *row, int indent)
{
	struct buffer *text = &listing->text;
	if (row->repeats > 1)
		buffer_printf(text, " x%" PRIu32, row->repeats);
	table_cell(&listing->table, row->first ? STYLE_BOLD : STYLE_PLAIN, "%*s%s", 2 * indent, "",
		   buffer_text(text));
	table_cell(&listing->table, STYLE_CYAN, "%s", type_text(row));
	table_text(&listing->table, row->tensor_count ? size_text(row->implied_bytes).text : NULL);

	text->size = 0;
	if (row->leaf && row->leaf->tensor)
		describe_tensor(listing->source, row, text);
	else if (row->leaf || is_one_line(listing, row))
		datum_text(row->node, listing->all ? SIZE_MAX : VALUE_BYTES_SHOWN, text);
	if (row->varies)
		buffer_printf(text, " (varies)");
	table_text(&listing->table, buffer_text(text));
}

static void add_children(struct listing *listing, const struct row *parent, int indent);

static void add_subtree(struct listing *listing, const struct row *row, int indent)
{
	listing->text.size = 0;
	for (; !row->node && row->child_count == 1 && row->repeats == 1; row = row->first)
		buffer_printf(&listing->text, "%s.", row->name);
	buffer_printf(&listing->text, "%s", row->parent ? row->name : "(root)");
	add_line(listing, row, indent);
	if (indent + 1 < listing->depth_max && !is_one_line(listing, row))
		add_children(listing, row, indent + 1);
}

static void add_children(struct listing *listing, const struct row *parent, int indent)
{
	uint64_t scalars = 0;
	row_foreach(child, parent) {
		bool may_hide = !listing->all && indent > 0 && !child->tensor_count;
		if (child->repeats && !(may_hide && ++scalars > SCALAR_SIBLINGS_SHOWN))
			add_subtree(listing, child, indent);
	}
	if (scalars <= SCALAR_SIBLINGS_SHOWN)
		return;
	table_cell(&listing->table, STYLE_DIM, "%*s(%" PRIu64 " more: --all)", 2 * indent, "",
		   scalars - SCALAR_SIBLINGS_SHOWN);
	for (int column = 1; column < 4; column++)
		table_text(&listing->table, NULL);
}

static void print_members(const char *label, json_t *object)
{
	const char *name, *separator = label;
	json_t *value;
	json_object_foreach(object, name, value) {
		print(STYLE_PLAIN, "%s%s %s", separator, name,
		      json_is_string(value) ? json_string_value(value)
					    : number_text(json_number_value(value)).text);
		separator = ", ";
	}
	if (json_object_size(object))
		print_newline();
}

static void print_heading(const struct catalog *catalog, const struct row *root)
{
	const struct source *source = catalog->source;
	uint64_t elements = 0;
	catalog_foreach(leaf, catalog)
		if (leaf->tensor && !leaf->tie)
			elements = bytes_add(elements, tensor_elements(leaf->tensor));
	print(STYLE_BOLD, "%s", source->name);
	print_line(": %s, %" PRIu64 " tensor%s, %" PRIu64 " element%s, %s",
		   catalog->many_trees ? "folder" : source->documents[0].format, root->tensor_count,
		   plural(root->tensor_count), elements, plural(elements),
		   size_text(root->implied_bytes).text);

	json_t *versions = catalog_versions(catalog);
	print_members("versions: ", versions);
	print_members("metrics: ", json_object_get(source->info, "metrics"));
	print_members("meta: ", json_object_get(source->info, "meta"));
	json_decref(versions);
	print_newline();
}

static int show_text(struct invocation *call, struct catalog *catalog, struct error *err)
{
	struct listing listing = { .source = catalog->source,
				   .depth_max = INT64_MAX,
				   .all = option_given(call, "all") };
	struct row *root = NULL;
	int rc = option_count(call, "depth", &listing.depth_max, err);
	if (rc == 0)
		rc = outline_build(catalog, &root, err);
	if (rc == 0 && !listing.all)
		rc = fold_outline(root, &catalog->arena, err);
	if (rc != 0)
		return rc;

	print_heading(catalog, root);
	table_columns(&listing.table, "KEY TYPE >SIZE");
	table_column(&listing.table, "SHAPE OR VALUE", ALIGN_LEFT);
	if (root->first)
		add_children(&listing, root, 0);
	else
		add_subtree(&listing, root, 0);
	buffer_free(&listing.text);
	return table_print(&listing.table, err);
}

/* What can be read of a folder is shown before the failure of the rest. */
static int show_run(struct invocation *call, struct error *err)
{
	struct catalog catalog = { 0 };
	int rc = operand_open(call, call->operands[0], false, &catalog, err);
	if (rc == 0 && catalog.source->document_count)
		rc = call->json ? print_json(show_report(&catalog), err)
				: show_text(call, &catalog, err);
	if (rc == 0)
		rc = operand_check(catalog.source, NULL, err);
	catalog_close(&catalog);
	return rc;
}

const struct command show_command = {
	.name = "show",
	.operands = "SRC",
	.operands_min = 1,
	.operands_max = 1,
	.summary = "show a checkpoint's tree: keys, dtypes, shapes, scalars and versions",
	.description = "Layers that repeat are folded into one, and the sizes and values below a\n"
		       "folded line are those of the first.",
	.examples = "ckpt show gpt@best\n"
		    "ckpt show ./checkpoint-500 --depth 2",
	.options =
		(const struct option_spec[]){
			{ "all", NULL, "fold and shorten nothing", false },
			{ "depth", "N", "show only N levels", false },
			{ 0 },
		},
	.run = show_run,
};
