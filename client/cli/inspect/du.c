/* ckpt du: the size that tensors imply against the size on disk. Reads no tensor. */
#include "client/cli/field.h"
#include "client/cli/inspect/datum.h"
#include "client/cli/inspect/outline.h"
#include "client/cli/inspect/ranking.h"
#include "client/cli/request.h"
#include "client/cli/table.h"
#include "proto/quantity.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define DEFAULT_DEPTH 2
#define SIBLINGS_SHOWN 10
#define BAR_COLUMNS 20

struct usage {
	struct catalog catalog;
	struct row *root;
	uint64_t *charges; /* bytes on disk, for each leaf */
	uint64_t total_bytes;
	uint64_t shared_bytes; /* with other checkpoints */
	int64_t depth_max;
};

/* A blob is charged to the tensor that views the most of it. */
static void choose_payers(const struct catalog *catalog, const struct leaf **payers)
{
	catalog_foreach(leaf, catalog) {
		for (uint32_t i = 0; leaf->tensor && i < leaf->tensor->piece_count; i++) {
			const struct leaf **payer = &payers[leaf->tensor->pieces[i].blob];
			if (!*payer || tensor_bytes(leaf->tensor) > tensor_bytes((*payer)->tensor))
				*payer = leaf;
		}
	}
}

static int charge_blobs(struct usage *usage, struct error *err)
{
	struct catalog *catalog = &usage->catalog;
	uint32_t blob_count = catalog->source->blob_count;
	const struct blob_facts *facts;
	int rc = source_blob_facts(catalog->source, &facts, err);
	if (rc < 0)
		return rc;
	const struct leaf **payers = arena_array(&catalog->arena, blob_count + 1U, sizeof(void *));
	if (!payers)
		return error_memory(err);
	choose_payers(catalog, payers);

	/* A store keeps equal blobs once. */
	struct ranking contents = { 0 };
	for (uint32_t i = 0; i < blob_count; i++)
		ranking_add(&contents,
			    ranking_hash((const char *)facts[i].digest, sizeof facts[i].digest,
					 facts[i].known ? 0 : i + 1U),
			    &facts[i]);
	rc = ranking_sort(&contents, err);
	ranking_foreach(run, &contents) {
		size_t blob = run.ranks[0].order;
		if (payers[blob])
			usage->charges[payers[blob] - catalog->leaves] += facts[blob].stored_bytes;
		if (facts[blob].known && facts[blob].own_bytes < facts[blob].stored_bytes)
			usage->shared_bytes += facts[blob].stored_bytes - facts[blob].own_bytes;
	}
	ranking_free(&contents);
	return rc;
}

/* The least that a value takes, in any of the formats; enough to find a huge list or string. */
static uint64_t value_bytes(const struct node *node)
{
	if (node->kind == NODE_STRING || node->kind == NODE_BYTES)
		return node->text.size;
	if (node->kind == NODE_FLOAT)
		return sizeof(double);
	uint64_t size = 1;
	if (node->kind != NODE_CODE)
		node_foreach(item, node)
			size += value_bytes(item);
	return size;
}

static void charge_rows(const struct usage *usage, struct row *row)
{
	if (row->leaf)
		row->disk_bytes = row->leaf->tensor
					  ? usage->charges[row->leaf - usage->catalog.leaves]
					  : value_bytes(row->node);
	row_foreach(child, row) {
		charge_rows(usage, child);
		row->disk_bytes = bytes_add(row->disk_bytes, child->disk_bytes);
	}
}

static int measure(struct usage *usage, struct error *err)
{
	struct catalog *catalog = &usage->catalog;
	usage->charges = arena_array(&catalog->arena, catalog->count + 1, sizeof(uint64_t));
	int rc = usage->charges ? charge_blobs(usage, err) : error_memory(err);
	if (rc == 0)
		rc = outline_build(catalog, &usage->root, err);
	if (rc != 0)
		return rc;
	charge_rows(usage, usage->root);
	if (catalog->source->info)
		usage->total_bytes = usage->root->disk_bytes;
	else
		for (uint32_t i = 0; i < catalog->source->file_count; i++)
			usage->total_bytes += catalog->source->files[i].size_bytes;
	return 0;
}

static json_t *sizes_json(const char *label, const char *name, uint64_t implied, uint64_t disk)
{
	return json_pack("{so sI sI}", label, datum_json_text(name), "implied_bytes",
			 (json_int_t)implied, "disk_bytes", (json_int_t)disk);
}

/* Orders a ranking by falling size. */
static XXH128_hash_t largest_first(uint64_t implied, uint64_t disk)
{
	return (XXH128_hash_t){ .high64 = UINT64_MAX - disk, .low64 = UINT64_MAX - implied };
}

