/* The wanted chunks are grouped into batches. A batch is a few ranged reads of the part and
 * its sources, and its records fit in one window together with the bytes that they decode to. */
#include "client/remote/transfer/fetch.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* Records that are not needed are still cheaper than another request, up to this many bytes. */
#define GAP_BYTES_MAX (64 * KIB)

struct batch {
	struct chunk_mark first, end;
};

/* One record to download, and where the daemon expects it. */
struct wanted {
	uint32_t source, size_bytes;
	uint64_t offset;
	size_t room_at, download_at;
};

/* One read of a source, into the slot's `downloads`. */
struct range {
	uint32_t source;
	uint64_t offset;
	size_t size_bytes, download_at;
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
	for (struct fetch_slot *slot = fetch->slots; slot < fetch->slots + REMOTE_THREADS; slot++) {
		records_close(&slot->records);
		buffer_free(&slot->digests);
		buffer_free(&slot->entries);
		buffer_free(&slot->wanted);
		buffer_free(&slot->ranges);
		buffer_free(&slot->downloads);
	}
	buffer_free(&fetch->batches);
}

static bool batch_can_reach(const struct batch *batch, struct chunk_mark chunk,
			    struct chunk_mark end)
{
	const struct chunk_mark *first = &batch->first;
	return batch->end.index > first->index &&
	       chunk.plain_at - batch->end.plain_at <= GAP_BYTES_MAX &&
	       end.index - first->index + end.link_at - first->link_at <= CHUNK_ENTRIES_MAX &&
	       end.plain_at - first->plain_at + end.record_at - first->record_at +
			       end.linked_bytes - first->linked_bytes <=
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

static int damage_describe(const struct fetch *fetch, struct chunk_mark chunk, struct error *err)
{
	const struct part_object *part = fetch->part;
	struct chunk_link chain[CHUNK_CHAIN_MAX];
	size_t count = part_object_chain(part, chunk, chain);
	struct object_key name = part_name_text(&part->sources[chain[0].source].name);
	error_format(err, ERROR_DAMAGED,
		     "bytes from %" PRIu64
		     " of %s in %s%s fail their SHA-256; push it again with --force",
		     chain[0].offset, object_key(fetch->run, SECTION_OF_PARTS, name.text).text,
		     fetch->run->remote->address, count > 1 ? ", or those of their bases," : "");
	struct layout layout = { 0 };
	struct error ignored;
	if (layout_decode(part->contents.data, part->layout_bytes, false, &layout, &ignored) == 0)
		layout_blame(&layout, chunk.plain_at, err);
	layout_free(&layout);
	return error_code(err);
}

/* Lists each chunk's chain from the bottom up, as the daemon decodes it. With `uses_store`, a chain
 * ends at the first chunk that the store has. */
static int batch_list(const struct fetch *fetch, const struct batch *batch, bool uses_store,
		      struct fetch_slot *slot, struct chunk_run *run, struct error *err)
{
	const struct part_object *part = fetch->part;
	struct chunk_link chain[CHUNK_CHAIN_MAX];
	struct chunk_mark chunk;
	slot->digests.size = slot->entries.size = slot->wanted.size = 0;
	for (chunk = batch->first; uses_store && chunk.index < batch->end.index;
	     chunk = part_object_next(part, chunk))
		for (size_t i = 0, count = part_object_chain(part, chunk, chain); i < count; i++)
			buffer_put(&slot->digests, chain[i].digest, SHA256_BYTES);
	const uint8_t *stored = NULL;
	if (uses_store && records_find_stored(&slot->records, &slot->digests, &stored, err) < 0)
		return error_code(err);

