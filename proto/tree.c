/* Makes nodes, and does the arithmetic of tensor views. */
#include "proto/tree.h"

#include <string.h>

struct node *node_new(struct arena *arena, enum node_kind kind)
{
	struct node *node = arena_array(arena, 1, sizeof(*node));
	if (node)
		node->kind = kind;
	return node;
}

struct node *node_new_int(struct arena *arena, int64_t value)
{
	struct node *node = node_new(arena, NODE_INT);
	if (node)
		node->integer = value;
	return node;
}

struct node *node_new_text(struct arena *arena, enum node_kind kind, const void *bytes, size_t size)
{
	struct node *node = node_new(arena, kind);
	if (!node)
		return NULL;
	node->text.bytes = arena_copy(arena, bytes, size);
	node->text.size = size;
	return node->text.bytes ? node : NULL;
}

struct node *node_new_string(struct arena *arena, const char *text)
{
	return node_new_text(arena, NODE_STRING, text, strlen(text));
}

struct node *node_new_tensor(struct arena *arena, const char *dtype, uint32_t element_size,
			     uint32_t dims, const uint64_t *shape, uint32_t piece_count)
{
	struct node *node = node_new(arena, NODE_TENSOR);
	struct tensor *tensor = arena_array(arena, 1, sizeof(*tensor));
	struct piece *pieces = arena_array(arena, piece_count, sizeof(*pieces));
	uint64_t *numbers =
		arena_array(arena, 1 + 3 * (size_t)piece_count, dims * sizeof(*numbers));
	if (!node || !tensor || !pieces || !numbers)
		return NULL;

	*tensor = (struct tensor){
		.dtype = dtype,
		.element_size = element_size,
		.dims = dims,
		.shape = numbers,
		.piece_count = piece_count,
		.pieces = pieces,
	};
	if (dims)
		memcpy(numbers, shape, dims * sizeof(*shape));
	for (size_t i = 0; i < piece_count; i++) {
		pieces[i].start = numbers + (3 * i + 1) * dims;
		pieces[i].shape = numbers + (3 * i + 2) * dims;
		pieces[i].strides = (int64_t *)numbers + (3 * i + 3) * dims;
	}
	node->tensor = tensor;
	return node;
}

void node_append(struct node *parent, struct node *key, struct node *child)
{
	child->key = key;
	child->next = NULL;
	if (parent->children.last)
		parent->children.last->next = child;
	else
		parent->children.first = child;
	parent->children.last = child;
	parent->child_count++;
}

void node_filter(struct node *parent, bool (*keep)(struct node *child, void *context),
		 void *context)
{
	if (!node_has_children(parent))
		return;
	struct node *child = parent->children.first;
	parent->children.first = parent->children.last = NULL;
	parent->child_count = 0;
	for (struct node *next; child; child = next) {
		next = child->next;
		if (keep(child, context))
			node_append(parent, child->key, child);
	}
}

struct node *node_child(const struct node *parent, const char *key)
{
	if (!parent || !node_has_keys(parent))
		return NULL;
	size_t size = strlen(key);
	node_foreach(child, parent) {
		const struct node *name = child->key;
		if (name->kind == NODE_STRING && name->text.size == size &&
		    memcmp(name->text.bytes, key, size) == 0)
			return child;
	}
	return NULL;
}

void tensor_lay_out(struct tensor *tensor, uint32_t blob, uint64_t offset)
{
	struct piece *piece = &tensor->pieces[0];
	piece->blob = blob;
	piece->offset = offset;
	uint64_t stride = tensor->element_size;
	for (uint32_t d = tensor->dims; d-- > 0;) {
		piece->start[d] = 0;
		piece->shape[d] = tensor->shape[d];
		piece->strides[d] = (int64_t)stride;
		stride *= tensor->shape[d];
	}
}

static uint64_t product(uint64_t factor, const uint64_t *shape, uint32_t dims)
{
	bool overflow = false;
	for (uint32_t d = 0; d < dims; d++) {
		if (shape[d] == 0)
			return 0;
		overflow |= __builtin_mul_overflow(factor, shape[d], &factor);
	}
	return overflow ? UINT64_MAX : factor;
}

uint64_t tensor_elements(const struct tensor *tensor)
{
	return product(1, tensor->shape, tensor->dims);
}

uint64_t tensor_bytes(const struct tensor *tensor)
{
	return product(tensor->element_size, tensor->shape, tensor->dims);
}

bool piece_span(const struct tensor *tensor, const struct piece *piece, uint64_t *from,
		uint64_t *to)
{
	for (uint32_t d = 0; d < tensor->dims; d++)
		if (piece->start[d] > tensor->shape[d] ||
		    piece->shape[d] > tensor->shape[d] - piece->start[d])
			return false;
	if (product(1, piece->shape, tensor->dims) == 0) {
		*from = *to = 0;
		return true;
	}

	int64_t low, high;
	if (__builtin_add_overflow(piece->offset, 0, &low) ||
	    __builtin_add_overflow(piece->offset, tensor->element_size, &high))
		return false;
	for (uint32_t d = 0; d < tensor->dims; d++) {
		int64_t reach;
		if (__builtin_mul_overflow(piece->shape[d] - 1, piece->strides[d], &reach))
			return false;
		int64_t *end = reach < 0 ? &low : &high;
		if (__builtin_add_overflow(*end, reach, end))
			return false;
	}
	if (low < 0)
		return false;
	*from = (uint64_t)low;
	*to = (uint64_t)high;
	return true;
}
