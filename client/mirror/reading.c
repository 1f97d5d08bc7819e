/* A reader's side of the mirror: opening, listing, tagging and removing what the store and the
 * mirror hold together. Each call looks at both, and asks choose.c what a name means. */
#include "client/lib/core/process.h"
#include "client/lib/save/save.h"
#include "client/mirror/choose.h"
#include "client/mirror/hooks.h"
#include "client/mirror/merge.h"
#include "client/mirror/session.h"
#include "client/mirror/view.h"
#include "client/remote/marks.h"
#include "client/remote/tags.h"
#include "proto/field.h"
#include "proto/frame.h"
#include "proto/name.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* How long a writer's listing waits for the mirror, since it may be part of the training loop. */
#define WRITER_PATIENCE_MS 2000

/* A trainer's retention may take a checkpoint between the choice and the opening. */
#define OPEN_TRIES 4

/* Beside the public CKPT_LOOK flags. Each node of a job makes the same change, so this node's parts
 * of a checkpoint count until it has removed them itself. */
#define LOOK_TO_CHANGE 256

/* Gives {store, remote}: the views of the places that `places` names. */
static int look(ckpt_client *client, struct mirror_session *session, unsigned places,
		struct deadline deadline, json_t **looked, struct error *err)
{
	json_t *store = NULL, *remote = NULL;
	struct remote_run run = { 0 };
	int rc = places & CKPT_LOOK_STORE
			 ? view_store(client, session->run, true, deadline, &store, err)
			 : 0;
	if (rc == 0 && places & CKPT_LOOK_MIRROR && client_mirror(client) &&
	    (rc = session_open_remote(client, session, deadline, &run, err)) == 0)
		rc = session_view_remote(session, &run, store, places & CKPT_LOOK_TO_RESUME,
					 &remote, err);
	size_t index;
	json_t *own;
	json_array_foreach(view_checkpoints(store), index, own)
		if (places & LOOK_TO_CHANGE && view_is_partial(own))
			json_object_del(
				json_object_get(json_object_get(remote, "marks"), MARK_REMOVED),
				field_text(own, "uuid"));
	if (rc == 0 && !(*looked = json_pack("{s:O*,s:O*}", "store", store, "remote", remote)))
		rc = error_memory(err);
	remote_close(run.remote);
	json_decref(store);
	json_decref(remote);
	return rc;
}

/* Asks choose.c, and then acts on what the looks have shown of this client's store, which is that
 * of looks[options->rank]. */
static int decide(ckpt_client *client, struct mirror_session *session, const json_t *looks,
		  const struct ckpt_choose_options *options, bool readable,
		  struct deadline deadline, json_t **answer, struct error *err)
{
	json_t *stores = json_array(), *each, *made = NULL;
	json_t *remote = json_object_get(json_array_get(looks, 0), "remote");
	int64_t generation = view_generation(remote);
	size_t index;
	json_array_foreach(looks, index, each) {
		json_t *store = json_object_get(each, "store");
		json_array_append_new(stores, store ? json_incref(store) : json_null());
		generation = MAX(generation, view_generation(store));
	}
	process_lock();
	json_t *spoilt = json_copy(session->spoilt);
	process_unlock();
	for (size_t i = 0; i < options->spoilt_count; i++)
		json_array_append_new(spoilt, json_string(options->spoilt[i]));
	json_t *question = json_pack(
		"{s:s,s:o,s:O*,s:o*,s:b,s:b,s:o*,s:o,s:o}", "run", session->run, "stores", stores,
		"remote", remote, "which", json_text(options->which), "resuming", options->resuming,
		"readable", readable, "keep_best", json_text(options->keep_best), "spoilt", spoilt,
		"sites", json_sprintf("%016" PRIx64, options->stores));
	int rc = question ? choose(question, &made, err) : error_memory(err);
	json_decref(question);
	if (rc < 0)
		return rc;
	session_learn(session, json_object_get(made, "newest"), generation);
	process_lock();
	json_array_foreach(json_object_get(made, "checkpoints"), index, each)
		if (field_flag(each, "stale"))
			session->stale_id = MAX(session->stale_id, field_integer(each, "id"));
	process_unlock();