static json_t *subtrees_json(const struct usage *usage, const struct row *parent, int64_t depth);

/* A level with one child says nothing about sizes, so it costs no depth. */
static json_t *subtree_json(const struct usage *usage, const struct row *row, int64_t depth)
{
	struct buffer name = { 0 }, key = { 0 };
	for (; row->child_count == 1 && !row->is_tree && !row->leaf; row = row->first)
		buffer_printf(&name, "%s.", row->name);
	buffer_printf(&name, "%s", row->name);
	row_key(row, &key);
	json_t *json = sizes_json("name", buffer_text(&name), row->implied_bytes, row->disk_bytes);
	datum_json_set(&json, "key", datum_json_text(buffer_text(&key)));
	datum_json_set(&json, "tensors", json_integer((json_int_t)row->tensor_count));
	if (row->node && row->node->kind == NODE_CODE)
		datum_json_set(&json, "callable", datum_json_text(row->node->type));
	if (row->first && depth < usage->depth_max)
		datum_json_set(&json, "subtrees", subtrees_json(usage, row, depth + 1));
	buffer_free(&name);
	buffer_free(&key);
	return json;
}

static json_t *subtrees_json(const struct usage *usage, const struct row *parent, int64_t depth)
{
	struct ranking sizes = { 0 };
	struct error ignored;
	row_foreach(child, parent)
		ranking_add(&sizes, largest_first(child->implied_bytes, child->disk_bytes), child);
	json_t *json = ranking_sort(&sizes, &ignored) == 0 ? json_array() : NULL;
	ranking_foreach(run, &sizes)
		for (size_t i = 0; i < run.count; i++)
			datum_json_append(&json, subtree_json(usage, run.ranks[i].item, depth));
	ranking_free(&sizes);
	return json;
}

static json_t *dtypes_json(const struct usage *usage)
{
	struct ranking dtypes = { 0 };
	struct error ignored;
	catalog_foreach(leaf, &usage->catalog)
		if (leaf->tensor)
			ranking_add(&dtypes, ranking_hash_text(leaf->tensor->dtype, 0), leaf);
	json_t *json = ranking_sort(&dtypes, &ignored) == 0 ? json_array() : NULL;
	ranking_foreach(run, &dtypes) {
		const struct leaf *leaf = NULL;
		uint64_t implied = 0, disk = 0;
		for (size_t i = 0; i < run.count; i++) {
			leaf = run.ranks[i].item;
			implied = bytes_add(implied, tensor_bytes(leaf->tensor));
			disk = bytes_add(disk, usage->charges[leaf - usage->catalog.leaves]);
		}
		size_t place = 0;
		while (place < json_array_size(json) &&
		       field_integer(json_array_get(json, place), "disk_bytes") >= (json_int_t)disk)
			place++;
		json_array_insert_new(json, place,
				      sizes_json("dtype", leaf->tensor->dtype, implied, disk));
	}
	ranking_free(&dtypes);
	return json;
}

/* Three columns of sizes, and a bar for the last one's share of `whole`. */
struct chart {
	struct table table;
	json_int_t whole;
};

static void chart_begin(struct chart *chart, const char *name, const char *first,
			const char *second, json_int_t whole)
{
	*chart = (struct chart){ .whole = whole > 0 ? whole : 1 };
	table_column(&chart->table, name, ALIGN_LEFT);
	table_column(&chart->table, first, ALIGN_RIGHT);
	table_column(&chart->table, second, ALIGN_RIGHT);
	table_column(&chart->table, "", ALIGN_RIGHT);
	table_column(&chart->table, "", ALIGN_LEFT);
}

/* The caller has added the name's cell. */
static void chart_sizes(struct chart *chart, json_int_t first, json_int_t second)
{
	double share = (double)second / (double)chart->whole;
	struct buffer bar = { 0 };
	bar_draw(&bar, share < 1 ? share : 1, BAR_COLUMNS);
	while (bar.size && bar.data[bar.size - 1] == ' ')
		bar.size--;
	table_text(&chart->table, size_text((uint64_t)first).text);
	table_text(&chart->table, size_text((uint64_t)second).text);
	table_cell(&chart->table, STYLE_PLAIN, "%.0f%%", 100 * share);
	table_cell(&chart->table, STYLE_CYAN, "%s", buffer_text(&bar));
	buffer_free(&bar);
}

