/* Reads the parts of a checkpoint from the local daemon, through a channel that keeps the
 * checkpoint pinned. If the daemon restarts, a read goes on from the byte that it had reached. */
#include "client/lib/read/parts.h"

#include "client/lib/read/pin.h"
#include "client/lib/read/scatter.h"
#include "proto/field.h"
#include "proto/limits.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/param.h>

#define READ_WINDOW_BYTES_MIN (256 * KIB)
#define READ_WINDOW_BYTES_MAX (32 * MIB)

struct session {
	struct parts parts;
	ckpt_client *client; /* the session's own, since the caller may close theirs first */
	struct deadline deadline;
	struct channel channel;
};

/* The checkpoint was there when it was opened, and a trainer would take "not found" to mean that
 * the run is new. */
static int stale_if_missing(int rc, struct error *err)
{
	return rc == ERROR_NOT_FOUND ? (err->code = -ESTALE) : rc;
}

static int part_request(struct parts *parts, const char *op, uint32_t rank, json_t **reply,
			struct buffer *body, struct error *err)
{
	struct session *session = (struct session *)parts;
	json_t *request = json_pack("{s:s, s:i}", "op", op, "rank", (int)rank);
	return stale_if_missing(
		channel_call(&session->channel, request, session->deadline, reply, body, err), err);
}

static int reply_malformed(const char *op, struct error *err)
{
	return error_set(err, -EPROTO, "the daemon's reply to \"%s\" is malformed", op);
}

static int session_layout(struct parts *parts, uint32_t rank, struct layout *layout,
			  struct buffer *nan_counts, struct error *err)
{
	json_t *reply = NULL;
	struct buffer body = { 0 };
	int rc = part_request(parts, "layout", rank, &reply, &body, err);

	/* The body is the layout, and then a count of NaNs for each blob. */
	struct cursor in = cursor_over(body.data, body.size);
	size_t size = (size_t)field_integer(reply, "layout_bytes");
	if (rc == 0) {
		const uint8_t *bytes = cursor_take(&in, size);
		rc = bytes ? layout_decode(bytes, size, true, layout, err)
			   : reply_malformed("layout", err);
	}
	if (rc == 0 && in.left != layout->blob_count * sizeof(uint64_t))
		rc = reply_malformed("layout", err);
	if (rc == 0) {
		buffer_put(nan_counts, in.at, in.left);
		rc = nan_counts->failed ? error_memory(err) : 0;
	}
	json_decref(reply);
	buffer_free(&body);
	return rc;
}

static int session_usage(struct parts *parts, uint32_t rank, struct blob_facts *facts,
			 uint32_t count, struct error *err)
{
	struct buffer body = { 0 };
	int rc = part_request(parts, "usage", rank, NULL, &body, err);
	struct cursor in = cursor_over(body.data, body.size);
	for (uint32_t i = 0; rc == 0 && i < count; i++) {
		cursor_copy(&in, facts[i].digest, sizeof(facts[i].digest));
		facts[i].stored_bytes = cursor_u64(&in);
		facts[i].own_bytes = cursor_u64(&in);
	}
	if (rc == 0 && (in.overrun || in.left))
		rc = reply_malformed("usage", err);
	buffer_free(&body);
	return rc;
}

/* The first touch of a window costs as much as several copies, so a large window pays only for a
 * read many times its size. The window never shrinks, and grows by doubling. */
static uint64_t window_wish(const struct session *session, uint64_t read_bytes)
{
	uint64_t useful = MAX(MIN(read_bytes, WINDOW_BYTES_MIN), read_bytes / 16);
	uint64_t wish = READ_WINDOW_BYTES_MIN;
	while (wish < MAX(useful, session->channel.window.size_bytes) &&
	       wish < READ_WINDOW_BYTES_MAX)
		wish *= 2;
	uint64_t limit = client_options(session->client)->staging_bytes;
	return limit ? MIN(wish, MAX(limit, WINDOW_BYTES_MIN)) : wish;
}

struct restore {
	struct session *session;
	uint32_t rank;
	struct scatter scatter;
	struct buffer body;
};

/* Asks the daemon for the next ranges, and sets `size` to their total. */
static int restore_begin(struct session *session, struct restore *restore, uint64_t *size,
			 struct error *err)
{
	restore->body.size = 0;
	*size = scatter_ranges(&restore->scatter, &restore->body);
	if (restore->body.failed)
		return error_memory(err);
	uint64_t wish = window_wish(session, *size);
	struct request request = {
		.json = json_pack("{s:s, s:i, s:I}", "op", "read", "rank", (int)restore->rank,
				  "window", (json_int_t)wish),
		.body = restore->body.data,
		.body_bytes = restore->body.size,
	};
	json_t *reply;
	int rc = connection_call(session->channel.connection, request, session->deadline, &reply,
				 NULL, err);
	if (rc < 0)
		return rc;
	json_int_t granted = field_integer(reply, "window");
	json_decref(reply);
	if (granted <= 0)
		return reply_malformed("read", err);
	if ((uint64_t)granted > READ_WINDOW_BYTES_MAX)
		return error_set(err, -EPROTO, "the daemon granted a larger window than was asked");
	return channel_attach(&session->channel, (uint64_t)granted, session->deadline, err);
}

