/* ckpt doctor: runs the checks of check.h, and prints what they find. */
#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/cli/text.h"
#include "client/inspect/check.h"
#include "client/inspect/datum.h"

#include <string.h>

#define ALIKE_SHOWN 5

/* The gravest first. */
static int (*const checks[])(struct checkup *checkup, struct error *err) = {
	check_files,	check_coverage,	  check_crcs,	  check_nan,
	check_progress, check_optimizer,  check_wrappers, check_callables,
	check_views,	check_duplicates, check_devices,
};

static bool alike(const json_t *a, const json_t *b)
{
	return json_equal(json_object_get(a, "kind"), json_object_get(b, "kind")) &&
	       json_equal(json_object_get(a, "advice"), json_object_get(b, "advice"));
}

/* A reader's message, which has its advice inside, names its own file and key. */
static void print_cause(const json_t *finding)
{
	const char *file = field_text(finding, "file"), *key = field_text(finding, "key");
	const char *cause = field_text(finding, "cause");
	print(STYLE_RED, "%s: ", field_text(finding, "kind"));
	if (file[0] && !strstr(cause, file))
		print(STYLE_BOLD, "%s: ", file);
	if (key[0] && field_present(finding, "advice"))
		print(STYLE_BOLD, "%s: ", key);
	print_line("%s", cause);
}

/* Findings with the same advice share it. */
static void print_findings(const struct checkup *checkup)
{
	size_t count = json_array_size(checkup->findings), in_group = 0;
	size_t shown = option_given(checkup->call, "all") ? SIZE_MAX : ALIKE_SHOWN;
	for (size_t i = 0; i < count; i++) {
		const json_t *finding = json_array_get(checkup->findings, i);
		if (in_group++ < shown)
			print_cause(finding);
		if (alike(finding, json_array_get(checkup->findings, i + 1)))
			continue;
		if (in_group > shown)
			print_line("  (%zu more: --all)", in_group - shown);
		if (field_present(finding, "advice"))
			print_line("  %s", field_text(finding, "advice"));
		in_group = 0;
	}
	if (count)
		print_line("%s: %zu finding%s", checkup->call->operands[0], count, plural(count));
	else
		print_line("%s: no findings", checkup->call->operands[0]);
}

/* A stored checkpoint that cannot even be opened is what people bring to a doctor. */
static int examine(struct checkup *checkup, struct error *err)
{
	int rc = catalog_open(checkup->call, checkup->call->operands[0], false, &checkup->catalog,
			      err);
	if (rc == -ENODATA || rc == ERROR_DAMAGED) {
		struct finding unfinished = { "unfinished", "", NULL,
					      "Gather the other nodes' parts, or resume from a "
					      "checkpoint that `ckpt ls RUN` shows as complete." };
		struct finding damaged = { "damaged", "", NULL,
					   "`ckpt verify RUN` shows which checkpoints are sound." };
		checkup_add(checkup, rc == -ENODATA ? unfinished : damaged, "%s", err->message);
		return 0;
	}
	if (rc == 0)
		rc = outline_build(&checkup->catalog, &checkup->root, err);
	for (size_t i = 0; rc == 0 && i < sizeof checks / sizeof *checks; i++)
		rc = checks[i](checkup, err);
	return rc;
}

static int doctor_run(struct invocation *call, struct error *err)
{
	struct checkup checkup = { .call = call, .findings = json_array() };
	int rc = examine(&checkup, err);
	if (rc == 0 && !checkup.findings)
		rc = error_memory(err);

	if (rc == 0 && call->json)
		rc = print_json(json_incref(checkup.findings), err);
	else if (rc == 0)
		print_findings(&checkup);
	if (rc == 0 && json_array_size(checkup.findings))
		rc = COMMAND_FOUND;
	json_decref(checkup.findings);
	catalog_close(&checkup.catalog);
	return rc;
}

const struct command doctor_command = {
	.name = "doctor",
	.operands = "SRC",
	.operands_min = 1,
	.operands_max = 1,
	.summary = "find out why a checkpoint is huge or will not load, and what to do",
	.description =
		"Looks for truncated, damaged or unfinished files, NaN, infinite weights,\n"
		"callables, small views of large storages, duplicates, optimizer entries that\n"
		"lack a field, wrapper prefixes, device tags, and weights that have not changed\n"
		"since the previous checkpoint. Exits with 1 if it finds any.",
	.examples = "ckpt doctor ./checkpoint-500\n"
		    "ckpt doctor gpt",
	.options =
		(const struct option_spec[]){
			{ "all", NULL, "list every finding, however many are alike", false },
			{ 0 },
		},
	.run = doctor_run,
};
