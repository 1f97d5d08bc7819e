/* Turns a fault into a problem, whose message names the file, the format, the cause and what to
 * do. */
#include "client/formats/scan.h"
#include "proto/name.h"

#include <string.h>

#define ADVICE_COPY "copy it again from where it was written, or use an earlier checkpoint"

static const struct {
	const char *kind, *advice;
} wordings[] = {
	[FAULT_TRUNCATED] = { "truncated", "its save or copy was cut short: " ADVICE_COPY },
	[FAULT_DAMAGED] = { "damaged", ADVICE_COPY },
	[FAULT_UNFINISHED] = { "unfinished",
			       "wait for its save to finish, or use an earlier checkpoint" },
	[FAULT_LFS_POINTER] = { "lfs-pointer", "run `git lfs pull` to fetch the real file" },
	[FAULT_HTML] = { "html", "check the address and the credentials, and download it again" },
	[FAULT_MISSING_FILE] = { "missing-file",
				 "gather the files of every node that took part in the save, or "
				 "use an earlier checkpoint" },
	[FAULT_INCONSISTENT] = { "inconsistent",
				 "files of different saves may be mixed: " ADVICE_COPY },
	[FAULT_UNSUPPORTED] = { "unsupported",
				"it can still be stored; to inspect it, save it as safetensors" },
	[FAULT_TOO_LARGE] = { "too-large", "it can still be stored, as plain bytes" },
};

/* Messages quote names from the files, and end up on terminals. */
static void make_printable(char *text)
{
	for (size_t left = strlen(text); left > 0;) {
		uint32_t code_point;
		size_t size = utf8_sequence(text, left, &code_point);

		if (size == 0 || code_point_is_control(code_point)) {
			size = size ? size : 1;
			memset(text, '?', size);
		}
		text += size;
		left -= size;
	}
}

/* A NULL kind stands for any. */
static bool is_reported(const struct scan *scan, const char *kind, const char *file)
{
	const struct problem *earlier = BUFFER_ITEMS(&scan->problems, struct problem);

	for (size_t i = BUFFER_COUNT(&scan->problems, struct problem); i-- > 0;)
		if ((!kind || earlier[i].kind == kind) && strcmp(earlier[i].file, file) == 0)
			return true;
	return false;
}

bool scan_has_problem(const struct scan *scan, const char *file)
{
	return is_reported(scan, NULL, file);
}

int scan_report(struct scan *scan, int rc, const char *file, const char *key, bool unreadable)
{
	enum fault fault = scan->fault;
	struct problem problem = { wordings[fault].kind, file, .unreadable = unreadable };
	struct buffer message = { 0 };

	if (rc >= 0 || fault == FAULT_NONE)
		return rc;
	scan->fault = FAULT_NONE;
	if (BUFFER_COUNT(&scan->problems, struct problem) >= PROBLEMS_MAX)
		return 0;
	if ((fault == FAULT_MISSING_FILE || fault == FAULT_TRUNCATED) &&
	    is_reported(scan, problem.kind, file))
		return 0;

	buffer_printf(&message, "%s", *file ? file : "the folder");
	if (scan->title)
		buffer_printf(&message, " (%s)", scan->title);
	if (*key)
		buffer_printf(&message, ", key \"%.200s\"", key);
	buffer_printf(&message, ": %s; %s", scan->err->message, wordings[fault].advice);

	char *text = message.failed ? NULL : arena_string(scan->arena, buffer_text(&message));
	buffer_free(&message);
	problem.file = arena_string(scan->arena, file);
	problem.key = arena_string(scan->arena, key);
	if (!text || !problem.file || !problem.key)
		return error_memory(scan->err);
	make_printable(text);
	problem.message = text;
	buffer_put(&scan->problems, &problem, sizeof(problem));
	return scan->problems.failed ? error_memory(scan->err) : 0;
}
