/* Bytes pass through the window if the daemon shares it and they fit, and otherwise in frames. */
#include "client/remote/transfer/records.h"

#include "client/remote/sha256.h"
#include "proto/field.h"

void records_open(struct records *records, ckpt_client *client, json_t *pinned,
		  struct deadline deadline)
{
	*records = (struct records){ .deadline = deadline };
	channel_open(&records->channel, client);
	records->channel.pinned = json_incref(pinned);
}

void records_close(struct records *records)
{
	channel_close(&records->channel);
	buffer_free(&records->request_body);
	buffer_free(&records->reply_body);
}

int records_room(struct records *records, uint8_t **room, struct error *err)
{
	struct channel *channel = &records->channel;
	int rc = channel->window.bytes
			 ? 0
			 : window_open(&channel->window, RECORDS_WINDOW_BYTES,
				       client_options(channel->client)->inline_frames, err);
	*room = channel->window.bytes;
	return rc;
}

static void body_begin(struct records *records, const struct chunk_run *run)
{
	records->request_body.size = records->reply_body.size = 0;
	buffer_put(&records->request_body, run->entries, run->count * sizeof(*run->entries));
	buffer_put(&records->request_body, run->bases, run->bases ? run->count * SHA256_BYTES : 0);
}

struct question {
	struct records *records;
	struct request request;
};

static int question_step(void *context, struct error *err)
{
	struct question *question = context;
	struct records *records = question->records;
	records->reply_body.size = 0;
	json_incref(question->request.json);
	return connection_call(records->channel.connection, question->request, records->deadline,
			       NULL, &records->reply_body, err);
}

/* Makes a request that needs no window, and takes `json`. */
static int ask(struct records *records, json_t *json, const struct buffer *body, size_t reply_bytes,
	       struct error *err)
{
	struct question question = {
		records, { .json = json, .body = body->data, .body_bytes = body->size }
	};
	int rc = body->failed ? error_memory(err)
			      : channel_retry(&records->channel, question_step, &question,
					      records->deadline, err);
	json_decref(json);
	if (rc == 0 && records->reply_body.size != reply_bytes)
		return error_set(err, -EPROTO, "the daemon's reply has the wrong size");
	return rc;
}

int records_measure_deltas(struct records *records, uint32_t rank, const struct chunk_run *run,
			   const struct chunk_entry **measured, struct error *err)
{
	body_begin(records, run);
	int rc = ask(records,
		     json_pack("{s:s,s:i,s:I,s:I}", "op", "deltas", "rank", (int)rank, "first",
			       (json_int_t)run->first, "count", (json_int_t)run->count),
		     &records->request_body, run->count * sizeof(**measured), err);
	*measured = BUFFER_ITEMS(&records->reply_body, struct chunk_entry);
	return rc;
}

int records_find_stored(struct records *records, const struct buffer *digests,
			const uint8_t **stored, struct error *err)
{
	int rc = ask(records, json_pack("{s:s}", "op", "stored"), digests,
		     digests->size / SHA256_BYTES, err);
	*stored = records->reply_body.data;
	return rc;
}

struct exchange {
	struct records *records;
	const struct chunk_run *run;
	bool decodes;
	uint32_t rank;
	size_t sound_count;
	const uint8_t *bytes;
};

static int exchange_step(void *context, struct error *err)
{
	struct exchange *exchange = context;
	struct records *records = exchange->records;
	struct channel *channel = &records->channel;
	int rc;
	if (channel->window.fd >= 0 && !channel->attached) {
		json_t *reserve = json_pack("{s:s,s:I}", "op", "reserve", "size",
					    (json_int_t)RECORDS_WINDOW_BYTES);
		if ((rc = connection_call(channel->connection, (struct request){ .json = reserve },
					  records->deadline, NULL, NULL, err)) < 0 ||
		    (rc = channel_attach(channel, RECORDS_WINDOW_BYTES, records->deadline, err)) <
			    0)
			return rc;
	}

	const struct chunk_run *run = exchange->run;
	size_t in_bytes = exchange->decodes ? run->record_bytes : 0;
	size_t out_bytes = exchange->decodes ? run->plain_bytes : run->record_bytes;
	bool in_window = channel->window.shared && in_bytes + out_bytes <= RECORDS_WINDOW_BYTES;

	body_begin(records, run);
	buffer_put(&records->request_body, channel->window.bytes, in_window ? 0 : in_bytes);
	if (records->request_body.failed)
		return error_memory(err);
	struct request request = {
		.json = json_pack("{s:s,s:i,s:I,s:I,s:b}", "op",
				  exchange->decodes ? "decode" : "records", "rank",
				  (int)exchange->rank, "first", (json_int_t)run->first, "count",
				  (json_int_t)run->count, "window", in_window),
		.body = records->request_body.data,
		.body_bytes = records->request_body.size,
	};
	json_t *reply;
	rc = connection_call(channel->connection, request, records->deadline, &reply,
			     &records->reply_body, err);
	if (rc < 0)
		return rc;
	exchange->sound_count =
		exchange->decodes ? (size_t)field_integer(reply, "sound") : run->count;
	json_decref(reply);
	exchange->bytes = in_window ? channel->window.bytes + in_bytes : records->reply_body.data;
	if (exchange->sound_count > run->count ||
	    (!in_window && exchange->sound_count == run->count &&
	     records->reply_body.size != out_bytes))
		return error_set(err, -EPROTO, "the daemon's reply has the wrong size");
	return 0;
}

int records_get(struct records *records, uint32_t rank, const struct chunk_run *run,
		const uint8_t **bytes, struct error *err)
{
	struct exchange exchange = { .records = records, .run = run, .rank = rank };
	uint8_t *room;
	int rc = records_room(records, &room, err);
	if (rc == 0)
		rc = channel_retry(&records->channel, exchange_step, &exchange, records->deadline,
				   err);
	*bytes = exchange.bytes;
	return rc;
}

int records_decode(struct records *records, const struct chunk_run *run, size_t *sound_count,
		   const uint8_t **plain, struct error *err)
{
	struct exchange exchange = { .records = records, .run = run, .decodes = true };
	int rc = channel_retry(&records->channel, exchange_step, &exchange, records->deadline, err);
	*sound_count = exchange.sound_count;
	*plain = exchange.bytes;
	return rc;
}
