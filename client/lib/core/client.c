/* The client handle. It takes no lock of its own, so it works in a child whatever the parent's
 * threads were doing at the fork. */
#include "client/lib/core/client.h"

#include "client/lib/core/default_store.h"
#include "client/lib/core/extra.h"
#include "client/lib/core/launch.h"
#include "client/lib/core/lineage.h"
#include "client/lib/core/settings.h"
#include "client/lib/save/saver.h"
#include "proto/address.h"
#include "proto/field.h"
#include "proto/rules/lineage.h"

#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define CONNECT_RETRY_MS 10
#define RELAUNCH_MS 250
#define LAUNCHES_MAX 8 /* daemons that said "ready" and then were not there */
#define CALL_TRIES_MAX 3

/* How long another daemon may take to recover a store, or to drain its saves and go. */
#define HANDOVER_PATIENCE_MS 300000

struct ckpt_client {
	struct settings settings;
	atomic_bool start_forbidden;
	const char *acts_as; /* a user, or NULL */

	/* client_call takes this connection and puts it back. A thread that finds none here makes
	 * another, so that a slow request delays no other thread. */
	_Atomic(struct connection *) idle;

	_Atomic(struct saver *) saver; /* made at the first use in each process */
	ckpt_lineage *lineages;
	struct mirror_session *sessions;
};

int ckpt_client_open(const struct ckpt_client_options *options, ckpt_client **client)
{
	struct error *err = api_error();
	if (!client)
		return error_set(err, ERROR_INVALID, "ckpt_client_open: `client` is NULL");
	ckpt_client *made = calloc(1, sizeof(*made));
	if (!made)
		return error_memory(err);
	int rc = settings_resolve(options, &made->settings, err);
	if (rc < 0) {
		ckpt_client_close(made);
		return rc;
	}
	*client = made;
	return 0;
}

int client_open_as(const ckpt_client *model, const char *user, ckpt_client **client,
		   struct error *err)
{
	if (ckpt_client_open(client_options(model), client) < 0) {
		*err = *api_error();
		return error_code(err);
	}
	(*client)->start_forbidden = model->start_forbidden;
	(*client)->acts_as = user;
	return 0;
}

void ckpt_client_close(ckpt_client *client)
{
	if (!client)
		return;
	saver_free(client->saver);
	lineages_free(client->lineages);
	const struct extra *extra;
	if (client->sessions && extra_load(&extra, &(struct error){ 0 }) == 0)
		extra->mirror_free(client->sessions);
	connection_close(client->idle);
	settings_free(&client->settings);
	free(client);
}

struct saver *client_saver(ckpt_client *client)
{
	struct saver *saver = client->saver;
	if (saver && !saver_is_inherited(saver))
		return saver;
	struct saver *made = saver_new(client, saver);
	if (!made || atomic_compare_exchange_strong(&client->saver, &saver, made))
		return made;
	saver_free(made);
	return saver;
}

void client_forbid_start(ckpt_client *client)
{
	client->start_forbidden = true;
}

const struct ckpt_client_options *client_options(const ckpt_client *client)
{
	return &client->settings.options;
}

uint64_t client_staging_bytes(const ckpt_client *client)
{
	uint64_t limit_bytes = client_options(client)->staging_bytes;
	return limit_bytes ? limit_bytes : UINT64_MAX;
}

ckpt_lineage **client_lineages(ckpt_client *client)
{
	return &client->lineages;
}

struct mirror_session **client_sessions(ckpt_client *client)
{
	return &client->sessions;
}

const char *client_mirror(const ckpt_client *client)
{
	const char *address = client_options(client)->mirror;
	return address && *address ? address : NULL;
}

const char *client_hidden_store(const ckpt_client *client)
{
	return client->settings.hidden_store;
}

int client_check_lasting(const ckpt_client *client, struct error *err)
{
	if (client->settings.doubt.code == 0 || client_mirror(client))
		return 0;
	*err = client->settings.doubt;
	return error_code(err);
}

const char *client_socket_path(const ckpt_client *client)
{
	return client->settings.socket_path;
}

struct deadline client_deadline(const ckpt_client *client, int64_t timeout_ms)
{
	if (timeout_ms == 0)
		timeout_ms = client->settings.options.timeout_ms;
	return timeout_ms == 0 ? DEADLINE_NEVER : deadline_in(timeout_ms);
}

static int explain_absence(const struct ckpt_client_options *options, struct error *err)
{
	if (options->store)
		return error_set(err, -ECONNREFUSED, "no daemon is running for the store %s",
				 options->store);
	return error_set(err, -ECONNREFUSED,
			 "no daemon listens on %s; start ckptd there, or name a store instead with "
			 "CKPT_STORE",
			 options->socket);
}

