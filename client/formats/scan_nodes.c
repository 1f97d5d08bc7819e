/* Builds a reading's nodes and blobs, and holds each reader to the limits on them. */
#include "client/formats/scan.h"
#include "proto/name.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#define ARRAY_BYTES_MAX ((uint64_t)1 << 62)
#define PRINTED_BYTES_MAX (2 * FILE_NAME_BYTES_MAX)

void *scan_check_memory(struct scan *scan, void *memory)
{
	if (!memory)
		(void)error_memory(scan->err);
	return memory;
}

int scan_expect(struct scan *scan, uint64_t nodes)
{
	if (nodes > TREE_NODES_MAX - scan->node_count)
		return scan_fail(scan, FAULT_TOO_LARGE, "it has more than %u values and chunks",
				 TREE_NODES_MAX);
	if (scan->arena->total_bytes > PARSED_BYTES_MAX)
		return scan_fail(scan, FAULT_TOO_LARGE,
				 "the trees need more than %ju GiB of memory",
				 (uintmax_t)(PARSED_BYTES_MAX / GIB));
	return scan_afford(scan, 0);
}

int scan_charge(struct scan *scan, uint64_t nodes)
{
	int rc = scan_expect(scan, nodes);

	scan->node_count += rc == 0 ? nodes : 0;
	return rc;
}

int scan_check_dims(struct scan *scan, uint64_t dims)
{
	if (dims > TENSOR_DIMS_MAX)
		return scan_fail(scan, FAULT_TOO_LARGE, "an array has more than %d dimensions",
				 TENSOR_DIMS_MAX);
	return 0;
}

int scan_descend(struct scan *scan)
{
	if (scan->depth >= NESTING_MAX)
		return scan_fail(scan, FAULT_TOO_LARGE, "its values nest more than %d deep",
				 NESTING_MAX);
	scan->depth++;
	return 0;
}

void scan_ascend(struct scan *scan)
{
	scan->depth--;
}

struct node *scan_node(struct scan *scan, enum node_kind kind, const char *type)
{
	if (scan_charge(scan, 1) < 0)
		return NULL;

	struct node *node = scan_check_memory(scan, node_new(scan->arena, kind));
	if (node)
		node->type = type;
	return node;
}

struct node *scan_integer(struct scan *scan, enum node_kind kind, int64_t value)
{
	struct node *node = scan_node(scan, kind, NULL);

	if (node)
		node->integer = value;
	return node;
}

struct node *scan_unsigned(struct scan *scan, uint64_t number)
{
	if (number <= INT64_MAX)
		return scan_integer(scan, NODE_INT, (int64_t)number);

	const char *digits = scan_printf(scan, "%ju", (uintmax_t)number);
	return digits ? scan_text(scan, NODE_BIGINT, digits, strlen(digits)) : NULL;
}

struct node *scan_float(struct scan *scan, double value)
{
	struct node *node = scan_node(scan, NODE_FLOAT, NULL);

	if (node)
		node->number.real = value;
	return node;
}

/* A string that is not UTF-8, as Python 2 and damage both produce, is bytes. */
static struct node *text_node(struct scan *scan, enum node_kind kind, const char *bytes,
			      size_t size)
{
	for (size_t at = 0; kind == NODE_STRING && at < size;) {
		uint32_t code_point;
		size_t step = utf8_sequence(bytes + at, size - at, &code_point);

		if (step == 0)
			kind = NODE_BYTES;
		at += step;
	}

	struct node *node = scan_node(scan, kind, NULL);
	if (node) {
		node->text.bytes = bytes;
		node->text.size = size;
	}
	return node;
}

struct node *scan_text(struct scan *scan, enum node_kind kind, const void *bytes, size_t size)
{
	const char *copy = scan_check_memory(scan, arena_copy(scan->arena, bytes, size));

	return copy ? text_node(scan, kind, copy, size) : NULL;
}

struct node *scan_string(struct scan *scan, const char *text)
{
	return scan_text(scan, NODE_STRING, text, strlen(text));
}

const char *scan_printf(struct scan *scan, const char *format, ...)
{
	char text[PRINTED_BYTES_MAX];
	va_list arguments;

	va_start(arguments, format);
	(void)vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	return scan_check_memory(scan, arena_string(scan->arena, text));
}

