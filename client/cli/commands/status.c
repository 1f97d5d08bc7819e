/* ckpt status: the daemon, its space, the saves in flight, and how fresh each run is. */
#include "client/cli/commands/listing.h"
#include "client/cli/commands/prometheus.h"
#include "client/cli/field.h"
#include "client/cli/request.h"
#include "client/cli/table.h"
#include "client/cli/text.h"
#include "proto/quantity.h"

#include <math.h>

#define SIZE_OF(status, name) size_text(field_integer(status, name)).text

static void label_print(const char *label)
{
	print(STYLE_BOLD, "%-9s", label);
}

/* Adds ", TEXT SIZE" unless the size is 0. */
static void size_note(const json_t *status, const char *name, const char *before, const char *after)
{
	if (field_integer(status, name) > 0)
		print(STYLE_PLAIN, ", %s%s%s", before, SIZE_OF(status, name), after);
}

static void space_print(const json_t *status)
{
	label_print("Space");
	print(STYLE_PLAIN, "%s stored in %s", SIZE_OF(status, "logical_bytes"),
	      SIZE_OF(status, "stored_bytes"));
	if (field_integer(status, "saved_bytes") > 0)
		print(STYLE_GREEN, ", %s saved (%.0f%%)", SIZE_OF(status, "saved_bytes"),
		      floor(100 * field_number(status, "saved_bytes") /
			    field_number(status, "logical_bytes")));
	size_note(status, "reclaimable_bytes", "", " for ckpt gc to free");
	print_newline();

	label_print("Disk");
	print(STYLE_PLAIN, "%s free", SIZE_OF(status, "free_bytes"));
	size_note(status, "min_free", "of which ", " is left to the system");
	size_note(status, "reserved_bytes", "", " held back for GC");
	size_note(status, "max_size", "store limit ", "");
	size_note(status, "quota", "quota ", " a user");
	print_newline();
}

static void summary_print(const json_t *status)
{
	long long runs = field_integer(status, "runs");
	long long checkpoints = field_integer(status, "checkpoints");
	long long workers = field_integer(status, "workers");
	label_print("Store");
	print_line("%s", field_text(status, "store"));
	label_print("Daemon");
	print_line("ckptd %s, pid %lld, up %s, %lld worker%s", field_text(status, "daemon"),
		   field_integer(status, "pid"), duration_text(field_number(status, "uptime")).text,
		   workers, plural(workers));
	label_print("Holds");
	print(STYLE_PLAIN, "%lld checkpoint%s in %lld run%s", checkpoints, plural(checkpoints),
	      runs, plural(runs));
	if (field_integer(status, "damaged") > 0)
		print(STYLE_RED, ", %lld damaged (see ckpt verify)",
		      field_integer(status, "damaged"));
	print_newline();
	space_print(status);
	label_print("Staging");
	print_line("%s of %s in use", SIZE_OF(status, "staging_used_bytes"),
		   SIZE_OF(status, "staging_bytes"));
	label_print("Saves");
	print_line("%zu in flight, %lld done, %lld failed",
		   json_array_size(json_object_get(status, "saves")),
		   field_integer(status, "saves_done"), field_integer(status, "saves_failed"));

	size_t index;
	json_t *warning;
	json_array_foreach(json_object_get(status, "warnings"), index, warning) {
		label_print("Warning");
		print(STYLE_YELLOW, "%s", json_string_value(warning));
		print_newline();
	}
}

static int saves_print(const json_t *saves, struct error *err)
{
	struct table table = { 0 };
	table_columns(&table, "SAVING OWNER >STEP >RANK PHASE >RECEIVED >WRITTEN >SIZE >AGE");
	size_t index;
	json_t *save;
	json_array_foreach(saves, index, save) {
		table_text(&table, field_text(save, "run"));
		table_text(&table, field_text(save, "owner"));
		table_integer(&table, json_object_get(save, "step"));
		table_integer(&table, json_object_get(save, "rank"));
		table_cell(&table, STYLE_CYAN, "%s", field_text(save, "phase"));
		table_size(&table, json_object_get(save, "received_bytes"));
		table_size(&table, json_object_get(save, "done_bytes"));
		table_size(&table, json_object_get(save, "total_bytes"));
		table_text(&table, duration_text(field_number(save, "age")).text);
	}
	if (json_array_size(saves) > 0)
		print_newline();
	return table_print(&table, err);
}

/* One user's share of the space is in the summary already, so then only failures call for this. */
static int owners_print(const json_t *owners, struct error *err)
{
	struct table table = { 0 };
	table_columns(&table, "OWNER >RUNS >STORED >HEADROOM");
	table_column(&table, "FAILED SAVES", ALIGN_LEFT);
	size_t index;
	json_t *owner, *count;
	json_array_foreach(owners, index, owner) {
		struct buffer failures = { 0 };
		const char *cause;
		json_object_foreach(json_object_get(owner, "saves_failed"), cause, count)
			if (json_integer_value(count) > 0)
				buffer_printf(&failures, "%s%lld %s", failures.size ? ", " : "",
					      json_integer_value(count), cause);
		if (failures.size > 0 || json_array_size(owners) > 1) {
			if (index == 0)
				print_newline();
			table_text(&table, field_text(owner, "owner"));
			table_integer(&table, json_object_get(owner, "runs"));
			table_size(&table, json_object_get(owner, "stored_bytes"));
			table_size(&table, json_object_get(owner, "headroom_bytes"));
			table_cell(&table, STYLE_RED, "%s", buffer_text(&failures));
		}
		buffer_free(&failures);
	}
	return table_print(&table, err);
}