int client_connect(ckpt_client *client, struct deadline deadline, struct connection **connection,
		   struct error *err)
{
	if (client->settings.refusal.code < 0) {
		*err = client->settings.refusal;
		return error_code(err);
	}
	const struct ckpt_client_options *options = client_options(client);
	struct deadline patience = deadline_in(HANDOVER_PATIENCE_MS), relaunch = deadline_in(0);
	bool may_upgrade = options->store && !client->start_forbidden;
	for (int launches = 0;;) {
		if (default_store_claim(options->store, err) < 0)
			return error_code(err);
		int rc = connection_open(client->settings.socket_path, deadline, connection, err);

		/* If this release's daemon cannot take over, the older one goes on serving. */
		if (rc == 0 && may_upgrade && connection_has_older_daemon(*connection)) {
			connection_close(*connection);
			*connection = NULL;
			may_upgrade = false;
			launch_daemon(options->daemon_program, options->store, deadline, err);
			continue;
		}
		if (rc == 0 && client->acts_as) {
			json_t *request =
				json_pack("{s:s,s:s}", "op", "become", "owner", client->acts_as);
			rc = connection_call(*connection, (struct request){ .json = request },
					     deadline, NULL, NULL, err);
			if (rc < 0) {
				connection_close(*connection);
				*connection = NULL;
			}
		}
		if (rc != -ECONNREFUSED && rc != ERROR_DISCONNECTED)
			return rc;
		if (rc == -ECONNREFUSED && (!options->store || client->start_forbidden))
			return explain_absence(options, err);
		if (launches == LAUNCHES_MAX)
			return error_prefix(err, "the daemon keeps ending; see %s/%s",
					    options->store, STORE_LOG_NAME);

		if (rc == -ECONNREFUSED && deadline_passed(relaunch)) {
			rc = launch_daemon(options->daemon_program, options->store, deadline, err);
			if (rc == 0) {
				launches++;
				continue;
			}
			if (rc != ERROR_BUSY)
				return rc;
			relaunch = deadline_in(RELAUNCH_MS);
		}
		if (deadline_passed(deadline) || deadline_passed(patience))
			return error_set(
				err, ERROR_TIMEOUT,
				"timed out waiting for the daemon on %s, which is starting "
				"or stopping; see its log",
				client->settings.socket_path);
		poll(NULL, 0, CONNECT_RETRY_MS);
	}
}

/* A request whose reply was lost may have been carried out: "remove latest" must not go twice. */
static bool is_repeatable(const json_t *request)
{
	static const char *const ops[] = { "list",     "runs", "status", "policy",	"next_id",
					   "complete", "job",  "mirror", "mirror_wait", "find" };
	const char *op = json_string_value(json_object_get(request, "op"));
	for (size_t i = 0; op && i < sizeof(ops) / sizeof(*ops); i++)
		if (strcmp(op, ops[i]) == 0)
			return true;
	return false;
}

int client_call(ckpt_client *client, json_t *request, struct deadline deadline, json_t **reply,
		struct error *err)
{
	struct connection *connection = atomic_exchange(&client->idle, NULL);
	int rc, tries = is_repeatable(request) ? CALL_TRIES_MAX : 1;
	do {
		rc = 0;
		if (!connection_is_usable(connection)) {
			connection_close(connection);
			connection = NULL;
			rc = client_connect(client, deadline, &connection, err);
		}
		if (rc == 0)
			rc = connection_call(connection,
					     (struct request){ .json = json_incref(request) },
					     deadline, reply, NULL, err);
	} while (rc == ERROR_DISCONNECTED && --tries);

	/* After a timeout, closing is how the daemon learns that nobody waits for the reply. */
	if (connection_is_usable(connection))
		connection = atomic_exchange(&client->idle, connection);
	connection_close(connection);

	if (rc == ERROR_DISCONNECTED && !is_repeatable(request))
		error_prefix(err, "the request may be only partly done, so make it again");
	json_decref(request);
	return rc;
}

int client_collect(ckpt_client *client, json_t *request, struct deadline deadline, json_t **items,
		   struct error *err)
{
	json_t *all = json_array();
	int rc = all ? 0 : error_memory(err);
	for (bool more = true; rc == 0 && more;) {
		json_t *page = NULL;
		rc = client_call(client, json_incref(request), deadline, &page, err);
		json_t *next = json_object_get(page, "next");
		more = next && !json_is_null(next);
		if (rc == 0 && (json_array_extend(all, json_object_get(page, "items")) < 0 ||
				(more && json_object_set(request, "after", next) < 0)))
			rc = error_set(err, -EPROTO, "cannot read a page of the daemon's listing");
		json_decref(page);
	}
	if (rc == 0 && strcmp(field_text(request, "op"), "list") == 0)
		rc = lineage_sort(all, NULL, err);
	if (rc == 0)
		*items = json_incref(all);
	json_decref(all);
	json_decref(request);
	return rc;
}