struct node *scan_text_tensor(struct scan *scan, enum node_kind kind, const struct storage *from,
			      uint64_t size, uint32_t *blob)
{
	struct array array = { .type = kind == NODE_STRING ? "builtins.str" : "builtins.bytes",
			       .element = ELEMENT_BYTE,
			       .shape = { 1, { size } } };

	return scan_array(scan, &array, from, blob);
}

struct node *scan_stored_text(struct scan *scan, enum node_kind kind, const struct storage *from,
			      uint64_t size)
{
	if (size > TEXT_BYTES_ALWAYS) {
		if (size > TEXT_BYTES_MAX || scan->text_bytes + size > TEXT_BYTES_TOTAL_MAX)
			return scan_text_tensor(scan, kind, from, size, NULL);
		scan->text_bytes += size;
	}

	char *bytes = scan_check_memory(scan, arena_array(scan->arena, size + 1, 1));
	if (!bytes || scan_read(scan, from, 0, bytes, size) < 0)
		return NULL;
	return text_node(scan, kind, bytes, size);
}

int scan_append(struct scan *scan, struct node *parent, struct node *key, struct node *child)
{
	if (!parent || !child || (node_has_keys(parent) && !key))
		return scan_failure(scan);
	node_append(parent, key, child);
	return 0;
}

int scan_put(struct scan *scan, struct node *parent, const char *key, struct node *child)
{
	if (!parent || !child)
		return scan_failure(scan);
	return scan_append(scan, parent, scan_string(scan, key), child);
}

int scan_note(struct scan *scan, struct node *node, const char *key, struct node *value)
{
	if (!node || !value)
		return scan_failure(scan);
	if (!node->notes)
		node->notes = scan_node(scan, NODE_DICT, NULL);

	struct node *earlier = node_child(node->notes, key);
	if (!earlier)
		return scan_put(scan, node->notes, key, value);
	value->key = earlier->key;
	value->next = earlier->next;
	*earlier = *value;
	return 0;
}

int scan_flag(struct scan *scan, struct node *node, const char *key)
{
	return node ? scan_note(scan, node, key, scan_integer(scan, NODE_BOOL, 1))
		    : scan_failure(scan);
}

int scan_version(struct scan *scan, const char *key, const char *value)
{
	if (!value)
		return scan_failure(scan);
	if (node_child(scan->versions, key))
		return 0;
	if (!scan->versions)
		scan->versions = scan_node(scan, NODE_DICT, NULL);
	return scan->versions ? scan_put(scan, scan->versions, key, scan_string(scan, value))
			      : scan_failure(scan);
}

/* The codec must not take swapped floats for floats, or find NaNs in them. */
static struct element stored_element(struct element element, uint64_t size_bytes)
{
	static const char *const unsigned_types[] = {
		[2] = "uint16", [4] = "uint32", [8] = "uint64"
	};

	if (size_bytes % element.size != 0)
		return ELEMENT_BYTE;
	if (!element.big_endian)
		return element;
	if (element.size > 8 || !unsigned_types[element.size])
		return ELEMENT_BYTE;
	return (struct element){ unsigned_types[element.size], element.size, false };
}

int scan_blob(struct scan *scan, struct element element, uint64_t size_bytes,
	      const struct storage *storage, uint32_t *blob)
{
	struct element stored = stored_element(element, size_bytes);
	struct blob added = { stored.dtype, stored.size, size_bytes, .key = NULL };
	struct storage kept = *storage;
	size_t count = BUFFER_COUNT(&scan->blobs, struct blob);

	if (count >= BLOBS_MAX)
		return scan_fail(scan, FAULT_TOO_LARGE, "there are more than %u arrays and chunks",
				 BLOBS_MAX);
	if (size_bytes > PART_BYTES_MAX)
		return scan_fail(scan, FAULT_TOO_LARGE, "an array is larger than %ju TiB",
				 (uintmax_t)(PART_BYTES_MAX / TIB));
	if (scan_expect(scan, 0) < 0)
		return scan_failure(scan);
	if (kept.memory) {
		/* Any number of arrays can name the same bytes. */
		if (scan_afford(scan, kept.stored_bytes) < 0)
			return scan_failure(scan);
		kept.memory = (uint8_t *)arena_copy(scan->arena, kept.memory, kept.stored_bytes);
		if (!kept.memory)
			return error_memory(scan->err);
	}
	buffer_put(&scan->blobs, &added, sizeof(added));
	buffer_put(&scan->storages, &kept, sizeof(kept));
	if (scan->blobs.failed || scan->storages.failed)
		return error_memory(scan->err);
	*blob = (uint32_t)count;
	return 0;
}

