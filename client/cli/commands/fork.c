/* ckpt cp and ckpt mv: fork a run from a checkpoint, and rename a run. */
#include "client/cli/commands/put.h"
#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/cli/request.h"
#include "client/lib/save/save.h"
#include "client/mirror/hooks.h"
#include "proto/name.h"

#include <string.h>
#include <unistd.h>

static int cp_run(struct invocation *call, struct error *err)
{
	const char *run = call->operands[1];
	if (strchr(run, '@'))
		return usage_error(call, err, "cp takes a run without @; the copy keeps its step");
	struct source_ref ref;
	ckpt_client *client;
	json_t *found = NULL, *description = NULL, *reply = NULL;
	int rc;
	if ((rc = ref_parse(call, call->operands[0], &ref, err)) < 0 ||
	    (rc = run_name_check(run, err)) < 0 || (rc = request_client(call, &client, err)) < 0 ||
	    (rc = request_call(call,
			       json_pack("{sssssssb}", "op", "find", "run", ref.run, "which",
					 ref.which ? ref.which : "latest", "settle", true),
			       &found, err)) < 0)
		return rc;

	/* To a mirror the copy is a put, which takes its place after what other nodes have saved.
	 */
	const json_t *source = json_object_get(found, "checkpoint");
	long long step = field_integer(source, "step");
	bool mirrors = client_mirror(client) && field_integer(source, "uid") == geteuid();
	if ((rc = save_describe(run, step < 0 ? 0 : step, NULL, &description, err)) < 0 ||
	    (mirrors && (rc = mirror_before_save(client, run, description, true, err)) < 0))
		goto out;
	rc = request_call(
		call,
		json_pack("{sssssssssssO*}", "op", "copy", "run", ref.run, "which",
			  id_name(field_integer(source, "id")).text, "to", run, "uuid",
			  field_text(description, "uuid"), "elsewhere",
			  json_object_get(json_object_get(description, "continues"), "elsewhere")),
		&reply, err);
	if (rc < 0)
		goto out;

	json_t *copy = json_object_get(reply, "checkpoint");
	if (mirrors)
		mirror_after_save(client, run, field_integer(copy, "id"), true);
	if (field_flag(copy, "thinned"))
		print_diagnostic("warning: %s@%lld was thinned, so the copy lacks part of what was "
				 "saved",
				 ref.run, step);
	if (call->json)
		rc = print_json(json_incref(copy), err);
	else
		print_line("Copied %s@%lld to %s@%lld%s.", ref.run, step, run, step,
			   field_present(json_object_get(copy, "lineage"), "position")
				   ? " as history"
				   : "");
	if (rc == 0)
		rc = put_await_mirror(client, err);
out:
	json_decref(found);
	json_decref(description);
	json_decref(reply);
	return rc;
}

static int mv_run(struct invocation *call, struct error *err)
{
	const char *old = call->operands[0], *new = call->operands[1];
	if (strchr(old, '@') || strchr(new, '@'))
		return usage_error(call, err,
				   "mv renames a whole run; `ckpt cp` copies one checkpoint");
	json_t *reply;
	int rc;
	if ((rc = run_name_check(old, err)) < 0 || (rc = run_name_check(new, err)) < 0 ||
	    (rc = request_call(call, json_pack("{ssssss}", "op", "rename", "run", old, "to", new),
			       &reply, err)) < 0)
		return rc;
	if (field_present(reply, "warning"))
		print_diagnostic("warning: the run is renamed, but some of its files still have "
				 "the old name: %s",
				 field_text(reply, "warning"));
	if (field_present(reply, "mirror"))
		print_diagnostic("%s keeps its copy under the old name. The next job or `ckpt "
				 "mirror` copies the run there under the new one",
				 field_text(reply, "mirror"));
	if (call->json)
		rc = print_json(json_pack("{sssssO?}", "run", new, "renamed_from", old, "mirror",
					  json_object_get(reply, "mirror")),
				err);
	else
		print_line("Renamed %s to %s.", old, new);
	json_decref(reply);
	return rc;
}

const struct command cp_command = {
	.name = "cp",
	.operands = "REF RUN",
	.operands_min = 2,
	.operands_max = 2,
	.summary = "copy a checkpoint into another run, without copying its data",
	.description =
		"The copy keeps its step, metrics and metadata, and records where it came from.\n"
		"Any program may resume the new run. Nothing is replaced: in a run that has gone\n"
		"past that step, the copy is history.",
	.examples = "ckpt cp gpt@1200 gpt-low-lr\n"
		    "ckpt cp gpt@best releases",
	.run = cp_run,
};

const struct command mv_command = {
	.name = "mv",
	.operands = "RUN RUN",
	.operands_min = 2,
	.operands_max = 2,
	.summary = "rename a run",
	.description = "The run must not be in use, and the new name must be free. A mirror keeps\n"
		       "its copy under the old name.",
	.examples = "ckpt mv test gpt-baseline",
	.run = mv_run,
};
