#include "client/cli/commands/prometheus.h"

#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/cli/text.h"

#include <math.h>
#include <string.h>

/* A name that ends in _total is a counter, and any other a gauge. */
struct family {
	const char *name, *field, *help;
};

static const struct family store_families[] = {
	{ "uptime_seconds", "uptime", "Time since the daemon started." },
	{ "connections", "connections", "Open client connections." },
	{ "workers", "workers", "Worker threads." },
	{ "runs", "runs", "Runs in the store." },
	{ "checkpoints", "checkpoints", "Checkpoints in the store." },
	{ "damaged_checkpoints", "damaged", "Checkpoints that are known to be damaged." },
	{ "logical_bytes", "logical_bytes", "Size of all checkpoints as they were saved." },
	{ "stored_bytes", "stored_bytes", "Disk space that they take." },
	{ "saved_bytes", "saved_bytes", "Disk space saved by sharing and compression." },
	{ "reclaimable_bytes", "reclaimable_bytes", "Disk space that no checkpoint uses." },
	{ "reserved_bytes", "reserved_bytes", "Disk space held back for GC to work in." },
	{ "free_bytes", "free_bytes", "Free disk space." },
	{ "disk_bytes", "disk_bytes", "Size of the store's disk." },
	{ "min_free_bytes", "min_free", "Free disk space that saves leave to the system." },
	{ "max_size_bytes", "max_size", "The store's size limit, or 0." },
	{ "quota_bytes", "quota", "Each user's size limit, or 0." },
	{ "staging_bytes", "staging_bytes", "The budget of staging memory." },
	{ "staging_used_bytes", "staging_used_bytes", "Staging memory that is granted." },
	{ "saves_done_total", "saves_done", "Saves that became durable." },
	{ "saves_failed_total", "saves_failed", "Saves that failed." },
};

static const struct family run_families[] = {
	{ "run_checkpoints", "checkpoints", "Checkpoints of the run." },
	{ "run_newest_step", "newest_step", "Step of the run's newest complete checkpoint." },
	{ "run_last_durable_timestamp_seconds", "time", "When that checkpoint was saved." },
	{ "run_logical_bytes", "logical_bytes",
	  "Size of the run's checkpoints as they were saved." },
	{ "run_stored_bytes", "stored_bytes", "Disk space that they take." },
	{ "run_unmirrored_checkpoints", "unmirrored", "Checkpoints that the run's mirror lacks." },
	{ "run_unmirrored_since_timestamp_seconds", "unmirrored_since",
	  "When the oldest of them was saved." },
};

/* Here `field` is a word in a run's trouble. */
static const struct family trouble_families[] = {
	{ "run_damaged", "damaged", "1 if a checkpoint of the run is known to be damaged." },
	{ "run_diverged", "diverged", "1 if its newest checkpoint has diverged." },
	{ "run_stalled", "stalled", "1 if its writer is connected, and has stopped saving." },
	{ "run_unmirrored", "unmirrored", "1 if it has no mirror, or one that is an hour behind." },
};

static const struct family owner_families[] = {
	{ "owner_runs", "runs", "Runs of the user." },
	{ "owner_logical_bytes", "logical_bytes", "Size of their checkpoints as they were saved." },
	{ "owner_stored_bytes", "stored_bytes", "Disk space that they take." },
	{ "owner_headroom_bytes", "headroom_bytes", "Free space kept for the user's next saves." },
};

static void header_print(const char *name, const char *help)
{
	print_line("# HELP ckptd_%s %s", name, help);
	print_line("# TYPE ckptd_%s %s", name, strstr(name, "_total") ? "counter" : "gauge");
}

static void single_print(const char *name, const char *help, double value)
{
	header_print(name, help);
	print_line("ckptd_%s %s", name, number_text(value).text);
}

/* Only what the format demands is escaped. Spelling out more could give two runs one label, and a
 * collector rejects the whole file for that. */
static void label_append(struct buffer *out, const char *name, const char *value)
{
	buffer_printf(out, "%s=\"", name);
	for (; *value; value++) {
		if (*value == '\\' || *value == '"' || *value == '\n')
			buffer_u8(out, '\\');
		buffer_u8(out, *value == '\n' ? 'n' : *value);
	}
	buffer_u8(out, '"');
}

/* `item` is a run or an owner. `cause` may be NULL. */
static void sample_print(const char *name, const json_t *item, const char *cause, double value,
			 struct buffer *line)
{
	line->size = 0;
	buffer_printf(line, "ckptd_%s{", name);
	if (field_present(item, "run")) {
		label_append(line, "run", field_text(item, "run"));
		buffer_u8(line, ',');
	}
	label_append(line, "owner", field_text(item, "owner"));
	if (cause) {
		buffer_u8(line, ',');
		label_append(line, "cause", cause);
	}
	buffer_printf(line, "} %s", number_text(value).text);
	print_exact((char *)line->data, line->size);
	print_newline();
}

static void family_print(const struct family *family, const json_t *items, struct buffer *line)
{
	header_print(family->name, family->help);
	size_t index;
	json_t *item;
	json_array_foreach(items, index, item)
		if (field_present(item, family->field))
			sample_print(family->name, item, NULL, field_number(item, family->field),
				     line);
}

static void trouble_print(const struct family *family, const json_t *runs, struct buffer *line)
{
	header_print(family->name, family->help);
	size_t index;
	json_t *run;
	json_array_foreach(runs, index, run)
		sample_print(family->name, run, NULL, field_has_word(run, "trouble", family->field),
			     line);
}

static void failures_print(const json_t *owners, struct buffer *line)
{
	static const char name[] = "owner_saves_failed_total";
	header_print(name, "The user's saves that failed, by cause.");
	size_t index;
	const char *cause;
	json_t *owner, *count;
	json_array_foreach(owners, index, owner)
		json_object_foreach(json_object_get(owner, "saves_failed"), cause, count)
			sample_print(name, owner, cause, json_number_value(count), line);
}

int prometheus_print(const json_t *status, const json_t *runs, struct error *err)
{
	for (size_t i = 0; i < sizeof(store_families) / sizeof(*store_families); i++)
		single_print(store_families[i].name, store_families[i].help,
			     field_number(status, store_families[i].field));

	const json_t *saves = json_object_get(status, "saves");
	double oldest_s = 0;
	for (size_t i = 0; i < json_array_size(saves); i++)
		oldest_s = fmax(oldest_s, field_number(json_array_get(saves, i), "age"));
	single_print("saves_in_flight", "Saves that are not yet durable.", json_array_size(saves));
	single_print("oldest_save_age_seconds", "Age of the oldest of them, or 0.", oldest_s);
	single_print("status_timestamp_seconds", "When these figures were taken.", clock_wall_s());
	single_print("warnings", "Warnings that ckpt status shows.",
		     json_array_size(json_object_get(status, "warnings")));

	struct buffer line = { 0 };
	for (size_t i = 0; i < sizeof(run_families) / sizeof(*run_families); i++)
		family_print(&run_families[i], runs, &line);
	for (size_t i = 0; i < sizeof(trouble_families) / sizeof(*trouble_families); i++)
		trouble_print(&trouble_families[i], runs, &line);
	const json_t *owners = json_object_get(status, "owners");
	for (size_t i = 0; i < sizeof(owner_families) / sizeof(*owner_families); i++)
		family_print(&owner_families[i], owners, &line);
	failures_print(owners, &line);
	int rc = line.failed ? error_memory(err) : 0;
	buffer_free(&line);
	return rc;
}
