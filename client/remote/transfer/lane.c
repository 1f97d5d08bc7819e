/* Bytes pass through the window where it is shared and has room, and else in frames. */
#include "client/remote/transfer/lane.h"

#include "client/lib/save/save.h"
#include "proto/field.h"
#include "proto/name.h"

#define RECONNECTS_MAX 4

static void lane_disconnect(struct lane *lane)
{
	connection_close(lane->connection);
	lane->connection = NULL;
	lane->attached = false;
}

void lane_close(struct lane *lane)
{
	lane_disconnect(lane);
	window_close(&lane->window);
	json_decref(lane->checkpoint);
	lane->checkpoint = NULL;
	buffer_free(&lane->request_body);
	buffer_free(&lane->reply_body);
}

static int window_share(struct lane *lane, struct error *err)
{
	struct request request = { .json = json_pack("{s:s,s:I}", "op", "reserve", "size",
						     (json_int_t)LANE_BYTES) };
	int rc = connection_call(lane->connection, request, lane->deadline, NULL, NULL, err);
	if (rc == 0)
		rc = window_attach(&lane->window, lane->connection, lane->deadline, err);
	lane->attached = rc == 0;
	return rc;
}

static int lane_connect(struct lane *lane, struct error *err)
{
	int rc = 0;
	if (!connection_is_usable(lane->connection)) {
		bool had_daemon = lane->connection || lane->checkpoint;
		lane_disconnect(lane);
		rc = (had_daemon ? client_reconnect : client_connect)(lane->client, lane->deadline,
								      &lane->connection, err);
		if (rc == 0 && lane->checkpoint)
			rc = pin_again(lane->connection, lane->checkpoint, lane->deadline, err);
	}
	if (rc == 0 && lane->window.bytes && lane->window.fd >= 0 && !lane->attached)
		rc = window_share(lane, err);
	if (rc < 0)
		lane_disconnect(lane);
	return rc;
}

/* Runs `step` until it ends otherwise than by losing the daemon. */
static int lane_run(struct lane *lane,
		    int (*step)(struct lane *lane, void *context, struct error *err), void *context,
		    struct error *err)
{
	int rc = ERROR_DISCONNECTED;
	for (int tries = 0; rc == ERROR_DISCONNECTED && tries <= RECONNECTS_MAX; tries++)
		if ((rc = lane_connect(lane, err)) == 0)
			rc = step(lane, context, err);
	return rc;
}

struct call {
	json_t *request, **reply;
	struct buffer *body;
	size_t body_bytes; /* before the call */
};

static int call_step(struct lane *lane, void *context, struct error *err)
{
	struct call *call = context;
	if (call->body)
		call->body->size = call->body_bytes;
	return connection_call(lane->connection,
			       (struct request){ .json = json_incref(call->request) },
			       lane->deadline, call->reply, call->body, err);
}

int lane_call(struct lane *lane, json_t *request, json_t **reply, struct buffer *body,
	      struct error *err)
{
	struct call call = { request, reply, body, body ? body->size : 0 };
	int rc = lane_run(lane, call_step, &call, err);
	json_decref(request);
	return rc;
}

static int pin_step(struct lane *lane, void *ref, struct error *err)
{
	return pin_open(lane->connection, ref, lane->deadline, &lane->checkpoint, err);
}

int lane_pin(struct lane *lane, const struct source_ref *ref, struct error *err)
{
	int rc;
	if ((rc = run_name_check(ref->run ? ref->run : "", err)) < 0 ||
	    (rc = save_settle(lane->client, ref->run, lane->deadline, err)) < 0)
		return rc;
	return lane_run(lane, pin_step, (void *)ref, err);
}

int lane_room(struct lane *lane, uint8_t **room, struct error *err)
{
	int rc = lane->window.bytes ? 0
				    : window_open(&lane->window, LANE_BYTES,
						  client_options(lane->client)->inline_frames, err);
	*room = lane->window.bytes;
	return rc;
}

struct exchange {
	const struct chunk_run *run;
	bool decodes;
	uint32_t rank;
	size_t sound_count;
	const uint8_t *bytes;
};

static int exchange_step(struct lane *lane, void *context, struct error *err)
{
	struct exchange *exchange = context;
	const struct chunk_run *run = exchange->run;
	size_t in_bytes = exchange->decodes ? run->record_bytes : 0;
	size_t out_bytes = exchange->decodes ? run->plain_bytes : run->record_bytes;
	bool in_window = lane->window.shared && in_bytes + out_bytes <= LANE_BYTES;

	lane->request_body.size = lane->reply_body.size = 0;
	buffer_put(&lane->request_body, run->entries, run->count * sizeof(*run->entries));
	buffer_put(&lane->request_body, lane->window.bytes, in_window ? 0 : in_bytes);
	if (lane->request_body.failed)
		return error_memory(err);
	struct request request = {
		.json = json_pack("{s:s,s:i,s:I,s:I,s:b}", "op",
				  exchange->decodes ? "decode" : "records", "rank",
				  (int)exchange->rank, "first", (json_int_t)run->first, "count",
				  (json_int_t)run->count, "window", in_window),
		.body = lane->request_body.data,
		.body_bytes = lane->request_body.size,
	};
	json_t *reply;
	int rc = connection_call(lane->connection, request, lane->deadline, &reply,
				 &lane->reply_body, err);
	if (rc < 0)
		return rc;
	exchange->sound_count =
		exchange->decodes ? (size_t)field_integer(reply, "sound") : run->count;
	json_decref(reply);
	exchange->bytes = in_window ? lane->window.bytes + in_bytes : lane->reply_body.data;
	if (exchange->sound_count > run->count ||
	    (!in_window && exchange->sound_count == run->count &&
	     lane->reply_body.size != out_bytes))
		return error_set(err, -EPROTO, "the daemon's reply has the wrong size");
	return 0;
}

int lane_records(struct lane *lane, uint32_t rank, const struct chunk_run *run,
		 const uint8_t **records, struct error *err)
{
	struct exchange exchange = { .run = run, .rank = rank };
	uint8_t *room;
	int rc = lane_room(lane, &room, err);
	if (rc == 0)
		rc = lane_run(lane, exchange_step, &exchange, err);
	*records = exchange.bytes;
	return rc;
}

int lane_decode(struct lane *lane, const struct chunk_run *run, size_t *sound_count,
		const uint8_t **plain, struct error *err)
{
	struct exchange exchange = { .run = run, .decodes = true };
	int rc = lane_run(lane, exchange_step, &exchange, err);
	*sound_count = exchange.sound_count;
	*plain = exchange.bytes;
	return rc;
}
