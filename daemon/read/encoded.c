/* Makes and checks the records that travel to and from a remote. A whole record is sent as it is
 * stored. Any other is encoded anew: whole, or as a delta on a base that the remote has. */
#include "daemon/read/encoded.h"

#include "daemon/core/chunk.h"
#include "daemon/save/save.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* A delta has to save this share of the whole record, to pay for fetching its base. */
#define SAVING_MIN_DIVISOR 16

/* What each worker does for a push between two chances to pause. */
#define STEP_CHUNKS 2

struct item {
	const struct digest *base; /* of the delta that is wanted, or NULL */
	struct chunk_entry entry;
	uint64_t stream_offset;
	uint64_t record_at, plain_at; /* in the batch */
	bool done;
};

struct job {
	struct service *service;
	uid_t uid;
	struct item *items;
	size_t count, step_start;
	struct layout layout;
	const uint8_t *in;
	uint8_t *out; /* NULL to learn only the sizes of records */

	pthread_mutex_t lock; /* guards the rest */
	const struct item *failed;
	struct error err;
};

static int job_open(struct job *job, struct service *service, const struct chunk_entry *entries,
		    size_t count, struct error *err)
{
	*job = (struct job){
		.service = service,
		.items = calloc(count + 1, sizeof(struct item)),
		.count = count,
		.lock = PTHREAD_MUTEX_INITIALIZER,
	};
	if (!job->items)
		return error_memory(err);
	for (size_t i = 0; entries && i < count; i++) {
		job->items[i].entry = entries[i];
		job->items[i + 1].record_at = job->items[i].record_at + entries[i].record_bytes;
		job->items[i + 1].plain_at = job->items[i].plain_at + entries[i].plain_bytes;
	}
	return 0;
}

static void job_close(struct job *job)
{
	layout_free(&job->layout);
	free(job->items);
}

static void job_fail(struct job *job, const struct item *item, const struct error *err)
{
	pthread_mutex_lock(&job->lock);
	if (!job->failed || item < job->failed) {
		job->failed = item;
		job->err = *err;
	}
	pthread_mutex_unlock(&job->lock);
}

static struct digest item_digest(const struct item *item)
{
	struct digest digest;
	memcpy(&digest, item->entry.digest, DIGEST_BYTES);
	return digest;
}

static void item_deliver(struct job *job, struct item *item, const struct codec_input *record)
{
	item->done = true;
	if (!job->out) {
		item->entry.record_bytes = (uint32_t)record->size + 1;
	} else if (item->entry.record_bytes == record->size + 1) {
		job->out[item->record_at] = (uint8_t)record->kind;
		memcpy(job->out + item->record_at + 1, record->bytes, record->size);
	} else {
		struct error err;
		error_format(&err, -ESTALE, "a chunk was encoded anew while it was being sent");
		job_fail(job, item, &err);
	}
}

/* Copies a record that is whole and sound. Anything else is left to item_encode, which follows
 * records that have moved and marks damage. */
static void item_copy(void *context, size_t index, struct worker *worker)
{
	struct job *job = context;
	struct item *item = &job->items[job->step_start + index];
	struct digest digest = item_digest(item);
	struct indexed_chunk chunk;
	struct error ignored;
	if (item->done || item->base ||
	    index_chunk_get(job->service->index, job->uid, &digest, &chunk, &ignored) < 0 ||
	    chunk.has_base || !chunk.pack)
		return;

	struct codec_input input = { .size = chunk.record_bytes - record_header_bytes(false) };
	struct record record;
	size_t size = item->entry.plain_bytes;
	if (job->out) {
		if (pack_read_record(&worker->packs, chunk.pack, chunk.offset, chunk.record_bytes,
				     &record, &input.bytes, &ignored) < 0)
			return;
		input.kind = record.codec;
		if (memcmp(&record.digest, &digest, DIGEST_BYTES) != 0 ||
		    codec_needs_base(record.codec) ||
		    codec_decode(worker->codec, &input, worker->plain, size, &ignored) < 0 ||
		    checksum_of(worker->plain, size) != record.checksum)
			return;
	}
	item_deliver(job, item, &input);
}

/* Unlike chunk_read this marks no damage, since a client's digest and size need not belong
 * together. */
static bool read_stored(const struct job *job, struct worker *worker, const struct digest *digest,
			uint8_t *out, size_t size)
{
	struct chain chain;
	struct error ignored;
	int rc = -ENOENT;
	for (int tries = 0; rc == -ENOENT && tries < 2; tries++) /* GC may have moved it */
		if ((rc = chunk_locate(job->service, job->uid, digest, &chain, &ignored)) == 0)
			rc = chunk_decode(worker, &chain, false, out, size, &ignored);
	return rc == 0;
}

