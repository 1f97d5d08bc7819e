/* The cache holds the start of a blob, or all of a small one. What is fetched ahead follows what
 * has been asked for: a reader of scalars gets only scalars, and a parser that peeks at the start
 * of each array gets only starts. Each blob that is asked for earns the credit to fetch a few more,
 * so batches grow geometrically, and a reader that jumps about wastes at most a fixed multiple. */
#include "client/files/read_ahead.h"

#include "proto/limits.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define SMALL_BYTES MIB	      /* a read that ends further into its blob pays for its own trip */
#define CALLS_BEFORE_START 16 /* so that a look at a few tensors reads only those */
#define CREDIT_PER_COST 8
#define BLOB_COST_BYTES 256 /* of fetching any blob, on top of its bytes */
#define PASS_COST_BYTES 16  /* of looking at a blob that is not fetched */
#define CREDIT_BYTES_MAX (64 * MIB)
#define BATCH_BYTES_MAX (4 * MIB)
#define CACHE_BYTES_MAX (12 * MIB)

struct start {
	uint8_t *bytes;
	uint32_t size_bytes;
	bool asked; /* it has earned its credit */
};

/* The longest reads so far that reached the end of their blob, and that did not. */
struct habit {
	uint64_t whole_bytes, part_bytes;
};

struct read_ahead {
	struct source_ops ops; /* first, so that the source's pointer to them leads here */
	const struct source_ops *inner;
	struct start *starts; /* by blob */
	struct buffer filled; /* uint32_t: the blobs whose starts are in the arena */
	struct arena arena;
	struct habit habits[2]; /* for a file's plain bytes, and for tensors */
	uint64_t calls, credit_bytes;
	bool stopped;
};

static struct habit *habit_for(struct read_ahead *ahead, const struct blob *blob)
{
	return &ahead->habits[*blob->dtype != '\0'];
}

/* The daemon decodes a whole chunk, however little of it is wanted. */
static uint64_t cost_of(const struct blob *blob)
{
	return MIN(blob->size_bytes, SMALL_BYTES) + BLOB_COST_BYTES;
}

static void learn(struct read_ahead *ahead, const struct blob *blob, const struct blob_read *read)
{
	struct habit *habit = habit_for(ahead, blob);
	uint64_t end = read->offset + read->size_bytes;
	if (end == blob->size_bytes)
		habit->whole_bytes = MAX(habit->whole_bytes, end);
	else if (end > habit->part_bytes)
		habit->part_bytes = MIN(2 * end, SMALL_BYTES);
	if (!ahead->starts[read->blob].asked)
		ahead->credit_bytes = MIN(ahead->credit_bytes + CREDIT_PER_COST * cost_of(blob),
					  CREDIT_BYTES_MAX);
	ahead->starts[read->blob].asked = true;
}

static void forget_all(struct read_ahead *ahead)
{
	for (size_t i = 0; i < BUFFER_COUNT(&ahead->filled, uint32_t); i++)
		ahead->starts[BUFFER_ITEMS(&ahead->filled, uint32_t)[i]] = (struct start){ 0 };
	ahead->filled.size = 0;
	arena_free(&ahead->arena);
}

/* Adds the start of a blob to a batch, unless the cache has it. Gives the bytes that it added. */
static uint64_t plan(struct read_ahead *ahead, const struct source *source, uint32_t blob,
		     struct buffer *batch)
{
	const struct habit *habit = habit_for(ahead, &source->blobs[blob]);
	uint64_t size = source->blobs[blob].size_bytes;
	if (size > habit->whole_bytes)
		size = MIN(size, habit->part_bytes);
	if (size <= ahead->starts[blob].size_bytes)
		return 0;

	struct blob_read read = { blob, 0, size, arena_array(&ahead->arena, size, 1) };
	batch->failed |= !read.out;
	buffer_put(batch, &read, sizeof(read));
	buffer_put(&ahead->filled, &blob, sizeof(blob));
	ahead->starts[blob].bytes = read.out;
	ahead->starts[blob].size_bytes = (uint32_t)size;
	return size;
}

static bool is_cached(const struct read_ahead *ahead, const struct blob_read *read)
{
	return read->offset + read->size_bytes <= ahead->starts[read->blob].size_bytes;
}

