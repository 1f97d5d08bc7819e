/* Parts that the local daemon holds. The connection is the pin. If it breaks, the checkpoint is
 * opened again by id, and a transfer goes on from the byte that it had reached. */
#include "client/lib/read/parts.h"

#include "client/lib/core/process.h"
#include "client/lib/core/window.h"
#include "client/lib/read/pin.h"
#include "client/lib/read/scatter.h"
#include "client/lib/save/save.h"
#include "proto/field.h"
#include "proto/limits.h"
#include "proto/name.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/param.h>

#define READ_WINDOW_BYTES_MIN (256 * KIB)
#define READ_WINDOW_BYTES_MAX (32 * MIB)

#define RECONNECTS_MAX 4 /* in a row, with nothing read between them */

struct session {
	struct parts parts;
	ckpt_client *client; /* its own, since the caller may close theirs first */
	struct deadline deadline;
	uint64_t generation;
	struct connection *connection;
	struct window window;
	bool attached; /* the window, to this connection */
};

static int session_connect_again(struct session *session, struct error *err)
{
	connection_close(session->connection);
	session->connection = NULL;
	session->attached = false;
	return client_reconnect(session->client, session->deadline, &session->connection, err);
}

static int session_reopen(struct session *session, struct error *err)
{
	int rc = session_connect_again(session, err);
	if (rc == 0)
		rc = pin_again(session->connection, session->parts.info, session->deadline, err);
	if (rc < 0) {
		connection_close(session->connection);
		session->connection = NULL;
	}
	return rc;
}

/* Runs `step` until it ends otherwise than by losing the daemon. */
static int session_run(struct session *session,
		       int (*step)(struct session *session, void *context, struct error *err),
		       void *context, struct error *err)
{
	if (session->generation != process_generation())
		return error_set(err, ERROR_INVALID,
				 "this checkpoint was opened before a fork; open it again here");
	int rc = ERROR_DISCONNECTED;
	for (int tries = 0; rc == ERROR_DISCONNECTED && tries <= RECONNECTS_MAX; tries++) {
		uint64_t read_before = session->parts.bytes_read;
		rc = tries || !session->connection ? session_reopen(session, err) : 0;
		if (rc == 0)
			rc = step(session, context, err);
		if (session->parts.bytes_read > read_before)
			tries = 0;
	}
	/* It was there when it was opened, and a trainer would take "not found" for a fresh run. */
	if (rc == ERROR_NOT_FOUND)
		rc = err->code = -ESTALE;
	return rc;
}

struct fetch {
	const char *op;
	uint32_t rank;
	json_t *reply;
	struct buffer body;
};

static int fetch_step(struct session *session, void *context, struct error *err)
{
	struct fetch *fetch = context;
	json_t *request = json_pack("{s:s, s:i}", "op", fetch->op, "rank", (int)fetch->rank);
	fetch->body.size = 0;
	return connection_call(session->connection, (struct request){ .json = request },
			       session->deadline, &fetch->reply, &fetch->body, err);
}

static int reply_malformed(const char *op, struct error *err)
{
	return error_set(err, -EPROTO, "the daemon's reply to \"%s\" is malformed", op);
}

static int layout_take(const struct fetch *fetch, struct layout *layout, struct buffer *nan_counts,
		       struct error *err)
{
	struct cursor in = cursor_over(fetch->body.data, fetch->body.size);
	size_t size = (size_t)field_integer(fetch->reply, "layout_bytes");
	const uint8_t *bytes = cursor_take(&in, size);
	if (!bytes)
		return reply_malformed(fetch->op, err);
	int rc = layout_decode(bytes, size, true, layout, err);
	if (rc < 0)
		return rc;
	if (in.left != layout->blob_count * sizeof(uint64_t))
		return reply_malformed(fetch->op, err);
	buffer_put(nan_counts, in.at, in.left);
	return nan_counts->failed ? error_memory(err) : 0;
}

static int session_layout(struct parts *parts, uint32_t rank, struct layout *layout,
			  struct buffer *nan_counts, struct error *err)
{
	struct fetch fetch = { .op = "layout", .rank = rank };
	int rc = session_run((struct session *)parts, fetch_step, &fetch, err);
	if (rc == 0)
		rc = layout_take(&fetch, layout, nan_counts, err);
	json_decref(fetch.reply);
	buffer_free(&fetch.body);
	return rc;
}

static int session_usage(struct parts *parts, uint32_t rank, struct blob_facts *facts,
			 uint32_t count, struct error *err)
{
	struct fetch fetch = { .op = "usage", .rank = rank };
	int rc = session_run((struct session *)parts, fetch_step, &fetch, err);
	struct cursor in = cursor_over(fetch.body.data, fetch.body.size);
	for (uint32_t i = 0; rc == 0 && i < count; i++) {
		cursor_copy(&in, facts[i].digest, sizeof(facts[i].digest));
		facts[i].stored_bytes = cursor_u64(&in);
		facts[i].own_bytes = cursor_u64(&in);
	}
	if (rc == 0 && (in.overrun || in.left))
		rc = reply_malformed(fetch.op, err);
	json_decref(fetch.reply);
	buffer_free(&fetch.body);
	return rc;
}

