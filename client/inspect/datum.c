#include "client/inspect/datum.h"

#include "client/inspect/element.h"
#include "proto/key.h"
#include "proto/spelling.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define SET_SEARCH_ITEMS_MAX 1024

const char *datum_kind(const struct node *node)
{
	static const char *const names[] = {
		[NODE_NONE] = "none",	[NODE_BOOL] = "bool",	  [NODE_INT] = "int",
		[NODE_BIGINT] = "int",	[NODE_FLOAT] = "float",	  [NODE_COMPLEX] = "complex",
		[NODE_STRING] = "str",	[NODE_BYTES] = "bytes",	  [NODE_TENSOR] = "tensor",
		[NODE_LIST] = "list",	[NODE_TUPLE] = "tuple",	  [NODE_SET] = "set",
		[NODE_DICT] = "dict",	[NODE_OBJECT] = "object", [NODE_CODE] = "callable",
		[NODE_CYCLE] = "cycle",
	};
	return names[node->kind];
}

static void quoted_text(const struct node *node, size_t end, struct buffer *out)
{
	bool is_bytes = node->kind == NODE_BYTES;
	buffer_printf(out, "%s", is_bytes ? "b\"" : "\"");
	for (size_t i = 0; i < node->text.size; i++) {
		uint8_t byte = (uint8_t)node->text.bytes[i];
		bool inside_character = !is_bytes && (byte & 0xc0) == 0x80;
		if (out->size >= end && !inside_character) {
			buffer_printf(out, "...\" (%zu bytes)", node->text.size);
			return;
		}
		if (byte == '"' || byte == '\\')
			buffer_u8(out, '\\');
		if (byte == 0 || (is_bytes && (byte < ' ' || byte > '~')))
			buffer_printf(out, "\\x%02x", byte);
		else
			buffer_u8(out, byte);
	}
	buffer_u8(out, '"');
}

static void text_until(const struct node *node, size_t end, struct buffer *out);

static void children_text(const struct node *node, size_t end, struct buffer *out)
{
	const char *brackets = node->kind == NODE_LIST	  ? "[]"
			       : node->kind == NODE_TUPLE ? "()"
							  : "{}";
	if (node->kind == NODE_OBJECT && node->type)
		buffer_printf(out, "%s", node->type);
	buffer_put(out, brackets, 1);
	node_foreach(child, node) {
		if (out->size >= end) {
			buffer_printf(out, "... %" PRIu32 " in all", node->child_count);
			break;
		}
		if (child->key) {
			text_until(child->key, end, out);
			buffer_printf(out, ": ");
		}
		text_until(child, end, out);
		buffer_printf(out, "%s", child->next ? ", " : "");
	}
	buffer_put(out, brackets + 1, 1);
}

static void text_until(const struct node *node, size_t end, struct buffer *out)
{
	switch (node->kind) {
	case NODE_NONE:
		buffer_printf(out, "None");
		break;
	case NODE_BOOL:
		buffer_printf(out, "%s", node->integer ? "True" : "False");
		break;
	case NODE_INT:
		buffer_printf(out, "%" PRId64, node->integer);
		break;
	case NODE_BIGINT:
		buffer_put(out, node->text.bytes, node->text.size);
		break;
	case NODE_FLOAT:
		real_spell(node->number.real, false, out);
		break;
	case NODE_COMPLEX:
		element_text(dtype_find("complex128"), (const uint8_t *)&node->number,
			     sizeof node->number, false, out);
		break;
	case NODE_STRING:
	case NODE_BYTES:
		quoted_text(node, end, out);
		break;
	case NODE_TENSOR:
		buffer_printf(out, "%s ", node->tensor->dtype);
		shape_spell(node->tensor->dims, node->tensor->shape, out);
		break;
	case NODE_CODE:
		buffer_printf(out, "<callable %s>", node->type ? node->type : "?");
		break;
	case NODE_CYCLE:
		buffer_printf(out, "<cycle>");
		break;
	default:
		children_text(node, end, out);
	}
}

void datum_text(const struct node *node, size_t limit, struct buffer *out)
{
	text_until(node, limit > SIZE_MAX - out->size ? SIZE_MAX : out->size + limit, out);
}

static bool real_equal(double a, double b)
{
	return a == b || (isnan(a) && isnan(b));
}

static bool is_container(const struct node *node)
{
	return node_has_children(node) && node->kind != NODE_CODE;
}

/* The order of a set differs from one process to the next. */
static bool set_holds(const struct node *set, const struct node *item)
{
	node_foreach(child, set)
		if (datum_equal(child, item))
			return true;
	return false;
}

static bool items_equal(const struct node *a, const struct node *b)
{
	if (a->child_count != b->child_count ||
	    (a->child_count && node_has_keys(a) != node_has_keys(b)))
		return false;
	bool unordered = a->kind == NODE_SET && a->child_count <= SET_SEARCH_ITEMS_MAX;
	const struct node *other = b->children.first;
	node_foreach(item, a) {
		if (node_has_keys(a) && !datum_equal(item->key, other->key))
			return false;
		if (!datum_equal(item, other) && !(unordered && set_holds(b, item)))
			return false;
		other = other->next;
	}
	return true;
}

