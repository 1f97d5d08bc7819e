#include "client/tensor/late_copy.h"

#include "client/tensor/parallel.h"
#include "proto/limits.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#define CACHE_LINE_BYTES 64
#define HOST_SPAN_BYTES MIB
#define SAMPLE_BYTES 16

/* A smaller array is copied at once in less time than it takes to watch it. */
#define ARRAY_BYTES_MIN (4 * KIB)

/* Part of an array. `copy.device` is its source, whether or not that is on a device. */
struct late_span {
	struct cuda_copy copy;
	size_t range;
	bool is_cuda;

	/* Its first bytes when it was saved. They show a change that the caller cannot see. */
	uint8_t sample[SAMPLE_BYTES];
};

void copy_uncached(uint8_t *to, const uint8_t *from, size_t size)
{
#ifdef __SSE2__
	size_t at = MIN(size, -(uintptr_t)to % CACHE_LINE_BYTES);
	memcpy(to, from, at);
	for (; size - at >= CACHE_LINE_BYTES; at += CACHE_LINE_BYTES) {
		const __m128i *in = (const void *)(from + at);
		__m128i *out = (void *)(to + at);
		__m128i a = _mm_loadu_si128(in), b = _mm_loadu_si128(in + 1);
		__m128i c = _mm_loadu_si128(in + 2), d = _mm_loadu_si128(in + 3);
		_mm_stream_si128(out, a);
		_mm_stream_si128(out + 1, b);
		_mm_stream_si128(out + 2, c);
		_mm_stream_si128(out + 3, d);
	}
	memcpy(to + at, from + at, size - at);
	_mm_sfence();
#else
	memcpy(to, from, size);
#endif
}

static int range_compare(const void *address, const void *item)
{
	const struct ckpt_range *range = item;
	uintptr_t at = (uintptr_t)address, first = (uintptr_t)range->data;
	return at < first ? -1 : at - first >= range->size_bytes;
}

bool late_copy_add(struct late_copy *late, struct cuda_copy array, bool is_cuda)
{
	const struct ckpt_overlap *overlap = late->overlap;
	const struct ckpt_range *range = bsearch(
		array.device, overlap->ranges, overlap->range_count, sizeof(*range), range_compare);
	if (!range || array.size_bytes < ARRAY_BYTES_MIN ||
	    range_compare((uint8_t *)array.device + array.size_bytes - 1, range) != 0)
		return false;
	size_t most_bytes = is_cuda ? array.size_bytes : HOST_SPAN_BYTES;
	for (size_t at = 0; at < array.size_bytes; at += most_bytes) {
		struct late_span span = {
			.copy = { (uint8_t *)array.device + at, (uint8_t *)array.host + at,
				  MIN(most_bytes, array.size_bytes - at), array.stream },
			.range = (size_t)(range - overlap->ranges),
			.is_cuda = is_cuda,
		};
		buffer_put(&late->spans, &span, sizeof(span));
	}
	return true;
}

static int on_devices(const struct late_copy *late,
		      int (*act)(const struct cuda_copy *copies, size_t count, struct error *err),
		      struct error *err)
{
	struct buffer copies = { 0 };
	const struct late_span *spans = BUFFER_ITEMS(&late->spans, struct late_span);
	for (size_t i = 0; i < BUFFER_COUNT(&late->spans, struct late_span); i++)
		if (spans[i].is_cuda)
			buffer_put(&copies, &spans[i].copy, sizeof(struct cuda_copy));
	int rc = copies.failed || late->spans.failed
			 ? error_memory(err)
			 : act(BUFFER_ITEMS(&copies, struct cuda_copy),
			       BUFFER_COUNT(&copies, struct cuda_copy), err);
	buffer_free(&copies);
	return rc;
}

int late_copy_seal(struct late_copy *late, struct error *err)
{
	int rc = on_devices(late, cuda_await_streams, err);
	struct late_span *spans = BUFFER_ITEMS(&late->spans, struct late_span);
	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(&late->spans, struct late_span); i++) {
		late->overlap->ranges[spans[i].range].is_copied_late = true;
		if (!spans[i].is_cuda)
			memcpy(spans[i].sample, spans[i].copy.device,
			       MIN(SAMPLE_BYTES, spans[i].copy.size_bytes));
	}
	return rc;
}

static void span_copy(void *spans, size_t index)
{
	const struct late_span *span = (const struct late_span *)spans + index;
	if (!span->is_cuda)
		copy_uncached(span->copy.host, span->copy.device, span->copy.size_bytes);
}

int late_copy_run(struct late_copy *late, uint64_t *changed_at, struct error *err)
{
	const struct late_span *spans = BUFFER_ITEMS(&late->spans, struct late_span),
			       *changed = NULL;
	size_t count = BUFFER_COUNT(&late->spans, struct late_span);
	int rc = on_devices(late, cuda_copy_aside, err);
	parallel_for(late->threads, count, span_copy, late->spans.data);
	for (size_t i = 0; !changed && i < count; i++)
		if (!spans[i].is_cuda && memcmp(spans[i].sample, spans[i].copy.device,
						MIN(SAMPLE_BYTES, spans[i].copy.size_bytes)) != 0)
			changed = &spans[i];

	int64_t range = late->overlap->copied(late->overlap->context);
	for (size_t i = 0; !changed && range >= 0 && i < count; i++)
		if (spans[i].range == (size_t)range || i + 1 == count)
			changed = &spans[i];
	if (rc < 0 || !changed)
		return rc;
	*changed_at = (uint64_t)((uint8_t *)changed->copy.host - late->window);
	return error_set(
		err, -ESTALE,
		"it was changed while it was being copied. With overlap, only an "
		"optimizer's step may change it before the save is staged; in Python, call "
		"run.wait_for_copy() before any other change");
}