/* The chunk is in `worker->plain`. A delta is decoded again before it is sent. */
static void item_encode_delta(struct job *job, struct item *item, const struct dtype *dtype,
			      struct worker *worker)
{
	size_t size = item->entry.plain_bytes, whole_bytes = MIN(size, item->entry.record_bytes);
	size_t limit = job->out ? size : whole_bytes - whole_bytes / SAVING_MIN_DIVISOR;
	uint8_t *base = worker->block, *delta = worker->block + CHUNK_BYTES_MAX;
	struct codec_input record = { CODEC_DELTA, delta, 0, base, size };
	struct error err;
	if (dtype && read_stored(job, worker, item->base, base, size))
		record.size = codec_encode_delta(worker->codec, dtype, worker->plain, base, size,
						 limit, delta);
	if (!job->out && record.size == 0) {
		item->entry.record_bytes = 0;
	} else if (!job->out ||
		   (codec_decode(worker->codec, &record, worker->spare[0], size, &err) == 0 &&
		    memcmp(worker->spare[0], worker->plain, size) == 0)) {
		item_deliver(job, item, &record);
	} else {
		error_format(&err, -ESTALE, "the base of a delta went while it was being sent");
		job_fail(job, item, &err);
	}
}

static void item_encode(void *context, size_t index, struct worker *worker)
{
	struct job *job = context;
	struct item *item = &job->items[job->step_start + index];
	if (item->done)
		return;
	struct digest digest = item_digest(item);
	struct error err;
	if (chunk_read(job->service, worker, job->uid, &digest, false, worker->plain,
		       item->entry.plain_bytes, &err) < 0) {
		job_fail(job, item, &err);
		return;
	}
	const struct blob *blob =
		&job->layout.blobs[layout_blob_at(&job->layout, item->stream_offset)];
	if (item->base) {
		item_encode_delta(job, item, blob_dtype(blob), worker);
		return;
	}
	struct codec_input record = { .bytes = worker->block };
	record.size = codec_encode(worker->codec, blob_dtype(blob), worker->plain,
				   item->entry.plain_bytes, worker->block, &record.kind);
	item_deliver(job, item, &record);
}

/* The manifest says which chunks they are, whatever the client's entries say. */
static int items_place(struct job *job, struct manifest *manifest, uint64_t first,
		       struct error *err)
{
	for (size_t i = 0; i < job->count; i++) {
		struct chunk_place place;
		int rc = manifest_chunk_at(manifest, first + i, &place, err);
		if (rc < 0)
			return rc;
		memcpy(job->items[i].entry.digest, &place.digest, DIGEST_BYTES);
		job->items[i].entry.plain_bytes = (uint32_t)(place.end - place.start);
		job->items[i].stream_offset = place.start;
	}
	return 0;
}

/* A batch may be gigabytes, so it goes in steps, between which a mirror's push waits for a save. */
static void work_in_steps(struct job *job, const struct reader *reader,
			  void (*work)(void *context, size_t index, struct worker *worker))
{
	size_t step = STEP_CHUNKS * job->service->config->workers;
	for (job->step_start = 0; job->step_start < job->count; job->step_start += step) {
		saves_give_way(job->service, reader->pin.caller);
		pool_for(job->service->pool, MIN(step, job->count - job->step_start), work, job);
	}
}

static int records_make(struct job *job, struct reader *reader, uint64_t first, struct error *err)
{
	job->uid = reader->run.uid;
	if (items_place(job, reader->manifest, first, err) < 0)
		return reader_blame(reader, err);
	work_in_steps(job, reader, item_copy);

	size_t done = 0;
	while (done < job->count && job->items[done].done)
		done++;
	if (done < job->count) {
		if (manifest_read_layout(reader->manifest, false, &job->layout, NULL, err) < 0)
			return reader_blame(reader, err);
		work_in_steps(job, reader, item_encode);
	}
	if (!job->failed)
		return 0;
	*err = job->err;
	return reader_blame_at(reader, job->failed->stream_offset, err);
}

int encoded_list(struct reader *reader, uint32_t rank, uint64_t first, struct buffer *entries,
		 uint64_t *chunk_count, struct error *err)
{
	struct manifest *manifest;
	int rc = reader_part(reader, rank, &manifest, err);
	if (rc < 0)
		return rc;
	*chunk_count = manifest->chunk_count;
	uint64_t left = *chunk_count - MIN(first, *chunk_count);

	struct job job;
	rc = job_open(&job, reader->service, NULL, MIN(left, CHUNK_ENTRIES_MAX), err);
	if (rc == 0)
		rc = records_make(&job, reader, first, err);
	for (size_t i = 0; rc == 0 && i < job.count; i++)
		buffer_put(entries, &job.items[i].entry, sizeof(struct chunk_entry));
	job_close(&job);
	return rc == 0 && entries->failed ? error_memory(err) : rc;
}

