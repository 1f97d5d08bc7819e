/* Checks that pieces cover a box by sweeping along one dimension at a time. Adding up their
 * sizes would not do, since an overlap could hide a hole. */
#include "client/tensor/coverage.h"

#include "proto/limits.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/param.h>

/* Limits on the work. For a grid of shards, the sweep visits each shard once in each dimension.
 * Pieces that overlap in many dimensions could cost a visit for every element. */
#define VISITS_FREE (1U << 22)
#define VISITS_PER_PIECE 1024

struct sweep {
	int64_t visits_left;
	uint32_t dims;
	const uint64_t *start, *shape;
	uint64_t at[TENSOR_DIMS_MAX]; /* ends on an element that is missing, if one is */
};

bool piece_meets(const struct piece *piece, uint32_t dims, const uint64_t *start,
		 const uint64_t *shape)
{
	for (uint32_t d = 0; d < dims; d++)
		if (MAX(start[d], piece->start[d]) >=
		    MIN(start[d] + shape[d], piece->start[d] + piece->shape[d]))
			return false;
	return true;
}

static int start_compare(const void *left, const void *right, void *dim)
{
	uint64_t a = (*(const struct piece *const *)left)->start[*(const uint32_t *)dim];
	uint64_t b = (*(const struct piece *const *)right)->start[*(const uint32_t *)dim];
	return (a > b) - (a < b);
}

/* `pieces` hold sweep->at in the dimensions before `dim`. Reorders them. */
static bool sweep_covers(struct sweep *sweep, uint32_t dim, const struct piece **pieces,
			 size_t count)
{
	if (dim == sweep->dims)
		return count > 0;
	if (count > 1)
		qsort_r(pieces, count, sizeof(struct piece *), start_compare, &dim);

	size_t low = 0, high = 0; /* those between hold `at` */
	uint64_t end = sweep->start[dim] + sweep->shape[dim];
	for (uint64_t at = sweep->start[dim], next; at < end; at = next) {
		while (high < count && pieces[high]->start[dim] <= at)
			high++;
		next = end;
		for (size_t i = low; i < high; i++) {
			const struct piece *piece = pieces[i];
			uint64_t piece_end = piece->start[dim] + piece->shape[dim];
			if (piece_end > at) {
				next = MIN(next, piece_end);
				continue;
			}
			pieces[i] = pieces[low];
			pieces[low++] = piece;
		}
		sweep->at[dim] = at;
		sweep->visits_left -= (int64_t)(high - low);
		if (sweep->visits_left < 0 ||
		    !sweep_covers(sweep, dim + 1, pieces + low, high - low))
			return false;
	}
	return true;
}

static int hole_error(const struct sweep *sweep, struct error *err)
{
	struct buffer index = { 0 };
	for (uint32_t d = 0; d < sweep->dims; d++)
		buffer_printf(&index, "%s%" PRIu64, d ? ", " : "", sweep->at[d]);
	int rc = error_set(err, -ENODATA, "no shard that was saved holds element [%s]",
			   buffer_text(&index));
	buffer_free(&index);
	return rc;
}

int coverage_check(const struct tensor *tensor, const uint64_t *start, const uint64_t *shape,
		   struct error *err)
{
	bool empty = false;
	for (uint32_t d = 0; d < tensor->dims; d++) {
		if (start[d] > tensor->shape[d] || shape[d] > tensor->shape[d] - start[d])
			return error_set(err, ERROR_INVALID,
					 "%" PRIu64 " indexes from %" PRIu64 " on leave dimension "
					 "%" PRIu32 ", which has %" PRIu64,
					 shape[d], start[d], d, tensor->shape[d]);
		empty |= shape[d] == 0;
	}
	if (empty)
		return 0;

	const struct piece **pieces = calloc(tensor->piece_count + 1UL, sizeof(struct piece *));
	if (!pieces)
		return error_memory(err);
	size_t count = 0;
	for (uint32_t i = 0; i < tensor->piece_count; i++)
		if (piece_meets(&tensor->pieces[i], tensor->dims, start, shape))
			pieces[count++] = &tensor->pieces[i];

	struct sweep sweep = { .visits_left = VISITS_FREE + (int64_t)count * VISITS_PER_PIECE,
			       .dims = tensor->dims,
			       .start = start,
			       .shape = shape };
	bool covered = sweep_covers(&sweep, 0, pieces, count);
	free(pieces);
	if (sweep.visits_left < 0)
		return error_set(err, ERROR_UNSUPPORTED,
				 "its %zu shards overlap in too many ways to join", count);
	return covered ? 0 : hole_error(&sweep, err);
}
