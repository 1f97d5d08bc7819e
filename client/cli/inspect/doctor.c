/* ckpt doctor: prints the findings of doctor_examine, grouped by their advice. */
#include "client/inspect/doctor/doctor.h"
#include "client/cli/field.h"
#include "client/cli/inspect/operand.h"
#include "client/cli/output.h"
#include "client/cli/text.h"

#include <string.h>

#define ALIKE_SHOWN 5

static bool alike(const json_t *a, const json_t *b)
{
	return json_equal(json_object_get(a, "kind"), json_object_get(b, "kind")) &&
	       json_equal(json_object_get(a, "advice"), json_object_get(b, "advice"));
}

/* Prints a finding, with its file and key unless the cause, as a reader wrote it, names them. */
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
static void print_findings(const struct invocation *call, const json_t *findings)
{
	size_t count = json_array_size(findings), in_group = 0;
	size_t shown = option_given(call, "all") ? SIZE_MAX : ALIKE_SHOWN;
	for (size_t i = 0; i < count; i++) {
		const json_t *finding = json_array_get(findings, i);
		if (in_group++ < shown)
			print_cause(finding);
		if (alike(finding, json_array_get(findings, i + 1)))
			continue;
		if (in_group > shown)
			print_line("  (%zu more: --all)", in_group - shown);
		if (field_present(finding, "advice"))
			print_line("  %s", field_text(finding, "advice"));
		in_group = 0;
	}
	if (count)
		print_line("%s: %zu finding%s", call->operands[0], count, plural(count));
	else
		print_line("%s: no findings", call->operands[0]);
}

static int doctor_run(struct invocation *call, struct error *err)
{
	struct catalog catalog = { 0 };
	json_t *findings = NULL;
	int rc = operand_open(call, call->operands[0], false, &catalog, err);
	if (rc < 0)
		rc = doctor_explain_failure(&findings, err);
	else if (!catalog.source->problem_count && catalog_holds_state(catalog.source))
		rc = operand_note_foreign(catalog.source, err);
	if (rc == 0 && !findings)
		rc = doctor_examine(&catalog, call->client, &findings, err);

	if (rc == 0 && call->json)
		rc = print_json(json_incref(findings), err);
	else if (rc == 0)
		print_findings(call, findings);
	if (rc == 0 && json_array_size(findings))
		rc = COMMAND_FOUND;
	json_decref(findings);
	catalog_close(&catalog);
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
