/* Decodes the ranges that a reader asks for into its window. Workers take about a chunk at a time,
 * as far ahead of the client as the window has room. */
#include "daemon/read/restore.h"

#include "daemon/core/chunk.h"
#include "daemon/core/kept.h"
#include "proto/deadline.h"

#include <stdlib.h>
#include <sys/param.h>

#define TURN_BYTES MIB
#define TURN_SLICES 512
#define INLINE_BYTES_MAX (8 * MIB)

struct range {
	uint64_t offset, size;
};

struct restore {
	struct task task; /* first, so that a turn can find its restore */
	struct reader *reader;
	struct window *window;
	struct window *kept; /* in which a dead trainer has left this part, or NULL */
	struct buffer ranges;
	uint64_t total;
	uint64_t reported; /* only the connection's thread uses it */

	pthread_mutex_t lock; /* guards the rest, and the reader's manifest */
	pthread_cond_t progress;
	int rc;
	struct error err;
	uint64_t failed_offset;	  /* in the stream */
	uint64_t consumed, taken; /* of the transfer */
	size_t range;		  /* the next to take from; it shrinks as it is taken */
	struct stretches decoding;
};

/* A range's share of one chunk. */
struct slice {
	struct chunk_place chunk;
	uint32_t skip, size;
};

struct turn {
	struct stretch stretch;
	size_t count;
	struct slice slices[TURN_SLICES];
};

static void fail(struct restore *restore, uint64_t offset, const struct error *err)
{
	if (restore->rc < 0)
		return;
	restore->rc = err->code;
	restore->err = *err;
	restore->failed_offset = offset;
}

/* Finds the next slice to decode. False if none is left, or the window has no room for it yet. */
static bool next_slice(struct restore *restore, struct slice *slice)
{
	if (restore->rc < 0 || restore->taken == restore->total)
		return false;
	const struct range *range = &BUFFER_ITEMS(&restore->ranges, struct range)[restore->range];
	for (; range->size == 0; range++)
		restore->range++;

	struct error err;
	if (manifest_chunk_holding(restore->reader->manifest, range->offset, &slice->chunk, &err) <
	    0) {
		fail(restore, range->offset, &err);
		return false;
	}
	slice->skip = (uint32_t)(range->offset - slice->chunk.start);
	slice->size = (uint32_t)MIN(range->size, slice->chunk.end - range->offset);
	return restore->taken + slice->size - restore->consumed <= restore->window->size_bytes;
}

static void take_turn(struct restore *restore, struct turn *turn)
{
	pthread_mutex_lock(&restore->lock);
	turn->count = 0;
	turn->stretch.from = restore->taken;
	TAILQ_INSERT_TAIL(&restore->decoding, &turn->stretch, link);

	uint64_t work_bytes = 0;
	for (struct slice slice; next_slice(restore, &slice);) {
		bool same_chunk = turn->count > 0 &&
				  turn->slices[turn->count - 1].chunk.index == slice.chunk.index;
		if (turn->count == TURN_SLICES || (!same_chunk && work_bytes >= TURN_BYTES)) {
			pool_wake(restore->reader->service->pool, &restore->task);
			break;
		}
		work_bytes += same_chunk ? 0 : slice.chunk.end - slice.chunk.start;
		turn->slices[turn->count++] = slice;

		struct range *range = &BUFFER_ITEMS(&restore->ranges, struct range)[restore->range];
		range->offset += slice.size;
		range->size -= slice.size;
		restore->taken += slice.size;
	}
	pthread_mutex_unlock(&restore->lock);
}

/* Decodes a whole chunk straight into the window. The client can write there during the check, so a
 * failure proves no damage, and the caller tries again in the worker's own memory. */
static bool decode_in_place(struct restore *restore, struct worker *worker,
			    const struct slice *slice, uint64_t at)
{
	size_t room;
	uint8_t *out = window_at(restore->window, at, slice->size, &room);
	struct chain chain;
	struct error ignored;
	if (room != slice->chunk.end - slice->chunk.start)
		return false;
	return kept_read(restore->kept, &slice->chunk, out) ||
	       (chunk_locate(restore->reader->service, restore->reader->run.uid,
			     &slice->chunk.digest, &chain, &ignored) == 0 &&
		chunk_decode(worker, &chain, false, out, room, &ignored) == 0);
}

static void restore_turn(struct task *task, struct worker *worker)
{
	struct restore *restore = (struct restore *)task;
	struct reader *reader = restore->reader;
	struct turn turn;
	take_turn(restore, &turn);

	struct error err;
	uint64_t at = turn.stretch.from, held = UINT64_MAX; /* the chunk in worker->plain */
	const struct slice *slice = turn.slices;
	for (; slice < turn.slices + turn.count; at += slice++->size) {
		const struct chunk_place *chunk = &slice->chunk;
		if (held != chunk->index && decode_in_place(restore, worker, slice, at))
			continue;
		if (held != chunk->index && !kept_read(restore->kept, chunk, worker->plain) &&
		    chunk_read(reader->service, worker, reader->run.uid, &chunk->digest, false,
			       worker->plain, chunk->end - chunk->start, &err) < 0)
			break;
		held = chunk->index;
		window_write(restore->window, at, worker->plain + slice->skip, slice->size);
	}

	pthread_mutex_lock(&restore->lock);
	if (slice < turn.slices + turn.count)
		fail(restore, slice->chunk.start, &err);
	TAILQ_REMOVE(&restore->decoding, &turn.stretch, link);
	pthread_cond_broadcast(&restore->progress);
	pthread_mutex_unlock(&restore->lock);
}

