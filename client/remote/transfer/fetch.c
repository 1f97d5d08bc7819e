/* The wanted chunks are grouped into batches. A batch is one ranged read of the remote, and its
 * records fit in one window together with the bytes that they decode to. */
#include "client/remote/transfer/fetch.h"

#include <inttypes.h>

/* Records that are not needed are still cheaper than another request, up to this many bytes. */
#define GAP_BYTES_MAX (64 * KIB)

struct batch {
	struct chunk_mark first, end;
};

void fetch_open(struct fetch *fetch, ckpt_client *client, const struct remote_run *run)
{
	*fetch = (struct fetch){
		.run = run,
		.mutex = PTHREAD_MUTEX_INITIALIZER,
		.changed = PTHREAD_COND_INITIALIZER,
	};
	for (size_t i = 0; i < REMOTE_THREADS; i++)
		records_open(&fetch->slots[i].records, client, NULL, run->remote->deadline);
}

void fetch_close(struct fetch *fetch)
{
	fetch_end(fetch);
	for (size_t i = 0; i < REMOTE_THREADS; i++)
		records_close(&fetch->slots[i].records);
	buffer_free(&fetch->batches);
}

static bool batch_can_reach(const struct batch *batch, struct chunk_mark chunk,
			    struct chunk_mark end)
{
	const struct chunk_mark *first = &batch->first;
	return batch->end.index > first->index &&
	       chunk.plain_at - batch->end.plain_at <= GAP_BYTES_MAX &&
	       end.index - first->index <= CHUNK_ENTRIES_MAX &&
	       end.plain_at - first->plain_at + end.record_at - first->record_at <=
		       RECORDS_WINDOW_BYTES;
}

static void batches_plan(struct fetch *fetch, const struct stream_read *reads, size_t count)
{
	struct batch batch = { 0 };
	for (const struct stream_read *read = reads; read < reads + count; read++) {
		while (read->size_bytes && batch.end.plain_at < read->offset + read->size_bytes) {
			struct chunk_mark chunk =
				read->offset > batch.end.plain_at
					? part_object_find_plain(fetch->part, read->offset)
					: batch.end;
			struct chunk_mark end = part_object_next(fetch->part, chunk);
			if (!batch_can_reach(&batch, chunk, end)) {
				if (batch.end.index > 0)
					buffer_put(&fetch->batches, &batch, sizeof(batch));
				batch.first = chunk;
			}
			batch.end = end;
		}
	}
	if (batch.end.index > 0)
		buffer_put(&fetch->batches, &batch, sizeof(batch));
}

static int damage_name(const struct fetch *fetch, struct chunk_mark chunk, struct error *err)
{
	const struct part_object *part = fetch->part;
	error_format(
		err, ERROR_DAMAGED,
		"bytes from %" PRIu64 " of %s in %s fail their SHA-256; push it again with --force",
		part_object_head_bytes(part) + chunk.record_at,
		object_key(fetch->run, SECTION_OF_PARTS, part_name_text(&part->name).text).text,
		fetch->run->remote->address);
	struct layout layout = { 0 };
	struct error ignored;
	if (layout_decode(part->contents.data, part->layout_bytes, false, &layout, &ignored) == 0)
		layout_blame(&layout, chunk.plain_at, err);
	layout_free(&layout);
	return error_code(err);
}

static int batch_load(struct fetch *fetch, const struct batch *batch, struct fetch_slot *slot,
		      struct error *err)
{
	struct chunk_run run = {
		.entries = part_object_entry(fetch->part, batch->first.index),
		.count = batch->end.index - batch->first.index,
		.plain_bytes = batch->end.plain_at - batch->first.plain_at,
		.record_bytes = batch->end.record_at - batch->first.record_at,
	};
	size_t sound_count = 0;
	for (int tries = 0; tries < FETCH_TRIES; tries++) {
		uint8_t *room;
		int rc;
		if ((rc = records_room(&slot->records, &room, err)) < 0 ||
		    (rc = part_object_read_records(fetch->run, fetch->part, batch->first.record_at,
						   run.record_bytes, room, err)) < 0 ||
		    (rc = records_decode(&slot->records, &run, &sound_count, &slot->plain, err)) <
			    0 ||
		    sound_count == run.count)
			return rc;
	}
	struct chunk_mark chunk = batch->first;
	while (sound_count--)
		chunk = part_object_next(fetch->part, chunk);
	return damage_name(fetch, chunk, err);
}

