/* Makes the stream in batches. A batch may span many small items, and takes one read from each
 * source, so that no tensor costs a round trip of its own. */
#include "client/files/model/blend.h"

#include "client/files/model/floats.h"
#include "proto/limits.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define BATCH_BYTES (32 * MIB) /* of the sums, and so also of the input and of the output */
#define LOAD_COUNT ((size_t)1024)

struct item {
	const char *name;
	const uint8_t *text;
	uint64_t elements;
	uint32_t in_size, out_size;    /* of an element */
	const struct dtype *from, *to; /* of each float in an element; NULL unless it is computed */
};

/* As much of an item as lies in the batch. */
struct part {
	const struct item *item;
	uint64_t first, elements;
	size_t out_offset;
};

/* A complex number is averaged as its two floats. */
static const struct dtype *float_within(const struct tensor *tensor)
{
	const struct dtype *dtype = dtype_find(tensor->dtype);
	if (!dtype || dtype->class != DTYPE_COMPLEX || dtype->size != tensor->element_size)
		return floats_dtype(tensor);
	return dtype_find(dtype->size == 4 ? "float16" : dtype->size == 8 ? "float32" : "float64");
}

bool blend_averages(const struct tensor *tensor)
{
	return float_within(tensor) != NULL;
}

void blend_add_text(struct blend *blend, const void *text, size_t size)
{
	struct item item = { .text = text, .elements = size, .in_size = 1, .out_size = 1 };
	if (size)
		buffer_put(&blend->items, &item, sizeof(item));
}

void blend_add_copy(struct blend *blend, const struct tensor *tensor)
{
	struct item item = { .elements = tensor_elements(tensor),
			     .in_size = tensor->element_size,
			     .out_size = tensor->element_size };
	if (tensor_bytes(tensor) == 0)
		return;
	buffer_put(&blend->items, &item, sizeof(item));
	buffer_put(&blend->copies, &(struct tensor_read){ .tensor = tensor },
		   sizeof(struct tensor_read));
}

void blend_add_tensor(struct blend *blend, const char *name, const struct tensor *const *tensors,
		      const struct dtype *cast)
{
	const struct tensor *lead = tensors[blend->lead];
	struct item item = { name, .elements = tensor_elements(lead),
			     .in_size = lead->element_size };
	item.from = float_within(lead);
	item.to = cast && floats_dtype(lead) ? cast : item.from;
	if (!item.from || !item.elements || (item.to == item.from && blend->source_count == 1)) {
		blend_add_copy(blend, lead);
		return;
	}
	item.out_size = lead->element_size / item.from->size * item.to->size;
	buffer_put(&blend->items, &item, sizeof(item));
	for (size_t i = 0; i < blend->source_count; i++)
		buffer_put(&blend->sources[i].reads, &(struct tensor_read){ .tensor = tensors[i] },
			   sizeof(struct tensor_read));
}

static struct tensor_cursor cursor_of(const struct buffer *reads)
{
	return (struct tensor_cursor){ .reads = BUFFER_ITEMS(reads, struct tensor_read),
				       .count = BUFFER_COUNT(reads, struct tensor_read) };
}

static int blend_rewind(struct blend *blend, struct error *err)
{
	bool failed = blend->items.failed || blend->copies.failed;
	for (size_t i = 0; i < blend->source_count; i++) {
		failed |= blend->sources[i].reads.failed;
		blend->sources[i].cursor = cursor_of(&blend->sources[i].reads);
	}
	blend->copy_cursor = cursor_of(&blend->copies);
	blend->next_item = blend->done_elements = blend->out_bytes = blend->given_bytes = 0;
	if (!blend->sums)
		blend->sums = malloc(3 * BATCH_BYTES);
	if (failed || !blend->sums)
		return error_memory(err);
	blend->in = (uint8_t *)blend->sums + BATCH_BYTES;
	blend->out = blend->in + BATCH_BYTES;
	return 0;
}

static size_t float_count(const struct item *item, uint64_t elements)
{
	return item->from ? elements * item->in_size / item->from->size : 0;
}

/* Lists the parts of the next batch, and gives how many bytes it copies and computes from. */
static void batch_plan(struct blend *blend, size_t *copied_bytes, size_t *computed_bytes)
{
	blend->parts.size = blend->out_bytes = blend->given_bytes = 0;
	for (size_t room = BATCH_BYTES;
	     blend->next_item < BUFFER_COUNT(&blend->items, struct item);) {
		const struct item *item =
			&BUFFER_ITEMS(&blend->items, struct item)[blend->next_item];
		size_t cost = MAX(float_count(item, 1) * sizeof(double), item->in_size);
		struct part part = { item, blend->done_elements,
				     MIN(item->elements - blend->done_elements, room / cost),
				     blend->out_bytes };
		if (part.elements == 0)
			return;
		buffer_put(&blend->parts, &part, sizeof(part));
		room -= part.elements * cost;
		blend->out_bytes += part.elements * item->out_size;
		if (!item->text)
			*(item->from ? computed_bytes : copied_bytes) +=
				part.elements * item->in_size;
		blend->done_elements += part.elements;
		if (blend->done_elements == item->elements) {
			blend->next_item++;
			blend->done_elements = 0;
		}
	}
}