/* A window's first touch costs several copies, so a large one must be used many times over. It
 * never shrinks, and grows by doubling. */
static uint64_t window_wish(const struct session *session, uint64_t transfer_bytes)
{
	uint64_t useful = MAX(MIN(transfer_bytes, WINDOW_BYTES_MIN), transfer_bytes / 16);
	uint64_t wish = READ_WINDOW_BYTES_MIN;
	while (wish < MAX(useful, session->window.size_bytes) && wish < READ_WINDOW_BYTES_MAX)
		wish *= 2;
	uint64_t limit = client_options(session->client)->staging_bytes;
	return limit ? MIN(wish, MAX(limit, WINDOW_BYTES_MIN)) : wish;
}

static int window_prepare(struct session *session, uint64_t granted, struct error *err)
{
	int rc = 0;
	if (granted != session->window.size_bytes) {
		window_close(&session->window);
		session->attached = false;
		rc = window_open(&session->window, granted,
				 client_options(session->client)->inline_frames, err);
	}
	if (rc == 0 && !session->attached)
		rc = window_attach(&session->window, session->connection, session->deadline, err);
	session->attached = rc == 0;
	return rc;
}

struct restore {
	uint32_t rank;
	struct scatter scatter;
	struct buffer body;
};

/* Asks for the next ranges, which have `size` bytes. */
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
	int rc =
		connection_call(session->connection, request, session->deadline, &reply, NULL, err);
	if (rc < 0)
		return rc;
	json_int_t granted = field_integer(reply, "window");
	json_decref(reply);
	if (granted <= 0)
		return reply_malformed("read", err);
	if ((uint64_t)granted > READ_WINDOW_BYTES_MAX)
		return error_set(err, -EPROTO, "the daemon granted a larger window than was asked");
	return window_prepare(session, (uint64_t)granted, err);
}

/* Waits for more bytes and delivers them. Meanwhile the daemon fills the rest of the ring. */
static int restore_more(struct session *session, struct restore *restore, uint64_t *consumed,
			uint64_t size, struct error *err)
{
	json_t *request = json_pack("{s:s, s:I}", "op", "more", "consumed", (json_int_t)*consumed);
	json_t *reply;
	restore->body.size = 0;
	int rc = connection_call(session->connection, (struct request){ .json = request },
				 session->deadline, &reply, &restore->body, err);
	if (rc < 0)
		return rc;
	uint64_t filled = (uint64_t)field_integer(reply, "filled"), fresh = filled - *consumed;
	json_decref(reply);

	const struct window *window = &session->window;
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
	*consumed = filled;
	return 0;
}

static int restore_step(struct session *session, void *context, struct error *err)
{
	struct restore *restore = context;
	int rc = 0;
	while (rc == 0 && restore->scatter.done_bytes < restore->scatter.size_bytes) {
		uint64_t size = 0, consumed = 0;
		rc = restore_begin(session, restore, &size, err);
		while (rc == 0 && consumed < size)
			rc = restore_more(session, restore, &consumed, size, err);
	}
	return rc;
}

static int session_read(struct parts *parts, uint32_t rank, const struct stream_read *reads,
			size_t count, struct error *err)
{
	struct session *session = (struct session *)parts;
	struct restore restore = { .rank = rank };
	int rc = scatter_open(&restore.scatter, reads, count,
			      client_options(session->client)->copy_threads, err);
	if (rc == 0)
		rc = session_run(session, restore_step, &restore, err);
	scatter_close(&restore.scatter);
	buffer_free(&restore.body);
	return rc;
}

static void session_close(struct parts *parts)
{
	struct session *session = (struct session *)parts;
	connection_close(session->connection);
	window_close(&session->window);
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

static int session_open(struct session *session, ckpt_client *client, const struct source_ref *ref,
			struct error *err)
{
	struct which which;
	int rc = run_name_check(ref->run, err);
	if (rc == 0 && ref->which)
		rc = which_parse(ref->which, &which, err);
	if (rc == 0)
		rc = save_settle(client, ref->run, session->deadline, err);
	if (rc == 0 && ckpt_client_open(client_options(client), &session->client) < 0)
		rc = error_memory(err);
	if (rc == 0)
		rc = client_connect(client, session->deadline, &session->connection, err);
	if (rc == 0)
		rc = pin_open(session->connection, ref, session->deadline, &session->parts.info,
			      err);
	for (int tries = 0; rc == ERROR_DISCONNECTED && tries < RECONNECTS_MAX; tries++) {
		rc = session_connect_again(session, err);
		if (rc == 0)
			rc = pin_open(session->connection, ref, session->deadline,
				      &session->parts.info, err);
	}
	return rc < 0 ? rc : ranks_check(&session->parts, ref, err);
}

int parts_open_daemon(ckpt_client *client, const struct source_ref *ref, struct deadline deadline,
		      struct parts **parts, struct error *err)
{
	struct session *session = calloc(1, sizeof(*session));
	if (!session)
		return error_memory(err);
	session->parts.ops = &session_ops;
	session->deadline = deadline;
	session->generation = process_generation();
	int rc = session_open(session, client, ref, err);
	if (rc < 0)
		session_close(&session->parts);
	else
		*parts = &session->parts;
	return rc;
}