/* A failure is left in the slot, so that fetch_next reports it in the order of the batches. */
static int batch_work(void *context, uint32_t thread, size_t index, struct error *err)
{
	(void)thread, (void)err;
	struct fetch *fetch = context;
	pthread_mutex_lock(&fetch->mutex);
	while (!fetch->ending && index >= fetch->released + REMOTE_THREADS)
		pthread_cond_wait(&fetch->changed, &fetch->mutex);
	bool ending = fetch->ending;
	pthread_mutex_unlock(&fetch->mutex);
	if (ending)
		return 0;

	struct fetch_slot *slot = &fetch->slots[index % REMOTE_THREADS];
	if (batch_load(fetch, BUFFER_ITEMS(&fetch->batches, struct batch) + index, slot,
		       &slot->outcome) == 0)
		slot->outcome.code = 0;
	pthread_mutex_lock(&fetch->mutex);
	slot->ready = true;
	pthread_cond_broadcast(&fetch->changed);
	pthread_mutex_unlock(&fetch->mutex);
	return 0;
}

int fetch_begin(struct fetch *fetch, struct part_object *part, const struct stream_read *reads,
		size_t count, struct error *err)
{
	fetch_end(fetch);
	int rc;
	if ((rc = part_object_read_contents(fetch->run, part, err)) < 0 ||
	    (rc = part_object_read_chunks(fetch->run, part, err)) < 0)
		return rc;
	fetch->part = part;
	fetch->batches.size = fetch->taken = fetch->released = 0;
	fetch->ending = false;
	for (size_t i = 0; i < REMOTE_THREADS; i++)
		fetch->slots[i].ready = false;
	batches_plan(fetch, reads, count);
	if (fetch->batches.failed)
		return error_memory(err);
	return workers_start(REMOTE_THREADS, BUFFER_COUNT(&fetch->batches, struct batch),
			     batch_work, fetch, &fetch->workers, err);
}

int fetch_next(struct fetch *fetch, uint64_t *offset, struct span *span, struct error *err)
{
	*span = (struct span){ 0 };
	if (fetch->taken == BUFFER_COUNT(&fetch->batches, struct batch))
		return 0;
	struct remote *remote = fetch->run->remote;
	struct fetch_slot *slot = &fetch->slots[fetch->taken % REMOTE_THREADS];
	pthread_mutex_lock(&fetch->mutex);
	fetch->released = fetch->taken;
	pthread_cond_broadcast(&fetch->changed);
	while (!slot->ready && deadline_wait(remote->deadline, &fetch->changed, &fetch->mutex))
		continue;
	bool ready = slot->ready;
	slot->ready = false;
	pthread_mutex_unlock(&fetch->mutex);
	if (!ready || deadline_passed(remote->deadline))
		return remote_timeout(remote, err);
	if (slot->outcome.code < 0) {
		*err = slot->outcome;
		return error_code(err);
	}

	const struct batch *batch = BUFFER_ITEMS(&fetch->batches, struct batch) + fetch->taken++;
	*offset = batch->first.plain_at;
	*span = (struct span){ slot->plain, batch->end.plain_at - batch->first.plain_at };
	fetch->downloaded_bytes += batch->end.record_at - batch->first.record_at;
	return 0;
}

void fetch_end(struct fetch *fetch)
{
	if (!fetch->workers)
		return;
	pthread_mutex_lock(&fetch->mutex);
	fetch->ending = true;
	pthread_cond_broadcast(&fetch->changed);
	pthread_mutex_unlock(&fetch->mutex);
	workers_stop(fetch->workers);
	fetch->workers = NULL;
}

int fetch_layout(const struct remote_run *run, struct part_object *part, struct layout *layout,
		 struct buffer *nan_counts, struct error *err)
{
	int rc;
	if ((rc = part_object_read_contents(run, part, err)) < 0 ||
	    (rc = layout_decode(part->contents.data, part->layout_bytes, true, layout, err)) < 0)
		return rc;
	size_t count_bytes = part->contents_bytes - part->layout_bytes;
	if (layout->stream_bytes != part->stream_bytes ||
	    count_bytes != layout->blob_count * sizeof(uint64_t))
		return error_set(err, ERROR_DAMAGED,
				 "the part of rank %" PRIu32 " in %s disagrees with its own layout",
				 part->name.rank, run->remote->address);
	if (!nan_counts)
		return 0;
	buffer_put(nan_counts, part->contents.data + part->layout_bytes, count_bytes);
	return nan_counts->failed ? error_memory(err) : 0;
}