#define part_foreach(part, blend)                                                                  \
	for (const struct part *part = BUFFER_ITEMS(&(blend)->parts, struct part);                 \
	     (part) < BUFFER_ITEMS(&(blend)->parts, struct part) +                                 \
			      BUFFER_COUNT(&(blend)->parts, struct part);                          \
	     (part)++)

/* `size` ends with a whole element, so the cursor gives exactly that many bytes. */
static int cursor_take_all(struct source *source, struct tensor_cursor *cursor, uint8_t *out,
			   size_t size, struct error *err)
{
	size_t got = 0;
	int rc = size ? tensor_cursor_read(source, cursor, out, size, &got, err) : 0;
	assert(rc < 0 || got == size);
	return rc;
}

/* Adds what has been read from one source to the sums. The product and the sum are separate loops,
 * so that no compiler fuses them and rounds otherwise than NumPy does. */
static void batch_accumulate(struct blend *blend, double weight, bool is_first)
{
	const uint8_t *in = blend->in;
	double *sums = blend->sums, loaded[LOAD_COUNT];
	part_foreach(part, blend) {
		size_t left = float_count(part->item, part->elements);
		for (size_t count; (count = MIN(left, LOAD_COUNT)); left -= count) {
			double *terms = is_first ? sums : loaded;
			floats_load(part->item->from, in, count, terms);
			for (size_t i = 0; weight != 1 && i < count; i++)
				terms[i] *= weight;
			for (size_t i = 0; !is_first && i < count; i++)
				sums[i] += terms[i];
			in += count * part->item->from->size;
			sums += count;
		}
	}
}

static int batch_make(struct blend *blend, struct error *err)
{
	size_t copied_bytes = 0, computed_bytes = 0;
	batch_plan(blend, &copied_bytes, &computed_bytes);
	if (blend->parts.failed)
		return error_memory(err);
	if (blend->out_bytes == 0)
		return error_set(err, ERROR_UNSUPPORTED, "elements of over 32 MiB are too wide");

	/* The copies arrive at the end of the output, and each then moves forward to its place. */
	uint8_t *copy = blend->out + blend->out_bytes - copied_bytes;
	int rc = cursor_take_all(blend->sources[blend->lead].source, &blend->copy_cursor, copy,
				 copied_bytes, err);
	double total = 0;
	for (size_t i = 0; rc == 0 && i < blend->source_count; i++) {
		struct blend_source *each = &blend->sources[i];
		rc = cursor_take_all(each->source, &each->cursor, blend->in, computed_bytes, err);
		if (rc == 0)
			batch_accumulate(blend, each->weight, i == 0);
		total += each->weight;
	}
	if (rc < 0)
		return rc;

	double *sums = blend->sums;
	part_foreach(part, blend) {
		const struct item *item = part->item;
		uint8_t *out = blend->out + part->out_offset;
		size_t count = float_count(item, part->elements);
		if (item->text) {
			memcpy(out, item->text + part->first, part->elements);
		} else if (!item->from) {
			memmove(out, copy, part->elements * item->in_size);
			copy += part->elements * item->in_size;
		} else {
			for (size_t i = 0; total != 1 && i < count; i++)
				sums[i] /= total;
			if (!floats_store(item->to, sums, count, out) && !blend->overflowed)
				blend->overflowed = item->name;
			sums += count;
		}
	}
	return 0;
}

int blend_read(struct blend *blend, uint64_t offset, uint8_t *out, uint64_t size, struct error *err)
{
	int rc = offset == 0 ? blend_rewind(blend, err) : 0;
	while (rc == 0 && size) {
		if (blend->given_bytes == blend->out_bytes && (rc = batch_make(blend, err)) < 0)
			break;
		size_t taken = MIN(size, blend->out_bytes - blend->given_bytes);
		memcpy(out, blend->out + blend->given_bytes, taken);
		blend->given_bytes += taken;
		out += taken;
		size -= taken;
	}
	return rc;
}

void blend_free(struct blend *blend)
{
	for (size_t i = 0; i < blend->source_count; i++)
		buffer_free(&blend->sources[i].reads);
	buffer_free(&blend->items);
	buffer_free(&blend->copies);
	buffer_free(&blend->parts);
	free(blend->sums);
}
