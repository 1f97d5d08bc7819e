/* The tree of a training state: its nesting, typed keys, scalars, and tensors as views of blobs.
 * Nodes live in an arena. They are data only: a class is a name, and is never looked up. */
#pragma once

#include "proto/arena.h"
#include "proto/buffer.h"
#include "proto/cursor.h"
#include "proto/error.h"

/* These numbers are on disk, and are those of enum ckpt_kind. The comment beside a kind names the
 * field of struct node that holds its value. */
enum node_kind {
	NODE_NONE = 0,
	NODE_BOOL = 1,	  /* integer */
	NODE_INT = 2,	  /* integer */
	NODE_BIGINT = 3,  /* text: decimal digits, perhaps after a minus */
	NODE_FLOAT = 4,	  /* number.real */
	NODE_COMPLEX = 5, /* number */
	NODE_STRING = 6,  /* text */
	NODE_BYTES = 7,	  /* text */
	NODE_TENSOR = 8,  /* tensor */
	NODE_LIST = 9,	  /* children without keys */
	NODE_TUPLE = 10,  /* children without keys */
	NODE_SET = 11,	  /* children without keys */
	NODE_DICT = 12,	  /* children with keys */
	NODE_OBJECT = 13, /* an instance of `type`; its fields are children with keys */
	NODE_CODE = 14,	  /* a function, class or bound method named `type`, met in a file;
			     children with keys are what it drags in */
	NODE_CYCLE = 15,  /* stands where a file's object contains itself */
};

/* A box of a tensor whose elements lie in one blob. Element `start + i` is at byte
 * `offset + sum(i[d] * strides[d])` of the blob. */
struct piece {
	uint32_t blob;
	uint64_t offset;
	uint64_t *start;
	uint64_t *shape;
	int64_t *strides; /* in bytes; may be zero or negative */
};

/* A whole tensor has one piece that covers it. A rank's shard has the global shape and a piece
 * that covers part of it. A joined or chunked tensor has many. Tied tensors name one blob. */
struct tensor {
	const char *dtype;
	uint32_t element_size;
	uint32_t dims;
	bool big_endian; /* only in files that were written so */
	/* PyTorch's lazy views: the values are the stored ones with these signs flipped. */
	bool negated, conjugated;
	uint64_t *shape;
	uint32_t piece_count;
	struct piece *pieces;
};

struct node {
	enum node_kind kind;
	uint32_t child_count;
	const char *type;   /* the class that was saved ("collections.OrderedDict"), or NULL */
	struct node *key;   /* under a parent that has keys; of any kind */
	struct node *notes; /* a dict of facts that are not state ("device"), or NULL */
	struct node *next;  /* sibling */
	union {
		int64_t integer;
		struct {
			double real, imaginary;
		} number;
		struct {
			const char *bytes; /* with a NUL after them */
			size_t size;
		} text;
		struct tensor *tensor;
		struct {
			struct node *first, *last;
		} children;
	};
};

static inline bool node_has_children(const struct node *node)
{
	return node->kind >= NODE_LIST && node->kind <= NODE_CODE;
}

static inline bool node_has_keys(const struct node *node)
{
	return node->kind >= NODE_DICT && node->kind <= NODE_CODE;
}

#define node_foreach(child, parent)                                                                \
	for (struct node *child = node_has_children(parent) ? (parent)->children.first : NULL;     \
	     (child); (child) = (child)->next)

/* Constructors return NULL when memory runs out. */
struct node *node_new(struct arena *arena, enum node_kind kind);
struct node *node_new_int(struct arena *arena, int64_t value);
struct node *node_new_text(struct arena *arena, enum node_kind kind, const void *bytes,
			   size_t size);
struct node *node_new_string(struct arena *arena, const char *text);

/* With its shape copied and `piece_count` zeroed pieces whose arrays are allocated. `dtype` is
 * not copied. */
struct node *node_new_tensor(struct arena *arena, const char *dtype, uint32_t element_size,
			     uint32_t dims, const uint64_t *shape, uint32_t piece_count);

/* `key` is NULL exactly if the parent has no keys. A node has one parent. */
void node_append(struct node *parent, struct node *key, struct node *child);

/* Keeps the children for which `keep` is true. */
void node_filter(struct node *parent, bool (*keep)(struct node *child, void *context),
		 void *context);

/* The child under a string key, or NULL. `parent` may be NULL or a leaf. */
struct node *node_child(const struct node *parent, const char *key);

/* Makes the only piece cover the tensor, in row-major order from byte `offset` of `blob`. */
void tensor_lay_out(struct tensor *tensor, uint32_t blob, uint64_t offset);

/* Of the whole shape; UINT64_MAX on overflow. */
uint64_t tensor_elements(const struct tensor *tensor);
uint64_t tensor_bytes(const struct tensor *tensor);

/* The bytes [*from, *to) of its blob that a piece spans; empty if it has no elements. False if
 * the piece leaves the tensor's shape, reaches below byte 0 or overflows. */
bool piece_span(const struct tensor *tensor, const struct piece *piece, uint64_t *from,
		uint64_t *to);

/* Fails with `code`, naming the limit. */
int tree_check_limits(uint64_t node_count, uint32_t depth, int code, struct error *err);

int tree_encode(const struct node *root, struct buffer *out, struct error *err);

/* Checks limits, but not pieces against blobs: layout_decode does. */
int tree_decode(struct cursor *in, struct arena *arena, struct node **root, struct error *err);
