/* A worker's turn at a save: it copies the next few MiB of the stream out of the window, counts
 * each chunk's NaNs and infinities, hashes it, and if it is new encodes it into a pack, all while
 * the bytes are in cache. A turn's chunks go through each step together, since several hash faster
 * than one, and workers that took the locks for each would spend their time waking one another. */
#include "daemon/codec/chunker.h"
#include "daemon/codec/memo.h"
#include "daemon/codec/nan.h"
#include "daemon/core/chunk.h"
#include "daemon/log.h"
#include "daemon/save/save.h"

#include <sys/param.h>

#define TURN_BYTES CHUNK_BYTES_MAX
#define TURN_CHUNKS 1024

/* After this many saves in a row that shared next to nothing, the memo is not worth its cost. */
#define DENSE_SAVES 2

/* A stored chunk that a run goes on saving is read back once in so many saves. */
#define SAVES_PER_CHECK 8

/* One chunk of the stream, as a turn works on it. */
struct save_chunk {
	uint32_t blob;
	uint32_t size;
	struct nonfinite nonfinite;
	struct digest digest;
	uint64_t checksum;
	bool is_first; /* no earlier chunk of this save has its digest */
	uint64_t pack; /* that holds it whole and undamaged, or 0 */
	int64_t pack_mark;
};

struct turn {
	struct save *save;
	struct worker *worker;
	struct stretch stretch;
	size_t first_chunk, count;
	struct save_chunk chunks[TURN_CHUNKS];
	struct pack_writer *writer; /* taken when the first new chunk is met */
	uint64_t trusted_pack;
	uint64_t new_bytes;
};

static bool is_typed(const struct blob *blob)
{
	return blob->dtype[0] && blob->element_size <= CHUNK_ELEMENT_BYTES_MAX;
}

/* How many bytes must be in the window for the next chunk to be cut; 0 at the end. */
static uint64_t next_need(struct save *save)
{
	if (save->taken == save->layout.stream_bytes)
		return 0;
	const struct blob *blob = &save->layout.blobs[save->blob];
	for (; blob->stream_offset + blob->size_bytes <= save->taken; blob++)
		save->blob++;
	uint64_t left = blob->stream_offset + blob->size_bytes - save->taken;
	return MIN(left, is_typed(blob) ? CHUNK_ELEMENTS * blob->element_size : CHUNKER_BYTES_MAX);
}

static bool can_cut(struct save *save)
{
	uint64_t need = next_need(save);
	return save->rc == 0 && need > 0 && need <= save->filled - save->taken;
}

/* The size of the next chunk. Content-defined boundaries are found in the window itself, which is
 * safe: a client that writes there meanwhile can only move a boundary. */
static uint32_t cut_size(struct save *save)
{
	size_t need = next_need(save), first;
	if (is_typed(&save->layout.blobs[save->blob]))
		return (uint32_t)need;
	const uint8_t *at = window_at(save->window, save->taken, need, &first);
	return (uint32_t)chunker_cut(at, first, save->window->bytes, need - first);
}

static int take_turn(struct turn *turn, struct error *err)
{
	struct save *save = turn->save;
	uint64_t budget = MIN(TURN_BYTES, MAX(MIB, save->window->size_bytes / 16));
	pthread_mutex_lock(&save->lock);
	turn->stretch.from = save->taken;
	turn->first_chunk = BUFFER_COUNT(&save->chunks, struct manifest_chunk);
	TAILQ_INSERT_TAIL(&save->in_window, &turn->stretch, link);
	while (turn->count < TURN_CHUNKS && save->taken - turn->stretch.from < budget &&
	       can_cut(save) && save->taken - turn->stretch.from + next_need(save) <= TURN_BYTES) {
		uint32_t size = cut_size(save);
		turn->chunks[turn->count++] =
			(struct save_chunk){ .blob = save->blob, .size = size };
		save->taken += size;
	}
	ASSERT(save->taken <= save->filled);
	bool failed = !buffer_extend(&save->chunks, turn->count * sizeof(struct manifest_chunk)) ||
		      !buffer_extend(&save->checksums, turn->count * sizeof(uint64_t));
	if (can_cut(save))
		pool_wake(save->service->pool, &save->task);
	pthread_mutex_unlock(&save->lock);
	return failed ? error_memory(err) : 0;
}

