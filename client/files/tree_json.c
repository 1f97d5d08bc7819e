/* Writes a tree as JSON. A value that JSON can express is written as itself, and any other as an
 * object with a "$kind". The text is written directly, since jansson would hold a kilobyte for
 * each tensor, and spell 0.1 with 17 digits. */
#include "client/files/tree_json.h"

#include "proto/frame.h"
#include "proto/key.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

#define TREE_JSON_VERSION 1

/* Past this, many parsers round an integer. */
#define EXACT_INTEGER_MAX (((int64_t)1 << 53) - 1)

struct writer {
	struct buffer *out;
	const struct export_plan *plan;
	size_t next_entry;
};

static int dump_append(const char *text, size_t size, void *out)
{
	buffer_put(out, text, size);
	return 0;
}

static void json_dump(struct buffer *out, const json_t *json)
{
	if (json_dump_callback(json, dump_append, out, JSON_ENCODE_ANY) < 0)
		out->failed = true;
}

void json_quote(struct buffer *out, const char *text)
{
	json_t *string = json_text(text);
	json_dump(out, string);
	json_decref(string);
}

/* Valid UTF-8 without a NUL, at which readers in C would stop. */
static bool text_is_plain(const struct node *node)
{
	json_t *string = json_string(node->text.bytes);
	bool plain = string && json_string_length(string) == node->text.size;
	json_decref(string);
	return plain;
}

static void hex_write(struct buffer *out, const char *bytes, size_t size)
{
	static const char digits[] = "0123456789abcdef";
	buffer_u8(out, '"');
	for (size_t i = 0; i < size; i++) {
		buffer_u8(out, digits[(uint8_t)bytes[i] >> 4]);
		buffer_u8(out, digits[bytes[i] & 15]);
	}
	buffer_u8(out, '"');
}

static void number_write(struct buffer *out, double value)
{
	uint64_t bits;
	memcpy(&bits, &value, sizeof(bits));
	if (isinf(value)) {
		buffer_printf(out, "\"%sinf\"", value < 0 ? "-" : "");
	} else if (bits == 0x7ff8000000000000) {
		buffer_printf(out, "\"nan\"");
	} else if (isnan(value)) {
		buffer_printf(out, "\"nan:%016" PRIx64 "\"", bits);
	} else {
		/* A key is spelled with the fewest digits, but with the locale's decimal mark. */
		size_t start = out->size;
		struct node number = { .kind = NODE_FLOAT, .number.real = value };
		key_component(&(struct node){ .key = &number }, 0, out);
		uint8_t *comma =
			out->failed ? NULL : memchr(out->data + start, ',', out->size - start);
		if (comma)
			*comma = '.';
	}
}

/* Whether the children can be the members of a JSON object. */
static bool keys_are_plain(const struct node *node)
{
	json_t *seen = json_object();
	bool plain = seen != NULL;
	node_foreach(child, node) {
		const struct node *key = child->key;
		plain = plain && key->kind == NODE_STRING && !key->type && !key->notes &&
			text_is_plain(key) && !json_object_get(seen, key->text.bytes) &&
			json_object_set_new(seen, key->text.bytes, json_null()) == 0;
	}
	json_decref(seen);
	return plain;
}

static void node_write(struct writer *writer, const struct node *node, int depth);

static void children_write(struct writer *writer, const struct node *node, bool as_object,
			   int depth)
{
	struct buffer *out = writer->out;
	buffer_u8(out, as_object ? '{' : '[');
	node_foreach(child, node) {
		bool pair = child->key && !as_object;
		buffer_printf(out, "\n%*s%s", depth + 1, "", pair ? "[" : "");
		if (child->key) {
			node_write(writer, child->key, depth + 1);
			buffer_printf(out, pair ? ", " : ": ");
		}
		node_write(writer, child, depth + 1);
		buffer_printf(out, "%s%s", pair ? "]" : "", child->next ? "," : "");
	}
	if (node->child_count)
		buffer_printf(out, "\n%*s", depth, "");
	buffer_u8(out, as_object ? '}' : ']');
}

static void tensor_write(struct writer *writer, const struct node *node)
{
	struct buffer *out = writer->out;
	const struct export_plan *plan = writer->plan;
	const struct export_entry *entries = BUFFER_ITEMS(&plan->entries, struct export_entry);
	buffer_printf(out, ", \"name\": ");
	if (writer->next_entry < plan->count && entries[writer->next_entry].node == node)
		json_quote(out, entries[writer->next_entry++].name);
	else
		buffer_printf(out, "null");
	buffer_printf(out, ", \"dtype\": ");
	json_quote(out, node->tensor->dtype);
	buffer_printf(out, ", \"shape\": [");
	for (uint32_t d = 0; d < node->tensor->dims; d++)
		buffer_printf(out, "%s%" PRIu64, d ? ", " : "", node->tensor->shape[d]);
	buffer_u8(out, ']');
}

