/* What flax.serialization writes: MessagePack, with arrays as extension values. It is parsed here
 * because MessagePack libraries need each value in memory, and arrays must stay in the file. */
#include "client/formats/msgpack/msgpack.h"
#include "client/formats/msgpack/flax_chunks.h"
#include "client/formats/numpy/numpy_dtype.h"
#include "client/formats/reader.h"
#include "client/formats/value.h"

#define DTYPE_BYTES_MAX 47

enum {
	EXTENSION_ARRAY = 1,
	EXTENSION_COMPLEX,
	EXTENSION_SCALAR,
	EXTENSION_TUPLE /* only Orbax writes it */
};

enum family {
	FAMILY_INVALID,
	FAMILY_NIL,
	FAMILY_BOOL,
	FAMILY_UNSIGNED,
	FAMILY_SIGNED,
	FAMILY_FLOAT,
	FAMILY_STRING,
	FAMILY_BINARY,
	FAMILY_EXTENSION,
	FAMILY_ARRAY,
	FAMILY_MAP,
};

/* How a value begins. `number` is the value itself, a length or a count. */
struct head {
	enum family family;
	uint8_t width; /* of the number, if it follows the first byte */
	uint64_t number;
};

#define FIRST_TAG 0xc0

static const struct head tagged[] = {
	{ FAMILY_NIL, 0, 0 },	     { FAMILY_INVALID, 0, 0 },	 { FAMILY_BOOL, 0, 0 },
	{ FAMILY_BOOL, 0, 1 },	     { FAMILY_BINARY, 1, 0 },	 { FAMILY_BINARY, 2, 0 },
	{ FAMILY_BINARY, 4, 0 },     { FAMILY_EXTENSION, 1, 0 }, { FAMILY_EXTENSION, 2, 0 },
	{ FAMILY_EXTENSION, 4, 0 },  { FAMILY_FLOAT, 4, 0 },	 { FAMILY_FLOAT, 8, 0 },
	{ FAMILY_UNSIGNED, 1, 0 },   { FAMILY_UNSIGNED, 2, 0 },	 { FAMILY_UNSIGNED, 4, 0 },
	{ FAMILY_UNSIGNED, 8, 0 },   { FAMILY_SIGNED, 1, 0 },	 { FAMILY_SIGNED, 2, 0 },
	{ FAMILY_SIGNED, 4, 0 },     { FAMILY_SIGNED, 8, 0 },	 { FAMILY_EXTENSION, 0, 1 },
	{ FAMILY_EXTENSION, 0, 2 },  { FAMILY_EXTENSION, 0, 4 }, { FAMILY_EXTENSION, 0, 8 },
	{ FAMILY_EXTENSION, 0, 16 }, { FAMILY_STRING, 1, 0 },	 { FAMILY_STRING, 2, 0 },
	{ FAMILY_STRING, 4, 0 },     { FAMILY_ARRAY, 2, 0 },	 { FAMILY_ARRAY, 4, 0 },
	{ FAMILY_MAP, 2, 0 },	     { FAMILY_MAP, 4, 0 },
};

static struct head head_of(uint8_t byte)
{
	if (byte < 0x80)
		return (struct head){ FAMILY_UNSIGNED, 0, byte };
	if (byte < 0x90)
		return (struct head){ FAMILY_MAP, 0, byte & 0x0f };
	if (byte < 0xa0)
		return (struct head){ FAMILY_ARRAY, 0, byte & 0x0f };
	if (byte < FIRST_TAG)
		return (struct head){ FAMILY_STRING, 0, byte & 0x1f };
	if (byte >= 0xe0)
		return (struct head){ FAMILY_SIGNED, 0, (uint64_t)bits_to_signed(byte, 1) };
	return tagged[byte - FIRST_TAG];
}

/* A state is a map with string keys. A bare array is an extension value of a list of three. */
static enum match recognize(const struct probe *probe)
{
	struct head head = head_of(probe->head[0]);
	const uint8_t *next = probe->head + 1 + head.width;

	if (head.family == FAMILY_EXTENSION)
		return next[0] == EXTENSION_ARRAY && next[1] == 0x93 ? MATCH_MAYBE : MATCH_NO;
	return head.family == FAMILY_MAP && head_of(*next).family == FAMILY_STRING ? MATCH_MAYBE
										   : MATCH_NO;
}

static int read_head(struct stream *in, struct head *head)
{
	const uint8_t *byte = stream_take(in, 1);

	if (!byte)
		return scan_failure(in->scan);
	*head = head_of(*byte);
	return head->width ? stream_big(in, head->width, &head->number) : 0;
}

