/* A tree as bytes, parents first. docs/format.md has the encoding. */
#include "proto/limits.h"
#include "proto/tree.h"

#include <string.h>

#define TAG_KIND 0x1f
#define TAG_TYPE 0x20
#define TAG_NOTES 0x40

#define TENSOR_BIG_ENDIAN 0x01
#define TENSOR_PLAIN 0x02 /* one piece that covers the tensor in row-major order */
#define TENSOR_NEGATED 0x04
#define TENSOR_CONJUGATED 0x08

struct encoder {
	struct buffer *out;
	uint32_t node_count;
	struct error *err;
};

int tree_check_limits(uint64_t node_count, uint32_t depth, int code, struct error *err)
{
	if (depth > TREE_DEPTH_MAX)
		return error_set(err, code, "the tree nests deeper than %d levels", TREE_DEPTH_MAX);
	if (node_count > TREE_NODES_MAX)
		return error_set(err, code, "the tree has more than %u keys and values",
				 TREE_NODES_MAX);
	return 0;
}

static bool is_plain(const struct tensor *tensor)
{
	if (tensor->piece_count != 1)
		return false;
	const struct piece *piece = tensor->pieces;
	uint64_t stride = tensor->element_size;
	for (uint32_t d = tensor->dims; d-- > 0;) {
		if (piece->start[d] || piece->shape[d] != tensor->shape[d] ||
		    piece->strides[d] != (int64_t)stride)
			return false;
		stride *= tensor->shape[d];
	}
	return true;
}

static void encode_tensor(const struct tensor *tensor, struct buffer *out)
{
	bool plain = is_plain(tensor);
	buffer_u8(out, (tensor->big_endian ? TENSOR_BIG_ENDIAN : 0) | (plain ? TENSOR_PLAIN : 0) |
			       (tensor->negated ? TENSOR_NEGATED : 0) |
			       (tensor->conjugated ? TENSOR_CONJUGATED : 0));
	buffer_sized(out, tensor->dtype, strlen(tensor->dtype));
	buffer_varint(out, tensor->element_size);
	buffer_varint(out, tensor->dims);
	for (uint32_t d = 0; d < tensor->dims; d++)
		buffer_varint(out, tensor->shape[d]);
	if (!plain)
		buffer_varint(out, tensor->piece_count);

	for (uint32_t i = 0; i < tensor->piece_count; i++) {
		const struct piece *piece = &tensor->pieces[i];
		buffer_varint(out, piece->blob);
		buffer_varint(out, piece->offset);
		for (uint32_t d = 0; !plain && d < tensor->dims; d++) {
			buffer_varint(out, piece->start[d]);
			buffer_varint(out, piece->shape[d]);
			buffer_signed(out, piece->strides[d]);
		}
	}
}

static void encode_value(const struct node *node, struct buffer *out)
{
	switch (node->kind) {
	case NODE_BOOL:
	case NODE_INT:
		buffer_signed(out, node->integer);
		break;
	case NODE_FLOAT:
	case NODE_COMPLEX:
		buffer_f64(out, node->number.real);
		if (node->kind == NODE_COMPLEX)
			buffer_f64(out, node->number.imaginary);
		break;
	case NODE_BIGINT:
	case NODE_STRING:
	case NODE_BYTES:
		buffer_sized(out, node->text.bytes, node->text.size);
		break;
	case NODE_TENSOR:
		encode_tensor(node->tensor, out);
		break;
	default:
		if (node_has_children(node))
			buffer_varint(out, node->child_count);
	}
}

static int encode_node(struct encoder *encoder, const struct node *node, uint32_t depth)
{
	int rc = tree_check_limits(++encoder->node_count, depth, ERROR_INVALID, encoder->err);
	if (rc < 0)
		return rc;

	buffer_u8(encoder->out,
		  node->kind | (node->type ? TAG_TYPE : 0) | (node->notes ? TAG_NOTES : 0));
	if (node->type)
		buffer_sized(encoder->out, node->type, strlen(node->type));
	if (node->notes && (rc = encode_node(encoder, node->notes, depth + 1)) < 0)
		return rc;
	encode_value(node, encoder->out);

	node_foreach(child, node) {
		if (node_has_keys(node) && (rc = encode_node(encoder, child->key, depth + 1)) < 0)
			return rc;
		if ((rc = encode_node(encoder, child, depth + 1)) < 0)
			return rc;
	}
	return 0;
}

int tree_encode(const struct node *root, struct buffer *out, struct error *err)
{
	struct encoder encoder = { out, 0, err };
	int rc = encode_node(&encoder, root, 0);
	return rc == 0 && out->failed ? error_memory(err) : rc;
}

struct decoder {
	struct cursor *in;
	struct arena *arena;
	uint32_t node_count;
	const char *last_type, *last_dtype; /* neighbours mostly repeat them */
	struct error *err;
};

#define malformed(decoder, what) error_set((decoder)->err, ERROR_DAMAGED, "tree: bad " what)

static const char *decode_name(struct decoder *decoder, const char **last)
{
	struct cursor name = cursor_sized(decoder->in);
	if (name.overrun)
		return "";
	if (!*last || strlen(*last) != name.left || memcmp(*last, name.at, name.left) != 0)
		*last = arena_copy(decoder->arena, name.at, name.left);
	return *last;
}

