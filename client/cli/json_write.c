#include "client/cli/json_write.h"

#include "client/cli/text.h"
#include "proto/name.h"

#include <string.h>

static void write_value(struct buffer *out, json_t *json, int depth);

static void write_string(struct buffer *out, const char *text, size_t size)
{
	buffer_u8(out, '"');
	for (size_t at = 0; at < size;) {
		uint32_t code_point;
		size_t length = utf8_sequence(text + at, size - at, &code_point);
		if (length == 0)
			buffer_printf(out, "\\ufffd");
		else if (code_point == '"' || code_point == '\\')
			buffer_printf(out, "\\%c", (char)code_point);
		else if (code_point == '\n')
			buffer_printf(out, "\\n");
		else if (code_point_is_unsafe(code_point))
			buffer_printf(out, "\\u%04x", code_point);
		else
			buffer_put(out, text + at, length);
		at += length ? length : 1;
	}
	buffer_u8(out, '"');
}

static void write_real(struct buffer *out, double value)
{
	struct number_text number = number_text(value);
	buffer_printf(out, "%s%s", number.text, strpbrk(number.text, ".e") ? "" : ".0");
}

static void start_line(struct buffer *out, int depth)
{
	buffer_printf(out, "\n%*s", 2 * depth, "");
}

static void write_array(struct buffer *out, json_t *array, int depth)
{
	size_t index;
	json_t *item;
	bool nested = false;
	json_array_foreach(array, index, item)
		nested |= json_is_array(item) || json_is_object(item);

	buffer_u8(out, '[');
	json_array_foreach(array, index, item) {
		if (index > 0)
			buffer_printf(out, nested ? "," : ", ");
		if (nested)
			start_line(out, depth + 1);
		write_value(out, item, depth + 1);
	}
	if (nested)
		start_line(out, depth);
	buffer_u8(out, ']');
}

static void write_object(struct buffer *out, json_t *object, int depth)
{
	const char *key;
	json_t *value;
	size_t count = 0;
	buffer_u8(out, '{');
	json_object_foreach(object, key, value) {
		if (count++ > 0)
			buffer_u8(out, ',');
		start_line(out, depth + 1);
		write_string(out, key, strlen(key));
		buffer_printf(out, ": ");
		write_value(out, value, depth + 1);
	}
	if (count > 0)
		start_line(out, depth);
	buffer_u8(out, '}');
}

static void write_value(struct buffer *out, json_t *json, int depth)
{
	if (json_is_object(json))
		write_object(out, json, depth);
	else if (json_is_array(json))
		write_array(out, json, depth);
	else if (json_is_string(json))
		write_string(out, json_string_value(json), json_string_length(json));
	else if (json_is_integer(json))
		buffer_printf(out, "%lld", json_integer_value(json));
	else if (json_is_real(json))
		write_real(out, json_real_value(json));
	else if (json_is_boolean(json))
		buffer_printf(out, json_is_true(json) ? "true" : "false");
	else
		buffer_printf(out, "null");
}

void json_write(struct buffer *out, json_t *json)
{
	write_value(out, json, 0);
}