/* Old writers have one family for strings and binary. */
static int expect(struct stream *in, enum family family, uint64_t most, uint64_t *number)
{
	struct head head;

	int rc = read_head(in, &head);
	if (rc < 0)
		return rc;
	if (head.family == FAMILY_STRING)
		head.family = FAMILY_BINARY;
	if (head.family != family || head.number > most ||
	    (family == FAMILY_FLOAT && head.width != 8))
		return scan_fail(in->scan, FAULT_DAMAGED,
				 "the array or number before byte %ju is not as Flax writes it",
				 stream_place(in));
	*number = head.number;
	return 0;
}

static int read_dtype(struct stream *in, struct element *element)
{
	char name[DTYPE_BYTES_MAX + 1] = "";
	uint64_t size;

	int rc = expect(in, FAMILY_BINARY, DTYPE_BYTES_MAX, &size);
	if (rc < 0)
		return rc;

	const uint8_t *bytes = stream_take(in, size);
	if (!bytes)
		return scan_failure(in->scan);
	rc = numpy_dtype_parse(in->scan, memcpy(name, bytes, size), element);
	if (rc == 0)
		return scan_fail(in->scan, FAULT_UNSUPPORTED,
				 "the dtype \"%s\" before byte %ju is not known", name,
				 stream_place(in));
	return rc < 0 ? rc : 0;
}

/* [shape, dtype, bytes] */
static struct node *read_array(struct stream *in, const char *type)
{
	struct array array = { .type = type };
	struct storage data;
	uint64_t number = 0;

	int rc = expect(in, FAMILY_ARRAY, 3, &number);
	if (rc == 0)
		rc = expect(in, FAMILY_ARRAY, UINT64_MAX, &number);
	if (rc == 0)
		rc = scan_check_dims(in->scan, number);
	while (rc == 0 && array.shape.dims < number)
		rc = expect(in, FAMILY_UNSIGNED, UINT64_MAX,
			    &array.shape.sizes[array.shape.dims++]);
	if (rc == 0)
		rc = read_dtype(in, &array.element);
	if (rc == 0)
		rc = expect(in, FAMILY_BINARY, UINT64_MAX, &number);
	if (rc == 0)
		rc = stream_skip(in, number, &data);
	return rc == 0 ? scan_array(in->scan, &array, &data, NULL) : NULL;
}

static struct node *read_complex(struct stream *in)
{
	uint64_t count, real = 0, imaginary = 0;

	if (expect(in, FAMILY_ARRAY, 2, &count) < 0 ||
	    expect(in, FAMILY_FLOAT, UINT64_MAX, &real) < 0 ||
	    expect(in, FAMILY_FLOAT, UINT64_MAX, &imaginary) < 0)
		return NULL;

	struct node *node = scan_node(in->scan, NODE_COMPLEX, NULL);
	if (node) {
		node->number.real = bits_to_float(real, sizeof(double));
		node->number.imaginary = bits_to_float(imaginary, sizeof(double));
	}
	return node;
}

static struct node *read_text(struct stream *in, enum node_kind kind, uint64_t size)
{
	struct storage text;

	if (size > TEXT_BYTES_ALWAYS)
		return stream_skip(in, size, &text) < 0
			       ? NULL
			       : scan_stored_text(in->scan, kind, &text, size);

	const uint8_t *bytes = stream_take(in, size);
	return bytes ? scan_text(in->scan, kind, bytes, size) : NULL;
}

static struct node *read_container(struct stream *in, enum node_kind kind, uint64_t count);

static struct node *read_tuple(struct stream *in)
{
	uint64_t count = 0;

	return expect(in, FAMILY_ARRAY, UINT64_MAX, &count) < 0
		       ? NULL
		       : read_container(in, NODE_TUPLE, count);
}

static struct node *read_extension(struct stream *in, uint64_t size)
{
	struct node *node;
	uint64_t code;

	if (stream_big(in, 1, &code) < 0)
		return NULL;

	uint64_t end = in->position + size;
	if (code == EXTENSION_ARRAY || code == EXTENSION_SCALAR)
		node = read_array(in, code == EXTENSION_ARRAY ? "numpy.ndarray" : "numpy.generic");
	else if (code == EXTENSION_COMPLEX)
		node = read_complex(in);
	else if (code == EXTENSION_TUPLE)
		node = read_tuple(in);
	else
		node = read_text(in, NODE_BYTES, size);
	if (node && in->position != end)
		return scan_refuse(in->scan, FAULT_DAMAGED,
				   "the array before byte %ju is not of its stated length",
				   stream_place(in));
	return node;
}