static bool integer_is_exact(int64_t value)
{
	return value >= -EXACT_INTEGER_MAX && value <= EXACT_INTEGER_MAX;
}

static void value_write(struct writer *writer, const struct node *node, int depth)
{
	struct buffer *out = writer->out;
	switch (node->kind) {
	case NODE_NONE:
		buffer_printf(out, "null");
		break;
	case NODE_BOOL:
		buffer_printf(out, "%s", node->integer ? "true" : "false");
		break;
	case NODE_INT:
		buffer_printf(out, integer_is_exact(node->integer) ? "%" PRId64 : "\"%" PRId64 "\"",
			      node->integer);
		break;
	case NODE_FLOAT:
		number_write(out, node->number.real);
		break;
	case NODE_COMPLEX:
		buffer_u8(out, '[');
		number_write(out, node->number.real);
		buffer_printf(out, ", ");
		number_write(out, node->number.imaginary);
		buffer_u8(out, ']');
		break;
	case NODE_BIGINT:
	case NODE_STRING:
		json_quote(out, node->text.bytes);
		break;
	default:
		children_write(writer, node, node_has_keys(node), depth);
	}
}

static void tagged_write(struct writer *writer, const struct node *node, int depth)
{
	static const char *const kinds[] = {
		[NODE_NONE] = "none",	  [NODE_BOOL] = "bool",	    [NODE_INT] = "int",
		[NODE_BIGINT] = "int",	  [NODE_FLOAT] = "float",   [NODE_COMPLEX] = "complex",
		[NODE_STRING] = "string", [NODE_BYTES] = "bytes",   [NODE_TENSOR] = "tensor",
		[NODE_LIST] = "list",	  [NODE_TUPLE] = "tuple",   [NODE_SET] = "set",
		[NODE_DICT] = "dict",	  [NODE_OBJECT] = "object", [NODE_CODE] = "code",
		[NODE_CYCLE] = "cycle",
	};
	struct buffer *out = writer->out;
	buffer_printf(out, "{\"$kind\": \"%s\"", kinds[node->kind]);
	if (node->type) {
		buffer_printf(out, ", \"type\": ");
		json_quote(out, node->type);
	}
	if (node->kind == NODE_TENSOR) {
		tensor_write(writer, node);
	} else if (node->kind == NODE_BYTES ||
		   (node->kind == NODE_STRING && !text_is_plain(node))) {
		buffer_printf(out, ", \"hex\": ");
		hex_write(out, node->text.bytes, node->text.size);
	} else if (node_has_keys(node) && !keys_are_plain(node)) {
		buffer_printf(out, ", \"items\": ");
		children_write(writer, node, false, depth);
	} else if (node->kind != NODE_CYCLE) {
		buffer_printf(out, ", \"value\": ");
		value_write(writer, node, depth);
	}
	if (node->notes) {
		buffer_printf(out, ", \"notes\": ");
		node_write(writer, node->notes, depth);
	}
	buffer_u8(out, '}');
}

static bool node_is_plain(const struct node *node)
{
	if (node->type || node->notes)
		return false;
	switch (node->kind) {
	case NODE_NONE:
	case NODE_BOOL:
	case NODE_LIST:
		return true;
	case NODE_INT:
		return integer_is_exact(node->integer);
	case NODE_FLOAT:
		return isfinite(node->number.real);
	case NODE_STRING:
		return text_is_plain(node);
	case NODE_DICT:
		return keys_are_plain(node) && !node_child(node, "$kind");
	default:
		return false;
	}
}

static void node_write(struct writer *writer, const struct node *node, int depth)
{
	if (node_is_plain(node))
		value_write(writer, node, depth);
	else
		tagged_write(writer, node, depth);
}

int tree_json_write(const struct source *source, const struct export_plan *plan, struct buffer *out,
		    struct error *err)
{
	static const char *const fields[] = { "run",  "step",	 "id",	 "uuid",    "time",
					      "host", "metrics", "meta", "versions" };
	buffer_printf(out, "{\n \"format\": \"ckptd-tree\",\n \"version\": %d,\n",
		      TREE_JSON_VERSION);
	for (size_t i = 0; i < sizeof(fields) / sizeof(*fields); i++) {
		const json_t *field = json_object_get(source->info, fields[i]);
		buffer_printf(out, " \"%s\": ", fields[i]);
		json_dump(out, field ? field : json_null());
		buffer_printf(out, ",\n");
	}
	buffer_printf(out, " \"tree\": ");
	node_write(&(struct writer){ .out = out, .plan = plan }, source->documents[0].root, 1);
	buffer_printf(out, "\n}\n");
	return out->failed ? error_memory(err) : 0;
}
