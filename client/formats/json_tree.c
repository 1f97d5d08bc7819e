/* Jansson does the parsing. The numbers that it refuses are first wrapped in strings that begin
 * with a mark, and are unwrapped as the tree is built. */
#include "client/formats/json_tree.h"

#include <stdlib.h>
#include <string.h>

#define MARK_ESCAPED "\\u0000number:"
#define MARK "\0number:"
#define MARK_BYTES (sizeof(MARK) - 1)
#define INT64_DIGITS 19
#define STEPS_PER_BYTE 4

static bool needs_wrapping(const char *word, size_t size)
{
	size_t sign = *word == '-';

	if ((size == 3 && memcmp(word, "NaN", 3) == 0) ||
	    (size - sign == 8 && memcmp(word + sign, "Infinity", 8) == 0))
		return true;
	if (size - sign < INT64_DIGITS || strspn(word + sign, "0123456789") != size - sign)
		return false;
	errno = 0;
	(void)strtoll(word, NULL, 10);
	return errno == ERANGE;
}

static size_t string_size(const char *text, size_t left)
{
	size_t at = 1;

	while (at < left && text[at] != '"')
		at += text[at] == '\\' ? 2 : 1;
	return at < left ? at + 1 : left;
}

/* Leaves `out` empty if nothing needs wrapping. Counts the values, since each costs Jansson many
 * times its size. `text` ends in a NUL. */
static uint64_t wrap_numbers(const char *text, size_t size, struct buffer *out)
{
	uint64_t values = 0;
	size_t copied = 0;

	for (size_t at = 0, step; at < size; at += step) {
		step = text[at] == '"' ? string_size(text + at, size - at)
				       : strcspn(text + at, " \t\r\n,:[]{}\"");
		if (step == 0) {
			values += text[at] == ',' || text[at] == '[' || text[at] == '{';
			step = 1;
		} else if (text[at] != '"' && needs_wrapping(text + at, step)) {
			buffer_put(out, text + copied, at - copied);
			buffer_printf(out, "\"" MARK_ESCAPED "%.*s\"", (int)step, text + at);
			copied = at + step;
		}
		if (values > JSON_VALUES_MAX)
			break;
	}
	if (copied > 0)
		buffer_put(out, text + copied, size - copied);
	return values;
}

static json_t *parse(struct scan *scan, const struct buffer *text, uint64_t offset)
{
	json_error_t error;

	errno = 0;
	json_t *json = json_loadb((const char *)text->data, text->size,
				  JSON_ALLOW_NUL | JSON_DECODE_ANY, &error);

	if (json)
		return json;

	/* Jansson gives most failed allocations another code, or none. */
	if (errno == ENOMEM)
		return scan_check_memory(scan, NULL);

	enum fault fault = FAULT_DAMAGED;
	if (json_error_code(&error) == json_error_premature_end_of_input)
		fault = FAULT_TRUNCATED;
	else if (json_error_code(&error) == json_error_stack_overflow)
		fault = FAULT_TOO_LARGE;
	return scan_refuse(scan, fault, "bad JSON near byte %ju: %s",
			   (uintmax_t)(offset + (uint64_t)error.position), error.text);
}

json_t *json_tree_parse(struct scan *scan, const struct storage *from)
{
	struct buffer text = { 0 }, wrapped = { 0 };
	json_t *json = NULL;

	if (scan_load(scan, from, &text) < 0 || scan_work(scan, STEPS_PER_BYTE * text.size) < 0)
		goto out;

	const char *terminated = buffer_text(&text);
	uint64_t values = text.failed ? 0 : wrap_numbers(terminated, text.size, &wrapped);
	if (text.failed || wrapped.failed)
		(void)error_memory(scan->err);
	else if (values > JSON_VALUES_MAX)
		(void)scan_fail(scan, FAULT_TOO_LARGE, "its JSON has more than %u values",
				JSON_VALUES_MAX);
	else
		json = parse(scan, wrapped.size ? &wrapped : &text, from->offset);
out:
	buffer_free(&text);
	buffer_free(&wrapped);
	return json;
}

json_t *json_load_lenient(struct buffer *text)
{
	struct buffer wrapped = { 0 };
	const char *terminated = buffer_text(text);
	bool fits =
		!text->failed && wrap_numbers(terminated, text->size, &wrapped) <= JSON_VALUES_MAX;
	const struct buffer *chosen = wrapped.size ? &wrapped : text;
	json_t *json = fits && !wrapped.failed ? json_loadb((const char *)chosen->data,
							    chosen->size, JSON_ALLOW_NUL, NULL)
					       : NULL;

	buffer_free(&wrapped);
	return json;
}

static struct node *build_string(struct scan *scan, const json_t *json)
{
	const char *text = json_string_value(json);
	size_t size = json_string_length(json);

	if (size <= MARK_BYTES || memcmp(text, MARK, MARK_BYTES) != 0 ||
	    !needs_wrapping(text + MARK_BYTES, size - MARK_BYTES))
		return scan_text(scan, NODE_STRING, text, size);
	if (strpbrk(text + MARK_BYTES, "NI"))
		return scan_float(scan, strtod(text + MARK_BYTES, NULL));
	return scan_text(scan, NODE_BIGINT, text + MARK_BYTES, size - MARK_BYTES);
}

static struct node *build_container(struct scan *scan, json_t *json)
{
	struct node *node = scan_node(scan, json_is_array(json) ? NODE_LIST : NODE_DICT, NULL);
	const char *key;
	json_t *child;
	size_t index;

	if (!node)
		return NULL;
	json_array_foreach(json, index, child)
		if (scan_append(scan, node, NULL, json_tree_build(scan, child)) < 0)
			return NULL;
	json_object_foreach(json, key, child)
		if (scan_put(scan, node, key, json_tree_build(scan, child)) < 0)
			return NULL;
	return node;
}

struct node *json_tree_build(struct scan *scan, json_t *json)
{
	if (json_is_string(json))
		return build_string(scan, json);
	if (json_is_integer(json))
		return scan_integer(scan, NODE_INT, json_integer_value(json));
	if (json_is_real(json))
		return scan_float(scan, json_real_value(json));
	if (json_is_boolean(json))
		return scan_integer(scan, NODE_BOOL, json_is_true(json));
	if (json_is_null(json))
		return scan_node(scan, NODE_NONE, NULL);
	if (scan_descend(scan) < 0)
		return NULL;

	struct node *node = build_container(scan, json);
	scan_ascend(scan);
	return node;
}

bool json_tree_shape(const json_t *json, struct shape *shape)
{
	if (!json_is_array(json) || json_array_size(json) > TENSOR_DIMS_MAX)
		return false;
	shape->dims = (uint32_t)json_array_size(json);
	for (uint32_t d = 0; d < shape->dims; d++) {
		const json_t *size = json_array_get(json, d);

		if (!json_is_integer(size) || json_integer_value(size) < 0)
			return false;
		shape->sizes[d] = (uint64_t)json_integer_value(size);
	}
	return true;
}

const char *json_tree_text(const json_t *object, const char *key)
{
	const char *text = json_string_value(json_object_get(object, key));

	return text ? text : "";
}
