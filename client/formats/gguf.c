/* GGUF, the format of llama.cpp: typed metadata, a table of tensors, and then their data, aligned.
 * The tree has both by their names. A quantized tensor stays as it is stored: an element is a whole
 * block of weights, and the last dimension counts blocks. */
#include "client/formats/reader.h"
#include "client/formats/stream.h"
#include "proto/dtype.h"

#include <sys/param.h>

#define DEFAULT_ALIGNMENT 32
#define ENTRY_BYTES_MIN 13 /* an empty name, a type and one byte */

enum value_type {
	U8,
	I8,
	U16,
	I16,
	U32,
	I32,
	F32,
	BOOL,
	STRING,
	ARRAY,
	U64,
	I64,
	F64,
	TYPE_COUNT
};

/* For a string and an array, the least that one takes. */
static const uint8_t value_bytes[TYPE_COUNT] = { 1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8 };

/* By ggml_type. The gaps are types that ggml has withdrawn. */
static const struct {
	const char *dtype;
	uint16_t block_elements, block_bytes;
} types[] = {
	[0] = { "float32", 1, 4 },     [1] = { "float16", 1, 2 },     [2] = { "Q4_0", 32, 18 },
	[3] = { "Q4_1", 32, 20 },      [6] = { "Q5_0", 32, 22 },      [7] = { "Q5_1", 32, 24 },
	[8] = { "Q8_0", 32, 34 },      [9] = { "Q8_1", 32, 40 },      [10] = { "Q2_K", 256, 84 },
	[11] = { "Q3_K", 256, 110 },   [12] = { "Q4_K", 256, 144 },   [13] = { "Q5_K", 256, 176 },
	[14] = { "Q6_K", 256, 210 },   [15] = { "Q8_K", 256, 292 },   [16] = { "IQ2_XXS", 256, 66 },
	[17] = { "IQ2_XS", 256, 74 },  [18] = { "IQ3_XXS", 256, 98 }, [19] = { "IQ1_S", 256, 50 },
	[20] = { "IQ4_NL", 32, 18 },   [21] = { "IQ3_S", 256, 110 },  [22] = { "IQ2_S", 256, 82 },
	[23] = { "IQ4_XS", 256, 136 }, [24] = { "int8", 1, 1 },	      [25] = { "int16", 1, 2 },
	[26] = { "int32", 1, 4 },      [27] = { "int64", 1, 8 },      [28] = { "float64", 1, 8 },
	[29] = { "IQ1_M", 256, 56 },   [30] = { "bfloat16", 1, 2 },   [34] = { "TQ1_0", 256, 54 },
	[35] = { "TQ2_0", 256, 66 },   [39] = { "MXFP4", 32, 17 },    [40] = { "NVFP4", 64, 36 },
	[41] = { "Q1_0", 128, 18 },
};

static enum match recognize(const struct probe *probe)
{
	return probe_starts_with(probe, "GGUF") ? MATCH_YES : MATCH_NO;
}

/* Checks a stated count against the rest of the file and the limits, before any item is built. */
static int expect(struct stream *in, uint64_t count, uint64_t item_bytes)
{
	if (count > stream_left(in) / item_bytes)
		return scan_fail(in->scan, FAULT_TRUNCATED,
				 "the file ends before the %ju values that it states at byte %ju",
				 (uintmax_t)count, stream_place(in));
	if (scan_expect(in->scan, count) < 0)
		return scan_failure(in->scan);
	return scan_afford(in->scan, count * sizeof(struct node));
}

static struct node *read_string(struct stream *in)
{
	struct storage text;
	uint64_t size;

	if (stream_little(in, 8, &size) < 0)
		return NULL;
	if (size > TEXT_BYTES_ALWAYS)
		return stream_skip(in, size, &text) < 0
			       ? NULL
			       : scan_stored_text(in->scan, NODE_STRING, &text, size);

	const uint8_t *bytes = stream_take(in, size);
	return bytes ? scan_text(in->scan, NODE_STRING, bytes, size) : NULL;
}

static struct node *read_name(struct stream *in)
{
	struct node *name = read_string(in);

	if (name && name->kind == NODE_TENSOR)
		return scan_refuse(in->scan, FAULT_DAMAGED, "the name before byte %ju is too long",
				   stream_place(in));
	return name;
}

static int read_type(struct stream *in, uint64_t *type)
{
	int rc = stream_little(in, 4, type);

	if (rc == 0 && *type >= TYPE_COUNT)
		return scan_fail(in->scan, FAULT_DAMAGED, "the value before byte %ju has no type",
				 stream_place(in));
	return rc;
}

static struct node *read_value(struct stream *in, uint64_t type)
{
	struct scan *scan = in->scan;
	uint64_t bits, count;

	if (type == STRING)
		return read_string(in);
	if (type == ARRAY) {
		if (read_type(in, &type) < 0 || stream_little(in, 8, &count) < 0 ||
		    expect(in, count, value_bytes[type]) < 0 || scan_descend(scan) < 0)
			return NULL;

		struct node *list = scan_node(scan, NODE_LIST, NULL);
		for (uint64_t i = 0; list && i < count; i++)
			if (scan_append(scan, list, NULL, read_value(in, type)) < 0)
				list = NULL;
		scan_ascend(scan);
		return list;
	}
	if (stream_little(in, value_bytes[type], &bits) < 0)
		return NULL;
	if (type == F32 || type == F64)
		return scan_float(scan, bits_to_float(bits, value_bytes[type]));
	if (type == BOOL)
		return scan_integer(scan, NODE_BOOL, bits != 0);
	if (type == I8 || type == I16 || type == I32 || type == I64)
		return scan_integer(scan, NODE_INT, bits_to_signed(bits, value_bytes[type]));
	return scan_unsigned(scan, bits);
}