bool datum_is_leaf(const struct node *node)
{
	if (node_has_keys(node))
		return node->child_count == 0;
	node_foreach(item, node)
		if (item->kind >= NODE_TENSOR)
			return false;
	return true;
}

bool datum_equal(const struct node *a, const struct node *b)
{
	if (is_container(a) && is_container(b))
		return items_equal(a, b);
	if (a->kind != b->kind)
		return false;
	switch (a->kind) {
	case NODE_BOOL:
	case NODE_INT:
		return a->integer == b->integer;
	case NODE_FLOAT:
		return real_equal(a->number.real, b->number.real);
	case NODE_COMPLEX:
		return real_equal(a->number.real, b->number.real) &&
		       real_equal(a->number.imaginary, b->number.imaginary);
	case NODE_BIGINT:
	case NODE_STRING:
	case NODE_BYTES:
		return a->text.size == b->text.size &&
		       memcmp(a->text.bytes, b->text.bytes, a->text.size) == 0;
	case NODE_CODE:
		return strcmp(a->type ? a->type : "", b->type ? b->type : "") == 0;
	default:
		return true;
	}
}

void datum_json_append(json_t **array, json_t *item)
{
	if (json_array_append_new(*array, item) < 0) {
		json_decref(*array);
		*array = NULL;
	}
}

void datum_json_set(json_t **object, const char *name, json_t *item)
{
	json_t *key = datum_json_text(name);
	if (json_object_set_new(*object, json_string_value(key), item) < 0) {
		json_decref(*object);
		*object = NULL;
	}
	json_decref(key);
}

json_t *datum_json_text(const char *text)
{
	return text ? json_text(text) : json_null();
}

json_t *datum_json_shape(const struct tensor *tensor)
{
	json_t *shape = json_array();
	for (uint32_t d = 0; d < tensor->dims; d++)
		datum_json_append(&shape, json_integer((json_int_t)tensor->shape[d]));
	return shape;
}

static json_t *children_json(const struct node *node)
{
	json_t *json = node_has_keys(node) ? json_object() : json_array();
	struct buffer name = { 0 };
	uint32_t index = 0;
	node_foreach(child, node) {
		name.size = 0;
		key_component(child, index++, &name);
		if (node_has_keys(node))
			datum_json_set(&json, buffer_text(&name), datum_json(child));
		else
			datum_json_append(&json, datum_json(child));
	}
	buffer_free(&name);
	return json;
}

static json_t *spelled_json(const struct node *node)
{
	struct buffer text = { 0 };
	datum_text(node, SIZE_MAX, &text);
	json_t *json = text.failed ? NULL : datum_json_text(buffer_text(&text));
	buffer_free(&text);
	return json;
}

json_t *datum_json(const struct node *node)
{
	switch (node->kind) {
	case NODE_NONE:
		return json_null();
	case NODE_BOOL:
		return json_boolean(node->integer);
	case NODE_INT:
		return json_integer(node->integer);
	case NODE_FLOAT:
		return json_metric(node->number.real);
	case NODE_STRING: {
		/* The text may hold a NUL, or bytes that are not UTF-8. */
		json_t *json = json_stringn(node->text.bytes, node->text.size);
		return json ? json : json_text(node->text.bytes);
	}
	case NODE_TENSOR:
		return json_pack("{so so}", "dtype", datum_json_text(node->tensor->dtype), "shape",
				 datum_json_shape(node->tensor));
	default:
		return is_container(node) ? children_json(node) : spelled_json(node);
	}
}

struct node *datum_from_json(struct arena *arena, json_t *json)
{
	if (json_is_string(json))
		return node_new_text(arena, NODE_STRING, json_string_value(json),
				     json_string_length(json));
	if (json_is_integer(json))
		return node_new_int(arena, json_integer_value(json));
	if (json_is_null(json))
		return node_new(arena, NODE_NONE);
	if (json_is_real(json) || json_is_boolean(json)) {
		struct node *node = node_new(arena, json_is_real(json) ? NODE_FLOAT : NODE_BOOL);
		if (node && json_is_real(json))
			node->number.real = json_real_value(json);
		else if (node)
			node->integer = json_is_true(json);
		return node;
	}

	struct node *node = node_new(arena, json_is_array(json) ? NODE_LIST : NODE_DICT);
	if (!node)
		return NULL;
	size_t index;
	const char *name;
	json_t *item;
	json_array_foreach(json, index, item) {
		struct node *child = datum_from_json(arena, item);
		if (!child)
			return NULL;
		node_append(node, NULL, child);
	}
	json_object_foreach(json, name, item) {
		struct node *key = node_new_string(arena, name);
		struct node *child = datum_from_json(arena, item);
		if (!key || !child)
			return NULL;
		node_append(node, key, child);
	}
	return node;
}

int datum_json_finish(int rc, json_t *json, json_t **out, struct error *err)
{
	if (rc < 0 || !json) {
		json_decref(json);
		return rc < 0 ? rc : error_memory(err);
	}
	*out = json;
	return 0;
}