	/* A job may have died after its last part was durable, and before it could say so. */
	json_array_foreach(json_object_get(made, "checkpoints"), index, each) {
		if (rc < 0 || !ranks_have(json_object_get(each, "unmarked_at"), options->rank) ||
		    (!field_flag(each, "on_mirror") &&
		     json_array_size(json_object_get(each, "lacking")) > 0))
			continue;
		rc = client_call(client,
				 json_pack("{s:s,s:s,s:I,s:s,s:b}", "op", "complete", "run",
					   session->run, "id", field_integer(each, "id"), "uuid",
					   field_text(each, "uuid"), "nan",
					   field_flag(each, "diverged")),
				 deadline, NULL, err);
		rc = rc == ERROR_NOT_FOUND ? 0 : rc;
	}

	/* It may also have died before its last copy, and this one may have nothing left to save.
	 */
	const json_t *own = json_object_get(json_array_get(looks, options->rank), "store");
	if (options->resuming && options->which && remote) {
		process_lock();
		session->saved_id = 0;
		session->has_floor = false;
		process_unlock();
		if (json_array_size(view_checkpoints(own)) > 0 ||
		    json_array_size(json_object_get(json_object_get(own, "mirror"), "changes")) > 0)
			session_touch(client, session);
	}
	if (rc == 0 && (rc = frame_error_decode(made, err)) == 0 && field_present(made, "notice") &&
	    !(options->resuming && field_flag(made, "pending"))) {
		struct error notice;
		error_format(&notice, ERROR_PART_MISSING, "%s", field_text(made, "notice"));
		session_tell(session, &notice);
	}
	if (rc < 0)
		json_decref(made);
	else
		*answer = made;
	return rc;
}

/* For a process on its own. */
static int find(ckpt_client *client, struct mirror_session *session, unsigned places,
		const struct ckpt_choose_options *options, bool readable, struct deadline deadline,
		json_t **answer, struct error *err)
{
	json_t *looked;
	int rc = look(client, session,
		      places | CKPT_LOOK_STORE | (options->resuming ? CKPT_LOOK_TO_RESUME : 0),
		      deadline, &looked, err);
	if (rc < 0)
		return rc;
	json_t *looks = json_pack("[o]", looked);
	rc = looks ? decide(client, session, looks, options, readable, deadline, answer, err)
		   : error_memory(err);
	json_decref(looks);
	return rc;
}

static bool has_saved(const struct mirror_session *session)
{
	process_lock();
	bool saved = session->saved_id > 0;
	process_unlock();
	return saved;
}

int mirror_open(ckpt_client *client, struct source_ref *ref, const char *keep_best,
		struct deadline deadline, struct source **source, json_t **spoilt,
		struct error *err)
{
	struct mirror_session *session;
	int rc = session_find(client, ref->run, &session, err);
	if (rc < 0 || (rc = save_settle(client, ref->run, deadline, err)) < 0)
		return rc;
	struct ckpt_choose_options options = { .which = ref->which ? ref->which : "latest",
					       .keep_best = keep_best,
					       .resuming = ref->unthinned };
	for (int tries = 1;; tries++) {
		json_t *answer;
		if ((rc = find(client, session, CKPT_LOOK_MIRROR, &options, true, deadline, &answer,
			       err)) < 0)
			return rc;
		if (tries == 1 && options.resuming && field_flag(answer, "pending")) {
			json_decref(answer);
			struct mirror_wait wait = { .address = client_mirror(client),
						    .deadline = deadline };
			if ((rc = session_wait(client, session, wait, err)) < 0)
				return rc;
			continue;
		}
		json_t *chosen = json_object_get(answer, "chosen"),
		       *uuid = json_object_get(chosen, "uuid");
		struct id_name name = id_name(field_integer(chosen, "id"));
		const char *which = name.text;
		struct source_ref copy = *ref;
		copy.which = which;
		copy.remote = field_flag(chosen, "remote") ? client_mirror(client) : NULL;
		copy.remote_only = field_flag(chosen, "prefers_mirror");
		copy.partial &= field_integer(chosen, "ranks") == ref->ranks;
		rc = source_open_stored(client, &copy, deadline, source, err);
		if (rc == ERROR_DAMAGED && !uuid)
			error_format_prefix(err, "%s@%s", ref->run, which);
		if (rc == 0 && !json_equal(json_object_get((*source)->info, "uuid"), uuid)) {
			source_close(*source);
			*source = NULL;
			rc = error_set(err, -ESTALE,
				       "%s@%s was replaced while it was being opened; try again",
				       ref->run, which);
		}

		/* The store remembers the damage that it meets, and the session does so for the
		 * mirror. */
		bool reads_mirror =
			copy.remote_only || json_array_size(json_object_get(chosen, "lacking")) > 0;
		process_lock();
		if (rc == ERROR_DAMAGED && reads_mirror)
			json_array_append_new(session->spoilt, json_deep_copy(uuid));
		if (rc == 0 && reads_mirror)
			*spoilt = json_incref(session->spoilt);
		process_unlock();
		if (rc == 0)
			json_object_update_new(
				(*source)->info,
				json_pack("{s:O*,s:O*,s:O*,s:O*,s:O*}", "metrics",
					  json_object_get(chosen, "metrics"), "meta",
					  json_object_get(chosen, "meta"), "tags",
					  json_object_get(chosen, "tags"), "mirrored",
					  json_object_get(chosen, "mirrored"), "abandoned",
					  json_object_get(chosen, "abandoned")));
		json_decref(answer);
		if ((rc != ERROR_NOT_FOUND && rc != -ESTALE) || tries == OPEN_TRIES)
			return rc == ERROR_NOT_FOUND ? (err->code = -ESTALE) : rc;
	}
}

