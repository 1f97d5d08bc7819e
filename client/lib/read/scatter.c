/* Plans a transfer and delivers its bytes. Ranges are merged only where they touch: bridging a
 * gap could decode chunks that nobody asked for, or fail on a damaged chunk. */
#include "client/lib/read/scatter.h"

#include "client/tensor/parallel.h"
#include "proto/limits.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

/* One thread's share. As large as a huge page, so that threads seldom fault on the same one. */
#define SLICE_BYTES (2 * MIB)
#define POPULATE_BYTES_MIN (64 * KIB)

int scatter_open(struct scatter *scatter, const struct stream_read *reads, size_t count,
		 uint32_t threads, struct error *err)
{
	uint64_t *places = calloc(count, sizeof(*places));
	if (!places)
		return error_memory(err);

	uint64_t size = 0, end = 0;
	for (size_t i = 0; i < count; i++) {
		uint64_t read_end = reads[i].offset + reads[i].size_bytes;
		end = MAX(end, reads[i].offset);
		places[i] = size - (end - reads[i].offset);
		size += read_end > end ? read_end - end : 0;
		end = MAX(end, read_end);
	}
	*scatter = (struct scatter){
		.reads = reads,
		.count = count,
		.places = places,
		.size_bytes = size,
		.threads = threads,
	};
	return 0;
}

void scatter_close(struct scatter *scatter)
{
	free(scatter->places);
}

static uint64_t read_end(const struct scatter *scatter, size_t index)
{
	return scatter->places[index] + scatter->reads[index].size_bytes;
}

/* How far a read's offset in the stream is past its place in the transfer. Two reads lie in the
 * same range exactly if they have the same shift. */
static uint64_t read_shift(const struct scatter *scatter, size_t index)
{
	return scatter->reads[index].offset - scatter->places[index];
}

uint64_t scatter_ranges(const struct scatter *scatter, struct buffer *out)
{
	uint64_t at = scatter->done_bytes;
	size_t i = scatter->first;
	for (size_t ranges = 0; i < scatter->count && ranges < READ_RANGES_MAX; ranges++) {
		uint64_t shift = read_shift(scatter, i), end = at;
		for (; i < scatter->count && read_shift(scatter, i) == shift; i++)
			end = MAX(end, read_end(scatter, i));
		buffer_u64(out, at + shift);
		buffer_u64(out, end - at);
		at = end;
	}
	return at - scatter->done_bytes;
}

/* A destination is often fresh memory, and one call faults its pages in faster than a trap for
 * each. Where the kernel refuses, the copy faults them itself. */
static void populate(uint8_t *bytes, size_t size)
{
#ifdef MADV_POPULATE_WRITE
	if (size >= POPULATE_BYTES_MIN) {
		size_t before = (uintptr_t)bytes % (size_t)getpagesize();
		madvise(bytes - before, before + size, MADV_POPULATE_WRITE);
	}
#else
	(void)bytes;
	(void)size;
#endif
}

struct delivery {
	const struct scatter *scatter;
	const uint8_t *bytes;
	uint64_t size_bytes;
};

static void slice_deliver(void *context, size_t slice)
{
	const struct delivery *delivery = context;
	const struct scatter *scatter = delivery->scatter;
	uint64_t base = scatter->done_bytes;
	uint64_t start = base + slice * SLICE_BYTES;
	uint64_t end = MIN(start + SLICE_BYTES, base + delivery->size_bytes);

	for (size_t i = scatter->first; i < scatter->count && scatter->places[i] < end; i++) {
		uint64_t from = MAX(start, scatter->places[i]);
		uint64_t to = MIN(end, read_end(scatter, i));
		if (from >= to)
			continue;
		uint8_t *out = (uint8_t *)scatter->reads[i].out + (from - scatter->places[i]);
		populate(out, to - from);
		memcpy(out, delivery->bytes + (from - base), to - from);
	}
}

void scatter_deliver(struct scatter *scatter, const uint8_t *bytes, uint64_t size)
{
	struct delivery delivery = { scatter, bytes, size };
	parallel_for(scatter->threads, howmany(size, SLICE_BYTES), slice_deliver, &delivery);
	scatter->done_bytes += size;
	while (scatter->first < scatter->count &&
	       read_end(scatter, scatter->first) <= scatter->done_bytes)
		scatter->first++;
}
