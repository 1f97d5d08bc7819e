/* Gives a pickle's values their meaning as a tree. pickle_tree.c knows Python's own types,
 * pickle_torch.c PyTorch's, and pickle_numpy.c those of NumPy and JAX. A call that none of them
 * knows, or whose arguments are not as expected, stays a NODE_OBJECT. */
#pragma once

#include "client/formats/pickle/pickle_machine.h"

/* A PyTorch storage that lies outside the pickle. */
struct torch_record {
	const char *key;
	struct storage storage;
	uint64_t size_bytes;
	uint32_t element_size; /* only in legacy files */
	uint32_t blob;	       /* 0, or one more than its blob */
};

struct torch_records {
	struct torch_record *items; /* sorted by torch_records_sort */
	size_t count;
	bool big_endian;
};

struct unpickler {
	struct scan *scan;
	struct value_pool *pool;
	struct torch_records records;
};

struct node *pickle_tree(struct unpickler *unpickler, struct value *value);

/* The tree of a whole pickle; its protocol goes among the document's versions. Arrays and
 * storages that are not in the tree are reported. */
struct node *pickle_tree_root(struct unpickler *unpickler, const struct pickle *pickle);

/* The tree of the pickle at the start of a storage of any encoding. `records` may be NULL.
 * `*size` is the number of decoded bytes that the pickle takes. */
struct node *pickle_tree_read(struct scan *scan, const struct storage *from,
			      const struct torch_records *records, uint64_t *size);

/* Adds an object's state to it as fields. */
int pickle_add_state(struct unpickler *unpickler, struct node *object, struct value *state);

/* Where a value's bytes are, in any of the ways that pickles spell bytes. */
bool pickle_bytes(const struct unpickler *unpickler, struct value *value, struct storage *storage);

/* Counts a pass over those bytes, and says whether it was the first. Any number of calls can name
 * the same ones, so later passes are paid for out of the tree's budget. */
bool pickle_bytes_pass(struct unpickler *unpickler, struct value *value, uint64_t cost);

/* These build PyTorch's and NumPy's values. For any other value they give 0 and leave `*node`
 * NULL. */
int pickle_torch(struct unpickler *unpickler, struct value *value, struct node **node);
int pickle_numpy(struct unpickler *unpickler, struct value *value, struct node **node);

/* Turns a NumPy scalar that is a key, or is in a tuple that is one, into the number or string that
 * Python takes it to be equal to. */
int pickle_numpy_key(struct scan *scan, struct node *key);

/* Sets `*node` to `built`, or returns the scan's failure if that is NULL. */
static inline int pickle_yield(const struct unpickler *unpickler, struct node *built,
			       struct node **node)
{
	*node = built;
	return built ? 0 : scan_failure(unpickler->scan);
}
