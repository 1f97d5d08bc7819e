/* Tensors are tied if they view the same blobs in the same way. Only those that share a blob are
 * compared, and most trees have few of them. */
#include "client/tensor/ties.h"

#include <stdlib.h>
#include <string.h>

struct tie {
	const struct tensor *tensor;
	int64_t number;
};

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

static int piece_compare(const struct piece *a, const struct piece *b, uint32_t dims)
{
	if (a->blob != b->blob || a->offset != b->offset)
		return a->blob != b->blob ? COMPARE(a->blob, b->blob)
					  : COMPARE(a->offset, b->offset);
	for (uint32_t d = 0; d < dims; d++) {
		if (a->start[d] != b->start[d])
			return COMPARE(a->start[d], b->start[d]);
		if (a->shape[d] != b->shape[d])
			return COMPARE(a->shape[d], b->shape[d]);
		if (a->shape[d] > 1 && a->strides[d] != b->strides[d])
			return COMPARE(a->strides[d], b->strides[d]);
	}
	return 0;
}

static int view_compare(const void *left, const void *right)
{
	const struct tensor *a = ((const struct tie *)left)->tensor;
	const struct tensor *b = ((const struct tie *)right)->tensor;
	int order = a->dims != b->dims ? COMPARE(a->dims, b->dims)
				       : COMPARE(a->piece_count, b->piece_count);
	for (uint32_t i = 0; !order && i < a->piece_count; i++)
		order = piece_compare(&a->pieces[i], &b->pieces[i], a->dims);
	for (uint32_t d = 0; !order && d < a->dims; d++)
		order = COMPARE(a->shape[d], b->shape[d]);
	if (!order)
		order = COMPARE(4 * a->big_endian + 2 * a->negated + a->conjugated,
				4 * b->big_endian + 2 * b->negated + b->conjugated);
	return order ? order : strcmp(a->dtype, b->dtype);
}

static int address_compare(const void *left, const void *right)
{
	return COMPARE((uintptr_t)((const struct tie *)left)->tensor,
		       (uintptr_t)((const struct tie *)right)->tensor);
}

void ties_add(struct ties *ties, const struct node *node)
{
	if (node->kind == NODE_TENSOR && node->tensor->piece_count)
		buffer_put(&ties->tied, &(struct tie){ .tensor = node->tensor },
			   sizeof(struct tie));
	node_foreach(child, node)
		ties_add(ties, child);
}

/* Numbers the runs of equal views, and keeps only those. */
static size_t views_number(struct tie *all, size_t count)
{
	qsort(all, count, sizeof(*all), view_compare);
	size_t kept = 0;
	int64_t number = 0;
	for (size_t first = 0, end = 0; first < count; first = end) {
		while (end < count && view_compare(&all[first], &all[end]) == 0)
			end++;
		if (end - first == 1)
			continue;
		number++;
		for (size_t i = first; i < end; i++)
			all[kept++] = (struct tie){ all[i].tensor, number };
	}
	qsort(all, kept, sizeof(*all), address_compare);
	return kept;
}

int ties_find(struct ties *ties, uint32_t blob_count, struct error *err)
{
	uint32_t *uses = calloc(blob_count + 1UL, sizeof(*uses));
	if (!uses)
		return error_memory(err);
	struct tie *all = BUFFER_ITEMS(&ties->tied, struct tie);
	for (size_t i = 0; i < BUFFER_COUNT(&ties->tied, struct tie); i++)
		uses[all[i].tensor->pieces[0].blob]++;

	size_t sharing = 0;
	for (size_t i = 0; i < BUFFER_COUNT(&ties->tied, struct tie); i++)
		if (uses[all[i].tensor->pieces[0].blob] > 1)
			all[sharing++] = all[i];
	free(uses);
	ties->tied.size = sharing ? views_number(all, sharing) * sizeof(*all) : 0;
	return ties->tied.failed ? error_memory(err) : 0;
}

void ties_free(struct ties *ties)
{
	buffer_free(&ties->tied);
}

int64_t ties_get(const struct ties *ties, const struct tensor *tensor)
{
	if (ties->tied.size == 0)
		return 0;
	const struct tie *tie =
		bsearch(&(struct tie){ .tensor = tensor }, ties->tied.data,
			BUFFER_COUNT(&ties->tied, struct tie), sizeof(*tie), address_compare);
	return tie ? tie->number : 0;
}