/* Counts the file's values, building nothing. An array is one, whatever it holds. */
static int survey(struct scan *scan, const struct storage *whole)
{
	struct stream in;
	struct head head;
	int rc = 0;

	stream_open(&in, scan, whole);
	for (uint64_t seen = 0, announced = 1; rc == 0 && seen < announced; seen++) {
		rc = read_head(&in, &head);
		if (rc < 0 || head.family == FAMILY_INVALID)
			break;
		if (head.family >= FAMILY_STRING && head.family <= FAMILY_EXTENSION)
			rc = stream_skip(&in, head.number + (head.family == FAMILY_EXTENSION),
					 NULL);
		else if (head.family >= FAMILY_ARRAY)
			announced += head.number << (head.family == FAMILY_MAP);
		if (rc == 0 && seen > scan->node_count)
			rc = scan_expect(scan, seen - scan->node_count);
	}
	return rc;
}

static struct node *read_value(struct stream *in);

static struct node *read_container(struct stream *in, enum node_kind kind, uint64_t count)
{
	struct scan *scan = in->scan;
	struct node *node = scan_node(scan, kind, NULL);

	/* Each value takes a byte, so a count that the file cannot hold means truncation, and is
	 * not charged to the budget. */
	if (!node || (count <= stream_left(in) && scan_expect(scan, count) < 0) ||
	    scan_descend(scan) < 0)
		return NULL;

	int rc = 0;
	for (uint64_t i = 0; rc == 0 && i < count; i++) {
		struct node *first = read_value(in);

		if (kind != NODE_DICT)
			rc = scan_append(scan, node, NULL, first);
		else
			rc = value_add_entry(scan, node, first, first ? read_value(in) : NULL);
	}
	scan_ascend(scan);
	return rc == 0 ? flax_chunks_join(scan, node) : NULL;
}

static struct node *read_value(struct stream *in)
{
	struct scan *scan = in->scan;
	struct head head;

	if (scan->node_count >= UNCOUNTED_VALUES_MAX && !scan->surveyed) {
		scan->surveyed = true;
		if (survey(scan, &in->span) < 0)
			return NULL;
	}
	if (read_head(in, &head) < 0)
		return NULL;
	switch (head.family) {
	case FAMILY_NIL:
		return scan_node(scan, NODE_NONE, NULL);
	case FAMILY_BOOL:
		return scan_integer(scan, NODE_BOOL, (int64_t)head.number);
	case FAMILY_UNSIGNED:
		return scan_unsigned(scan, head.number);
	case FAMILY_SIGNED:
		return scan_integer(scan, NODE_INT, bits_to_signed(head.number, head.width));
	case FAMILY_FLOAT:
		return scan_float(scan, bits_to_float(head.number, head.width));
	case FAMILY_STRING:
		return read_text(in, NODE_STRING, head.number);
	case FAMILY_BINARY:
		return read_text(in, NODE_BYTES, head.number);
	case FAMILY_EXTENSION:
		return read_extension(in, head.number);
	case FAMILY_ARRAY:
		return read_container(in, NODE_LIST, head.number);
	case FAMILY_MAP:
		return read_container(in, NODE_DICT, head.number);
	default:
		return scan_refuse(scan, FAULT_DAMAGED, "byte %ju begins no MessagePack value",
				   stream_place(in) - 1);
	}
}

struct node *msgpack_read(struct scan *scan, const struct storage *from, uint64_t *size)
{
	struct stream in;

	stream_open(&in, scan, from);

	struct node *root = read_value(&in);
	*size = in.position;
	return root;
}

const char *msgpack_placeholder(const struct node *node)
{
	static const char prefix[] = "PLACEHOLDER://";

	if (node->kind != NODE_STRING || strncmp(node->text.bytes, prefix, strlen(prefix)) != 0)
		return NULL;
	return node->text.bytes + strlen(prefix);
}

static const char *find_placeholder(const struct node *node)
{
	const char *name = msgpack_placeholder(node);

	node_foreach(child, node)
		if (!name)
			name = find_placeholder(child);
	return name;
}

static struct node *read_state(struct scan *scan, const struct storage *from, uint64_t *size)
{
	struct node *root = msgpack_read(scan, from, size);
	const char *name = root ? find_placeholder(root) : NULL;

	if (!name)
		return root;

	int rc = scan_fail(
		scan, FAULT_MISSING_FILE,
		"this is one file of an early Orbax checkpoint, whose array \"%.200s\" is "
		"in the folder beside it",
		name);
	return scan_report(scan, rc, scan_name(scan, from->file), "", false) < 0 ? NULL : root;
}

const struct reader msgpack_reader = { "flax-msgpack", "Flax msgpack", .recognize = recognize,
				       .read_value = read_state };
