/* Joins the trees of all ranks in one pass, by sorting their keys, so that the cost stays near
 * the size of the trees however many ranks there are. */
#include "client/tensor/join.h"

#include "client/include/ckpt.h"
#include "proto/key.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* One rank's version of a node. */
struct version {
	struct node *node;
	uint32_t rank;
	uint32_t index; /* among its siblings */
	size_t order;	/* by rank, with `as_rank` first, then index */
};

struct join {
	uint32_t as_rank;
	struct arena *arena;
	struct buffer key; /* of the node in hand, for messages */
	struct error *err;
};

#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

static uint64_t double_bits(double value)
{
	uint64_t bits;
	memcpy(&bits, &value, sizeof(bits));
	return bits;
}

static int key_compare(const struct node *a, const struct node *b)
{
	if (a->kind != b->kind || a->child_count != b->child_count)
		return a->kind != b->kind ? COMPARE(a->kind, b->kind)
					  : COMPARE(a->child_count, b->child_count);
	int order = strcmp(a->type ? a->type : "", b->type ? b->type : "");
	if (order)
		return order;
	if (a->kind == NODE_BOOL || a->kind == NODE_INT)
		return COMPARE(a->integer, b->integer);
	if (a->kind == NODE_FLOAT || a->kind == NODE_COMPLEX) {
		order = COMPARE(double_bits(a->number.real), double_bits(b->number.real));
		return order ? order
			     : COMPARE(double_bits(a->number.imaginary),
				       double_bits(b->number.imaginary));
	}
	if (a->kind == NODE_BIGINT || a->kind == NODE_STRING || a->kind == NODE_BYTES) {
		order = COMPARE(a->text.size, b->text.size);
		return order ? order : memcmp(a->text.bytes, b->text.bytes, a->text.size);
	}
	if (!node_has_children(a))
		return 0;
	for (a = a->children.first, b = b->children.first; a && !order; a = a->next, b = b->next)
		order = key_compare(a, b);
	return order;
}

static int place_compare(const struct version *a, const struct version *b)
{
	return a->node->key ? key_compare(a->node->key, b->node->key) : COMPARE(a->index, b->index);
}

static int version_compare(const void *left, const void *right)
{
	const struct version *a = left, *b = right;
	int order = place_compare(a, b);
	return order ? order : COMPARE(a->order, b->order);
}

static int disagreement(struct join *join, const struct version *a, const struct version *b,
			const char *what)
{
	return error_set(join->err, ERROR_INVALID,
			 "ranks %" PRIu32 " and %" PRIu32 " saved \"%s\" with different %s",
			 a->rank, b->rank, buffer_text(&join->key), what);
}

static bool tensor_is_whole(const struct tensor *tensor)
{
	return tensor->piece_count == 1 &&
	       (tensor->dims == 0 || memcmp(tensor->pieces[0].shape, tensor->shape,
					    tensor->dims * sizeof(uint64_t)) == 0);
}

static int box_compare(const struct piece *a, const struct piece *b, uint32_t dims)
{
	for (uint32_t d = 0; d < dims; d++) {
		if (a->start[d] != b->start[d])
			return COMPARE(a->start[d], b->start[d]);
		if (a->shape[d] != b->shape[d])
			return COMPARE(a->shape[d], b->shape[d]);
	}
	return 0;
}

/* Blobs are numbered in order of rank. */
static int piece_compare(const void *left, const void *right, void *dims)
{
	const struct piece *a = left, *b = right;
	int order = box_compare(a, b, *(const uint32_t *)dims);
	return order ? order : COMPARE(a->blob, b->blob);
}

static bool tensor_has_blob(const struct tensor *tensor, uint32_t blob)
{
	for (uint32_t i = 0; i < tensor->piece_count; i++)
		if (tensor->pieces[i].blob == blob)
			return true;
	return false;
}

/* Joins the pieces of every version of a tensor. Where several ranks hold the same shard, one
 * copy is kept, and that of the first version is preferred. */
static int pieces_join(struct join *join, const struct version *versions, size_t count,
		       size_t piece_count)
{
	struct tensor *tensor = versions[0].node->tensor;
	struct piece *pieces = arena_array(join->arena, piece_count, sizeof(*pieces));
	if (!pieces)
		return error_memory(join->err);
	size_t at = 0;
	for (size_t i = 0; i < count; i++)
		for (uint32_t p = 0; p < versions[i].node->tensor->piece_count; p++)
			pieces[at++] = versions[i].node->tensor->pieces[p];
	qsort_r(pieces, piece_count, sizeof(*pieces), piece_compare, &tensor->dims);

	uint32_t kept = 0;
	for (size_t i = 0; i < piece_count; i++)
		if (kept == 0 || box_compare(&pieces[kept - 1], &pieces[i], tensor->dims) != 0)
			pieces[kept++] = pieces[i];
		else if (tensor_has_blob(tensor, pieces[i].blob))
			pieces[kept - 1] = pieces[i];
	tensor->pieces = pieces;
	tensor->piece_count = kept;
	return 0;
}

static int tensors_join(struct join *join, const struct version *versions, size_t count)
{
	struct tensor *first = versions[0].node->tensor;
	size_t piece_count = 0;
	for (size_t i = 0; i < count; i++) {
		struct tensor *tensor = versions[i].node->tensor;
		if (strcmp(tensor->dtype, first->dtype) != 0 ||
		    tensor->element_size != first->element_size)
			return disagreement(join, &versions[0], &versions[i], "dtypes");
		if (tensor->dims != first->dims ||
		    (first->dims &&
		     memcmp(tensor->shape, first->shape, first->dims * sizeof(uint64_t)) != 0))
			return disagreement(join, &versions[0], &versions[i], "global shapes");
		if (tensor_is_whole(tensor)) {
			versions[0].node->tensor = tensor;
			return 0;
		}
		piece_count += tensor->piece_count;
	}
	return pieces_join(join, versions, count, piece_count);
}

