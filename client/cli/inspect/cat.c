/* ckpt cat: one value, a slice of a tensor, or its statistics. */
#include "client/cli/inspect/array.h"
#include "client/cli/inspect/operand.h"
#include "client/cli/table.h"
#include "client/inspect/datum.h"
#include "client/inspect/report/lookup.h"
#include "client/inspect/report/slice.h"
#include "client/inspect/report/stats.h"
#include "proto/field.h"
#include "proto/key.h"
#include "proto/spelling.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define BAR_COLUMNS 30

static json_t *about_json(const struct lookup *lookup, const struct tensor *tensor)
{
	json_t *json = json_pack("{so so ss}", "key", datum_json_text(lookup->key), "file",
				 datum_json_text(lookup->file), "kind", datum_kind(lookup->node));
	if (tensor) {
		datum_json_set(&json, "dtype", datum_json_text(tensor->dtype));
		datum_json_set(&json, "shape", datum_json_shape(tensor));
	}
	return json;
}

/* The elements are streamed, so the object around them is opened and closed by hand. */
static int print_tensor_json(struct view view, json_t *about, struct error *err)
{
	char *head = json_dumps(about, JSON_ENSURE_ASCII);
	json_decref(about);
	if (!head)
		return error_memory(err);
	head[strlen(head) - 1] = '\0';
	print(STYLE_PLAIN, "%s, \"value\": ", head);
	free(head);
	int rc = array_print_json(view, err);
	if (rc == 0)
		print_line(", \"bytes_read\": %llu}",
			   (unsigned long long)source_bytes_read(view.source));
	return rc;
}

static double metric(const json_t *object, const char *name)
{
	return json_metric_value(json_object_get(object, name));
}

static int print_stats(const json_t *stats, struct error *err)
{
	print_line("count %lld  nan %lld  inf %lld  zeros %lld", field_integer(stats, "count"),
		   field_integer(stats, "nan"), field_integer(stats, "inf"),
		   field_integer(stats, "zeros"));
	if (!field_present(stats, "min"))
		return 0;
	print_line("min %.6g  max %.6g  mean %.6g  std %.6g", metric(stats, "min"),
		   metric(stats, "max"), metric(stats, "mean"), metric(stats, "std"));
	print_newline();

	json_t *bins = json_object_get(stats, "histogram"), *bin;
	double fullest = 1;
	size_t index;
	json_array_foreach(bins, index, bin)
		fullest = fmax(fullest, field_number(bin, "count"));
	struct table table = { 0 };
	struct buffer bar = { 0 };
	table_columns(&table, ">FROM >TO >COUNT");
	table_column(&table, "", ALIGN_LEFT);
	json_array_foreach(bins, index, bin) {
		bar.size = 0;
		bar_draw(&bar, field_number(bin, "count") / fullest, BAR_COLUMNS);
		table_cell(&table, STYLE_PLAIN, "%.4g", metric(bin, "from"));
		table_cell(&table, STYLE_PLAIN, "%.4g", metric(bin, "to"));
		table_integer(&table, json_object_get(bin, "count"));
		table_cell(&table, STYLE_CYAN, "%s", buffer_text(&bar));
	}
	buffer_free(&bar);
	return table_print(&table, err);
}

static int cat_stats(struct invocation *call, const struct lookup *lookup, struct view view,
		     struct error *err)
{
	if (view_check_size(view.tensor, err) < 0)
		return error_code(err);
	if (!call->json) {
		struct buffer shape = { 0 };
		shape_spell(view.tensor->dims, view.tensor->shape, &shape);
		print_line("%s %s", view.tensor->dtype, buffer_text(&shape));
		buffer_free(&shape);
	}
	json_t *stats = NULL, *about = about_json(lookup, view.tensor);
	int rc = stats_report(view, &stats, err);
	if (rc == 0 && json_object_update(about, stats) < 0)
		rc = error_memory(err);
	if (rc == 0)
		rc = call->json ? print_json(json_incref(about), err) : print_stats(stats, err);
	json_decref(about);
	json_decref(stats);
	return rc;
}

static int cat_tensor(struct invocation *call, const struct lookup *lookup, struct error *err)
{
	struct view view = { lookup->source, lookup->node->tensor };
	const char *slice = option_value(call, "slice");
	if (slice && slice_apply(view.tensor, slice, &call->arena, &view.tensor, err) < 0)
		return error_prefix(err, "%s", lookup->key[0] ? lookup->key : lookup->source->name);
	if (option_given(call, "raw"))
		return array_write_raw(view, err);
	if (option_given(call, "npy"))
		return array_write_npy(view, err);
	if (option_given(call, "stats"))
		return cat_stats(call, lookup, view, err);
	if (call->json)
		return print_tensor_json(view, about_json(lookup, view.tensor), err);
	return array_print(view, slice || option_given(call, "all"), err);
}

