/* A run of a tensor's row-major elements is no box, but it is a few boxes: the end of a row, some
 * whole rows and the start of a row, and so on in each dimension. Each box becomes a piece. */
#include "client/formats/torch/flat.h"
#include "proto/quantity.h"

#include <string.h>
#include <sys/param.h>

/* `count` elements of a part, from its element `from`, are the tensor's from element `at`. */
struct run {
	const struct tensor *part;
	uint64_t from, at, count;
};

static const struct tensor *part_at(const struct flat *flat, uint32_t index)
{
	const struct node *node = index < flat->count ? flat->parts[index] : NULL;

	if (!node || node->kind != NODE_TENSOR)
		return NULL;

	const struct tensor *part = node->tensor;
	bool plain = part->dims == 1 && part->piece_count == 1 && !part->negated &&
		     !part->conjugated && !part->big_endian &&
		     part->pieces->shape[0] == part->shape[0];
	return plain ? part : NULL;
}

uint64_t flat_left(const struct flat *flat)
{
	uint64_t total = 0;

	for (uint32_t i = flat->part; i < flat->count; i++) {
		if (!part_at(flat, i))
			return UINT64_MAX;
		total = bytes_add(total, part_at(flat, i)->shape[0]);
	}
	return total - flat->used;
}

/* Moves past the elements, and appends their runs to `runs` if that is given. */
static int take(struct scan *scan, struct flat *flat, uint64_t at, uint64_t elements,
		struct buffer *runs)
{
	while (elements > 0) {
		const struct tensor *part = part_at(flat, flat->part);

		if (!part)
			return 0;
		if (scan_work(scan, 1) < 0)
			return scan_failure(scan);

		struct run run = { part, flat->used, at,
				   MIN(elements, part->shape[0] - flat->used) };
		if (runs && run.count > 0)
			buffer_put(runs, &run, sizeof(run));
		at += run.count;
		elements -= run.count;
		flat->used += run.count;
		if (flat->used == part->shape[0]) {
			flat->part++;
			flat->used = 0;
		}
	}
	return 1;
}

int flat_skip(struct scan *scan, struct flat *flat, uint64_t elements)
{
	return take(scan, flat, 0, elements, NULL);
}

/* Gives the number of boxes in a run, and writes them to `pieces` if that is given. `steps` has the
 * elements in one index of each dimension. */
static uint32_t cut_run(struct run run, const struct shape *shape, const int64_t *steps,
			struct piece *pieces)
{
	uint32_t count = 0;

	for (uint64_t taken; run.count > 0;
	     run.count -= taken, run.at += taken, run.from += taken) {
		/* The box runs along the outermost dimension of which a whole index comes next. */
		uint32_t along = 0;
		uint64_t length = 1;

		while (along < shape->dims &&
		       (run.at % (uint64_t)steps[along] || run.count < (uint64_t)steps[along]))
			along++;
		taken = 1;
		if (along < shape->dims) {
			uint64_t step = (uint64_t)steps[along], size = shape->sizes[along];

			length = MIN(run.count / step, size - run.at / step % size);
			taken = length * step;
		}

		struct piece *piece = pieces ? &pieces[count] : NULL;
		int64_t stride = run.part->pieces->strides[0];
		count++;
		if (!piece)
			continue;
		piece->blob = run.part->pieces->blob;
		piece->offset = run.part->pieces->offset + run.from * (uint64_t)stride;
		for (uint32_t d = 0; d < shape->dims; d++) {
			piece->start[d] = run.at / (uint64_t)steps[d] % shape->sizes[d];
			piece->shape[d] = d < along ? 1 : d == along ? length : shape->sizes[d];
			piece->strides[d] = piece->shape[d] > 1 ? steps[d] * stride : 0;
		}
	}
	return count;
}

static int build(struct scan *scan, const struct tensor *like, const struct run *runs, size_t count,
		 const struct shape *shape, struct node **node)
{
	int64_t steps[TENSOR_DIMS_MAX];
	uint64_t piece_count = 0;

	shape_strides(shape, 1, false, steps);
	for (size_t i = 0; i < count; i++) {
		if (strcmp(runs[i].part->dtype, like->dtype) != 0 ||
		    runs[i].part->element_size != like->element_size)
			return 0;
		piece_count += cut_run(runs[i], shape, steps, NULL);
		if (scan_expect(scan, piece_count) < 0)
			return scan_failure(scan);
	}

	struct element element = { like->dtype, like->element_size, false };
	*node = scan_tensor(scan, "torch.Tensor", element, shape, (uint32_t)piece_count);
	if (!*node)
		return scan_failure(scan);

	struct piece *next = (*node)->tensor->pieces;
	for (size_t i = 0; i < count; i++)
		next += cut_run(runs[i], shape, steps, next);
	return 1;
}

int flat_join(struct scan *scan, struct flat *flats, uint32_t count, const struct shape *shape,
	      struct node **node)
{
	uint64_t elements = shape_bytes(shape, 1), share = (elements + count - 1) / count;
	const struct tensor *first = part_at(flats, 0);
	struct buffer runs = { 0 };
	int rc = scan_work(scan, count) < 0 ? scan_failure(scan) : first != NULL;

	for (uint32_t i = 0; rc > 0 && i < count; i++) {
		uint64_t at = MIN(i * share, elements), real = MIN(share, elements - at);

		rc = take(scan, &flats[i], at, real, &runs);
		if (rc > 0)
			rc = flat_skip(scan, &flats[i], share - real);
	}
	if (rc > 0 && runs.failed)
		rc = error_memory(scan->err);
	if (rc > 0 && first)
		rc = build(scan, first, BUFFER_ITEMS(&runs, struct run),
			   BUFFER_COUNT(&runs, struct run), shape, node);
	buffer_free(&runs);
	return rc;
}
