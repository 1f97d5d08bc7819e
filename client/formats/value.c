/* Makes and queries inert values, and holds their expansion into a tree to its budget. */
#include "client/formats/value.h"

#include <stdlib.h>
#include <string.h>

#define FIELDS_SEARCHED_MAX 32
#define BUILD_STEPS 16 /* for a container or a call */
#define GROUP_DIGITS 16
#define GROUP_BASE 10000000000000000ULL

void value_pool_open(struct value_pool *pool, struct scan *scan, const struct storage *span)
{
	*pool = (struct value_pool){ scan, *span, .tree_start = scan->arena->total_bytes };
}

void value_pool_close(struct value_pool *pool)
{
	scan_release(pool->scan, pool->held_bytes);
	arena_free(&pool->arena);
}

int value_pool_expect(struct scan *scan, uint64_t bytes)
{
	if (bytes > PARSED_BYTES_MAX)
		return scan_fail(scan, FAULT_TOO_LARGE,
				 "its values need more than %ju GiB of memory",
				 (uintmax_t)(PARSED_BYTES_MAX / GIB));
	return 0;
}

void *value_pool_array(struct value_pool *pool, size_t count, size_t size)
{
	if (value_pool_expect(pool->scan, pool->arena.total_bytes + count * size) < 0 ||
	    scan_hold(pool->scan, count * size, &pool->held_bytes) < 0)
		return NULL;
	return scan_check_memory(pool->scan, arena_array(&pool->arena, count, size));
}

struct value *value_new(struct value_pool *pool, enum value_kind kind)
{
	struct value *value = value_pool_array(pool, 1, sizeof(*value));

	if (value)
		value->kind = (uint8_t)kind;
	return value;
}

struct value *value_new_integer(struct value_pool *pool, enum value_kind kind, int64_t integer)
{
	struct value *value = value_new(pool, kind);

	if (value)
		value->integer = integer;
	return value;
}

struct value *value_new_float(struct value_pool *pool, double real)
{
	struct value *value = value_new(pool, VALUE_FLOAT);

	if (value)
		value->real = real;
	return value;
}

static struct value *load_text(struct value_pool *pool, struct value *value, const void *bytes)
{
	char *copy = bytes ? value_pool_array(pool, value->text.size + 1, 1) : NULL;

	if (!copy)
		return NULL;
	value->text.bytes = memcpy(copy, bytes, value->text.size);
	return value;
}

struct value *value_new_text(struct value_pool *pool, enum value_kind kind, const char *text)
{
	struct value *value = value_new(pool, kind);

	if (!value)
		return NULL;
	value->text.size = strlen(text);
	return load_text(pool, value, text);
}

/* Divides in place, and gives the remainder. */
static uint64_t divide_by_base(uint8_t *magnitude, size_t *size)
{
	uint64_t remainder = 0;

	for (size_t i = *size; i-- > 0;) {
		remainder = remainder << 8 | magnitude[i];
		magnitude[i] = (uint8_t)(remainder / GROUP_BASE);
		remainder %= GROUP_BASE;
	}
	while (*size > 0 && magnitude[*size - 1] == 0)
		--*size;
	return remainder;
}

struct value *value_new_wide_integer(struct value_pool *pool, const uint8_t *bytes, size_t size,
				     bool is_signed)
{
	bool negative = is_signed && size > 0 && bytes[size - 1] >= 0x80;
	uint8_t magnitude[BIGINT_BYTES_MAX];
	char text[3 * BIGINT_BYTES_MAX], *digit = text + sizeof(text);
	unsigned carry = negative;

	if (scan_work(pool->scan, size * size / 32) < 0)
		return NULL;
	for (size_t i = 0; i < size; i++) {
		carry += negative ? (uint8_t)~bytes[i] : bytes[i];
		magnitude[i] = (uint8_t)carry;
		carry >>= 8;
	}
	*--digit = '\0';
	do {
		uint64_t group = divide_by_base(magnitude, &size);

		for (int i = 0; i < GROUP_DIGITS && (i == 0 || group > 0 || size > 0); i++) {
			*--digit = (char)('0' + group % 10);
			group /= 10;
		}
	} while (size > 0);
	if (negative)
		*--digit = '-';

	errno = 0;
	int64_t integer = strtoll(digit, NULL, 10);
	return errno == ERANGE ? value_new_text(pool, VALUE_BIGINT, digit)
			       : value_new_integer(pool, VALUE_INT, integer);
}

struct value *value_read_text(struct value_pool *pool, enum value_kind kind, struct stream *in,
			      uint64_t size)
{
	struct value *value = value_new(pool, kind);

	if (!value)
		return NULL;
	value->text.offset = in->position;
	value->text.size = size;
	if (kind == VALUE_STRING && size <= TEXT_BYTES_ALWAYS)
		return load_text(pool, value, stream_take(in, size));
	return stream_skip(in, size, NULL) < 0 ? NULL : value;
}

int value_push(struct value_pool *pool, struct value *container, struct value *item)
{
	uint32_t count = container->count;

	if (!item)
		return scan_failure(pool->scan);

	/* The capacity is the count rounded up to a power of two, and at least 2. */
	if (count != 1 && (count & (count - 1)) == 0) {
		struct value **items =
			value_pool_array(pool, count ? 2 * (size_t)count : 2, sizeof(void *));

		if (!items)
			return scan_failure(pool->scan);
		if (count > 0)
			memcpy(items, container->items, count * sizeof(void *));
		container->items = items;
	}
	container->items[container->count++] = item;
	return 0;
}

bool value_is(const struct value *value, enum value_kind kind)
{
	return value && value->kind == kind;
}

bool value_is_true(const struct value *value)
{
	return (value_is(value, VALUE_BOOL) || value_is(value, VALUE_INT)) && value->integer;
}

