#include "client/mirror/annotate.h"

#include "client/lib/save/save.h"
#include "client/mirror/hooks.h"
#include "client/mirror/session.h"
#include "client/mirror/view.h"
#include "client/remote/revise.h"
#include "proto/name.h"
#include "proto/rules/annotation.h"

#include <string.h>

static int annotate_stored(ckpt_client *client, const struct source_ref *ref, const char *which,
			   const json_t *given, struct deadline deadline, json_t **checkpoint,
			   struct error *err)
{
	json_t *reply;
	int rc = client_call(client,
			     json_pack("{s:s,s:s,s:s,s:s*,s:O*,s:O*}", "op", "annotate", "run",
				       ref->run, "which", which, "owner", ref->owner, "metrics",
				       json_object_get(given, "metrics"), "meta",
				       json_object_get(given, "meta")),
			     deadline, &reply, err);
	if (rc < 0)
		return rc;
	*checkpoint = json_incref(json_object_get(reply, "checkpoint"));
	json_decref(reply);
	return 0;
}

static int annotate_mirrored(ckpt_client *client, const char *run, json_t *found,
			     const json_t *given, struct deadline deadline, json_t **checkpoint,
			     struct error *err)
{
	struct id_name which = id_name(field_integer(found, "id"));
	struct revision revision = { run, which.text, field_text(found, "uuid"), false };
	struct remote *remote = NULL;
	int rc = annotations_set(found, given, err);
	if (rc == 0 && (rc = remote_open(client_mirror(client), deadline, &remote, err)) == 0)
		rc = revise_annotate(remote, revision, found, checkpoint, err);
	remote_close(remote);
	return rc;
}

int annotate_checkpoint(ckpt_client *client, const struct source_ref *ref,
			const struct ckpt_save_options *options, json_t **checkpoint,
			struct error *err)
{
	struct deadline deadline = client_deadline(client, 0);
	const char *text = ref->which ? ref->which : "latest";
	struct mirror_session *session = NULL;
	struct which which;
	json_t *given = NULL, *found = NULL;
	int rc;
	if ((rc = save_describe(ref->run, 0, options, &given, err)) < 0 ||
	    (rc = which_parse(text, &which, err)) < 0 ||
	    (rc = save_settle(client, ref->run, deadline, err)) < 0)
		goto out;

	/* The client's mirror is no place to look for another user's run. */
	if (!client_mirror(client) || (ref->owner && strcmp(ref->owner, "*") != 0)) {
		rc = annotate_stored(client, ref, text, given, deadline, checkpoint, err);
		goto out;
	}
	if ((rc = session_find(client, ref->run, &session, err)) < 0)
		goto out;
	rc = mirror_find(client, session, text, deadline, &found, err);
	bool is_stored = field_flag(found, "local");
	if (is_stored) {
		rc = annotate_stored(client, ref, id_name(field_integer(found, "id")).text, given,
				     deadline, checkpoint, err);
		is_stored = rc != ERROR_NOT_FOUND || !field_flag(found, "remote");
	}
	if (found && !is_stored) {
		rc = annotate_mirrored(client, ref->run, found, given, deadline, checkpoint, err);
		goto out;
	}

	/* While the mirror is down, nobody can tell which checkpoint is the latest or the best. */
	struct error here;
	bool is_particular =
		which.kind == WHICH_ID || which.kind == WHICH_STEP || which.kind == WHICH_TAG;
	if (!found && remote_is_down(rc) && is_particular &&
	    annotate_stored(client, ref, text, given, deadline, checkpoint, &here) == 0)
		rc = 0;
	if (rc == 0)
		session_touch(client, session);
out:
	json_decref(given);
	json_decref(found);
	return rc;
}

int ckpt_annotate(ckpt_client *client, const char *run, const char *which,
		  const struct ckpt_save_options *options)
{
	struct error *err = api_error();
	if (!client || !run)
		return error_set(err, ERROR_INVALID, "ckpt_annotate: `client` or `run` is NULL");
	json_t *checkpoint = NULL;
	int rc = annotate_checkpoint(client, &(struct source_ref){ .run = run, .which = which },
				     options, &checkpoint, err);
	json_decref(checkpoint);
	return rc;
}
