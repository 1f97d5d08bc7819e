/* Values are what a pickle or a BSON file holds, as plain data: a call is recorded and never made.
 * They form a graph, with sharing and cycles, which value_expand turns into a tree under a budget.
 * Long text and bytes stay in the file. */
#pragma once

#include "client/formats/stream.h"

/* A tree may take EXPANSION_BYTES_FREE, plus EXPANSION_FACTOR_MAX times the memory of its graph. */
#define EXPANSION_BYTES_FREE (32 * MIB)
#define EXPANSION_FACTOR_MAX 16

#define BIGINT_BYTES_MAX 1024

enum value_kind {
	VALUE_NONE,
	VALUE_BOOL,
	VALUE_INT,
	VALUE_FLOAT,
	VALUE_BIGINT, /* text: in decimal */
	VALUE_STRING,
	VALUE_BYTES,
	VALUE_GLOBAL, /* text: "module.name" */
	VALUE_LIST,
	VALUE_TUPLE,
	VALUE_SET,
	VALUE_FROZENSET,
	VALUE_DICT,	  /* items: keys and values in turn */
	VALUE_PERSISTENT, /* call.arguments: the id of something outside the pickle */
	VALUE_CALL,
};

struct value {
	uint8_t kind;
	bool visiting;
	bool expanded;	  /* a container or call that has been made a node */
	bool kept;	  /* text.bytes belongs to the reading */
	bool unicode;	  /* a string that was written as UTF-8, unlike one of Python 2 */
	bool constructed; /* a call of a class's __new__ */
	bool passed_over; /* text that pickle_bytes_pass has been told of */
	uint32_t count;	  /* of items */
	uint32_t blob;	  /* its blob's index plus one, or 0 */
	union {
		int64_t integer;
		double real;
		struct {
			const char *bytes; /* NULL unless loaded */
			uint64_t offset, size;
		} text;
		struct value **items;
		struct {
			struct value *callable, *arguments;
			struct value *state;   /* or NULL */
			struct value *entries; /* a list or dict of what was added, or NULL */
		} call;
	};
};

struct value_pool {
	struct scan *scan;
	struct storage span; /* plain; text offsets count from its start */
	struct arena arena;
	uint64_t held_bytes;
	uint64_t opcode_count; /* of the pickles that filled it */
	uint64_t tree_start;   /* the size of the reading when the pool was opened */
	uint64_t tree_credit;  /* text that went from the file straight into the tree */
	uint64_t tree_debit;   /* repeated work that left nothing in the tree */
};

void value_pool_open(struct value_pool *pool, struct scan *scan, const struct storage *span);
void value_pool_close(struct value_pool *pool);

/* Fails if a pool cannot have that many bytes. */
int value_pool_expect(struct scan *scan, uint64_t bytes);

void *value_pool_array(struct value_pool *pool, size_t count, size_t size);
struct value *value_new(struct value_pool *pool, enum value_kind kind);
struct value *value_new_integer(struct value_pool *pool, enum value_kind kind, int64_t integer);
struct value *value_new_float(struct value_pool *pool, double real);
struct value *value_new_text(struct value_pool *pool, enum value_kind kind, const char *text);

/* From at most BIGINT_BYTES_MAX little-endian bytes. */
struct value *value_new_wide_integer(struct value_pool *pool, const uint8_t *bytes, size_t size,
				     bool is_signed);

/* The next `size` bytes of a stream over the pool's span. */
struct value *value_read_text(struct value_pool *pool, enum value_kind kind, struct stream *in,
			      uint64_t size);

/* Adds to a container other than a tuple. Takes a NULL item as a failure. */
int value_push(struct value_pool *pool, struct value *container, struct value *item);

/* These give false, NULL, 0 or "" for a NULL value or a value of the wrong kind. */
bool value_is(const struct value *value, enum value_kind kind);
bool value_is_true(const struct value *value);
bool value_is_sequence(const struct value *value);
bool value_size(const struct value *value, uint64_t *size);
uint32_t value_dims(const struct value *shape);
bool value_shape(const struct value *value, struct shape *shape);
struct value *value_item(const struct value *sequence, uint32_t index);
const char *value_text(const struct value *value); /* of a loaded string; else "" */
bool value_equals(const struct value *value, const char *text);

/* Looks only among a dict's first entries: records have few, and the cost must be bounded. */
struct value *value_field(const struct value *dict, const char *key);

struct storage value_storage(const struct value_pool *pool, const struct value *text);

/* Loaded text, as a string that lives as long as the reading. */
const char *value_keep(struct value_pool *pool, struct value *text);

/* Makes a node of a value. Calls `build` for a container or a call, unless that contains itself. */
struct node *value_expand(struct value_pool *pool, struct value *value,
			  struct node *(*build)(void *context, struct value *value), void *context);

/* Adds `child` under `key`, or under its position if the key is not made of scalars. */
int value_add_entry(struct scan *scan, struct node *parent, struct node *key, struct node *child);
