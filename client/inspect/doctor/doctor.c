#include "client/inspect/doctor/doctor.h"

#include "client/inspect/datum.h"
#include "client/inspect/doctor/check.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void checkup_add(struct checkup *checkup, struct finding finding, const char *format, ...)
{
	char cause[2048];
	va_list arguments;
	va_start(arguments, format);
	vsnprintf(cause, sizeof cause, format, arguments);
	va_end(arguments);

	struct buffer message = { 0 };
	buffer_printf(&message, "%s%s%s", cause, finding.advice ? ". " : "",
		      finding.advice ? finding.advice : "");
	datum_json_append(&checkup->findings, json_pack("{ss so so so so so}", "kind", finding.kind,
							"key", datum_json_text(finding.key), "file",
							datum_json_text(finding.file), "message",
							datum_json_text(buffer_text(&message)),
							"cause", datum_json_text(cause), "advice",
							datum_json_text(finding.advice)));
	buffer_free(&message);
}

bool names_optimizer(const char *name)
{
	for (const char *at = name; (at = strcasestr(at, "opt")); at += 3) {
		bool begins_word = at == name || strchr("._-/", at[-1]);
		if (begins_word && (strncasecmp(at, "optim", 5) == 0 || strchr("._", at[3])))
			return true;
	}
	return false;
}

int doctor_examine(struct catalog *catalog, ckpt_client *client, json_t **findings,
		   struct error *err)
{
	static int (*const gravest_first[])(struct checkup *, struct error *) = {
		check_files, check_coverage,   check_crcs,	check_weights,	check_tails,
		check_nan,   check_progress,   check_optimizer, check_wrappers, check_callables,
		check_views, check_duplicates, check_devices,
	};
	struct checkup checkup = { .client = client, .catalog = catalog, .findings = json_array() };
	int rc = outline_build(catalog, &checkup.root, err);
	for (size_t i = 0; rc == 0 && i < sizeof gravest_first / sizeof *gravest_first; i++)
		rc = gravest_first[i](&checkup, err);
	return datum_json_finish(rc, checkup.findings, findings, err);
}

int doctor_explain_failure(json_t **findings, struct error *err)
{
	if (err->code != -ENODATA && err->code != ERROR_DAMAGED)
		return error_code(err);
	struct finding unfinished = { "unfinished", "", NULL,
				      "Gather the other nodes' parts, or resume from a "
				      "checkpoint that `ckpt ls RUN` shows as complete." };
	struct finding damaged = { "damaged", "", NULL,
				   "`ckpt verify RUN` shows which checkpoints are sound." };
	struct checkup checkup = { .findings = json_array() };
	checkup_add(&checkup, err->code == -ENODATA ? unfinished : damaged, "%s", err->message);
	return datum_json_finish(0, checkup.findings, findings, err);
}
