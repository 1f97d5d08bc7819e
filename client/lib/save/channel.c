/* Keeps a channel connected, and its window the size that the daemon grants. */
#include "client/lib/save/channel.h"

#include "proto/limits.h"

#include <poll.h>
#include <sys/param.h>

#define WINDOW_GRAIN_BYTES (64 * KIB)
#define SLACK_DIVISOR 128

#define RECOVERY_PATIENCE_MS 600000 /* for a daemon that has started to answer */
#define INTERRUPT_CHECK_MS 1000

void channel_open(struct channel *channel, ckpt_client *client)
{
	*channel = (struct channel){ .client = client };
	pthread_mutex_init(&channel->mutex, NULL);
}

void channel_close(struct channel *channel)
{
	channel_disconnect(channel);
	window_close(&channel->window);
	window_close(&channel->original);
	pthread_mutex_destroy(&channel->mutex);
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

/* A resend has no deadline, so it connects in short tries, between which it can be interrupted. */
static int reconnect(struct channel *channel, struct deadline deadline, struct error *err)
{
	struct deadline restart = deadline_in(channel->had_daemon ? RESTART_PATIENCE_MS : 0);
	struct deadline recovery = deadline_in(channel->resending ? RECOVERY_PATIENCE_MS : 0);
	channel_disconnect(channel);
	while (!channel->interrupted) {
		struct connection *connection = NULL;
		struct deadline try =
			channel->resending ? deadline_in(INTERRUPT_CHECK_MS) : deadline;
		int rc = client_connect(channel->client, try, &connection, err);
		if (rc == 0)
			replace_connection(channel, connection);

		if (!(rc == -ECONNREFUSED && !deadline_passed(restart)) &&
		    !(rc == ERROR_TIMEOUT && !deadline_passed(recovery))) {
			channel->had_daemon =
				rc != -ECONNREFUSED && (rc == 0 || channel->had_daemon);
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

static void drop_window(struct channel *channel)
{
	if (channel->resending && !channel->original.bytes) {
		channel->original = channel->window;
		channel->window = (struct window){ 0 };
	}
	window_close(&channel->window);
	channel->attached = channel->lent = false;
}

static uint64_t granted_bytes(const json_t *reply)
{
	return MAX(json_integer_value(json_object_get(reply, "window")), 0);
}

int channel_accept(struct channel *channel, const json_t *reply, uint64_t stream_bytes,
		   struct deadline deadline, struct error *err)
{
	uint64_t size_bytes = granted_bytes(reply);
	if (size_bytes < MIN(stream_bytes, WINDOW_BYTES_MIN))
		return error_set(err, -EPROTO, "the daemon granted too small a window");
	if (size_bytes > MAX(channel->most_asked_bytes, WINDOW_BYTES_MIN))
		return error_set(err, -EPROTO, "the daemon granted a larger window than was asked");

	int rc = 0;
	if (size_bytes != channel->window.size_bytes) {
		drop_window(channel);
		rc = window_open(&channel->window, size_bytes,
				 client_options(channel->client)->inline_frames, err);
	}
	if (rc == 0 && size_bytes && !channel->attached) {
		rc = window_attach(&channel->window, channel->connection, deadline, err);
		channel->attached = rc == 0;
	}
	return rc;
}

uint64_t channel_window_bytes(uint64_t stream_bytes, uint64_t limit_bytes)
{
	uint64_t roomy = stream_bytes + stream_bytes / SLACK_DIVISOR + WINDOW_GRAIN_BYTES;
	return MIN(roundup(roomy, WINDOW_GRAIN_BYTES), limit_bytes);
}

int channel_prepare(struct channel *channel, uint64_t stream_bytes, uint64_t limit_bytes,
		    bool whole, struct deadline deadline, struct error *err)
{
	int rc = connection_is_usable(channel->connection) ? 0 : reconnect(channel, deadline, err);
	if (rc < 0)
		return rc;
	if (channel->lent && !channel->resending)
		drop_window(channel);

	uint64_t wanted = channel->window.size_bytes;
	if (wanted == 0 || wanted < MIN(stream_bytes, limit_bytes))
		wanted = channel_window_bytes(stream_bytes, limit_bytes);
	else if (channel->attached)
		return 0;

	channel->most_asked_bytes = MAX(channel->most_asked_bytes, wanted);
	json_t *reply, *json = json_pack("{s:s, s:I}", "op", "reserve", "size", (json_int_t)wanted);
	rc = connection_call(channel->connection, (struct request){ .json = json }, deadline,
			     &reply, NULL, err);
	if (rc < 0)
		return rc;
	if (whole && granted_bytes(reply) < stream_bytes)
		rc = error_set(err, -EAGAIN,
			       "the daemon's staging has no room for the whole state");
	else
		rc = channel_accept(channel, reply, stream_bytes, deadline, err);
	json_decref(reply);
	return rc;
}