/* Notes what the turn found, and gives its stretch of the window back. */
static void end_turn(struct turn *turn)
{
	struct save *save = turn->save;
	pthread_mutex_lock(&save->lock);
	uint64_t end = turn->stretch.from;
	for (size_t i = 0; save->rc == 0 && i < turn->count; i++) {
		const struct save_chunk *own = &turn->chunks[i];
		end += own->size;
		BUFFER_ITEMS(&save->chunks, struct manifest_chunk)
		[turn->first_chunk + i] = (struct manifest_chunk){ end, own->digest };
		BUFFER_ITEMS(&save->checksums, uint64_t)[turn->first_chunk + i] = own->checksum;
		nonfinite_add(&save->nonfinite[own->blob], own->nonfinite);
	}
	save->new_bytes += turn->new_bytes;
	TAILQ_REMOVE(&save->in_window, &turn->stretch, link);
	pthread_cond_broadcast(&save->progress);
	pthread_mutex_unlock(&save->lock);

	save->settled_bytes += end - turn->stretch.from;
	save->unindexed_bytes += turn->new_bytes;
}

/* Whether to read back a chunk that is already stored. Bit rot shows only on reading, and during a
 * save the trainer still has the good bytes. Each save checks a different share, chosen by
 * digest. */
static bool is_due_for_check(const struct save *save, const struct save_chunk *own)
{
	return own->digest.bytes[0] % SAVES_PER_CHECK == save->commit.id % SAVES_PER_CHECK;
}

static bool is_untouched(struct turn *turn, const struct save_chunk *own)
{
	struct fs_status status;
	struct error ignored;
	if (own->pack != turn->trusted_pack &&
	    store_stat(&turn->save->service->store, STORE_KEY(SECTION_PACKS, own->pack), &status,
		       &ignored) == 0 &&
	    status.mark == own->pack_mark)
		turn->trusted_pack = own->pack;
	return own->pack == turn->trusted_pack;
}

/* Whether the stored copy of a chunk can be shared. It is decoded first if its turn for a check has
 * come, or if its pack has changed since it was indexed. */
static bool is_intact(struct turn *turn, const struct save_chunk *own)
{
	struct save *save = turn->save;
	struct error ignored;
	if (!is_due_for_check(save, own) && is_untouched(turn, own))
		return true;

	/* The chunk has no base, so chunk_read leaves the spare buffers free for its output. */
	if (chunk_read(save->service, turn->worker, save->commit.uid, &own->digest, false,
		       turn->worker->spare[0], own->size, &ignored) == 0)
		return true;
	save->found_damage = true;
	return false;
}

static int look_up(struct save *save, struct save_chunk *chunks, size_t count, struct error *err)
{
	int rc = 0;
	service_lock(save->service);
	for (struct save_chunk *own = chunks; rc == 0 && own < chunks + count; own++) {
		struct indexed_chunk chunk;
		if (!own->is_first)
			continue;
		rc = index_chunk_get(save->service->index, save->commit.uid, &own->digest, &chunk,
				     err);

		/* A damaged chunk or a delta counts as absent. Storing it whole again heals the
		 * damage, and keeps the newest checkpoint free of deltas. */
		if (rc == 0 && !chunk.damaged && !chunk.has_base) {
			own->pack = chunk.pack;
			own->pack_mark = chunk.pack_mark;
		}
		if (rc == ERROR_NOT_FOUND)
			rc = 0;
	}
	service_unlock(save->service);
	return rc;
}

static int take_writer(struct turn *turn, struct error *err)
{
	struct save *save = turn->save;
	struct buffer *idle = &save->idle_writers;
	pthread_mutex_lock(&save->lock);
	if (idle->size > 0) {
		idle->size -= sizeof(struct pack_writer *);
		turn->writer = BUFFER_ITEMS(
			idle, struct pack_writer *)[BUFFER_COUNT(idle, struct pack_writer *)];
	}
	pthread_mutex_unlock(&save->lock);

	int rc = turn->writer ? 0
			      : pack_writer_new(&save->service->store, save->commit.uid,
						&turn->writer, err);
	if (rc == 0)
		pack_lend(turn->writer, turn->worker->block);
	return rc;
}

