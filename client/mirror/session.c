#include "client/mirror/session.h"

#include "client/lib/core/launch.h"
#include "client/lib/core/origin.h"
#include "client/lib/core/process.h"
#include "client/mirror/hooks.h"
#include "client/mirror/view.h"
#include "proto/field.h"
#include "proto/frame.h"
#include "proto/name.h"
#include "proto/release.h"
#include "proto/rules/lineage.h"
#include "proto/suggest.h"

#include <dirent.h>
#include <linux/limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

#define TOUCH_PATIENCE_MS 5000
#define WAIT_SLICE_MS 100
#define LAUNCHES_MAX 5

static void session_free(struct mirror_session *session)
{
	json_decref(session->newest);
	json_decref(session->spoilt);
	free(session->run);
	free(session);
}

void mirror_free(struct mirror_session *first)
{
	for (struct mirror_session *next; first; first = next) {
		next = first->next;
		session_free(first);
	}
}

int session_find(ckpt_client *client, const char *run, struct mirror_session **session,
		 struct error *err)
{
	run = run ? run : "";
	int rc = run_name_check(run, err);
	if (rc < 0 ||
	    (client_mirror(client) && (rc = remote_check_address(client_mirror(client), err)) < 0))
		return rc;
	process_lock();
	struct mirror_session **link = client_sessions(client);
	while (*link && strcmp((*link)->run, run) != 0)
		link = &(*link)->next;
	struct mirror_session *made = *link ? NULL : calloc(1, sizeof(*made));
	if (made && (made->run = strdup(run)) && (made->spoilt = json_array()))
		*link = made;
	else if (made)
		session_free(made);
	*session = *link;
	process_unlock();
	return *session ? 0 : error_memory(err);
}

void session_tell(struct mirror_session *session, const struct error *notice)
{
	process_lock();
	session->notice = *notice;
	process_unlock();
}

int mirror_notice(ckpt_client *client)
{
	int rc = 0;
	process_lock();
	for (struct mirror_session *each = *client_sessions(client); each && !rc;
	     each = each->next) {
		if ((rc = each->notice.code) < 0)
			*api_error() = each->notice;
		each->notice.code = 0;
	}
	process_unlock();
	return rc;
}

void session_learn(struct mirror_session *session, const json_t *newest, int64_t generation)
{
	process_lock();
	json_decref(session->newest);
	session->newest = json_deep_copy(newest);
	session->generation = MAX(session->generation, generation);
	process_unlock();
}

int session_open_remote(ckpt_client *client, const struct mirror_session *session,
			struct deadline deadline, struct remote_run *run, struct error *err)
{
	*run = (struct remote_run){ 0 };
	int rc = remote_open(client_mirror(client), deadline, &run->remote, err);
	return rc < 0 ? rc : remote_run_init(run, run->remote, session->run, err);
}

/* Appends " Did you mean …?" if the folder has a neighbour with a name like its own. */
static void suggest_folder(const char *folder, struct buffer *hint)
{
	char parent[PATH_MAX];
	const char *name = strrchr(folder, '/') + 1;
	snprintf(parent, sizeof(parent), "%.*s", (int)(name - folder), folder);
	struct suggestion suggestion = { .typed = name };
	struct dirent **entries = NULL;
	int count = scandir(parent, &entries, NULL, NULL);
	for (int i = 0; i < count; i++)
		if (entries[i]->d_name[0] != '.' && entries[i]->d_type != DT_REG)
			suggestion_offer(&suggestion, entries[i]->d_name);
	if (suggestion.best)
		buffer_printf(hint, " Did you mean %s%s?", parent, suggestion.best);
	for (int i = 0; i < count; i++)
		free(entries[i]);
	free((void *)entries);
}