const struct blob *scan_blob_at(const struct scan *scan, uint32_t blob)
{
	return &BUFFER_ITEMS(&scan->blobs, struct blob)[blob];
}

uint64_t shape_bytes(const struct shape *shape, uint32_t element_size)
{
	uint64_t bytes = element_size;
	bool empty = false;

	/* An empty array has strides too, so its other sizes must not overflow either. */
	for (uint32_t d = 0; d < shape->dims; d++) {
		if (shape->sizes[d] == 0)
			empty = true;
		else if (__builtin_mul_overflow(bytes, shape->sizes[d], &bytes) ||
			 bytes > ARRAY_BYTES_MAX)
			return UINT64_MAX;
	}
	return empty ? 0 : bytes;
}

void shape_strides(const struct shape *shape, uint32_t element_size, bool column_major,
		   int64_t *strides)
{
	uint64_t stride = element_size;

	for (uint32_t i = 0; i < shape->dims; i++) {
		uint32_t d = column_major ? i : shape->dims - 1 - i;

		strides[d] = (int64_t)stride;
		stride *= shape->sizes[d];
	}
}

struct node *scan_tensor(struct scan *scan, const char *type, struct element element,
			 const struct shape *shape, uint32_t piece_count)
{
	if (shape_bytes(shape, element.size) == UINT64_MAX)
		return scan_refuse(scan, FAULT_DAMAGED, "a tensor's shape is impossibly large");
	if (scan_charge(scan, 1 + (uint64_t)piece_count * (1 + shape->dims / 4)) < 0 ||
	    scan_afford(scan, piece_count * (sizeof(struct piece) +
					     3 * sizeof(uint64_t) * shape->dims)) < 0)
		return NULL;

	struct node *node = node_new_tensor(scan->arena, element.dtype, element.size, shape->dims,
					    shape->sizes, piece_count);
	if (!scan_check_memory(scan, node))
		return NULL;
	node->type = type;
	node->tensor->big_endian = element.big_endian && element.size > 1;
	return node;
}

struct node *scan_lost(struct scan *scan)
{
	return scan_tensor(scan, NULL, (struct element){ "lost", 1, false }, &(struct shape){ 0 },
			   0);
}

static bool storage_can_hold(const struct storage *storage, uint64_t bytes)
{
	if (storage->encoding == STORAGE_LATIN1_IN_UTF8)
		return bytes <= storage->stored_bytes && storage->stored_bytes <= 2 * bytes;
	return !storage_is_plain(storage) || bytes == storage->stored_bytes;
}

struct node *scan_array(struct scan *scan, const struct array *array, const struct storage *storage,
			uint32_t *blob)
{
	struct node *node = scan_tensor(scan, array->type, array->element, &array->shape, 1);
	uint64_t bytes = shape_bytes(&array->shape, array->element.size);
	uint32_t index;

	if (!node)
		return NULL;
	if (!storage_can_hold(storage, bytes))
		return scan_refuse(scan, FAULT_INCONSISTENT,
				   "the array at byte %ju has %ju bytes, but its shape and dtype "
				   "need %ju",
				   (uintmax_t)storage->offset, (uintmax_t)storage->stored_bytes,
				   (uintmax_t)bytes);
	if (blob && *blob && scan_blob_at(scan, *blob - 1)->size_bytes == bytes)
		index = *blob - 1;
	else if (scan_blob(scan, array->element, bytes, storage, &index) < 0)
		return NULL;
	if (blob)
		*blob = index + 1;

	tensor_lay_out(node->tensor, index, 0);
	if (array->column_major)
		shape_strides(&array->shape, array->element.size, true,
			      node->tensor->pieces->strides);
	return node;
}