static int sum_ranges(const struct buffer *ranges, uint64_t stream_bytes, uint64_t *total,
		      struct error *err)
{
	size_t count = BUFFER_COUNT(ranges, struct range);
	if (count > READ_RANGES_MAX || ranges->size % sizeof(struct range) != 0)
		return error_set(err, ERROR_INVALID, "a read takes up to %u ranges",
				 READ_RANGES_MAX);
	*total = 0;
	for (size_t i = 0; i < count; i++) {
		const struct range *range = &BUFFER_ITEMS(ranges, struct range)[i];
		if (range->offset > stream_bytes || range->size > stream_bytes - range->offset ||
		    range->size > INT64_MAX - *total)
			return error_set(err, ERROR_INVALID, "range %zu is outside the part", i);
		*total += range->size;
	}
	return 0;
}

int restore_begin(struct reader *reader, const struct caller *caller, uint32_t rank,
		  struct buffer *ranges, uint64_t most_window_bytes, struct window **window,
		  struct error *err)
{
	struct manifest *manifest;
	struct window_wish wish = { .most_bytes = most_window_bytes };
	int rc = reader_part(reader, rank, &manifest, err);
	if (rc == 0)
		rc = sum_ranges(ranges, commit_find_part(&reader->commit, rank)->logical_bytes,
				&wish.transfer_bytes, err);
	if (rc == 0)
		rc = window_grant(reader->service, caller->uid, wish, window, err);
	if (rc < 0)
		return rc;

	struct restore *restore = reader->restore = malloc(sizeof(*restore));
	if (!restore)
		return error_memory(err);
	*restore = (struct restore){
		.task.turn = restore_turn,
		.reader = reader,
		.window = window_keep(*window),
		.kept = kept_find(reader->service, reader->run.uid, reader->commit.uuid, rank),
		.ranges = *ranges,
		.total = wish.transfer_bytes,
		.lock = PTHREAD_MUTEX_INITIALIZER,
		.progress = PTHREAD_COND_INITIALIZER,
	};
	*ranges = (struct buffer){ 0 };
	TAILQ_INIT(&restore->decoding);
	return 0;
}

int restore_more(struct reader *reader, uint64_t consumed, uint64_t *filled, struct buffer *body,
		 struct error *err)
{
	struct restore *restore = reader->restore;
	if (!restore || !restore->window->bytes)
		return error_set(err, ERROR_INVALID, "\"more\" needs a read and a window first");
	if (consumed < restore->consumed || consumed > restore->reported)
		return error_set(err, ERROR_INVALID, "\"consumed\" is outside what was filled");

	pthread_mutex_lock(&restore->lock);
	restore->consumed = consumed;
	reader->service->transfer_ms = clock_monotonic_ms();
	pool_wake(reader->service->pool, &restore->task);

	/* With nothing being decoded and no room for the next slice, no more will ever come. */
	struct slice slice;
	uint64_t done;
	while ((done = stretches_done(&restore->decoding, restore->taken)) == restore->reported &&
	       restore->rc == 0 &&
	       (!TAILQ_EMPTY(&restore->decoding) || next_slice(restore, &slice)))
		pthread_cond_wait(&restore->progress, &restore->lock);
	int rc = restore->rc;
	pthread_mutex_unlock(&restore->lock);
	if (rc < 0) {
		pool_drain(reader->service->pool, &restore->task);
		*err = restore->err;
		return reader_blame_at(reader, restore->failed_offset, err);
	}

	if (!restore->window->shared) {
		done = MIN(done, restore->reported + INLINE_BYTES_MAX);
		uint8_t *out = buffer_extend(body, done - restore->reported);
		if (!out)
			return error_memory(err);
		window_read(restore->window, restore->reported, out, done - restore->reported);
	}

	/* A reader may stay open for hours, and a kept window takes none of the budget. */
	if (done == restore->total) {
		window_release(restore->kept);
		restore->kept = NULL;
	}
	*filled = restore->reported = done;
	return 0;
}

void restore_end(struct restore *restore)
{
	if (!restore)
		return;
	pthread_mutex_lock(&restore->lock);
	restore->rc = -ECANCELED;
	pthread_mutex_unlock(&restore->lock);
	pool_drain(restore->reader->service->pool, &restore->task);
	window_release(restore->window);
	window_release(restore->kept);
	buffer_free(&restore->ranges);
	free(restore);
}
