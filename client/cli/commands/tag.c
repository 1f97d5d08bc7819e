/* ckpt tag: names a checkpoint, or takes the name away. */
#include "client/cli/field.h"
#include "client/cli/output.h"
#include "client/cli/request.h"
#include "client/remote/revise.h"
#include "proto/name.h"

static int tag_change(struct invocation *call, const struct source_ref *ref, const char *tag,
		      bool deleting, json_t **checkpoint, struct error *err)
{
	struct remote *remote = NULL;
	json_t *reply = NULL;
	int rc = ref->remote
			 ? request_remote(call, &remote, err)
			 : request_call(call,
					json_pack("{sssssssssbsb}", "op", "tag", "run", ref->run,
						  "which", ref->which, "tag", tag, "delete",
						  deleting, "local", option_given(call, "local")),
					&reply, err);
	*checkpoint = json_incref(json_object_get(reply, "checkpoint"));
	request_update_mirror(call, *checkpoint);
	if (remote)
		rc = revise_tag(remote, (struct revision){ .run = ref->run, .which = ref->which },
				tag, deleting, checkpoint, err);
	json_decref(reply);
	remote_close(remote);
	return rc;
}

static int tag_run(struct invocation *call, struct error *err)
{
	const char *tag = call->operands[1];
	bool deleting = option_given(call, "delete");
	struct source_ref ref;
	if (ref_parse(call, call->operands[0], &ref, err) < 0 || tag_check(tag, err) < 0)
		return error_code(err);

	/* Whoever deletes a tag from a bare run means the checkpoint that has it. */
	ref.which = ref.which ? ref.which : deleting ? tag : "latest";
	json_t *checkpoint;
	int rc = tag_change(call, &ref, tag, deleting, &checkpoint, err);
	if (rc < 0)
		return rc;
	long long step = field_integer(checkpoint, "step");
	if (call->json)
		rc = print_json(json_incref(checkpoint), err);
	else if (deleting)
		print_line("Took the tag %s off %s@%lld.", tag, ref.run, step);
	else
		print_line("Tagged %s@%lld as %s.", ref.run, step, tag);
	json_decref(checkpoint);
	return rc;
}

const struct command tag_command = {
	.name = "tag",
	.operands = "REF TAG",
	.operands_min = 2,
	.operands_max = 2,
	.summary = "name a checkpoint, and protect it from retention",
	.description =
		"A tag may be on several checkpoints; RUN@TAG is the one tagged last. A tag\n"
		"cannot look like a step, latest, healthy, best or id:N.",
	.examples = "ckpt tag gpt@1000 release\n"
		    "ckpt tag gpt@best paper\n"
		    "ckpt tag gpt release --delete",
	.options =
		(const struct option_spec[]){
			{ "delete", NULL, "take the tag off; with a bare RUN, off RUN@TAG", false },
			{ "local", NULL, "leave the copy on the run's mirror as it is", false },
			{ "remote", "REMOTE", "tag the copy there, not that in the store", false },
			{ 0 },
		},
	.run = tag_run,
};
