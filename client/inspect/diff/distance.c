#include "client/inspect/diff/distance.h"

#include "client/inspect/element.h"
#include "proto/limits.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define BLOCK_BYTES (8 * MIB)

/* The same elements of both tensors. */
struct blocks {
	const struct tensor *tensors[2];
	uint8_t *bytes[2];
	size_t count;
};

/* Hands over blocks until `visit` gives false. */
static int read_together(const struct view views[2], bool (*visit)(const struct blocks *, void *),
			 void *context, struct error *err)
{
	uint64_t widest = MAX(views[0].tensor->element_size, views[1].tensor->element_size);
	uint64_t left = tensor_elements(views[0].tensor),
		 room = MIN(left, BLOCK_BYTES / widest + 1);
	struct blocks blocks = { 0 };
	struct tensor_read wholes[2];
	struct tensor_cursor cursors[2];
	int rc = view_check_size(views[0].tensor, err);
	for (int i = 0; rc == 0 && i < 2; i++) {
		wholes[i] = (struct tensor_read){ .tensor = views[i].tensor };
		cursors[i] = (struct tensor_cursor){ .reads = &wholes[i], .count = 1 };
		blocks.tensors[i] = views[i].tensor;
		if (!(blocks.bytes[i] = malloc((room + 1) * widest)))
			rc = error_memory(err);
	}
	for (; rc == 0 && (blocks.count = MIN(left, room)); left -= blocks.count) {
		size_t size;
		for (int i = 0; rc == 0 && i < 2; i++)
			rc = tensor_cursor_read(views[i].source, &cursors[i], blocks.bytes[i],
						blocks.count * views[i].tensor->element_size, &size,
						err);
		if (rc == 0 && !visit(&blocks, context))
			break;
	}
	free(blocks.bytes[0]);
	free(blocks.bytes[1]);
	return rc;
}

static bool note_same(const struct blocks *blocks, void *context)
{
	bool *same = context;
	*same = memcmp(blocks->bytes[0], blocks->bytes[1],
		       blocks->count * blocks->tensors[0]->element_size) == 0;
	return *same;
}

int distance_is_zero(struct view a, struct view b, bool *same, struct error *err)
{
	XXH128_hash_t digest_a, digest_b;
	bool known_a, known_b;
	if (view_digest(a, &digest_a, &known_a, err) < 0 ||
	    view_digest(b, &digest_b, &known_b, err) < 0)
		return error_code(err);
	*same = view_same_dtype(a.tensor, b.tensor) && view_same_shape(a.tensor, b.tensor);
	if (!*same || (known_a && known_b && XXH128_isEqual(digest_a, digest_b)))
		return 0;
	return read_together((struct view[]){ a, b }, note_same, same, err);
}

struct tally {
	const struct dtype *dtypes[2];
	bool same_dtype;
	struct distance distance;
	double difference_squares, first_squares;
};

static const uint8_t *element_at(const struct blocks *blocks, int side, size_t index)
{
	return blocks->bytes[side] + index * blocks->tensors[side]->element_size;
}

static bool bits_differ(const struct blocks *blocks, size_t index)
{
	return memcmp(element_at(blocks, 0, index), element_at(blocks, 1, index),
		      blocks->tensors[0]->element_size) != 0;
}

static void tally_batch(const struct blocks *blocks, size_t from, size_t count, struct tally *tally)
{
	double a[ELEMENT_BATCH], b[ELEMENT_BATCH];
	element_numbers(tally->dtypes[0], element_at(blocks, 0, from), count, a);
	element_numbers(tally->dtypes[1], element_at(blocks, 1, from), count, b);
	bool complex = tally->dtypes[0]->class == DTYPE_COMPLEX ||
		       tally->dtypes[1]->class == DTYPE_COMPLEX;
	struct tally sum = *tally;
	for (size_t i = 0; i < count; i++) {
		double apart =
			complex ? element_distance(sum.dtypes[0], element_at(blocks, 0, from + i),
						   sum.dtypes[1], element_at(blocks, 1, from + i))
				: fabs(a[i] - b[i]);
		if (isfinite(a[i]))
			sum.first_squares += a[i] * a[i];
		else if (a[i] == b[i] || (isnan(a[i]) && isnan(b[i])))
			apart = 0;
		sum.distance.changed_elements +=
			apart != 0 || (sum.same_dtype && bits_differ(blocks, from + i));
		sum.difference_squares += apart * apart;
		if (apart > sum.distance.max_abs || isnan(apart))
			sum.distance.max_abs = apart;
	}
	*tally = sum;
}

static bool tally_blocks(const struct blocks *blocks, void *context)
{
	struct tally *tally = context;
	if (tally->distance.measured)
		for (size_t from = 0; from < blocks->count; from += ELEMENT_BATCH)
			tally_batch(blocks, from, MIN(blocks->count - from, ELEMENT_BATCH), tally);
	else
		for (size_t i = 0; i < blocks->count; i++)
			tally->distance.changed_elements +=
				!tally->same_dtype || bits_differ(blocks, i);
	return true;
}

int distance_measure(struct view a, struct view b, struct distance *distance, struct error *err)
{
	struct tally tally = { .dtypes = { element_dtype(a.tensor), element_dtype(b.tensor) },
			       .same_dtype = view_same_dtype(a.tensor, b.tensor) };
	tally.distance.measured = tally.dtypes[0] && tally.dtypes[1];
	bool same = false;
	int rc = distance_is_zero(a, b, &same, err);
	if (rc == 0 && !same)
		rc = read_together((struct view[]){ a, b }, tally_blocks, &tally, err);
	if (tally.difference_squares != 0)
		tally.distance.relative = sqrt(tally.difference_squares / tally.first_squares);
	if (rc == 0)
		*distance = tally.distance;
	return rc;
}
