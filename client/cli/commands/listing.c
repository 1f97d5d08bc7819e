#include "client/cli/commands/listing.h"

#include "client/cli/field.h"
#include "client/cli/table.h"
#include "client/cli/text.h"
#include "proto/frame.h"
#include "proto/quantity.h"

#include <math.h>
#include <string.h>

#define TREND_POINTS_MAX 16
#define METRIC_COLUMNS_MAX 6
#define MISSING_RANKS_SHOWN 8

static void age_cell(struct table *table, const json_t *item)
{
	table_text(table,
		   field_present(item, "time") ? duration_text(field_age_s(item)).text : "-");
}

static void metric_cell(struct table *table, const json_t *metric)
{
	double value = json_metric_value(metric);
	if (!metric)
		table_text(table, NULL);
	else if (!isfinite(value))
		table_cell(table, STYLE_RED, "%s", number_text(value).text);
	else
		table_cell(table, STYLE_PLAIN, value == floor(value) ? "%.12g" : "%.5g", value);
}

static void trend_cells(struct table *table, const json_t *run)
{
	const json_t *history = json_object_get(run, "history");
	size_t size = json_array_size(history);
	size_t count = size < TREND_POINTS_MAX ? size : TREND_POINTS_MAX;
	double values[TREND_POINTS_MAX];
	for (size_t i = 0; i < count; i++)
		values[i] = json_metric_value(json_array_get(history, size - count + i));
	struct buffer line = { 0 };
	sparkline_draw(&line, values, count > 1 ? count : 0);
	table_text(table, field_text(run, "metric"));
	metric_cell(table, size ? json_array_get(history, size - 1) : NULL);
	table_cell(table, STYLE_CYAN, "%s", buffer_text(&line));
	buffer_free(&line);
}

void listing_trouble_cell(struct table *table, const json_t *run)
{
	table_list(table, field_trouble_is_grave(run) ? STYLE_RED : STYLE_DIM,
		   json_object_get(run, "trouble"));
}

int listing_print_runs(const json_t *runs, struct error *err)
{
	struct table table = { 0 };
	table_columns(&table,
		      "RUN OWNER >CKPTS >STEP >AGE >SIZE >STORED METRIC >LAST TREND TROUBLE");
	size_t index;
	json_t *run;
	json_array_foreach(runs, index, run) {
		table_text(&table, field_text(run, "run"));
		table_text(&table, field_text(run, "owner"));
		table_integer(&table, json_object_get(run, "checkpoints"));
		table_integer(&table, json_object_get(run, "newest_step"));
		age_cell(&table, run);
		table_size(&table, json_object_get(run, "logical_bytes"));
		table_size(&table, json_object_get(run, "stored_bytes"));
		trend_cells(&table, run);
		listing_trouble_cell(&table, run);
	}
	return table_print(&table, err);
}

static void missing_ranks_append(struct buffer *out, const json_t *missing)
{
	size_t count = json_array_size(missing);
	if (count > 0)
		buffer_printf(out, ": missing rank%s ", plural(count));
	for (size_t i = 0; i < count && i < MISSING_RANKS_SHOWN; i++)
		buffer_printf(out, "%s%lld", i ? "," : "",
			      json_integer_value(json_array_get(missing, i)));
	if (count > MISSING_RANKS_SHOWN)
		buffer_printf(out, " and %zu more", count - MISSING_RANKS_SHOWN);
}

static void health_cell(struct table *table, const json_t *checkpoint)
{
	struct buffer text = { 0 };
	long long nan_count = field_integer(checkpoint, "nan_count");
	enum style style = STYLE_RED;
	if (field_flag(checkpoint, "damaged")) {
		buffer_printf(&text, "damaged");
	} else if (!field_flag(checkpoint, "complete")) {
		buffer_printf(&text, "incomplete");
		missing_ranks_append(&text, json_object_get(checkpoint, "missing_ranks"));
		style = STYLE_YELLOW;
	} else if (nan_count > 0) {
		buffer_printf(&text, "%lld NaN", nan_count);
	} else if (!field_flag(checkpoint, "healthy")) {
		buffer_printf(&text, "diverged");
	} else {
		buffer_printf(&text, "ok");
		style = STYLE_GREEN;
	}
	table_cell(table, style, "%s%s%s%s%s", buffer_text(&text),
		   json_is_false(json_object_get(checkpoint, "mirrored")) ? ", not mirrored" : "",
		   field_flag(checkpoint, "abandoned") ? ", abandoned" : "",
		   field_flag(checkpoint, "thinned") ? ", thinned" : "",
		   field_flag(checkpoint, "superseded") ? ", superseded" : "");
	buffer_free(&text);
}

/* Fills `names`, an object used as an ordered set. Losses come first, since they are what people
 * look for among dozens of metrics. */
static void metrics_gather(const struct invocation *call, const json_t *checkpoints, json_t *names)
{
	size_t count, index;
	const char *const *asked = option_values(call, "metric", &count);
	for (size_t i = 0; i < count; i++)
		json_object_set(names, asked[i], json_null());
	const char *sorted_by = option_value(call, "sort"), *name;
	json_t *checkpoint, *value;
	for (int pass = 0; pass < 2 && count == 0; pass++)
		json_array_foreach(checkpoints, index, checkpoint)
			json_object_foreach(json_object_get(checkpoint, "metrics"), name, value)
				if (pass == 1 || strcasestr(name, "loss") ||
				    (sorted_by && strcmp(name, sorted_by) == 0))
					json_object_set(names, name, json_null());
}

static void checkpoint_row(struct table *table, const json_t *checkpoint, json_t *names,
			   size_t shown)
{
	table_cell(table, STYLE_DIM, "%lld", field_integer(checkpoint, "id"));
	table_integer(table, json_object_get(checkpoint, "step"));
	age_cell(table, checkpoint);
	table_size(table, json_object_get(checkpoint, "logical_bytes"));
	table_size(table, json_object_get(checkpoint, "freed_bytes"));
	table_integer(table, field_integer(checkpoint, "ranks") > 1
				     ? json_object_get(checkpoint, "ranks")
				     : NULL);
	const char *name;
	json_t *unused;
	json_object_foreach(names, name, unused) {
		if (shown-- == 0)
			break;
		metric_cell(table, json_object_get(json_object_get(checkpoint, "metrics"), name));
	}
	health_cell(table, checkpoint);
	table_list(table, STYLE_CYAN, json_object_get(checkpoint, "tags"));
}

int listing_print_checkpoints(const struct invocation *call, const json_t *checkpoints,
			      struct error *err)
{
	json_t *names = json_object(), *item;
	if (!names)
		return error_memory(err);
	metrics_gather(call, checkpoints, names);
	size_t count = json_object_size(names), index = 0;
	size_t shown = option_given(call, "metric") || count < METRIC_COLUMNS_MAX
			       ? count
			       : METRIC_COLUMNS_MAX;

	struct table table = { 0 };
	const char *name;
	table_columns(&table, ">ID >STEP >AGE >SIZE >FREES >RANKS");
	json_object_foreach(names, name, item)
		if (index++ < shown)
			table_column(&table, name, ALIGN_RIGHT);
	table_columns(&table, "HEALTH TAGS");
	json_array_foreach(checkpoints, index, item)
		checkpoint_row(&table, item, names, shown);
	json_decref(names);
	int rc = table_print(&table, err);
	if (count > shown)
		print_line("%zu more metric%s; choose with --metric NAME, or see all with --json.",
			   count - shown, plural(count - shown));
	return rc;
}