static int return_writer(struct turn *turn, struct error *err)
{
	struct save *save = turn->save;
	int rc = pack_take_back(turn->writer, err);
	if (rc == 0 && pack_is_full(turn->writer, save->pack_bytes))
		return save_seal(save, &turn->writer, 1, err);

	pthread_mutex_lock(&save->lock);
	buffer_put(&save->idle_writers, &turn->writer, sizeof(struct pack_writer *));
	if (save->idle_writers.failed) {
		pack_writer_free(turn->writer);
		rc = error_memory(err);
	}
	pthread_mutex_unlock(&save->lock);
	return rc;
}

static const struct dtype *chunk_dtype(const struct save *save, const struct save_chunk *own)
{
	return blob_dtype(&save->layout.blobs[own->blob]);
}

static int store_chunk(struct turn *turn, const struct save_chunk *own, const uint8_t *plain,
		       struct error *err)
{
	if (!own->is_first || (own->pack && is_intact(turn, own))) {
		turn->save->shared_bytes += own->size;
		return 0;
	}
	int rc = turn->writer ? 0 : take_writer(turn, err);
	if (rc < 0)
		return rc;

	struct record record = { .plain_bytes = own->size,
				 .checksum = own->checksum,
				 .digest = own->digest };
	record.body_bytes = (uint32_t)codec_encode(
		turn->worker->codec, chunk_dtype(turn->save, own), plain, own->size,
		pack_next_body(turn->writer, false), &record.codec);
	turn->new_bytes += record_footprint(&record);
	return pack_add(turn->writer, record, err);
}

static int store_chunks(struct turn *turn, struct error *err)
{
	uint8_t *plain = turn->worker->plain;
	struct save *save = turn->save;
	struct save_chunk *chunks = turn->chunks;
	size_t count = turn->count;
	struct digest_job jobs[TURN_CHUNKS];
	for (size_t i = 0, at = 0; i < count; at += chunks[i++].size) {
		struct save_chunk *own = &chunks[i];
		window_read(save->window, turn->stretch.from + at, plain + at, own->size);
		own->nonfinite = nonfinite_count(chunk_dtype(save, own), plain + at, own->size);
		own->checksum = checksum_of(plain + at, own->size);
		jobs[i] = (struct digest_job){ .bytes = plain + at, .size = own->size };
	}
	if (save->window->dense_saves < DENSE_SAVES)
		memo_digest_many(save->commit.uid, jobs, count);
	else
		digest_many(jobs, count);
	for (size_t i = 0; i < count; i++)
		chunks[i].digest = jobs[i].digest;

	/* A chunk is pinned before it is looked up, so GC either sees the pin or has already taken
	 * the chunk. */
	bool pinned = true;
	pthread_mutex_lock(&save->lock);
	for (size_t i = 0; pinned && i < count; i++)
		pinned = digest_map_add(&save->pinned, &chunks[i].digest, &chunks[i].is_first);
	pthread_mutex_unlock(&save->lock);

	int rc = pinned ? look_up(save, chunks, count, err) : error_memory(err);
	for (size_t i = 0, at = 0; rc == 0 && i < count; at += chunks[i++].size)
		rc = store_chunk(turn, &chunks[i], plain + at, err);
	return rc;
}

void save_turn(struct task *task, struct worker *worker)
{
	struct turn turn = { .save = (struct save *)task, .worker = worker };
	struct error err;
	int rc = take_turn(&turn, &err);
	if (rc == 0)
		rc = store_chunks(&turn, &err);
	if (rc < 0)
		save_fail(turn.save, &err);

	/* The window is released before the pack is written, so that the client refills it while
	 * the disk works. */
	end_turn(&turn);
	if (rc < 0)
		pack_writer_free(turn.writer);
	else if (turn.writer && return_writer(&turn, &err) < 0)
		save_fail(turn.save, &err);
}
