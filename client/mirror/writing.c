/* A writer's side of the mirror: what comes before and after a save, and the wait for the copy. */
#include "client/lib/core/process.h"
#include "client/mirror/generation.h"
#include "client/mirror/hooks.h"
#include "client/mirror/session.h"
#include "client/mirror/view.h"
#include "proto/field.h"
#include "proto/rules/lineage.h"

#include <sys/param.h>

/* How long a first save waits for the mirror. */
#define FIRST_LOOK_MS 2000

/* A trainer's agent sees the import long before the trainer has made so many saves. */
#define IMPORT_ID_GAP 1000

int mirror_before_save(ckpt_client *client, const char *run, json_t *description, bool is_guest,
		       struct error *err)
{
	struct mirror_session *session;
	int rc = session_find(client, run, &session, err);
	if (rc < 0)
		return rc;
	json_t *continues = json_object_get(description, "continues");
	process_lock();
	bool is_due = description ? !session->has_generation || !field_integer(continues, "last_id")
				  : !session->has_floor;
	json_t *newest = is_due ? json_deep_copy(session->newest) : NULL;
	struct candidate candidate = { .holds_run = session->holds_run,
				       .generation = session->generation };
	process_unlock();
	if (!is_due)
		return 0;

	struct remote_run place;
	struct uuid token;
	struct error trouble;
	json_t *store = NULL, *remote = NULL, *generation = NULL;
	struct deadline deadline = client_deadline(client, 0);
	if ((rc = session_open_remote(client, session, DEADLINE_NEVER, &place, err)) < 0 ||
	    (rc = view_store(client, run, false, deadline, &store, err)) < 0)
		goto out;
	if ((rc = uuid_random(&token)) < 0) {
		error_format_errno(err, rc, "get random bytes");
		goto out;
	}

	/* If the mirror does not answer, the agent will say so. */
	place.remote->deadline = deadline_in(FIRST_LOOK_MS);
	if (session_view_remote(session, &place, store, true, &remote, &trouble) == 0 &&
	    json_array_size(view_checkpoints(remote)) > 0) {
		json_decref(newest);
		newest = json_deep_copy(view_newest(remote));
	}
	const json_t *restored = json_object_get(continues, "restored");
	const json_t *elsewhere = json_object_get(continues, "elsewhere");
	int64_t after_id = MAX(highest_id(view_checkpoints(remote)), field_integer(newest, "id"));
	candidate.position =
		MAX(checkpoint_place(newest).position, checkpoint_place(restored).position);
	candidate.generation = MAX(candidate.generation, position_generation(candidate.position));
	candidate.ranks = field_integer(description, "ranks");

	/* A prune sweeps a lost job's parts only once a higher id is committed. Ranks have agreed
	 * on their id before they save, and by now the highest parts may be their own. */
	if (candidate.ranks <= 1)
		after_id = MAX(after_id, field_integer(remote, "last_id"));

	/* An import must not take the next id of a trainer that is running on another node. */
	if (is_guest && field_integer(description, "step") >= 0 &&
	    field_integer(description, "step") < field_integer(newest, "step") &&
	    after_id > highest_id(view_checkpoints(store)))
		after_id += IMPORT_ID_GAP;
	candidate.writer = candidate.ranks > 1 ? field_text(description, "writer") : token.text;
	if (description && !(generation = generation_choose(&place, store, remote, candidate))) {
		rc = error_memory(err);
		goto out;
	}
	bool is_reached = generation && remote && !field_present(generation, "seen");
	rc = record_amend(client, run, place.remote->address,
			  json_pack("{s:b,s:I,s:{s:O*,s:o*}}", "move", true, "after_id",
				    (json_int_t)MAX(after_id, field_integer(restored, "id")), "set",
				    "generation", generation, "reached",
				    is_reached ? json_true() : NULL),
			  deadline, err);

	/* The daemon judges the save against the mirror's newest too. */
	if (rc == 0 && continues && newest &&
	    place_compare(checkpoint_place(newest), checkpoint_place(elsewhere)) >= 0 &&
	    json_object_set_new(continues, "elsewhere", checkpoint_summary(newest)) < 0)
		rc = error_memory(err);
	process_lock();
	session->has_floor |= rc == 0;
	session->has_generation |= rc == 0 && description;
	process_unlock();
out:
	json_decref(generation);
	json_decref(newest);
	json_decref(store);
	json_decref(remote);
	remote_close(place.remote);
	return rc;
}

void mirror_after_save(ckpt_client *client, const char *run, int64_t id, bool is_guest)
{
	struct mirror_session *session;
	struct error ignored;
	if (session_find(client, run, &session, &ignored) < 0)
		return;
	process_lock();
	session->saved_id = id;
	session->holds_run |= !is_guest;
	process_unlock();
	session_touch(client, session);
}

int mirror_wait(ckpt_client *client, const struct ckpt_mirror_options *options, int64_t timeout_ms)
{
	struct error *err = api_error();
	struct ckpt_mirror_options own;
	int rc = api_options(options, &own, sizeof(own), err);
	struct mirror_wait wait = { client_mirror(client),   own.id, own.whole, own.only_changes,
				    deadline_in(timeout_ms), false };

	/* Sessions are only ever added at the end of the list. */
	process_lock();
	for (struct mirror_session *each = *client_sessions(client); rc == 0 && each;
	     each = each->next) {
		bool has_work = each->changes != each->awaited || (own.whole && each->saved_id);
		process_unlock();
		if (has_work)
			rc = session_wait(client, each, wait, err);
		process_lock();
	}
	process_unlock();
	return rc;
}

int mirror_update(ckpt_client *client, const char *run, bool only_changes, struct error *err)
{
	struct mirror_session *session;
	int rc = session_find(client, run, &session, err);
	struct mirror_wait wait = { .only_changes = only_changes,
				    .deadline = client_deadline(client, 0),
				    .tells_overtaken = true };
	return rc < 0 ? rc : session_wait(client, session, wait, err);
}