static int versions_join(struct join *join, struct version *versions, size_t count,
			 struct node **joined);

/* Each child lands in `slots` at the place where its key first appeared. */
static int groups_join(struct join *join, struct version *children, size_t count,
		       struct node **slots)
{
	qsort(children, count, sizeof(*children), version_compare);
	size_t key_size = join->key.size;
	int rc = 0;
	for (size_t first = 0, end = 0; rc == 0 && first < count; first = end) {
		while (end < count && place_compare(&children[first], &children[end]) == 0)
			end++;
		if (join->as_rank != JOIN_ALL && children[first].rank != join->as_rank)
			continue;
		if (key_size)
			buffer_u8(&join->key, '.');
		key_component(children[first].node, children[first].index, &join->key);
		rc = versions_join(join, &children[first], end - first,
				   &slots[children[first].order]);
		join->key.size = key_size;
	}
	return rc;
}

static int children_join(struct join *join, const struct version *versions, size_t count)
{
	size_t total = 0;
	for (size_t i = 0; i < count; i++)
		total += versions[i].node->child_count;
	if (total == 0)
		return 0;
	struct version *children = calloc(total, sizeof(*children));
	struct node **slots = calloc(total, sizeof(struct node *));
	int rc = children && slots ? 0 : error_memory(join->err);

	size_t at = 0;
	for (size_t i = 0; rc == 0 && i < count; i++) {
		uint32_t index = 0;
		node_foreach(child, versions[i].node) {
			children[at] = (struct version){ child, versions[i].rank, index++, at };
			at++;
		}
	}
	if (rc == 0)
		rc = groups_join(join, children, at, slots);

	struct node *parent = versions[0].node;
	parent->child_count = 0;
	parent->children.first = parent->children.last = NULL;
	for (size_t i = 0; rc == 0 && i < total; i++) {
		if (!slots[i])
			continue;
		slots[i]->next = NULL;
		node_append(parent, slots[i]->key, slots[i]);
	}
	free(children);
	free(slots);
	return rc;
}

static bool node_is_scalar(const struct node *node)
{
	return node->kind != NODE_TENSOR && !node_has_children(node);
}

static const struct node *per_rank_note(const struct version *versions, size_t count)
{
	const struct node *note = NULL;
	for (size_t i = 0; !note && i < count; i++)
		note = node_child(versions[i].node->notes, CKPT_PER_RANK_NOTE);
	return note;
}

static int ranks_gather(struct join *join, const struct version *versions, size_t count,
			struct node **joined)
{
	struct node *all = node_new(join->arena, NODE_DICT);
	if (!all)
		return error_memory(join->err);
	all->type = CKPT_PER_RANK_TYPE;
	all->key = versions[0].node->key;
	for (size_t i = 0; i < count; i++) {
		struct node *rank = node_new_int(join->arena, versions[i].rank);
		if (!rank)
			return error_memory(join->err);
		versions[i].node->next = NULL;
		node_append(all, rank, versions[i].node);
	}
	*joined = all;
	return 0;
}

static int versions_join(struct join *join, struct version *versions, size_t count,
			 struct node **joined)
{
	const struct node *note = per_rank_note(versions, count);
	bool first_will_do =
		note && note->kind == NODE_STRING && strcmp(note->text.bytes, "first") == 0;
	*joined = versions[0].node;
	if (first_will_do || (join->as_rank != JOIN_ALL && (note || node_is_scalar(*joined))))
		return 0;
	if (note)
		return ranks_gather(join, versions, count, joined);

	size_t present = 0;
	for (size_t i = 0; i < count; i++)
		if (versions[i].node->kind != NODE_NONE)
			versions[present++] = versions[i];

	struct node *first = versions[0].node;
	for (size_t i = 1; i < present; i++) {
		const struct node *other = versions[i].node;
		if (other->kind != first->kind && !(node_is_scalar(other) && node_is_scalar(first)))
			return disagreement(join, &versions[0], &versions[i], "kinds of value");
	}
	*joined = first;
	if (present <= 1 || node_is_scalar(first))
		return 0;
	if (first->kind == NODE_TENSOR)
		return tensors_join(join, versions, present);
	return children_join(join, versions, present);
}

int trees_join(struct node *const *roots, uint32_t count, uint32_t as_rank, struct arena *arena,
	       struct node **joined, struct error *err)
{
	struct version *versions = calloc(count, sizeof(*versions));
	if (!versions)
		return error_memory(err);
	size_t present = 0;
	if (as_rank != JOIN_ALL)
		versions[present++] = (struct version){ .node = roots[as_rank], .rank = as_rank };
	for (uint32_t rank = 0; rank < count; rank++)
		if (roots[rank] && rank != as_rank)
			versions[present++] = (struct version){ .node = roots[rank], .rank = rank };

	struct join join = { .as_rank = as_rank, .arena = arena, .err = err };
	struct node *root = versions[0].node;
	int rc = present ? 0 : error_set(err, CKPT_PART_MISSING, "none of its parts is here");
	if (rc == 0 && count > 1)
		rc = versions_join(&join, versions, present, &root);
	if (rc == 0)
		*joined = root;
	buffer_free(&join.key);
	free(versions);
	return rc;
}