/* Reads what follows a tensor's name. `*offset` counts from the start of the data. */
static int read_description(struct stream *in, struct array *array, uint64_t *offset)
{
	struct shape *shape = &array->shape;
	uint64_t dims, type;

	if (stream_little(in, 4, &dims) < 0 || scan_check_dims(in->scan, dims) < 0)
		return scan_failure(in->scan);

	/* ggml lists the innermost dimension first. */
	shape->dims = (uint32_t)dims;
	while (dims-- > 0)
		if (stream_little(in, 8, &shape->sizes[dims]) < 0)
			return scan_failure(in->scan);
	if (stream_little(in, 4, &type) < 0 || stream_little(in, 8, offset) < 0)
		return scan_failure(in->scan);
	if (type >= sizeof(types) / sizeof(types[0]) || !types[type].dtype)
		return scan_fail(in->scan, FAULT_UNSUPPORTED, "ggml's type %ju is not known",
				 (uintmax_t)type);

	uint64_t one = 1, *row = shape->dims ? &shape->sizes[shape->dims - 1] : &one;
	if (*row % types[type].block_elements != 0)
		return scan_fail(in->scan, FAULT_DAMAGED, "its rows are not whole blocks of %s",
				 types[type].dtype);
	*row /= types[type].block_elements;
	array->element = (struct element){ types[type].dtype, types[type].block_bytes, false };
	return 0;
}

/* `*at` is where the tensor must begin in `data`, since llama.cpp allows no other gaps. */
static int add_tensor(struct stream *in, const struct storage *data, uint64_t alignment,
		      uint64_t *at, struct node *root)
{
	struct scan *scan = in->scan;
	struct node *name = read_name(in);
	struct array array = { 0 };
	uint64_t offset;

	if (!name || read_description(in, &array, &offset) < 0)
		return scan_failure(scan);

	uint64_t size = shape_bytes(&array.shape, array.element.size);
	if (offset != *at)
		return scan_fail(scan, FAULT_DAMAGED,
				 "tensor \"%.200s\" does not follow the one before it",
				 name->text.bytes);
	if (!range_fits(offset, size, data->stored_bytes))
		return scan_fail(scan, FAULT_TRUNCATED,
				 "the file ends at byte %ju, before the end of tensor \"%.200s\"",
				 (uintmax_t)(data->offset + data->stored_bytes), name->text.bytes);

	struct storage storage = storage_slice(data, offset, size);
	*at += roundup(size, alignment);
	return scan_append(scan, root, name, scan_array(scan, &array, &storage, NULL));
}

static int add_tensors(struct stream *in, uint64_t count, struct node *root)
{
	struct scan *scan = in->scan;
	const struct node *stated = node_child(root, "general.alignment");
	int64_t alignment =
		stated && stated->kind == NODE_INT ? stated->integer : DEFAULT_ALIGNMENT;
	uint64_t table = in->position, total = in->span.stored_bytes, size, at = 0;

	if (alignment < 1 || alignment > UINT32_MAX)
		return scan_fail(scan, FAULT_DAMAGED, "its alignment is %jd", (intmax_t)alignment);

	/* The data begins after the table, so a first pass finds the table's end. */
	int rc = expect(in, count, ENTRY_BYTES_MIN);
	for (uint64_t i = 0; rc == 0 && i < count; i++)
		if (stream_little(in, 8, &size) < 0 || stream_skip(in, size, NULL) < 0 ||
		    read_description(in, &(struct array){ 0 }, &size) < 0)
			rc = error_prefix(scan->err, "tensor %ju", (uintmax_t)i);

	uint64_t start = MIN(roundup(in->position, (uint64_t)alignment), total);
	struct storage whole = in->span, data = storage_slice(&whole, start, total - start);
	stream_open(in, scan, &whole);
	in->position = table;
	for (uint64_t i = 0; rc == 0 && i < count; i++)
		rc = add_tensor(in, &data, (uint64_t)alignment, &at, root);
	if (rc < 0 || at >= data.stored_bytes)
		return rc;
	return scan_unread(scan, whole.file, "the %ju bytes after the last tensor are not read",
			   (uintmax_t)(data.stored_bytes - at));
}

static int read_gguf(struct scan *scan, uint32_t file, struct document *document)
{
	struct storage whole = scan_whole_file(scan, file);
	uint64_t version, tensor_count, value_count, type;
	struct stream in;

	stream_open(&in, scan, &whole);
	if (stream_skip(&in, strlen("GGUF"), NULL) < 0 || stream_little(&in, 4, &version) < 0)
		return scan_failure(scan);
	if (version != 2 && version != 3)
		return scan_fail(scan, FAULT_UNSUPPORTED,
				 "only versions 2 and 3 are read, and only if little-endian");

	struct node *root = scan_node(scan, NODE_DICT, NULL);
	if (!root || stream_little(&in, 8, &tensor_count) < 0 ||
	    stream_little(&in, 8, &value_count) < 0 ||
	    expect(&in, value_count, ENTRY_BYTES_MIN) < 0 ||
	    scan_version(scan, "gguf", version == 2 ? "2" : "3") < 0)
		return scan_failure(scan);
	for (uint64_t i = 0; i < value_count; i++) {
		struct node *name = read_name(&in);

		if (!name || read_type(&in, &type) < 0 ||
		    scan_append(scan, root, name, read_value(&in, type)) < 0)
			return scan_failure(scan);
	}
	document->root = root;
	return add_tensors(&in, tensor_count, root);
}

const struct reader gguf_reader = { "gguf", "GGUF", .recognize = recognize, .read = read_gguf };