/* Waits for more bytes and delivers them. Meanwhile the daemon fills the rest of the ring. */
static int restore_more(struct session *session, struct restore *restore, uint64_t *consumed,
			uint64_t size, struct error *err)
{
	json_t *request = json_pack("{s:s, s:I}", "op", "more", "consumed", (json_int_t)*consumed);
	json_t *reply;
	restore->body.size = 0;
	int rc = connection_call(session->channel.connection, (struct request){ .json = request },
				 session->deadline, &reply, &restore->body, err);
	if (rc < 0)
		return rc;
	uint64_t filled = (uint64_t)field_integer(reply, "filled"), fresh = filled - *consumed;
	json_decref(reply);

	const struct window *window = &session->channel.window;
	if (filled <= *consumed || filled > size ||
	    (window->shared ? fresh > window->size_bytes : fresh != restore->body.size))
		return reply_malformed("more", err);
	if (window->shared) {
		uint64_t at = *consumed % window->size_bytes;
		uint64_t before_wrap = MIN(fresh, window->size_bytes - at);
		scatter_deliver(&restore->scatter, window->bytes + at, before_wrap);
		scatter_deliver(&restore->scatter, window->bytes, fresh - before_wrap);
	} else {
		scatter_deliver(&restore->scatter, restore->body.data, fresh);
	}
	session->parts.bytes_read += fresh;
	session->channel.tries = 0;
	*consumed = filled;
	return 0;
}

static int restore_step(void *context, struct error *err)
{
	struct restore *restore = context;
	int rc = 0;
	while (rc == 0 && restore->scatter.done_bytes < restore->scatter.size_bytes) {
		uint64_t size = 0, consumed = 0;
		rc = restore_begin(restore->session, restore, &size, err);
		while (rc == 0 && consumed < size)
			rc = restore_more(restore->session, restore, &consumed, size, err);
	}
	return rc;
}

static int session_read(struct parts *parts, uint32_t rank, const struct stream_read *reads,
			size_t count, struct error *err)
{
	struct session *session = (struct session *)parts;
	struct restore restore = { .session = session, .rank = rank };
	int rc = scatter_open(&restore.scatter, reads, count,
			      client_options(session->client)->copy_threads, err);
	if (rc == 0)
		rc = channel_retry(&session->channel, restore_step, &restore, session->deadline,
				   err);
	scatter_close(&restore.scatter);
	buffer_free(&restore.body);
	return stale_if_missing(rc, err);
}

static void session_close(struct parts *parts)
{
	struct session *session = (struct session *)parts;
	channel_close(&session->channel);
	ckpt_client_close(session->client);
	json_decref(parts->info);
	free(session);
}

static const struct parts_ops session_ops = {
	.layout = session_layout,
	.usage = session_usage,
	.read = session_read,
	.close = session_close,
};

static int ranks_check(struct parts *parts, const struct source_ref *ref, struct error *err)
{
	parts->count = (uint32_t)field_integer(parts->info, "ranks");
	parts_choose(parts, ref);

	const json_t *here = json_object_get(parts->info, "parts");
	size_t rank = parts_first_absent(parts);
	if (ref->remote || rank == parts->count)
		return 0;
	return error_set(err, -ENODATA,
			 "%s@%" JSON_INTEGER_FORMAT " lacks the part of rank %zu: this store holds "
			 "%zu of its %" PRIu32 " parts",
			 field_text(parts->info, "run"), field_integer(parts->info, "step"), rank,
			 json_array_size(here), parts->count);
}

int parts_open_daemon(ckpt_client *client, const struct source_ref *ref, struct deadline deadline,
		      struct parts **parts, struct error *err)
{
	struct session *session = calloc(1, sizeof(*session));
	if (!session)
		return error_memory(err);
	session->parts.ops = &session_ops;
	session->deadline = deadline;
	channel_open(&session->channel, client);
	int rc = pin_open(&session->channel, ref, deadline, err);
	if (rc == 0 && ckpt_client_open(client_options(client), &session->client) < 0)
		rc = error_memory(err);
	if (rc == 0) {
		session->channel.client = session->client;
		session->parts.info = json_incref(session->channel.pinned);
		rc = ranks_check(&session->parts, ref, err);
	}
	if (rc < 0)
		session_close(&session->parts);
	else
		*parts = &session->parts;
	return rc;
}
