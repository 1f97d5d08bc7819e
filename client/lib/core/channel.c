/* All that the client does about a daemon that restarts is here: how long it waits for the daemon
 * to come back, how often it tries again, and what it sets up on the new connection. */
#include "client/lib/core/channel.h"

#include "client/lib/core/process.h"
#include "proto/field.h"

#include <poll.h>

/* How long someone else may take to restart a daemon that this client may not start. */
#define RESTART_PATIENCE_MS 30000
#define RESTART_RETRY_MS 20

/* How long a background channel waits for a daemon that has started but is still recovering. */
#define RECOVERY_PATIENCE_MS 600000
#define INTERRUPT_CHECK_MS 1000

/* A request that kills every daemon it meets must end somewhere. */
#define TRIES_MAX 8
#define BACKOFF_MS 25

void channel_open(struct channel *channel, ckpt_client *client)
{
	*channel = (struct channel){ .client = client,
				     .generation = process_generation(),
				     .mutex = PTHREAD_MUTEX_INITIALIZER };
}

void channel_close(struct channel *channel)
{
	connection_close(channel->connection);
	window_close(&channel->window);
	json_decref(channel->pinned);
}

void channel_interrupt(struct channel *channel)
{
	pthread_mutex_lock(&channel->mutex);
	channel->interrupted = true;
	connection_interrupt(channel->connection);
	pthread_mutex_unlock(&channel->mutex);
}

static void replace_connection(struct channel *channel, struct connection *connection)
{
	pthread_mutex_lock(&channel->mutex);
	connection_close(channel->connection);
	channel->connection = connection;
	channel->attached = false;
	if (channel->interrupted)
		connection_interrupt(connection);
	pthread_mutex_unlock(&channel->mutex);
}

void channel_disconnect(struct channel *channel)
{
	replace_connection(channel, NULL);
}

static int await_daemon(struct channel *channel, struct deadline deadline, struct error *err)
{
	bool expected = channel->had_daemon || channel->pinned;
	struct deadline restart = deadline_in(expected ? RESTART_PATIENCE_MS : 0);
	struct deadline recovery = deadline_in(channel->background ? RECOVERY_PATIENCE_MS : 0);
	while (!channel->interrupted) {
		struct connection *connection = NULL;
		struct deadline try =
			channel->background ? deadline_in(INTERRUPT_CHECK_MS) : deadline;
		int rc = client_connect(channel->client, try, &connection, err);
		if (rc == 0)
			replace_connection(channel, connection);

		if (!(rc == -ECONNREFUSED && !deadline_passed(restart)) &&
		    !(rc == ERROR_TIMEOUT && !deadline_passed(recovery))) {
			if (rc == 0 || rc == -ECONNREFUSED)
				channel->had_daemon = rc == 0;
			return rc;
		}
		if (deadline_passed(deadline)) {
			err->code = ERROR_TIMEOUT;
			return error_prefix(err, "timed out waiting for the daemon to come back");
		}
		poll(NULL, 0, RESTART_RETRY_MS);
	}
	return error_set(err, -ECANCELED, "the client was closed");
}

static bool agree_on(const json_t *a, const json_t *b, const char *field)
{
	return json_equal(json_object_get(a, field), json_object_get(b, field));
}

static int pin_again(struct channel *channel, struct deadline deadline, struct error *err)
{
	const json_t *old = channel->pinned;
	json_t *reply = NULL,
	       *json = json_pack("{s:s, s:s, s:o, s:o}", "op", "open", "run",
				 field_text(old, "run"), "which",
				 json_sprintf("id:%lld", field_integer(old, "id")), "owner",
				 json_sprintf("%lld", field_integer(old, "uid")));
	int rc = connection_call(channel->connection, (struct request){ .json = json }, deadline,
				 &reply, NULL, err);

	/* Thinning keeps a checkpoint's UUID, but moves its blobs. The size may change only because
	 * another rank's part has arrived. */
	const json_t *now = json_object_get(reply, "checkpoint");
	bool same = agree_on(old, now, "uuid") && agree_on(old, now, "thinned_by") &&
		    (agree_on(old, now, "logical_bytes") || !agree_on(old, now, "parts"));
	json_decref(reply);
	if (rc == ERROR_NOT_FOUND || (rc == 0 && !same))
		return error_set(err, ERROR_NOT_FOUND,
				 "%s@id:%lld was removed or thinned while the daemon restarted; "
				 "open it again",
				 field_text(old, "run"), field_integer(old, "id"));
	return rc;
}

int channel_connect(struct channel *channel, struct deadline deadline, struct error *err)
{
	if (connection_is_usable(channel->connection))
		return 0;
	channel_disconnect(channel);
	int rc = await_daemon(channel, deadline, err);
	if (rc == 0 && channel->pinned && (rc = pin_again(channel, deadline, err)) < 0)
		channel_disconnect(channel);
	return rc;
}

int channel_retry(struct channel *channel, int (*step)(void *context, struct error *err),
		  void *context, struct deadline deadline, struct error *err)
{
	/* A child has neither the window nor the pin of its parent. */
	if (channel->generation != process_generation())
		return error_set(err, ERROR_INVALID,
				 "this checkpoint was opened before a fork; open it again here");

	for (channel->tries = 0;;) {
		int rc = channel_connect(channel, deadline, err);
		if (rc == 0)
			rc = step(context, err);
		if (rc < 0 && !connection_is_usable(channel->connection))
			channel_disconnect(channel);
		if (rc != ERROR_DISCONNECTED)
			return rc;
		if (++channel->tries == TRIES_MAX)
			return error_prefix(err, "gave up after %d tries; see the daemon's log",
					    TRIES_MAX);
		if (!deadline_passed(deadline))
			poll(NULL, 0, (channel->tries - 1) * BACKOFF_MS);
	}
}

struct call {
	struct channel *channel;
	json_t *request, **reply;
	struct deadline deadline;
	struct buffer *body;
	size_t body_bytes; /* before the first try, which may leave half a reply behind */
};

static int call_step(void *context, struct error *err)
{
	struct call *call = context;
	if (call->body)
		call->body->size = call->body_bytes;
	return connection_call(call->channel->connection,
			       (struct request){ .json = json_incref(call->request) },
			       call->deadline, call->reply, call->body, err);
}

int channel_call(struct channel *channel, json_t *request, struct deadline deadline, json_t **reply,
		 struct buffer *body, struct error *err)
{
	struct call call = { channel, request, reply, deadline, body, body ? body->size : 0 };
	int rc = channel_retry(channel, call_step, &call, deadline, err);
	json_decref(request);
	return rc;
}

int channel_attach(struct channel *channel, uint64_t size_bytes, struct deadline deadline,
		   struct error *err)
{
	struct window *window = &channel->window;
	int rc = 0;
	if (size_bytes != window->size_bytes) {
		window_close(window);
		channel->attached = false;
		rc = window_open(window, size_bytes, client_options(channel->client)->inline_frames,
				 err);
	}
	if (rc < 0 || size_bytes == 0 || channel->attached)
		return rc;

	struct request request = {
		.json = json_pack("{s:s, s:I}", "op", "window", "size", (json_int_t)size_bytes),
		.fd = window->fd >= 0 ? &window->fd : NULL,
	};
	json_t *reply;
	rc = connection_call(channel->connection, request, deadline, &reply, NULL, err);
	if (rc < 0)
		return rc;
	window->shared = json_is_true(json_object_get(reply, "shared"));
	channel->attached = true;
	json_decref(reply);
	return 0;
}