/* Fetches what the reads need and, after each of their blobs, an equal share of further ones. A
 * tensor that is sharded has a blob in the part of each rank. */
static int fetch(struct read_ahead *ahead, struct source *source, const struct blob_read *reads,
		 size_t count, size_t blob_count, struct error *err)
{
	struct buffer batch = { 0 };
	uint64_t share = ahead->credit_bytes / blob_count;
	if (ahead->arena.total_bytes > CACHE_BYTES_MAX - BATCH_BYTES_MAX)
		forget_all(ahead);
	for (size_t i = 0; i < count; i++) {
		if (i + 1 < count && reads[i + 1].blob == reads[i].blob)
			continue;

		uint32_t end = i + 1 < count ? reads[i + 1].blob : source->blob_count;
		uint64_t spent = 0, planned = plan(ahead, source, reads[i].blob, &batch);
		for (uint32_t blob = reads[i].blob + 1;
		     blob < end && spent < share && planned < BATCH_BYTES_MAX / blob_count;
		     blob++) {
			uint64_t size = plan(ahead, source, blob, &batch);
			spent += size ? cost_of(&source->blobs[blob]) : PASS_COST_BYTES;
			planned += size;
		}
		ahead->credit_bytes -= MIN(spent, ahead->credit_bytes);
	}

	int rc = batch.failed || ahead->filled.failed
			 ? error_memory(err)
			 : ahead->inner->read_blobs(source, BUFFER_ITEMS(&batch, struct blob_read),
						    BUFFER_COUNT(&batch, struct blob_read), err);
	buffer_free(&batch);
	return rc;
}

static int read_blobs(struct source *source, const struct blob_read *reads, size_t count,
		      struct error *err)
{
	struct read_ahead *ahead = (struct read_ahead *)source->ops;
	uint64_t most_bytes = 0; /* that fetching the reads' own blobs may take */
	size_t blob_count = 0;
	bool is_small = true, all_cached = true;
	for (size_t i = 0; i < count; i++) {
		is_small &= reads[i].offset + reads[i].size_bytes <= SMALL_BYTES;
		all_cached &= is_cached(ahead, &reads[i]);
		if (i == 0 || reads[i].blob != reads[i - 1].blob) {
			blob_count++;
			most_bytes += cost_of(&source->blobs[reads[i].blob]);
		}
	}
	if (ahead->stopped || !is_small || most_bytes > BATCH_BYTES_MAX || blob_count == 0 ||
	    ++ahead->calls <= CALLS_BEFORE_START)
		return ahead->inner->read_blobs(source, reads, count, err);

	for (size_t i = 0; i < count; i++)
		learn(ahead, &source->blobs[reads[i].blob], &reads[i]);
	int rc = all_cached ? 0 : fetch(ahead, source, reads, count, blob_count, err);
	if (rc < 0) {
		/* Damage may lie in a blob that nobody asked for, and must not fail this read. */
		ahead->stopped = true;
		return rc == ERROR_DAMAGED ? ahead->inner->read_blobs(source, reads, count, err)
					   : rc;
	}
	for (const struct blob_read *read = reads; read < reads + count; read++)
		if (read->size_bytes > 0)
			memcpy(read->out, ahead->starts[read->blob].bytes + read->offset,
			       read->size_bytes);
	return 0;
}

static void close_source(struct source *source)
{
	struct read_ahead *ahead = (struct read_ahead *)source->ops;
	source->ops = ahead->inner;
	arena_free(&ahead->arena);
	buffer_free(&ahead->filled);
	free(ahead->starts);
	free(ahead);
	source_close(source);
}

int read_ahead_start(struct stored *stored, struct error *err)
{
	struct source *source = &stored->source;
	if (source->ops->read_blobs == read_blobs)
		return 0;

	struct read_ahead *ahead = malloc(sizeof(*ahead));
	struct start *starts = calloc(source->blob_count + 1UL, sizeof(*starts));
	if (!ahead || !starts) {
		free(ahead);
		free(starts);
		return error_memory(err);
	}
	*ahead = (struct read_ahead){ *source->ops, source->ops, .starts = starts };
	ahead->ops.read_blobs = read_blobs;
	ahead->ops.close = close_source;
	source->ops = &ahead->ops;
	return 0;
}
