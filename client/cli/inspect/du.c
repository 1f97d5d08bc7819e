/* ckpt du: the size that tensors imply against the size on disk, of a source or of runs. */
#include "client/cli/field.h"
#include "client/cli/inspect/operand.h"
#include "client/cli/table.h"
#include "client/inspect/report/usage.h"
#include "proto/quantity.h"

#include <string.h>

#define DEFAULT_DEPTH 2
#define SIBLINGS_SHOWN 10
#define BAR_COLUMNS 20

/* A table of a name, two sizes, and the second size's share of `whole` as a number and a bar. */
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

static int print_usage(const struct source *source, json_t *report, json_int_t tree_bytes,
		       struct error *err)
{
	json_int_t implied = field_integer(report, "implied_bytes");
	json_int_t total = field_integer(report, "disk_bytes");
	print(STYLE_BOLD, "%s", source->name);
	print(STYLE_PLAIN, ": %s implied, %s on disk", size_text(implied).text,
	      size_text(total).text);
	if (source->info)
		print(STYLE_PLAIN, ", of which %s is shared",
		      size_text(field_integer(report, "shared_bytes")).text);
	print_newline();
	print_newline();

	struct chart chart;
	chart_begin(&chart, "KEY", "IMPLIED", "ON DISK", total);
	chart_subtrees(&chart, json_object_get(report, "subtrees"), 0);
	if (!json_array_size(json_object_get(report, "subtrees"))) {
		table_text(&chart.table, "(root)");
		chart_sizes(&chart, implied, tree_bytes);
	}
	if (total > tree_bytes) {
		table_cell(&chart.table, STYLE_DIM, "(metadata, other files)");
		chart_sizes(&chart, 0, total - tree_bytes);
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

static int print_store(const json_t *report, struct error *err)
{
	json_t *runs = json_object_get(report, "runs"), *run;
	json_int_t stored = field_integer(report, "disk_bytes");
	size_t index;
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
	chart_sizes(&chart, field_integer(report, "implied_bytes"), stored);
	int rc = table_print(&chart.table, err);
	if (rc < 0 || !with_owner)
		return rc;

	json_t *owner;
	print_newline();
	chart_begin(&chart, "OWNER", "IMPLIED", "ON DISK", stored);
	json_array_foreach(json_object_get(report, "owners"), index, owner) {
		table_text(&chart.table, field_text(owner, "owner"));
		chart_sizes(&chart, field_integer(owner, "logical_bytes"),
			    field_integer(owner, "stored_bytes"));
	}
	return table_print(&chart.table, err);
}

static int du_run(struct invocation *call, struct error *err)
{
	int64_t depth_max = DEFAULT_DEPTH;
	const char *src = call->operand_count ? call->operands[0] : NULL;
	struct catalog catalog = { 0 };
	json_t *report = NULL;
	uint64_t tree_bytes = 0;
	ckpt_client *client;
	int rc = option_count(call, "depth", &depth_max, err);
	if (rc == 0 && !src && (rc = request_client(call, &client, err)) == 0)
		rc = usage_of_store(client, request_owner(call), &report, err);
	if (rc == 0 && src && (rc = operand_open(call, src, true, &catalog, err)) == 0) {
		rc = usage_of_source(&catalog, depth_max, &report, &tree_bytes, err);
		if (rc == 0 && catalog.source->info && !strchr(src, '@'))
			rc = usage_add_run(call->client, catalog.source->info, report, err);
	}

	if (rc == 0 && call->json)
		rc = print_json(json_incref(report), err);
	else if (rc == 0)
		rc = src ? print_usage(catalog.source, report, (json_int_t)tree_bytes, err)
			 : print_store(report, err);
	json_decref(report);
	catalog_close(&catalog);
	return rc;
}

const struct command du_command = {
	.name = "du",
	.operands = "[SRC]",
	.operands_max = 1,
	.summary = "show where the bytes go, by subtree and by dtype",
	.description =
		"Sets the size that the tensors imply against the size on disk. A run's name\n"
		"adds what its checkpoints share. Without SRC, lists every run and owner.",
	.examples = "ckpt du ./model.pt --depth 3\n"
		    "ckpt du gpt",
	.options =
		(const struct option_spec[]){
			{ "depth", "N", "show N levels (default 2)", false },
			{ 0 },
		},
	.run = du_run,
};