int mirror_list(ckpt_client *client, const char *run, struct deadline deadline, json_t **items,
		struct error *err)
{
	struct mirror_session *session;
	struct ckpt_choose_options options = { 0 };
	json_t *answer = NULL;
	int rc = session_find(client, run, &session, err);
	if (rc < 0)
		return rc;

	/* The store's saves are waited for first, so that they take none of the mirror's time. */
	json_t *stored = NULL;
	if ((rc = find(client, session, 0, &options, false, deadline, &stored, err)) < 0)
		return rc;
	struct deadline brief = deadline_in(WRITER_PATIENCE_MS);
	rc = find(client, session, CKPT_LOOK_MIRROR, &options, false,
		  has_saved(session) && brief.at_ms < deadline.at_ms ? brief : deadline, &answer,
		  err);

	/* An empty list would let a program start at step 0, so that needs the mirror's word. */
	if (remote_is_down(rc) && json_array_size(view_checkpoints(stored)) > 0) {
		error_format_prefix(err, "only the store's checkpoints of run \"%s\" are listed",
				    run);
		session_tell(session, err);
		answer = json_incref(stored);
		rc = 0;
	}
	if (rc == 0 && json_array_size(view_checkpoints(answer)) == 0)
		rc = error_set(err, ERROR_NOT_FOUND, "there is no run \"%s\", here or in %s", run,
			       client_mirror(client));
	size_t index;
	json_t *entry;
	json_array_foreach(view_checkpoints(answer), index, entry)
		merged_entry_strip(entry);
	if (rc == 0)
		*items = json_incref(view_checkpoints(answer));
	json_decref(stored);
	json_decref(answer);
	return rc;
}

int mirror_find(ckpt_client *client, struct mirror_session *session, const char *which,
		struct deadline deadline, json_t **found, struct error *err)
{
	json_t *answer = NULL;
	int rc = find(client, session, CKPT_LOOK_MIRROR | LOOK_TO_CHANGE,
		      &(struct ckpt_choose_options){ .which = which }, false, deadline, &answer,
		      err);
	if (rc == 0)
		*found = json_incref(json_object_get(answer, "chosen"));
	json_decref(answer);
	return rc;
}

/* Makes a change that has been checked against the mirror, so it holds even on a node that another
 * job has overtaken. */
static int change_found(ckpt_client *client, const char *run, json_t *request, json_t *found,
			struct deadline deadline, struct error *err)
{
	const char *tag = json_string_value(json_object_get(request, "tag"));
	const char *own_tag = json_string_value(json_array_get(json_object_get(found, "tags"), 0));
	bool deletes = field_flag(request, "delete");
	if (deletes && tags_find(found, tag) < 0)
		return error_set(err, ERROR_NOT_FOUND, "%s@%lld has no tag \"%s\"", run,
				 field_integer(found, "step"), tag);
	if (!tag && own_tag && !field_flag(request, "force"))
		return error_set(err, ERROR_BUSY,
				 "%s@%lld is tagged \"%s\"; delete the tag first, or use --force",
				 run, field_integer(found, "step"), own_tag);

