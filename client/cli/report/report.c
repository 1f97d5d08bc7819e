/* ckpt report: one static page about the node and its runs. */
#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/cli/report/page.h"
#include "client/cli/request.h"
#include "client/cli/text.h"
#include "client/files/target.h"
#include "client/formats/scan.h"
#include "proto/frame.h"

#include <libgen.h>
#include <stdlib.h>
#include <sys/param.h>

/* Runs in grave trouble come first, and then the larger. */
static int run_compare(const void *one, const void *other)
{
	const json_t *a = *(json_t *const *)one, *b = *(json_t *const *)other;
	long long larger = field_integer(b, "stored_bytes") - field_integer(a, "stored_bytes");
	if (field_trouble_is_grave(a) != field_trouble_is_grave(b))
		return field_trouble_is_grave(a) ? -1 : 1;
	return larger ? (larger > 0) - (larger < 0)
		      : strcmp(field_text(a, "run"), field_text(b, "run"));
}

static int runs_sort(struct invocation *call, json_t *runs, struct error *err)
{
	size_t count = json_array_size(runs);
	json_t **list = arena_array(&call->arena, count + 1, sizeof(json_t *));
	if (!list)
		return error_memory(err);
	for (size_t i = 0; i < count; i++)
		list[i] = json_incref(json_array_get(runs, i));
	qsort(list, count, sizeof(json_t *), run_compare);
	for (size_t i = 0; i < count; i++)
		json_array_set_new(runs, i, list[i]);
	return 0;
}

static int page_fill(void *context, uint8_t *out, size_t capacity, size_t *size, struct error *err)
{
	(void)err;
	struct buffer *left = context;
	*size = MIN(capacity, left->size);
	memcpy(out, left->data, *size);
	left->data += *size;
	left->size -= *size;
	return 0;
}

/* A browser or a web server sees the old page or the new, and never half of one. */
static int page_write(struct invocation *call, const char *path, struct buffer page,
		      struct error *err)
{
	char *folder = arena_string(&call->arena, path), *name = arena_string(&call->arena, path);
	if (!folder || !name || page.failed)
		return error_memory(err);
	struct file file = { .name = basename(name),
			     .kind = FILE_REGULAR,
			     .size_bytes = page.size };
	struct target_plan plan = { .folder = dirname(folder),
				    .files = &file,
				    .file_count = 1,
				    .overwrite = true,
				    .fill = page_fill,
				    .context = &page };
	return target_write(&plan, err);
}

static int report_run(struct invocation *call, struct error *err)
{
	const char *path = call->operands[0];
	if (!name_ends_with(path, ".html") && !name_ends_with(path, ".htm"))
		return usage_error(call, err,
				   "report writes a page; end the name \"%s\" with .html", path);

	json_t *status = NULL, *runs = NULL;
	struct buffer page = { 0 };
	int rc;
	if ((rc = request_call(call, json_pack("{ss}", "op", "status"), &status, err)) == 0 &&
	    (rc = request_runs(call, &runs, err)) == 0 && (rc = runs_sort(call, runs, err)) == 0)
		page_begin(&page, status, runs);
	size_t count = json_array_size(runs);
	for (size_t i = 0; rc == 0 && i < count; i++) {
		/* A run that has been removed meanwhile has no checkpoints. */
		json_t *checkpoints = NULL;
		rc = request_checkpoints(call, json_array_get(runs, i), &checkpoints, err);
		rc = rc == ERROR_NOT_FOUND ? 0 : rc;
		page_add_run(&page, i, json_array_get(runs, i), checkpoints);
		json_decref(checkpoints);
	}
	page_end(&page);
	if (rc == 0)
		rc = page_write(call, path, page, err);

	if (rc == 0 && call->json)
		rc = print_json(json_pack("{sosIsI}", "file", json_text(path), "runs",
					  (json_int_t)count, "bytes", (json_int_t)page.size),
				err);
	else if (rc == 0)
		print_line("Wrote %s, with %zu run%s.", path, count, plural(count));
	buffer_free(&page);
	json_decref(status);
	json_decref(runs);
	return rc;
}

const struct command report_command = {
	.name = "report",
	.operands = "FILE.html",
	.operands_min = 1,
	.operands_max = 1,
	.summary = "write a page that plots the node's use and each run",
	.description =
		"The page needs no server and no network. It has each run's metrics, sizes and\n"
		"kept steps, and marks rollbacks and divergence. It replaces FILE.html.",
	.examples = "ckpt report node.html\n"
		    "ckpt report alice.html --owner alice",
	.run = report_run,
};