int encoded_batch_open(struct encoded_batch *batch, const struct buffer *body, uint64_t count,
		       struct error *err)
{
	if (count == 0 || count > MIN(CHUNK_ENTRIES_MAX, BUFFER_COUNT(body, struct chunk_entry)))
		return error_set(err, ERROR_INVALID, "the body must have 1 to %d chunk entries",
				 CHUNK_ENTRIES_MAX);
	*batch = (struct encoded_batch){ BUFFER_ITEMS(body, struct chunk_entry), .count = count };
	if (body->size == count * (sizeof(struct chunk_entry) + DIGEST_BYTES))
		batch->bases = (const struct digest *)(batch->entries + count);
	for (size_t i = 0; i < count; i++) {
		const struct chunk_entry *entry = &batch->entries[i];
		batch->plain_bytes += entry->plain_bytes;
		batch->record_bytes += entry->record_bytes;
		if (entry->plain_bytes > CHUNK_BYTES_MAX ||
		    entry->record_bytes > CHUNK_RECORD_BYTES_MAX ||
		    batch->record_bytes > CHUNK_BATCH_BYTES_MAX)
			return error_set(err, ERROR_INVALID, "chunk entry %zu has a bad size", i);
	}
	return 0;
}

/* With no `records` it measures the deltas, and appends the entries to `measured`. */
static int batch_encode(struct reader *reader, uint32_t rank, uint64_t first,
			const struct encoded_batch *batch, uint8_t *records,
			struct buffer *measured, struct error *err)
{
	struct manifest *manifest;
	int rc = reader_part(reader, rank, &manifest, err);
	if (rc < 0)
		return rc;
	if (first > manifest->chunk_count || batch->count > manifest->chunk_count - first)
		return error_set(err, ERROR_INVALID, "the part has fewer chunks than that");

	struct job job;
	rc = job_open(&job, reader->service, batch->entries, batch->count, err);
	job.out = records;
	for (size_t i = 0; rc == 0 && i < job.count; i++) {
		struct item *item = &job.items[i];
		if (batch->bases &&
		    memcmp(&batch->bases[i], &(struct digest){ 0 }, DIGEST_BYTES) != 0)
			item->base = &batch->bases[i];
		if (!records && !item->base)
			item->entry.record_bytes = 0;
		item->done = item->entry.record_bytes == 0;
	}
	if (rc == 0)
		rc = records_make(&job, reader, first, err);
	for (size_t i = 0; rc == 0 && measured && i < job.count; i++)
		buffer_put(measured, &job.items[i].entry, sizeof(struct chunk_entry));
	job_close(&job);
	return rc;
}

int encoded_deltas(struct reader *reader, uint32_t rank, uint64_t first,
		   const struct encoded_batch *batch, struct buffer *entries, struct error *err)
{
	int rc = batch_encode(reader, rank, first, batch, NULL, entries, err);
	return rc == 0 && entries->failed ? error_memory(err) : rc;
}

int encoded_records(struct reader *reader, uint32_t rank, uint64_t first,
		    const struct encoded_batch *batch, uint8_t *records, struct error *err)
{
	return batch_encode(reader, rank, first, batch, records, NULL, err);
}

/* Decodes one chunk from the bottom of its chain up, and checks it against its digest. Each record
 * is copied first, so that the client cannot change it between the check and its use. */
static void item_decode(void *context, size_t index, struct worker *worker)
{
	struct job *job = context;
	const struct item *top = &job->items[index], *bottom = top;
	size_t size = top->entry.plain_bytes;
	if (size == 0)
		return;
	while (bottom > job->items && bottom[-1].entry.plain_bytes == 0)
		bottom--;

	struct error err = { 0 };
	struct codec_input input = { .bytes = worker->block + 1 };
	bool is_sound = top - bottom < CHUNK_CHAIN_MAX;
	for (const struct item *item = bottom; is_sound && item <= top; item++) {
		uint8_t *out = (item - bottom) % 2 ? worker->spare[0] : worker->plain;
		struct digest digest = item_digest(item);
		if (item->entry.record_bytes == 0) {
			is_sound = item == bottom && read_stored(job, worker, &digest, out, size);
		} else {
			memcpy(worker->block, job->in + item->record_at, item->entry.record_bytes);
			input.kind = worker->block[0];
			input.size = item->entry.record_bytes - 1;
			is_sound = input.kind < CODEC_KINDS &&
				   codec_needs_base(input.kind) == (item > bottom) &&
				   codec_decode(worker->codec, &input, out, size, &err) == 0;
		}
		input.base = out;
		input.base_size = size;
	}
	if (is_sound && input.base &&
	    memcmp(digest_of(input.base, size).bytes, top->entry.digest, DIGEST_BYTES) == 0)
		memcpy(job->out + top->plain_at, input.base, size);
	else
		job_fail(job, bottom, &err);
}

int encoded_decode(struct service *service, uid_t uid, const struct encoded_batch *batch,
		   const uint8_t *records, uint8_t *plain, size_t *sound_count, struct error *err)
{
	struct job job;
	int rc = job_open(&job, service, batch->entries, batch->count, err);
	if (rc == 0) {
		job.uid = uid;
		job.in = records;
		job.out = plain;
		pool_for(service->pool, job.count, item_decode, &job);
		*sound_count = job.failed ? (size_t)(job.failed - job.items) : job.count;
	}
	job_close(&job);
	return rc;
}
