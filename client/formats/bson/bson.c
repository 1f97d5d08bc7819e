/* What Julia's BSON.jl writes. A value that BSON lacks is a document with a "tag". One that is
 * used twice is a "backref" into the list _backrefs of the outermost document. */
#include "client/formats/bson/bson_values.h"
#include "client/formats/reader.h"
#include "proto/dtype.h"

#include <ctype.h>
#include <stdio.h>

#define BACKREFS_NAME "_backrefs"
#define ARRAY_TYPE "Core.Array"
#define TYPE_NAME_BYTES_MAX 256

struct lifter {
	struct scan *scan;
	struct value_pool *pool;
	struct value *root, *backrefs;
};

static enum match recognize(const struct probe *probe)
{
	struct cursor in = cursor_over(probe->head, probe->head_bytes);
	uint32_t size = cursor_u32(&in);

	if (!bson_type_is_known(cursor_u8(&in)))
		return MATCH_NO;
	if (size == probe->size_bytes)
		return MATCH_MAYBE;
	return name_ends_with(probe->name, ".bson") ? MATCH_YES : MATCH_NO;
}

static bool has_tag(const struct value *value, const char *tag)
{
	return value_equals(value_field(value, "tag"), tag);
}

/* NULL for a reference to nothing. */
static struct value *follow(const struct lifter *lifter, struct value *value)
{
	uint64_t number;

	if (!has_tag(value, "backref"))
		return value;
	if (!value_size(value_field(value, "ref"), &number) || number == 0 || number > UINT32_MAX)
		return NULL;
	return value_item(lifter->backrefs, (uint32_t)(number - 1));
}

static struct value *field(const struct lifter *lifter, const struct value *dict, const char *key)
{
	return follow(lifter, value_field(dict, key));
}

static struct node *build(void *context, struct value *value);

static struct node *lift(struct lifter *lifter, struct value *value)
{
	value = follow(lifter, value);
	if (!value)
		return scan_refuse(
			lifter->scan, FAULT_DAMAGED,
			"a value is missing, or refers to one that is not in " BACKREFS_NAME);
	if (value->kind != VALUE_BYTES)
		return value_expand(lifter->pool, value, build, lifter);

	/* A Vector{UInt8} is bare binary. */
	struct array array = { ARRAY_TYPE, ELEMENT_BYTE, { 1, { value->text.size } }, false };
	struct storage storage = value_storage(lifter->pool, value);
	return scan_array(lifter->scan, &array, &storage, &value->blob);
}

/* "Module.Name", without parameters. */
static const char *type_name(struct lifter *lifter, const struct value *type)
{
	const struct value *parts = field(lifter, type, "name");
	char name[TYPE_NAME_BYTES_MAX] = "";
	size_t size = 0;

	for (uint32_t i = 0; value_item(parts, i) && size < sizeof(name); i++)
		size += (size_t)snprintf(name + size, sizeof(name) - size, "%s%s", i ? "." : "",
					 value_text(value_item(parts, i)));
	return scan_printf(lifter->scan, "%s", *name ? name : "Core.Any");
}

static const struct value *type_parameter(const struct lifter *lifter, const struct value *type)
{
	return follow(lifter, value_item(field(lifter, type, "params"), 0));
}

/* Float32 is float32, and Complex{Float32} is complex64. */
static const struct dtype *find_dtype(const struct lifter *lifter, const struct value *type)
{
	const struct value *parts = field(lifter, type, "name");
	char name[16];

	if (!value_item(parts, 0))
		return NULL;
	if (value_equals(value_item(parts, parts->count - 1), "Complex")) {
		const struct value *part = field(lifter, type_parameter(lifter, type), "name");

		if (value_equals(value_item(part, 1), "Float32"))
			return dtype_find("complex64");
		return value_equals(value_item(part, 1), "Float64") ? dtype_find("complex128")
								    : NULL;
	}
	(void)snprintf(name, sizeof(name), "%s", value_text(value_item(parts, parts->count - 1)));
	for (char *letter = name; *letter; letter++)
		*letter = (char)tolower((unsigned char)*letter);
	return dtype_find(name);
}

static struct node *build_sequence(struct lifter *lifter, enum node_kind kind, const char *type,
				   const struct value *items)
{
	struct node *node = scan_node(lifter->scan, kind, type);

	for (uint32_t i = 0; node && value_item(items, i); i++)
		if (scan_append(lifter->scan, node, NULL, lift(lifter, value_item(items, i))) < 0)
			return NULL;
	return node;
}

static int add_entry(struct lifter *lifter, struct node *dict, struct value *key,
		     struct value *value)
{
	struct node *key_node = lift(lifter, key);

	return value_add_entry(lifter->scan, dict, key_node, key_node ? lift(lifter, value) : NULL);
}

static struct node *build_pairs(struct lifter *lifter, const char *type, const struct value *keys,
				const struct value *values)
{
	struct node *node = scan_node(lifter->scan, NODE_DICT, type);

	for (uint32_t i = 0; node && value_item(values, i); i++)
		if (add_entry(lifter, node, value_item(keys, i), value_item(values, i)) < 0)
			return NULL;
	return node;
}

static struct node *build_document(struct lifter *lifter, const struct value *document)
{
	struct node *node = scan_node(lifter->scan, NODE_DICT, NULL);

	for (uint32_t i = 0; node && i < document->count; i += 2) {
		if (document == lifter->root && value_equals(document->items[i], BACKREFS_NAME))
			continue;
		if (add_entry(lifter, node, document->items[i], document->items[i + 1]) < 0)
			return NULL;
	}
	return node;
}