static void decode_pieces(struct cursor *in, struct tensor *tensor, bool plain)
{
	for (uint32_t i = 0; i < tensor->piece_count; i++) {
		struct piece *piece = &tensor->pieces[i];
		uint64_t blob = cursor_varint(in);
		in->overrun |= blob >= BLOBS_MAX;
		piece->blob = (uint32_t)blob;
		piece->offset = cursor_varint(in);
		if (plain)
			tensor_lay_out(tensor, piece->blob, piece->offset);
		for (uint32_t d = 0; !plain && d < tensor->dims; d++) {
			piece->start[d] = cursor_varint(in);
			piece->shape[d] = cursor_varint(in);
			piece->strides[d] = cursor_signed(in);
		}
	}
}

static int decode_tensor(struct decoder *decoder, struct node **out)
{
	struct cursor *in = decoder->in;
	uint8_t flags = cursor_u8(in);
	const char *dtype = decode_name(decoder, &decoder->last_dtype);
	uint64_t element_size = cursor_varint(in);
	uint64_t dims = cursor_varint(in);
	if (flags & ~(TENSOR_BIG_ENDIAN | TENSOR_PLAIN | TENSOR_NEGATED | TENSOR_CONJUGATED) ||
	    element_size > INT32_MAX || dims > TENSOR_DIMS_MAX)
		return malformed(decoder, "tensor");

	uint64_t shape[TENSOR_DIMS_MAX];
	for (uint64_t d = 0; d < dims; d++) {
		shape[d] = cursor_varint(in);
		in->overrun |= shape[d] > INT64_MAX;
	}
	bool plain = flags & TENSOR_PLAIN;
	uint64_t piece_count = plain ? 1 : cursor_varint(in);
	if (in->overrun || (!plain && piece_count > in->left / (2 + 3 * dims)))
		return malformed(decoder, "shape");

	struct node *node = node_new_tensor(decoder->arena, dtype, (uint32_t)element_size,
					    (uint32_t)dims, shape, (uint32_t)piece_count);
	if (!node || !dtype)
		return error_memory(decoder->err);
	if (tensor_bytes(node->tensor) > INT64_MAX)
		return malformed(decoder, "shape");
	node->tensor->big_endian = flags & TENSOR_BIG_ENDIAN;
	node->tensor->negated = flags & TENSOR_NEGATED;
	node->tensor->conjugated = flags & TENSOR_CONJUGATED;
	decode_pieces(in, node->tensor, plain);
	*out = node;
	return 0;
}

static bool is_decimal(struct cursor text)
{
	size_t sign = text.left > 0 && text.at[0] == '-';
	for (size_t i = sign; i < text.left; i++)
		if (text.at[i] < '0' || text.at[i] > '9')
			return false;
	return text.left > sign;
}

static int decode_value(struct decoder *decoder, enum node_kind kind, struct node **out)
{
	if (kind == NODE_TENSOR)
		return decode_tensor(decoder, out);

	struct node *node;
	if (kind == NODE_BIGINT || kind == NODE_STRING || kind == NODE_BYTES) {
		struct cursor text = cursor_sized(decoder->in);
		if (kind == NODE_BIGINT && !is_decimal(text))
			return malformed(decoder, "integer");
		node = node_new_text(decoder->arena, kind, text.at, text.left);
	} else {
		node = node_new(decoder->arena, kind);
	}
	if (!node)
		return error_memory(decoder->err);

	if (kind == NODE_BOOL || kind == NODE_INT)
		node->integer = cursor_signed(decoder->in);
	if (kind == NODE_FLOAT || kind == NODE_COMPLEX)
		node->number.real = cursor_f64(decoder->in);
	if (kind == NODE_COMPLEX)
		node->number.imaginary = cursor_f64(decoder->in);
	*out = node;
	return 0;
}

static int decode_node(struct decoder *decoder, uint32_t depth, struct node **out)
{
	int rc = tree_check_limits(++decoder->node_count, depth, ERROR_DAMAGED, decoder->err);
	if (rc < 0)
		return rc;

	uint8_t tag = cursor_u8(decoder->in);
	if (tag & ~(TAG_KIND | TAG_TYPE | TAG_NOTES) || (tag & TAG_KIND) > NODE_CYCLE)
		return malformed(decoder, "kind of node");
	const char *type = NULL;
	if (tag & TAG_TYPE && !(type = decode_name(decoder, &decoder->last_type)))
		return error_memory(decoder->err);
	struct node *notes = NULL, *node;
	if (tag & TAG_NOTES && (rc = decode_node(decoder, depth + 1, &notes)) < 0)
		return rc;
	if ((rc = decode_value(decoder, tag & TAG_KIND, &node)) < 0)
		return rc;
	node->type = type;
	node->notes = notes;

	uint64_t count = node_has_children(node) ? cursor_varint(decoder->in) : 0;
	if (decoder->in->overrun || (notes && notes->kind != NODE_DICT))
		return malformed(decoder, "node");
	for (uint64_t i = 0; i < count; i++) {
		struct node *key = NULL, *child;
		if (node_has_keys(node) && (rc = decode_node(decoder, depth + 1, &key)) < 0)
			return rc;
		if ((rc = decode_node(decoder, depth + 1, &child)) < 0)
			return rc;
		node_append(node, key, child);
	}
	*out = node;
	return 0;
}

int tree_decode(struct cursor *in, struct arena *arena, struct node **root, struct error *err)
{
	struct decoder decoder = { .in = in, .arena = arena, .err = err };
	return decode_node(&decoder, 0, root);
}