static int write_scalar(const struct lookup *lookup, struct error *err)
{
	const struct node *node = lookup->node;
	switch (node->kind) {
	case NODE_BOOL:
		return print_bytes(&node->integer, 1, err);
	case NODE_INT:
		return print_bytes(&node->integer, sizeof node->integer, err);
	case NODE_FLOAT:
		return print_bytes(&node->number.real, sizeof node->number.real, err);
	case NODE_COMPLEX:
		return print_bytes(&node->number, sizeof node->number, err);
	case NODE_STRING:
	case NODE_BYTES:
		return print_bytes(node->text.bytes, node->text.size, err);
	default:
		return error_set(err, ERROR_INVALID, "\"%s\" (%s) has no raw form; leave out --raw",
				 lookup->key, datum_kind(node));
	}
}

static int cat_value(struct invocation *call, const struct lookup *lookup, struct error *err)
{
	static const char *const tensor_options[] = { "slice", "npy", "stats" };
	for (size_t i = 0; i < sizeof tensor_options / sizeof *tensor_options; i++)
		if (option_given(call, tensor_options[i]))
			return error_set(err, ERROR_INVALID,
					 "--%s needs a tensor, but the kind of \"%s\" is %s",
					 tensor_options[i], lookup->key, datum_kind(lookup->node));
	if (option_given(call, "raw"))
		return write_scalar(lookup, err);
	if (call->json) {
		json_t *json = about_json(lookup, NULL);
		datum_json_set(&json, "value", datum_json(lookup->node));
		return print_json(json, err);
	}
	const struct node *node = lookup->node;
	struct buffer text = { 0 };
	if (datum_is_leaf(node) || node->kind == NODE_CODE) {
		datum_text(node, SIZE_MAX, &text);
		print_line("%s", buffer_text(&text));
	}
	uint32_t index = 0;
	for (const struct node *child = datum_is_leaf(node) ? NULL : node->children.first; child;
	     child = child->next) {
		text.size = 0;
		key_component(child, index++, &text);
		buffer_printf(&text, ": ");
		datum_text(child, SIZE_MAX, &text);
		print_line("%s", buffer_text(&text));
	}
	buffer_free(&text);
	return 0;
}

/* A key that a tree lacks may be in the files that it stands for, such as a Trainer's config. */
static int key_seek(struct lookup *lookup, struct error *err)
{
	if (source_parse(lookup->source, err) < 0 ||
	    operand_check(lookup->source, lookup->wanted_file, err) < 0)
		return error_code(err);
	int rc = lookup_find(lookup, err);
	if (rc != ERROR_NOT_FOUND)
		return rc;
	int opened = source_open_made_files(lookup->source, &lookup->source, err);
	return opened > 0 ? key_seek(lookup, err) : opened < 0 ? opened : rc;
}

static int cat_run(struct invocation *call, struct error *err)
{
	int binary = option_given(call, "raw") + option_given(call, "npy");
	if (binary + option_given(call, "stats") > 1)
		return usage_error(call, err, "give only one of --raw, --npy and --stats");
	if (binary && call->json)
		return usage_error(call, err, "--raw and --npy write bytes, not JSON");
	if (binary && terminal_columns(stdout))
		return usage_error(call, err,
				   "--raw and --npy write bytes; send them to a file or a pipe");

	struct lookup lookup = { .key = call->operand_count > 1 ? call->operands[1] : "",
				 .wanted_file = option_value(call, "file") };
	int rc = src_open(call, call->operands[0], &lookup.source, err);
	if (rc == 0)
		rc = key_seek(&lookup, err);
	if (rc == 0 && lookup.node)
		rc = lookup.node->kind == NODE_TENSOR ? cat_tensor(call, &lookup, err)
						      : cat_value(call, &lookup, err);
	source_close(lookup.source);
	return rc;
}

const struct command cat_command = {
	.name = "cat",
	.operands = "SRC [KEY]",
	.operands_min = 1,
	.operands_max = 2,
	.summary = "print a value, a slice of a tensor, or its statistics",
	.description =
		"KEY is the path through the tree, joined with dots, or a JSON array where dots\n"
		"are ambiguous. Without it, the root: the array of an npy file.",
	.examples = "ckpt cat gpt optimizer.param_groups.0.lr\n"
		    "ckpt cat ./model.pt model.head.weight --slice 0:2,-4:\n"
		    "ckpt cat gpt@best model.head.weight --npy > head.npy",
	.options =
		(const struct option_spec[]){
			{ "file", "NAME", "look only in this file of a folder", false },
			{ "slice", "SLICE", "a part of the tensor, as Python writes it: 0:2,::4,-1",
			  false },
			{ "all", NULL, "print every element of a large tensor", false },
			{ "raw", NULL, "write row-major little-endian elements", false },
			{ "npy", NULL, "write a NumPy file", false },
			{ "stats", NULL, "print statistics and a histogram", false },
			{ 0 },
		},
	.run = cat_run,
};