/* Elements of a plain type that has no dtype keep Julia's name for it. */
static struct node *build_array(struct lifter *lifter, const struct value *tagged)
{
	const struct value *type = field(lifter, tagged, "type");
	const struct dtype *dtype = find_dtype(lifter, type);
	struct value *data = field(lifter, tagged, "data");
	struct array array = { .type = ARRAY_TYPE, .column_major = true };

	if (value_is(data, VALUE_LIST))
		return build_sequence(lifter, NODE_LIST, ARRAY_TYPE, data);
	if (scan_check_dims(lifter->scan, value_dims(field(lifter, tagged, "size"))) < 0)
		return NULL;
	if (!value_is(data, VALUE_BYTES) ||
	    !value_shape(field(lifter, tagged, "size"), &array.shape))
		return scan_refuse(lifter->scan, FAULT_DAMAGED,
				   "an array has no valid size or data");

	uint64_t count = shape_bytes(&array.shape, 1), size = count ? data->text.size / count : 0;
	if (dtype)
		array.element = (struct element){ dtype->name, dtype->size, false };
	else
		array.element = (struct element){ type_name(lifter, type),
						  size ? (uint32_t)size : 1, false };

	struct storage storage = value_storage(lifter->pool, data);
	return array.element.dtype ? scan_array(lifter->scan, &array, &storage, &data->blob) : NULL;
}

/* A number of any type but BSON's own few is a struct of its bytes. */
static struct node *build_primitive(struct lifter *lifter, const struct value *type,
				    const struct value *data)
{
	const struct dtype *dtype = find_dtype(lifter, type);
	struct storage storage = value_storage(lifter->pool, data);
	uint64_t bits = 0;

	if (!dtype || dtype->size != data->text.size || dtype->class == DTYPE_COMPLEX)
		return scan_stored_text(lifter->scan, NODE_BYTES, &storage, data->text.size);
	if (scan_read(lifter->scan, &storage, 0, &bits, dtype->size) < 0)
		return NULL;
	if (dtype->class == DTYPE_SIGNED)
		return scan_integer(lifter->scan, NODE_INT, bits_to_signed(bits, dtype->size));
	if (dtype->class != DTYPE_FLOAT)
		return scan_unsigned(lifter->scan, bits);
	if (dtype->size > 2)
		return scan_float(lifter->scan, bits_to_float(bits, dtype->size));
	return scan_float(lifter->scan, dtype_narrow_value(dtype, (uint32_t)bits));
}

/* A struct lists its fields' values and not their names, but for two kinds that tell them. */
static struct node *build_struct(struct lifter *lifter, const struct value *tagged)
{
	const struct value *type = field(lifter, tagged, "type"),
			   *data = field(lifter, tagged, "data");
	const struct value *keys = follow(lifter, value_item(data, 0));
	const struct value *values = follow(lifter, value_item(data, 1));
	const char *name = type_name(lifter, type);

	if (!name)
		return NULL;
	if (value_is(data, VALUE_BYTES)) {
		struct node *node = build_primitive(lifter, type, data);

		if (node)
			node->type = name;
		return node;
	}
	if (strcmp(name, "Core.NamedTuple") == 0)
		return build_pairs(lifter, name,
				   field(lifter, type_parameter(lifter, type), "data"), data);

	/* A Dict is a vector of keys and one of values. */
	keys = has_tag(keys, "array") ? field(lifter, keys, "data") : keys;
	values = has_tag(values, "array") ? field(lifter, values, "data") : values;
	if (name_ends_with(name, "Dict") && value_is(keys, VALUE_LIST) &&
	    value_is(values, VALUE_LIST) && keys->count == values->count)
		return build_pairs(lifter, name, keys, values);
	return build_sequence(lifter, NODE_TUPLE, name, data);
}

static struct node *build_name(struct lifter *lifter, const char *type, const char *text)
{
	struct node *node = text ? scan_string(lifter->scan, text) : NULL;

	if (node)
		node->type = type;
	return node;
}

static struct node *build(void *context, struct value *value)
{
	struct lifter *lifter = context;

	if (value->kind == VALUE_LIST)
		return build_sequence(lifter, NODE_LIST, NULL, value);
	if (has_tag(value, "array"))
		return build_array(lifter, value);
	if (has_tag(value, "struct"))
		return build_struct(lifter, value);
	if (has_tag(value, "tuple") || has_tag(value, "svec"))
		return build_sequence(lifter, NODE_TUPLE, NULL, field(lifter, value, "data"));
	if (has_tag(value, "symbol"))
		return build_name(lifter, "Core.Symbol", value_text(value_field(value, "name")));
	if (has_tag(value, "datatype"))
		return build_name(lifter, "Core.DataType", type_name(lifter, value));
	if (has_tag(value, "jl_anonymous"))
		return scan_node(lifter->scan, NODE_CODE, "Core.Function");
	return build_document(lifter, value);
}

static struct node *read_bson(struct scan *scan, const struct storage *from, uint64_t *size)
{
	struct value_pool pool;
	struct node *root = NULL;

	value_pool_open(&pool, scan, from);

	struct lifter lifter = { scan, &pool, .root = bson_values_read(&pool, size) };
	if (lifter.root) {
		for (uint32_t i = 0; i < lifter.root->count; i += 2)
			if (value_equals(lifter.root->items[i], BACKREFS_NAME))
				lifter.backrefs = lifter.root->items[i + 1];
		root = lift(&lifter, lifter.root);
	}
	value_pool_close(&pool);
	return root;
}

const struct reader bson_reader = { "bson", "BSON.jl", .recognize = recognize,
				    .read_value = read_bson };
