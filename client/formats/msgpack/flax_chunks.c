/* A chunk is a range of the flattened array, and a piece is a box, so a chunk that begins or ends
 * inside a row becomes several pieces. */
#include "client/formats/msgpack/flax_chunks.h"

#include <assert.h>
#include <stdio.h>
#include <string.h>

struct joining {
	struct shape shape;
	int64_t strides[TENSOR_DIMS_MAX];
	uint64_t at;	       /* bytes of the array that are placed */
	struct tensor *tensor; /* NULL while pieces are only counted */
	uint32_t piece_count;
};

/* Places the largest box that starts at `at` and takes at most `left` bytes. Gives its size. */
static uint64_t place_box(struct joining *join, const struct piece *chunk, uint64_t placed,
			  uint64_t left)
{
	const uint64_t *sizes = join->shape.sizes;
	uint32_t axis = 0;

	/* The last axis always fits, since `at` and `left` are whole elements. */
	while (axis + 1 < join->shape.dims &&
	       (join->strides[axis] == 0 || join->at % (uint64_t)join->strides[axis] != 0 ||
		(uint64_t)join->strides[axis] > left))
		axis++;

	uint64_t stride = (uint64_t)join->strides[axis];
	assert(stride > 0);
	uint64_t room = sizes[axis] - join->at / stride % sizes[axis];
	uint64_t count = left / stride < room ? left / stride : room;
	if (join->tensor) {
		struct piece *piece = &join->tensor->pieces[join->piece_count];

		piece->blob = chunk->blob;
		piece->offset = chunk->offset + placed;
		for (uint32_t d = 0; d < join->shape.dims; d++) {
			piece->start[d] = join->at / (uint64_t)join->strides[d] % sizes[d];
			piece->shape[d] = d < axis ? 1 : sizes[d];
			piece->strides[d] = join->strides[d];
		}
		piece->shape[axis] = count;
	}
	join->piece_count++;
	join->at += count * stride;
	return count * stride;
}

static void place_chunks(struct joining *join, const struct node *chunks)
{
	join->at = 0;
	join->piece_count = 0;
	node_foreach(chunk, chunks) {
		uint64_t size = tensor_bytes(chunk->tensor);

		for (uint64_t placed = 0; placed < size;)
			placed += place_box(join, chunk->tensor->pieces, placed, size - placed);
	}
}

/* Flax goes by the keys "0", "1", ..., and writes them in that order. */
static bool is_numbered(const struct node *dict)
{
	uint32_t index = 0;

	if (!dict || dict->kind != NODE_DICT)
		return false;
	node_foreach(child, dict) {
		char name[16];

		(void)snprintf(name, sizeof(name), "%u", index++);
		if (child->key->kind != NODE_STRING || strcmp(child->key->text.bytes, name) != 0)
			return false;
	}
	return true;
}

static bool read_shape(const struct node *sizes, struct shape *shape)
{
	if (!is_numbered(sizes))
		return false;
	shape->dims = 0;
	node_foreach(size, sizes) {
		if (size->kind != NODE_INT || size->integer <= 0 || shape->dims == TENSOR_DIMS_MAX)
			return false;
		shape->sizes[shape->dims++] = (uint64_t)size->integer;
	}
	return shape->dims > 0;
}

/* The first chunk, if all are vectors of its type and together they fill the shape. */
static const struct tensor *check_chunks(const struct node *chunks, const struct shape *shape)
{
	const struct tensor *first = NULL;
	uint64_t total = 0;

	if (!is_numbered(chunks))
		return NULL;
	node_foreach(chunk, chunks) {
		if (chunk->kind != NODE_TENSOR || chunk->tensor->dims != 1 ||
		    chunk->tensor->piece_count != 1)
			return NULL;
		first = first ? first : chunk->tensor;
		if (strcmp(chunk->tensor->dtype, first->dtype) != 0)
			return NULL;
		total += tensor_bytes(chunk->tensor);
	}
	return first && total == shape_bytes(shape, first->element_size) ? first : NULL;
}

struct node *flax_chunks_join(struct scan *scan, struct node *dict)
{
	if (dict->child_count != 3 || !node_child(dict, "__msgpack_chunked_array__"))
		return dict;

	const struct node *chunks = node_child(dict, "chunks");
	struct joining join = { 0 };
	const struct tensor *first = read_shape(node_child(dict, "shape"), &join.shape)
					     ? check_chunks(chunks, &join.shape)
					     : NULL;
	if (!first)
		return scan_refuse(
			scan, FAULT_INCONSISTENT,
			"the chunks of an array are out of order, or do not fill its shape");

	struct element element = { first->dtype, first->element_size, first->big_endian };
	shape_strides(&join.shape, element.size, false, join.strides);
	place_chunks(&join, chunks);

	struct node *node =
		scan_tensor(scan, "numpy.ndarray", element, &join.shape, join.piece_count);
	if (node) {
		join.tensor = node->tensor;
		place_chunks(&join, chunks);
	}
	return node;
}