	*run = (struct chunk_run){ .plain_bytes = batch->end.plain_at - batch->first.plain_at };
	for (chunk = batch->first; chunk.index < batch->end.index;
	     chunk = part_object_next(part, chunk)) {
		size_t count = part_object_chain(part, chunk, chain), downloads = 0;
		while (downloads < count && !(stored && stored[downloads]))
			downloads++;
		stored = stored ? stored + count : NULL;
		for (size_t i = MIN(downloads + 1, count); i-- > 0;) {
			struct chunk_entry entry = {
				.plain_bytes =
					i ? 0 : part_object_entry(part, chunk.index)->plain_bytes,
				.record_bytes = i < downloads ? chain[i].record_bytes : 0,
			};
			memcpy(entry.digest, chain[i].digest, SHA256_BYTES);
			buffer_put(&slot->entries, &entry, sizeof(entry));
			struct wanted wanted = { chain[i].source, entry.record_bytes,
						 chain[i].offset, run->record_bytes, 0 };
			buffer_put(&slot->wanted, &wanted, entry.record_bytes ? sizeof(wanted) : 0);
			run->record_bytes += entry.record_bytes;
		}
	}
	run->entries = BUFFER_ITEMS(&slot->entries, struct chunk_entry);
	run->count = BUFFER_COUNT(&slot->entries, struct chunk_entry);
	return slot->entries.failed || slot->wanted.failed ? error_memory(err) : 0;
}

static int wanted_compare(const void *left, const void *right)
{
	const struct wanted *a = left, *b = right;
	return a->source != b->source ? (int)a->source - (int)b->source
				      : (a->offset > b->offset) - (a->offset < b->offset);
}

struct downloading {
	const struct fetch *fetch;
	const struct fetch_slot *slot;
};

static int range_download(void *context, uint32_t thread, size_t index, struct error *err)
{
	(void)thread;
	const struct downloading *job = context;
	const struct range *range = BUFFER_ITEMS(&job->slot->ranges, struct range) + index;
	struct download download = { range->offset, range->size_bytes,
				     job->slot->downloads.data + range->download_at, 0 };
	return part_object_read_records(job->fetch->run, job->fetch->part, range->source, download,
					err);
}

/* Joins the wanted records into ranges, downloads those together, and puts the records in `room`.
 */
static int batch_download(const struct fetch *fetch, struct fetch_slot *slot, uint8_t *room,
			  struct error *err)
{
	struct wanted *all = BUFFER_ITEMS(&slot->wanted, struct wanted);
	size_t count = BUFFER_COUNT(&slot->wanted, struct wanted);
	if (count == 0)
		return 0;
	qsort(all, count, sizeof(*all), wanted_compare);
	slot->ranges.size = slot->downloads.size = 0;
	struct range range = { all->source, all->offset, 0, 0 };
	for (struct wanted *each = all; each < all + count; each++) {
		size_t total = range.download_at + range.size_bytes;
		uint64_t gap_bytes = total < RECORDS_WINDOW_BYTES ? GAP_BYTES_MAX : 0;
		if (each->source != range.source ||
		    each->offset > range.offset + range.size_bytes + gap_bytes) {
			buffer_put(&slot->ranges, &range, sizeof(range));
			range = (struct range){ each->source, each->offset, 0, total };
		}
		each->download_at = range.download_at + each->offset - range.offset;
		range.size_bytes =
			MAX(range.size_bytes, each->offset + each->size_bytes - range.offset);
	}
	buffer_put(&slot->ranges, &range, sizeof(range));
	if (slot->ranges.failed ||
	    !buffer_extend(&slot->downloads, range.download_at + range.size_bytes))
		return error_memory(err);

	struct downloading job = { fetch, slot };
	size_t range_count = BUFFER_COUNT(&slot->ranges, struct range);
	int rc = range_count == 1 ? range_download(&job, 0, 0, err)
				  : workers_run(CHUNK_CHAIN_MAX, range_count, range_download, &job,
						fetch->run->remote->deadline, err);
	for (const struct wanted *each = all; rc == 0 && each < all + count; each++)
		memcpy(room + each->room_at, slot->downloads.data + each->download_at,
		       each->size_bytes);
	slot->downloaded_bytes += slot->downloads.size;
	return rc;
}

/* Only the first try uses the store, since the fault may be in its copy. */
static int batch_load(struct fetch *fetch, const struct batch *batch, struct fetch_slot *slot,
		      struct error *err)
{
	struct chunk_run run = { 0 };
	size_t sound_count = 0;
	slot->downloaded_bytes = 0;
	slot->damaged_at = batch->first.plain_at;
	for (int tries = 0; tries < FETCH_TRIES; tries++) {
		uint8_t *room;
		int rc;
		if ((rc = batch_list(fetch, batch, fetch->uses_store && tries == 0, slot, &run,
				     err)) < 0 ||
		    (rc = records_room(&slot->records, &room, err)) < 0 ||
		    (rc = batch_download(fetch, slot, room, err)) < 0 ||
		    (rc = records_decode(&slot->records, &run, &sound_count, &slot->plain, err)) <
			    0 ||
		    sound_count == run.count)
			return rc;
	}
	struct chunk_mark chunk = batch->first;
	while (sound_count--)
		if (run.entries[sound_count].plain_bytes)
			chunk = part_object_next(fetch->part, chunk);
	slot->damaged_at = chunk.plain_at;
	return damage_describe(fetch, chunk, err);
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
		fetch->has_met_damage = slot->outcome.code == ERROR_DAMAGED;
		fetch->damaged_at = slot->damaged_at;
		*err = slot->outcome;
		return error_code(err);
	}

	const struct batch *batch = BUFFER_ITEMS(&fetch->batches, struct batch) + fetch->taken++;
	*offset = batch->first.plain_at;
	*span = (struct span){ slot->plain, batch->end.plain_at - batch->first.plain_at };
	fetch->downloaded_bytes += slot->downloaded_bytes;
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

int fetch_check(struct fetch *fetch, struct part_object *part, const struct stream_read *reads,
		size_t count, struct error *err)
{
	struct span span = { .size = 1 };
	uint64_t offset;
	int rc = fetch_begin(fetch, part, reads, count, err);
	while (rc == 0 && span.size)
		rc = fetch_next(fetch, &offset, &span, err);
	fetch_end(fetch);
	return rc;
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