int session_view_remote(struct mirror_session *session, const struct remote_run *run,
			const json_t *store, bool is_training, json_t **remote, struct error *err)
{
	json_t *view = NULL;
	int rc = view_remote(run, &view, err);
	if (rc == 0)
		rc = view_check_intact(json_object_get(store, "mirror"), view, run->name, err);
	if (rc == 0 && field_flag(view, "missing")) {
		const char *folder = run->remote->address;
		struct buffer hint = { 0 };
		struct error notice;
		suggest_folder(folder, &hint);
		if (is_training && origin_is_requeued()) {
			rc = error_set(
				err, ERROR_UNREACHABLE,
				"the mirror %s does not exist, though Slurm has requeued this job; "
				"mount its share, or make the folder if nothing was saved there.%s",
				folder, buffer_text(&hint));
		} else if (is_training) {
			mkdir(folder, 0700); /* if this fails, the first push says why */
			error_format(&notice, ERROR_NO_REMOTE,
				     "the mirror %s does not exist, and is made now. If run \"%s\" "
				     "should "
				     "already be there, stop the job: the path is mistyped, or its "
				     "share is "
				     "not mounted.%s",
				     folder, run->name, buffer_text(&hint));
		} else {
			error_format(&notice, ERROR_NO_REMOTE, "the mirror %s does not exist.%s",
				     folder, buffer_text(&hint));
		}
		if (rc == 0)
			session_tell(session, &notice);
		buffer_free(&hint);
	}
	if (rc < 0)
		json_decref(view);
	else
		*remote = view;
	return rc;
}

/* Decodes one of the errors in an agent's report. */
static int reported(const json_t *state, const char *name, struct error *err)
{
	json_t *field =
		json_object_get(json_object_get(json_object_get(state, "agent"), "report"), name);
	json_t *reply = json_is_object(field) ? json_pack("{s:O}", "error", field) : NULL;
	int rc = frame_error_decode(reply, err);
	json_decref(reply);
	return rc;
}

static bool has_older_agent(const json_t *state)
{
	const json_t *agent = json_object_get(state, "agent");
	return field_flag(agent, "present") &&
	       release_is_older(field_text(agent, "release"), PACKAGE_VERSION);
}

/* Sees that the run has that mirror and an agent, given the reply to a "mirror_wait". An agent that
 * fails, and that another client has started, may merely lack this one's credentials, and one
 * of an older release gives way too. Sets `has_acted` if the reply is out of date now. */
static int provide_agent(ckpt_client *client, struct mirror_session *session, const char *address,
			 const json_t *state, struct deadline deadline, bool *has_acted,
			 struct error *err)
{
	const json_t *agent = json_object_get(state, "agent");
	bool moves = address && strcmp(field_text(state, "address"), address) != 0;
	process_lock();
	bool launches = !field_flag(agent, "present") ||
			(!session->has_launched &&
			 (field_present(json_object_get(agent, "report"), "error") ||
			  has_older_agent(state)));
	session->has_launched |= launches;
	session->has_generation &= !moves && field_flag(state, "has_generation");
	process_unlock();
	*has_acted = moves || launches;

	int rc = moves ? record_amend(client, session->run, address,
				      json_pack("{s:b}", "move", true), deadline, err)
		       : 0;
	if (rc < 0 || !launches)
		return rc;
	const char *arguments[] = {
		"ckpt", "mirror",     "--agent", "--socket", client_socket_path(client),
		"--",	session->run, NULL
	};
	rc = launch_program(NULL, arguments, "to copy to the mirror", deadline, err);
	return rc == ERROR_BUSY ? 0 : rc;
}