static int freshness_print(const json_t *last_durable, struct error *err)
{
	struct table table = { 0 };
	table_columns(&table, "RUN OWNER >STEP");
	table_column(&table, "LAST DURABLE", ALIGN_RIGHT);
	bool has_mirrors = false;
	for (size_t i = 0; i < json_array_size(last_durable); i++)
		has_mirrors |= field_present(json_array_get(last_durable, i), "mirror");
	if (has_mirrors)
		table_columns(&table, "MIRROR");
	table_columns(&table, "TROUBLE");
	size_t index;
	json_t *run;
	json_array_foreach(last_durable, index, run) {
		table_text(&table, field_text(run, "run"));
		table_text(&table, field_text(run, "owner"));
		table_integer(&table, json_object_get(run, "step"));
		if (field_present(run, "age"))
			table_cell(&table, STYLE_PLAIN, "%s ago",
				   duration_text(field_number(run, "age")).text);
		else
			table_cell(&table, STYLE_YELLOW, "never");
		if (field_integer(run, "unmirrored") > 0)
			table_cell(&table, STYLE_YELLOW, "lacks %lld, for %s",
				   field_integer(run, "unmirrored"),
				   duration_text(field_number(run, "unmirrored_age")).text);
		else if (has_mirrors)
			table_text(&table, field_present(run, "mirror") ? "up to date" : "none");
		listing_trouble_cell(&table, run);
	}
	if (json_array_size(last_durable) > 0)
		print_newline();
	return table_print(&table, err);
}

/* Adds `saved_bytes` and `last_durable`. */
static int status_extend(json_t *status, const json_t *runs, struct error *err)
{
	long long saved =
		field_integer(status, "logical_bytes") - field_integer(status, "stored_bytes");
	json_t *last_durable = json_array(), *run;
	if (json_object_set_new(status, "last_durable", last_durable) < 0 ||
	    json_object_set_new(status, "saved_bytes", json_integer(saved > 0 ? saved : 0)) < 0)
		return error_memory(err);
	size_t index;
	json_array_foreach(runs, index, run) {
		json_t *age =
			field_present(run, "time") ? json_real(field_age_s(run)) : json_null();
		json_t *lag =
			field_present(run, "unmirrored_since")
				? json_real(fmax(0, clock_wall_s() -
							    field_number(run, "unmirrored_since")))
				: json_null();
		json_t *item = json_pack("{sssssO?sO?sosO?sO?sosO?}", "run", field_text(run, "run"),
					 "owner", field_text(run, "owner"), "step",
					 json_object_get(run, "newest_step"), "time",
					 json_object_get(run, "time"), "age", age, "mirror",
					 json_object_get(run, "mirror"), "unmirrored",
					 json_object_get(run, "unmirrored"), "unmirrored_age", lag,
					 "trouble", json_object_get(run, "trouble"));
		if (json_array_append_new(last_durable, item) < 0)
			return error_memory(err);
	}
	return 0;
}

static int status_print(const struct invocation *call, json_t *status, const json_t *runs,
			struct error *err)
{
	if (call->json)
		return print_json(json_incref(status), err);
	if (option_given(call, "prometheus"))
		return prometheus_print(status, runs, err);
	summary_print(status);
	int rc = saves_print(json_object_get(status, "saves"), err);
	if (rc == 0)
		rc = owners_print(json_object_get(status, "owners"), err);
	return rc < 0 ? rc : freshness_print(json_object_get(status, "last_durable"), err);
}

static int status_run(struct invocation *call, struct error *err)
{
	json_t *status = NULL, *runs = NULL;
	int rc = options_exclusive(call, "json", "prometheus", err);
	if (rc == 0)
		rc = request_call(call, json_pack("{ss}", "op", "status"), &status, err);
	if (rc == 0)
		rc = request_runs(call, &runs, err);
	if (rc == 0)
		rc = status_extend(status, runs, err);
	if (rc == 0)
		rc = status_print(call, status, runs, err);
	json_decref(status);
	json_decref(runs);
	return rc;
}

const struct command status_command = {
	.name = "status",
	.operands = "",
	.summary = "show saves in flight, space, and the runs in trouble",
	.examples = "ckpt status\n"
		    "ckpt status --prometheus > ckptd.tmp && mv ckptd.tmp ckptd.prom",
	.options =
		(const struct option_spec[]){
			{ "prometheus", NULL,
			  "print metrics for node_exporter's textfile collector", false },
			{ 0 },
		},
	.run = status_run,
};
