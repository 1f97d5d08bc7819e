/* The requests that move encoded chunks, for remotes. Their bytes are in the connection's shared
 * window if the client says so, and else in the bodies of frames. */
#include "daemon/read/encoded.h"
#include "daemon/server/session.h"

static int unpack_batch(struct exchange *exchange, struct encoded_batch *batch, bool *in_window,
			struct error *err)
{
	json_int_t count;
	int window = 0;
	int rc = exchange_unpack(exchange, err, "{s:I,s?b}", "count", &count, "window", &window);
	*in_window = window;
	return rc < 0 ? rc : encoded_batch_open(batch, &exchange->body, (uint64_t)count, err);
}

/* Memory for `size` bytes: the start of the window, or the reply's body. */
static int find_room(struct session *session, struct exchange *exchange, bool in_window,
		     uint64_t size, uint8_t **room, struct error *err)
{
	if (!in_window) {
		if (size > CHUNK_BATCH_BYTES_MAX)
			return error_set(err, ERROR_INVALID,
					 "the chunks are above 16 MiB together");
		*room = buffer_extend(&exchange->reply_body, size);
		return *room ? 0 : error_memory(err);
	}
	if (!session->window || !session->window->shared || session->window->size_bytes < size)
		return error_set(err, ERROR_INVALID, "there is no shared window that is so large");
	*room = session->window->bytes;
	return session_end_transfers(session, err);
}

static int unpack_place(struct session *session, struct exchange *exchange, uint32_t *rank,
			uint64_t *first, struct error *err)
{
	json_int_t number = 0;
	int rc = exchange_unpack(exchange, err, "{s?I}", "first", &number);
	*first = (uint64_t)number;
	return rc < 0 ? rc : session_name_rank(session, exchange, rank, err);
}

static int serve_chunks(struct session *session, struct exchange *exchange, struct error *err)
{
	uint32_t rank;
	uint64_t first, total = 0;
	int rc = unpack_place(session, exchange, &rank, &first, err);
	if (rc == 0)
		rc = encoded_list(session->reader, rank, first, &exchange->reply_body, &total, err);
	exchange->reply = json_pack("{s:I}", "chunks", (json_int_t)total);
	return rc;
}

static int serve_records(struct session *session, struct exchange *exchange, struct error *err)
{
	uint32_t rank;
	uint64_t first;
	struct encoded_batch batch;
	bool in_window;
	uint8_t *room;
	int rc;
	if ((rc = unpack_place(session, exchange, &rank, &first, err)) < 0 ||
	    (rc = unpack_batch(exchange, &batch, &in_window, err)) < 0 ||
	    (rc = find_room(session, exchange, in_window, batch.record_bytes, &room, err)) < 0)
		return rc;
	exchange->reply = json_object();
	return encoded_records(session->reader, rank, first, &batch, room, err);
}

static int serve_deltas(struct session *session, struct exchange *exchange, struct error *err)
{
	uint32_t rank;
	uint64_t first;
	struct encoded_batch batch;
	bool in_window;
	int rc;
	if ((rc = unpack_place(session, exchange, &rank, &first, err)) < 0 ||
	    (rc = unpack_batch(exchange, &batch, &in_window, err)) < 0)
		return rc;
	exchange->reply = json_object();
	return encoded_deltas(session->reader, rank, first, &batch, &exchange->reply_body, err);
}

/* Only the caller's own chunks count, so nobody learns what others have stored. */
static int serve_stored(struct session *session, struct exchange *exchange, struct error *err)
{
	size_t count = BUFFER_COUNT(&exchange->body, struct digest);
	if (count > CHUNK_ENTRIES_MAX)
		return error_set(err, ERROR_INVALID, "the body has over %d digests",
				 CHUNK_ENTRIES_MAX);
	for (size_t i = 0; i < count; i++) {
		struct indexed_chunk chunk;
		buffer_u8(&exchange->reply_body,
			  index_chunk_get(session->service->index, session->caller.uid,
					  BUFFER_ITEMS(&exchange->body, struct digest) + i, &chunk,
					  err) == 0 &&
				  chunk.references > 0 && !chunk.damaged);
	}
	exchange->reply = json_object();
	return exchange->reply_body.failed ? error_memory(err) : 0;
}

static int serve_decode(struct session *session, struct exchange *exchange, struct error *err)
{
	struct encoded_batch batch;
	bool in_window;
	int rc = unpack_batch(exchange, &batch, &in_window, err);
	if (rc < 0)
		return rc;
	size_t list_bytes = batch.count * sizeof(struct chunk_entry), sound_count = 0;
	if (exchange->body.size != list_bytes + (in_window ? 0 : batch.record_bytes))
		return error_set(err, ERROR_INVALID, "the body is not as long as its entries say");

	uint8_t *room;
	uint64_t skip = in_window ? batch.record_bytes : 0;
	rc = find_room(session, exchange, in_window, skip + batch.plain_bytes, &room, err);
	if (rc == 0)
		rc = encoded_decode(session->service, session->caller.uid, &batch,
				    in_window ? room : exchange->body.data + list_bytes,
				    room + skip, &sound_count, err);

	/* What a bad record left unwritten is the daemon's old memory. */
	if (sound_count < batch.count)
		exchange->reply_body.size = 0;
	exchange->reply = json_pack("{s:I}", "sound", (json_int_t)sound_count);
	return rc;
}

const struct handler record_handlers[] = {
	{ "chunks", serve_chunks }, { "records", serve_records }, { "deltas", serve_deltas },
	{ "stored", serve_stored }, { "decode", serve_decode },	  { 0 },
};