bool value_is_sequence(const struct value *value)
{
	return value_is(value, VALUE_TUPLE) || value_is(value, VALUE_LIST);
}

bool value_size(const struct value *value, uint64_t *size)
{
	if (!value_is(value, VALUE_INT) || value->integer < 0)
		return false;
	*size = (uint64_t)value->integer;
	return true;
}

/* A torch.Size is a call on a tuple. */
static const struct value *sizes_of(const struct value *shape)
{
	return value_is(shape, VALUE_CALL) ? value_item(shape->call.arguments, 0) : shape;
}

uint32_t value_dims(const struct value *shape)
{
	return value_is_sequence(sizes_of(shape)) ? sizes_of(shape)->count : 0;
}

bool value_shape(const struct value *value, struct shape *shape)
{
	value = sizes_of(value);
	if (!value_is_sequence(value) || value->count > TENSOR_DIMS_MAX)
		return false;
	shape->dims = value->count;
	for (uint32_t d = 0; d < shape->dims; d++)
		if (!value_size(value->items[d], &shape->sizes[d]))
			return false;
	return true;
}

struct value *value_item(const struct value *sequence, uint32_t index)
{
	return value_is_sequence(sequence) && index < sequence->count ? sequence->items[index]
								      : NULL;
}

const char *value_text(const struct value *value)
{
	return value_is(value, VALUE_STRING) && value->text.bytes ? value->text.bytes : "";
}

bool value_equals(const struct value *value, const char *text)
{
	return strcmp(value_text(value), text) == 0;
}

struct value *value_field(const struct value *dict, const char *key)
{
	if (!value_is(dict, VALUE_DICT))
		return NULL;
	for (uint32_t i = 0; i + 1 < dict->count && i < 2 * FIELDS_SEARCHED_MAX; i += 2)
		if (value_equals(dict->items[i], key))
			return dict->items[i + 1];
	return NULL;
}

struct storage value_storage(const struct value_pool *pool, const struct value *text)
{
	return storage_slice(&pool->span, text->text.offset, text->text.size);
}

const char *value_keep(struct value_pool *pool, struct value *text)
{
	if (!text->kept) {
		const char *copy = arena_copy(pool->scan->arena, text->text.bytes, text->text.size);

		if (!scan_check_memory(pool->scan, (void *)copy))
			return NULL;
		text->text.bytes = copy;
		text->kept = true;
	}
	return text->text.bytes;
}

/* Text that stays in the file is one blob however often it is met. */
static struct node *build_unloaded(struct value_pool *pool, struct value *value,
				   enum node_kind kind)
{
	struct storage storage = value_storage(pool, value);

	if (value->blob)
		return scan_text_tensor(pool->scan, kind, &storage, value->text.size, &value->blob);

	struct node *node = scan_stored_text(pool->scan, kind, &storage, value->text.size);
	if (node && node->kind == NODE_TENSOR) {
		value->blob = node->tensor->pieces->blob + 1;
	} else if (node) {
		value->text.bytes = node->text.bytes;
		pool->tree_credit += value->text.size;
	}
	return node;
}

static struct node *build_text(struct value_pool *pool, struct value *value, enum node_kind kind)
{
	if (!value->text.bytes)
		return build_unloaded(pool, value, kind);
	return scan_text(pool->scan, kind, value->text.bytes, value->text.size);
}

static int check_expansion(const struct value_pool *pool)
{
	uint64_t spent = pool->scan->arena->total_bytes - pool->tree_start + pool->tree_debit;

	if (spent <= EXPANSION_BYTES_FREE + pool->tree_credit +
			     EXPANSION_FACTOR_MAX * pool->arena.total_bytes)
		return 0;
	return scan_fail(pool->scan, FAULT_TOO_LARGE,
			 "shared references make its tree more than %d times its own size",
			 EXPANSION_FACTOR_MAX);
}

struct node *value_expand(struct value_pool *pool, struct value *value,
			  struct node *(*build)(void *context, struct value *value), void *context)
{
	struct scan *scan = pool->scan;

	if (check_expansion(pool) < 0)
		return NULL;
	switch (value->kind) {
	case VALUE_NONE:
		return scan_node(scan, NODE_NONE, NULL);
	case VALUE_BOOL:
		return scan_integer(scan, NODE_BOOL, value->integer);
	case VALUE_INT:
		return scan_integer(scan, NODE_INT, value->integer);
	case VALUE_FLOAT:
		return scan_float(scan, value->real);
	case VALUE_BIGINT:
		return build_text(pool, value, NODE_BIGINT);
	case VALUE_STRING:
		return build_text(pool, value, NODE_STRING);
	case VALUE_BYTES:
		return build_text(pool, value, NODE_BYTES);
	default:
		break;
	}
	if (value->visiting)
		return scan_node(scan, NODE_CYCLE, NULL);
	if (scan_work(scan, BUILD_STEPS) < 0 || scan_descend(scan) < 0)
		return NULL;
	value->visiting = value->expanded = true;
	struct node *node = build(context, value);
	value->visiting = false;
	scan_ascend(scan);
	return node;
}

/* The depth of a key is bounded, since value_expand built it. */
static bool is_scalar_key(const struct node *key)
{
	if (key->kind != NODE_TUPLE && key->kind != NODE_SET)
		return key->kind < NODE_TENSOR;
	node_foreach(item, key)
		if (!is_scalar_key(item))
			return false;
	return true;
}

int value_add_entry(struct scan *scan, struct node *parent, struct node *key, struct node *child)
{
	if (key && child && !is_scalar_key(key))
		key = scan_integer(scan, NODE_INT, parent->child_count);
	return scan_append(scan, parent, key, child);
}
