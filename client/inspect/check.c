/* Collects the findings of the checks. */
#include "client/inspect/check.h"

#include "client/inspect/datum.h"

#include <stdarg.h>
#include <stdio.h>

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
