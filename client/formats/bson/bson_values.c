/* A document is its size, elements of (type, name, value), and a zero. Only the types that BSON.jl
 * writes are read. */
#include "client/formats/bson/bson_values.h"

#define NAME_BYTES_MAX 1024

enum bson_type {
	BSON_END = 0,
	BSON_DOUBLE = 1,
	BSON_STRING = 2,
	BSON_DOCUMENT = 3,
	BSON_ARRAY = 4,
	BSON_BINARY = 5,
	BSON_BOOL = 8,
	BSON_NULL = 10,
	BSON_INT32 = 16,
	BSON_INT64 = 18,
};

struct parser {
	struct value_pool *pool;
	struct stream in;
	uint32_t depth;
	uint64_t value_count;
	char name[NAME_BYTES_MAX];
};

/* The size of the number that each type's value begins with, plus one. */
static const uint8_t lead_sizes[] = {
	[BSON_DOUBLE] = 9, [BSON_STRING] = 5, [BSON_DOCUMENT] = 5,
	[BSON_ARRAY] = 5,  [BSON_BINARY] = 5, [BSON_BOOL] = 2,
	[BSON_NULL] = 1,   [BSON_INT32] = 5,  [BSON_INT64] = 9,
};

bool bson_type_is_known(uint8_t type)
{
	return type < sizeof(lead_sizes) && lead_sizes[type];
}

/* Counts the values that follow, building nothing. What is wrong with them is found later. */
static int survey(struct parser *parser)
{
	struct stream in = parser->in;
	uint64_t type, lead = 0, count = parser->value_count;
	int rc = 0;

	for (uint32_t depth = parser->depth; rc == 0 && depth > 0;) {
		rc = stream_little(&in, 1, &type);
		if (rc == 0 && type == BSON_END) {
			depth--;
			continue;
		}
		if (rc < 0 || !bson_type_is_known((uint8_t)type))
			break;
		depth += type == BSON_DOCUMENT || type == BSON_ARRAY;
		rc = stream_until(&in, '\0', parser->name, sizeof(parser->name));
		if (rc == 0)
			rc = stream_little(&in, lead_sizes[type] - 1U, &lead);
		if (rc == 0 && (type == BSON_STRING || type == BSON_BINARY))
			rc = stream_skip(&in, lead + (type == BSON_BINARY), NULL);
		if (rc == 0)
			rc = scan_expect(in.scan, ++count);
	}
	return rc;
}

static struct value *read_value(struct parser *parser, uint8_t type);

static int read_elements(struct parser *parser, struct value *container)
{
	struct value_pool *pool = parser->pool;

	for (;;) {
		uint64_t type = BSON_END;

		int rc = ++parser->value_count == UNCOUNTED_VALUES_MAX ? survey(parser) : 0;
		if (rc == 0)
			rc = stream_little(&parser->in, 1, &type);
		if (rc < 0 || type == BSON_END)
			return rc;
		rc = stream_until(&parser->in, '\0', parser->name, sizeof(parser->name));
		if (rc == 0 && container->kind == VALUE_DICT)
			rc = value_push(pool, container,
					value_new_text(pool, VALUE_STRING, parser->name));
		if (rc == 0)
			rc = value_push(pool, container, read_value(parser, (uint8_t)type));
		if (rc < 0)
			return rc;
	}
}

static struct value *read_container(struct parser *parser, enum value_kind kind, uint64_t size)
{
	struct scan *scan = parser->pool->scan;
	uint64_t start = parser->in.position - sizeof(uint32_t);

	if (parser->depth >= BSON_NESTING_MAX)
		return scan_refuse(scan, FAULT_TOO_LARGE, "its documents nest more than %d deep",
				   BSON_NESTING_MAX);

	struct value *container = value_new(parser->pool, kind);
	parser->depth++;
	if (!container || read_elements(parser, container) < 0)
		return NULL;
	parser->depth--;
	if (parser->in.position - start != size)
		return scan_refuse(scan, FAULT_DAMAGED,
				   "the document at byte %ju is not of its stated size",
				   (uintmax_t)start);
	return container;
}

static struct value *read_value(struct parser *parser, uint8_t type)
{
	struct value_pool *pool = parser->pool;
	struct stream *in = &parser->in;
	struct value *text;
	uint64_t lead;

	if (!bson_type_is_known(type))
		return scan_refuse(
			pool->scan, FAULT_DAMAGED,
			"the element before byte %ju has type 0x%02x, which BSON.jl never "
			"writes",
			stream_place(in), type);

	size_t lead_size = lead_sizes[type] - 1U;
	if (stream_little(in, lead_size, &lead) < 0)
		return NULL;
	switch (type) {
	case BSON_DOUBLE:
		return value_new_float(pool, bits_to_float(lead, lead_size));
	case BSON_STRING: /* its size counts a NUL */
		text = value_read_text(pool, VALUE_STRING, in, lead - 1);
		return text && stream_skip(in, 1, NULL) == 0 ? text : NULL;
	case BSON_DOCUMENT:
		return read_container(parser, VALUE_DICT, lead);
	case BSON_ARRAY:
		return read_container(parser, VALUE_LIST, lead);
	case BSON_BINARY: /* after a byte of subtype */
		return stream_skip(in, 1, NULL) == 0 ? value_read_text(pool, VALUE_BYTES, in, lead)
						     : NULL;
	case BSON_BOOL:
		return value_new_integer(pool, VALUE_BOOL, lead != 0);
	case BSON_NULL:
		return value_new(pool, VALUE_NONE);
	default:
		return value_new_integer(pool, VALUE_INT, bits_to_signed(lead, lead_size));
	}
}

struct value *bson_values_read(struct value_pool *pool, uint64_t *size)
{
	struct parser parser = { .pool = pool };

	stream_open(&parser.in, pool->scan, &pool->span);

	struct value *root = read_value(&parser, BSON_DOCUMENT);
	*size = parser.in.position;
	return root;
}