/* Siblings that are too many, or too small to matter, become one line. */
static void chart_subtrees(struct chart *chart, json_t *subtrees, int indent)
{
	uint64_t rest_implied = 0, rest_disk = 0;
	size_t index, rest = 0;
	json_t *subtree;
	json_array_foreach(subtrees, index, subtree) {
		json_int_t implied = field_integer(subtree, "implied_bytes");
		json_int_t disk = field_integer(subtree, "disk_bytes");
		bool slight = !field_integer(subtree, "tensors") && disk < chart->whole / 100;
		if (index >= SIBLINGS_SHOWN || slight) {
			rest_implied = bytes_add(rest_implied, (uint64_t)implied);
			rest_disk = bytes_add(rest_disk, (uint64_t)disk);
			rest++;
			continue;
		}
		table_cell(&chart->table, STYLE_PLAIN, "%*s%s%s", 2 * indent, "",
			   field_text(subtree, "name"),
			   json_object_get(subtree, "callable") ? " (callable)" : "");
		chart_sizes(chart, implied, disk);
		chart_subtrees(chart, json_object_get(subtree, "subtrees"), indent + 1);
	}
	if (!rest_implied && (!rest || rest_disk < (uint64_t)chart->whole / 100))
		return;
	table_cell(&chart->table, STYLE_DIM, "%*s(%zu more)", 2 * indent, "", rest);
	chart_sizes(chart, (json_int_t)rest_implied, (json_int_t)rest_disk);
}

static int print_run(json_t *run, struct error *err)
{
	json_int_t logical = field_integer(run, "logical_bytes"),
		   stored = field_integer(run, "stored_bytes");
	json_int_t shared = stored;
	struct chart chart;
	size_t index;
	json_t *checkpoint;
	chart_begin(&chart, "STEP", "IMPLIED", "ITS OWN", stored);
	json_array_foreach(json_object_get(run, "checkpoints"), index, checkpoint) {
		table_cell(&chart.table, STYLE_PLAIN, "%lld", field_integer(checkpoint, "step"));
		chart_sizes(&chart, field_integer(checkpoint, "logical_bytes"),
			    field_integer(checkpoint, "freed_bytes"));
		shared -= field_integer(checkpoint, "freed_bytes");
	}
	print_newline();
	print_line("the run: %s implied, %s on disk, of which %s is shared",
		   size_text((uint64_t)logical).text, size_text((uint64_t)stored).text,
		   size_text(shared > 0 ? (uint64_t)shared : 0).text);
	return table_print(&chart.table, err);
}

static int print_usage(const struct usage *usage, json_t *report, struct error *err)
{
	uint64_t charged = usage->root->disk_bytes;
	json_int_t total = (json_int_t)usage->total_bytes;
	print(STYLE_BOLD, "%s", usage->catalog.source->name);
	print(STYLE_PLAIN, ": %s implied, %s on disk", size_text(usage->root->implied_bytes).text,
	      size_text(usage->total_bytes).text);
	if (usage->catalog.source->info)
		print(STYLE_PLAIN, ", of which %s is shared", size_text(usage->shared_bytes).text);
	print_newline();
	print_newline();

	struct chart chart;
	chart_begin(&chart, "KEY", "IMPLIED", "ON DISK", total);
	chart_subtrees(&chart, json_object_get(report, "subtrees"), 0);
	if (!usage->root->first) {
		table_text(&chart.table, "(root)");
		chart_sizes(&chart, (json_int_t)usage->root->implied_bytes, (json_int_t)charged);
	}
	if (usage->total_bytes > charged) {
		table_cell(&chart.table, STYLE_DIM, "(metadata, other files)");
		chart_sizes(&chart, 0, total - (json_int_t)charged);
	}
	int rc = table_print(&chart.table, err);
	if (rc < 0)
		return rc;

	size_t index;
	json_t *dtype, *run = json_object_get(report, "run");
	print_newline();
	chart_begin(&chart, "DTYPE", "IMPLIED", "ON DISK", total);
	json_array_foreach(json_object_get(report, "dtypes"), index, dtype) {
		table_text(&chart.table, field_text(dtype, "dtype"));
		chart_sizes(&chart, field_integer(dtype, "implied_bytes"),
			    field_integer(dtype, "disk_bytes"));
	}
	rc = table_print(&chart.table, err);
	return rc < 0 || !run ? rc : print_run(run, err);
}