	int rc = 0;
	if (field_flag(found, "local")) {
		json_object_set_new(request, "which",
				    json_string(id_name(field_integer(found, "id")).text));
		rc = client_call(client, json_incref(request), deadline, NULL, err);
	}
	if ((rc < 0 && rc != ERROR_NOT_FOUND) || !field_flag(found, "remote"))
		return rc;
	return record_amend(client, run, client_mirror(client),
			    json_pack("{s:O,s:{s:s*,s:b,s:b,s:b}}", "checkpoint", found, "change",
				      "tag", tag, "delete", deletes, "force",
				      field_flag(request, "force"), "informed", true),
			    deadline, err);
}

int mirror_change(ckpt_client *client, json_t *request, struct deadline deadline, struct error *err)
{
	const char *run = field_text(request, "run"), *text = field_text(request, "which");
	struct mirror_session *session;
	struct which which;
	int rc;
	if ((rc = session_find(client, run, &session, err)) < 0 ||
	    (rc = which_parse(text, &which, err)) < 0 ||
	    (rc = record_amend(client, run, client_mirror(client), json_pack("{s:b}", "move", true),
			       deadline, err)) < 0)
		return rc;

	/* A writer's store has its newest checkpoints, so the trainer need not wait for the mirror.
	 * A stale checkpoint there may have the name of another on the mirror, though. */
	process_lock();
	json_t *quick = json_pack("{s:I}", "above_id", (json_int_t)session->stale_id);
	process_unlock();
	json_object_update(quick, request);
	bool is_known_here =
		has_saved(session) && (which.kind == WHICH_ID ||
				       (which.kind != WHICH_BEST && field_present(request, "tag")));
	rc = is_known_here ? client_call(client, json_incref(quick), deadline, NULL, err)
			   : ERROR_NOT_FOUND;
	if (rc == ERROR_NOT_FOUND) {
		json_t *found = NULL;
		struct error here;
		rc = mirror_find(client, session, text, deadline, &found, err);
		bool is_particular = which.kind == WHICH_ID || which.kind == WHICH_STEP ||
				     which.kind == WHICH_TAG;
		if (rc == 0)
			rc = change_found(client, session->run, request, found, deadline, err);
		else if (remote_is_down(rc) && is_particular &&
			 client_call(client, json_incref(quick), deadline, NULL, &here) == 0)
			rc = 0;
		json_decref(found);
	}
	json_decref(quick);
	if (rc == 0)
		session_touch(client, session);
	return rc;
}

static int text_of(json_t *value, int rc, char **json, struct error *err)
{
	if (rc == 0 && !(*json = json_dumps(value, JSON_COMPACT)))
		rc = error_memory(err);
	json_decref(value);
	return rc;
}

int ckpt_look(ckpt_client *client, const char *run, uint32_t places, int64_t timeout_ms,
	      char **json)
{
	struct error *err = api_error();
	if (!client || !json)
		return error_set(err, ERROR_INVALID, "ckpt_look: `client` or `json` is NULL");
	struct mirror_session *session;
	json_t *looked = NULL;
	int rc = session_find(client, run, &session, err);
	struct deadline deadline = deadline_in(timeout_ms);
	if (rc == 0 && (rc = save_settle(client, run, deadline, err)) == 0)
		rc = look(client, session, places, deadline, &looked, err);
	return text_of(looked, rc, json, err);
}

int ckpt_choose(ckpt_client *client, const char *run, const char *const *looks, size_t count,
		const struct ckpt_choose_options *options, char **json)
{
	struct error *err = api_error();
	if (!client || !looks || !json)
		return error_set(err, ERROR_INVALID, "ckpt_choose: a required argument is NULL");
	struct mirror_session *session;
	struct ckpt_choose_options own;
	json_t *all = json_array(), *answer = NULL;
	int rc = api_options(options, &own, sizeof(own), err);
	for (size_t i = 0; rc == 0 && i < count; i++)
		if (json_array_append_new(all, json_loads(looks[i], 0, NULL)) < 0)
			rc = error_set(err, ERROR_INVALID,
				       "ckpt_choose: item %zu is not from ckpt_look", i);
	if (rc == 0 && (rc = session_find(client, run, &session, err)) == 0)
		rc = decide(client, session, all, &own, true, client_deadline(client, 0), &answer,
			    err);
	json_decref(all);
	return text_of(answer, rc, json, err);
}