void session_touch(ckpt_client *client, struct mirror_session *session)
{
	struct deadline deadline = deadline_in(TOUCH_PATIENCE_MS);
	struct error trouble = { 0 };
	json_t *state = NULL;
	bool has_acted = false;
	int rc = client_call(client,
			     json_pack("{s:s,s:s}", "op", "mirror_wait", "run", session->run),
			     deadline, &state, &trouble);
	if (rc == 0)
		rc = provide_agent(client, session, client_mirror(client), state, deadline,
				   &has_acted, &trouble);

	process_lock();
	session->changes++;
	session->ticket = 0;
	if (rc == 0 && !has_acted && (rc = reported(state, "error", &trouble)) == 0 &&
	    session->saved_id)
		rc = reported(state, "overtaken", &trouble);
	if (rc < 0 && strcmp(trouble.message, session->last_trouble.message) != 0)
		session->notice = trouble;
	if (rc == ERROR_NO_REMOTE && session->notice.code == rc)
		session->notice.code =
			ERROR_UNREACHABLE; /* that code stands for a missing folder */
	session->last_trouble = rc < 0 ? trouble : (struct error){ 0 };
	process_unlock();
	json_decref(state);
}

int session_wait(ckpt_client *client, struct mirror_session *session, struct mirror_wait wait,
		 struct error *err)
{
	process_lock();
	uint64_t changes = session->changes;
	json_int_t ticket = session->ticket;
	bool has_saved = session->saved_id > 0;
	process_unlock();

	/* The requests have time of their own, so that a wait with no time left still asks once. */
	int rc = 0;
	bool is_over = false, has_result = false;
	for (int launches = 0; rc == 0 && !is_over;) {
		int left_ms = deadline_left_ms(wait.deadline);
		json_t *state = NULL;
		rc = client_call(
			client,
			json_pack("{s:s,s:s,s:I,s:i}", "op", "mirror_wait", "run", session->run,
				  "ticket", ticket, "patience_ms",
				  left_ms < 0 ? WAIT_SLICE_MS : MIN(left_ms, WAIT_SLICE_MS)),
			DEADLINE_NEVER, &state, err);
		const json_t *report = json_object_get(json_object_get(state, "agent"), "report");
		ticket = field_integer(state, "ticket");
		bool is_ours =
			field_present(state, "address") &&
			(!wait.address || strcmp(field_text(state, "address"), wait.address) == 0);
		bool replaces = !session->has_launched && has_older_agent(state);
		bool has_ended = is_ours && !replaces && field_integer(report, "ticket") >= ticket;
		bool may_retry = !session->has_launched && field_present(report, "error");
		bool has_acted = false;
		bool is_enough = (wait.id > 0 && field_integer(report, "pushed") >= wait.id) ||
				 (wait.only_changes && field_integer(state, "changes") == 0);
		if (rc < 0 || (is_ours ? is_enough : !wait.address)) {
			is_over = true;
		} else if (has_ended && !may_retry) {
			is_over = has_result = true;
			if ((rc = reported(state, "error", err)) == 0 && has_saved)
				rc = reported(state, "overtaken", err);
			struct error overtaken;
			if (wait.tells_overtaken && reported(state, "overtaken", &overtaken) < 0)
				session_tell(session, &overtaken);
			if (rc == 0 && wait.whole)
				rc = reported(state, "awaited", err);
		} else if (launches == LAUNCHES_MAX) {
			rc = error_set(
				err, -EIO,
				"the process that copies run \"%s\" to its mirror keeps ending",
				session->run);
		} else {
			rc = provide_agent(client, session, wait.address, state, DEADLINE_NEVER,
					   &has_acted, err);
			launches += has_acted;
			ticket = is_ours ? ticket : 0;
		}
		json_decref(state);
		if (rc == 0 && !is_over && deadline_passed(wait.deadline))
			rc = error_set(err, ERROR_TIMEOUT,
				       "timed out waiting until run \"%s\" is copied to its "
				       "mirror; that goes on",
				       session->run);
	}

	process_lock();
	if (session->changes == changes)
		session->ticket = has_result ? 0 : ticket;
	if (has_result && rc == 0)
		session->awaited = changes;
	if (rc < 0 && is_over)
		session->last_trouble = *err;
	process_unlock();

	/* To a caller, ERROR_TIMEOUT means that the work goes on. */
	if (rc == ERROR_TIMEOUT && is_over)
		rc = err->code = ERROR_UNREACHABLE;
	return rc;
}