/* The run of a stored checkpoint, with what each of its checkpoints alone holds. */
static int add_run(struct invocation *call, json_t *info, json_t **report, struct error *err)
{
	json_t *name = json_object_get(info, "run"), *runs = NULL, *checkpoints = NULL, *run;
	size_t index;
	int rc = request_collect(call, json_pack("{ss}", "op", "runs"), &runs, err);
	if (rc == 0)
		rc = request_collect(call,
				     json_pack("{ss sO sb}", "op", "list", "run", name, "sizes", 1),
				     &checkpoints, err);
	json_array_foreach(runs, index, run) {
		if (rc < 0 || !json_equal(json_object_get(run, "run"), name) ||
		    field_integer(run, "uid") != field_integer(info, "uid"))
			continue;
		datum_json_set(report, "run",
			       json_pack("{sO sI sI sO}", "run", name, "logical_bytes",
					 field_integer(run, "logical_bytes"), "stored_bytes",
					 field_integer(run, "stored_bytes"), "checkpoints",
					 checkpoints));
	}
	json_decref(runs);
	json_decref(checkpoints);
	return rc;
}

static int report_usage(struct invocation *call, const struct usage *usage, struct error *err)
{
	const struct source *source = usage->catalog.source;
	json_t *report =
		sizes_json("source", source->name, usage->root->implied_bytes, usage->total_bytes);
	datum_json_set(&report, "subtrees", subtrees_json(usage, usage->root, 1));
	datum_json_set(&report, "dtypes", dtypes_json(usage));
	if (source->info)
		datum_json_set(&report, "shared_bytes",
			       json_integer((json_int_t)usage->shared_bytes));

	int rc = 0;
	if (source->info && !strchr(call->operands[0], '@'))
		rc = add_run(call, source->info, &report, err);
	if (rc == 0 && !report)
		rc = error_memory(err);
	if (rc == 0)
		rc = call->json ? print_json(json_incref(report), err)
				: print_usage(usage, report, err);
	json_decref(report);
	return rc;
}

/* Each run's size includes what it shares with others, so their sum can pass what the store holds.
 */
static int count_shared_once(struct invocation *call, json_int_t *stored, struct error *err)
{
	json_t *status;
	int rc = request_call(call, json_pack("{ss}", "op", "status"), &status, err);
	if (rc < 0)
		return rc;
	if (field_integer(status, "stored_bytes") < *stored)
		*stored = field_integer(status, "stored_bytes");
	json_decref(status);
	return 0;
}

static int report_store(struct invocation *call, struct error *err)
{
	json_t *runs, *run;
	int rc = request_collect(call, json_pack("{ss}", "op", "runs"), &runs, err);
	if (rc < 0)
		return rc;
	json_int_t implied = 0, stored = 0;
	size_t index;
	json_array_foreach(runs, index, run) {
		implied += field_integer(run, "logical_bytes");
		stored += field_integer(run, "stored_bytes");
	}
	if (count_shared_once(call, &stored, err) < 0) {
		json_decref(runs);
		return error_code(err);
	}
	if (call->json)
		return print_json(json_pack("{sI sI so}", "implied_bytes", implied, "disk_bytes",
					    stored, "runs", runs),
				  err);

	struct chart chart;
	bool with_owner = field_owners_differ(runs);
	chart_begin(&chart, "RUN", "IMPLIED", "ON DISK", stored);
	json_array_foreach(runs, index, run) {
		table_cell(&chart.table, STYLE_PLAIN, "%s%s%s", field_text(run, "run"),
			   with_owner ? " of " : "", with_owner ? field_text(run, "owner") : "");
		chart_sizes(&chart, field_integer(run, "logical_bytes"),
			    field_integer(run, "stored_bytes"));
	}
	table_cell(&chart.table, STYLE_BOLD, "(all)");
	chart_sizes(&chart, implied, stored);
	json_decref(runs);
	return table_print(&chart.table, err);
}

static int du_run(struct invocation *call, struct error *err)
{
	struct usage usage = { .depth_max = DEFAULT_DEPTH };
	int rc = option_count(call, "depth", &usage.depth_max, err);
	if (rc < 0)
		return rc;
	if (!call->operand_count)
		return report_store(call, err);
	rc = catalog_open(call, call->operands[0], true, &usage.catalog, err);
	if (rc == 0)
		rc = measure(&usage, err);
	if (rc == 0)
		rc = report_usage(call, &usage, err);
	catalog_close(&usage.catalog);
	return rc;
}

const struct command du_command = {
	.name = "du",
	.operands = "[SRC]",
	.operands_max = 1,
	.summary = "show where the bytes go, by subtree and by dtype",
	.description =
		"Sets the size that the tensors imply against the size on disk. A run's name\n"
		"adds what its checkpoints share. Without SRC, lists every run.",
	.examples = "ckpt du ./model.pt --depth 3\n"
		    "ckpt du gpt",
	.options =
		(const struct option_spec[]){
			{ "depth", "N", "show N levels (default 2)", false },
			{ 0 },
		},
	.run = du_run,
};
