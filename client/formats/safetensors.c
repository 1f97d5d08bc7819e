/* safetensors: the length of a JSON header, the header, then the tensors end to end. */
#include "client/formats/safetensors.h"
#include "client/formats/json_tree.h"
#include "client/formats/reader.h"
#include "proto/dtype.h"

#include <stdlib.h>

#define LENGTH_BYTES 8

static const struct {
	const char *code, *dtype;
} dtypes[] = {
	{ "F32", "float32" },
	{ "BF16", "bfloat16" },
	{ "F16", "float16" },
	{ "F64", "float64" },
	{ "I64", "int64" },
	{ "I32", "int32" },
	{ "I16", "int16" },
	{ "I8", "int8" },
	{ "U64", "uint64" },
	{ "U32", "uint32" },
	{ "U16", "uint16" },
	{ "U8", "uint8" },
	{ "BOOL", "bool" },
	{ "C64", "complex64" },
	{ "F8_E4M3", "float8_e4m3fn" },
	{ "F8_E5M2", "float8_e5m2" },
	{ "F8_E4M3FNUZ", "float8_e4m3fnuz" },
	{ "F8_E5M2FNUZ", "float8_e5m2fnuz" },
	{ "F8_E8M0", "float8_e8m0fnu" },
};

const char *safetensors_dtype_code(const struct tensor *tensor)
{
	for (size_t i = 0; i < sizeof(dtypes) / sizeof(dtypes[0]); i++)
		if (strcmp(dtypes[i].dtype, tensor->dtype) == 0 &&
		    dtype_find(tensor->dtype)->size == tensor->element_size)
			return dtypes[i].code;
	return NULL;
}

static enum match recognize(const struct probe *probe)
{
	struct cursor in = cursor_over(probe->head, probe->head_bytes);
	uint64_t length = cursor_u64(&in);

	return length >= 2 && length <= UINT32_MAX && cursor_u8(&in) == '{' ? MATCH_YES : MATCH_NO;
}

/* A type that is not listed takes its size from the data. Elements narrower than a byte are
 * shown as the bytes that pack them, as PyTorch shows F4. */
static int resolve_element(struct scan *scan, const char *code, uint64_t size_bytes,
			   struct array *array)
{
	for (size_t i = 0; i < sizeof(dtypes) / sizeof(dtypes[0]); i++) {
		const struct dtype *known =
			strcmp(code, dtypes[i].code) == 0 ? dtype_find(dtypes[i].dtype) : NULL;

		if (known) {
			array->element = (struct element){ known->name, known->size, false };
			return 0;
		}
	}

	struct shape *shape = &array->shape;
	uint64_t count = shape_bytes(shape, 1);
	uint64_t size = count > 0 && size_bytes % count == 0 ? size_bytes / count : 0;

	array->element = (struct element){ scan_printf(scan, "%.32s", code), 1, false };
	if (strcmp(code, "F4") == 0 && shape->dims > 0 && shape->sizes[shape->dims - 1] % 2 == 0) {
		array->element.dtype = "float4_e2m1fn_x2";
		shape->sizes[shape->dims - 1] /= 2;
	} else if (size > 0 && size <= CHUNK_ELEMENT_BYTES_MAX) {
		array->element.size = (uint32_t)size;
	} else if (count > 0) {
		*shape = (struct shape){ 1, { size_bytes } };
	}
	return array->element.dtype ? 0 : scan_failure(scan);
}

static int add_tensor(struct scan *scan, const struct storage *data, const char *key,
		      const json_t *entry, struct node *root)
{
	const char *code = json_tree_text(entry, "dtype");
	struct array array = { 0 };
	struct shape range;

	if (scan_check_dims(scan, json_array_size(json_object_get(entry, "shape"))) < 0)
		return scan_failure(scan);
	if (!*code || !json_tree_shape(json_object_get(entry, "shape"), &array.shape) ||
	    !json_tree_shape(json_object_get(entry, "data_offsets"), &range) || range.dims != 2 ||
	    range.sizes[0] > range.sizes[1])
		return scan_fail(scan, FAULT_DAMAGED, "it lacks a valid dtype, shape or offsets");
	if (range.sizes[1] > data->stored_bytes)
		return scan_fail(scan, FAULT_TRUNCATED,
				 "it ends at byte %ju, but the file has only %ju bytes",
				 (uintmax_t)(data->offset + range.sizes[1]),
				 (uintmax_t)(data->offset + data->stored_bytes));

	struct storage storage =
		storage_slice(data, range.sizes[0], range.sizes[1] - range.sizes[0]);
	int rc = resolve_element(scan, code, storage.stored_bytes, &array);
	return rc < 0 ? rc : scan_put(scan, root, key, scan_array(scan, &array, &storage, NULL));
}

static int add_metadata(struct scan *scan, json_t *metadata, struct node *root)
{
	const char *writer = json_tree_text(metadata, "format");
	int rc = *writer ? scan_version(scan, "format", writer) : 0;

	return rc < 0 ? rc : scan_note(scan, root, "__metadata__", json_tree_build(scan, metadata));
}

static int compare_ranges(const void *left, const void *right)
{
	const struct storage *a = left, *b = right;

	if (a->offset != b->offset)
		return a->offset < b->offset ? -1 : 1;
	return (a->stored_bytes > b->stored_bytes) - (a->stored_bytes < b->stored_bytes);
}

/* The safetensors library refuses a file whose tensors do not tile its data. */
static int check_tiling(struct scan *scan, const struct storage *data, size_t count)
{
	struct storage *sorted = calloc(count + 1, sizeof(*sorted));
	uint64_t at = data->offset;
	size_t tiled = 0;

	if (!sorted)
		return error_memory(scan->err);
	if (count > 0)
		memcpy(sorted, scan->storages.data + scan->storages.size - count * sizeof(*sorted),
		       count * sizeof(*sorted));
	qsort(sorted, count, sizeof(*sorted), compare_ranges);
	for (; tiled < count && sorted[tiled].offset == at; tiled++)
		at += sorted[tiled].stored_bytes;
	free(sorted);
	if (tiled == count && at == data->offset + data->stored_bytes)
		return 0;
	return scan_fail(scan, FAULT_DAMAGED,
			 "at byte %ju the tensors overlap, or leave bytes that belong to none",
			 (uintmax_t)at);
}

static int add_entries(struct scan *scan, json_t *header, const struct storage *data,
		       struct node *root)
{
	const char *key;
	json_t *entry;

	json_object_foreach(header, key, entry) {
		int rc = strcmp(key, "__metadata__") == 0
				 ? add_metadata(scan, entry, root)
				 : add_tensor(scan, data, key, entry, root);
		if (rc < 0)
			return error_prefix(scan->err, "tensor \"%.200s\"", key);
	}
	return scan_report(scan, check_tiling(scan, data, root->child_count),
			   scan_name(scan, data->file), "", false);
}

int safetensors_read(struct scan *scan, uint32_t file, struct node **root)
{
	struct storage whole = scan_whole_file(scan, file);
	uint64_t length;

	int rc = scan_read(scan, &whole, 0, &length, sizeof(length));
	if (rc < 0)
		return rc;
	if (!range_fits(LENGTH_BYTES, length, whole.stored_bytes))
		return scan_fail(scan, FAULT_TRUNCATED,
				 "the header takes %ju bytes, but the file has only %ju",
				 (uintmax_t)length, (uintmax_t)whole.stored_bytes);

	struct storage text = storage_slice(&whole, LENGTH_BYTES, length);
	struct storage data = storage_slice(&whole, LENGTH_BYTES + length,
					    whole.stored_bytes - LENGTH_BYTES - length);
	json_t *header = json_tree_parse(scan, &text);
	if (!header)
		return scan_failure(scan);
	*root = scan_node(scan, NODE_DICT, NULL);
	rc = *root ? add_entries(scan, header, &data, *root) : scan_failure(scan);
	json_decref(header);
	return rc;
}

static int read_safetensors(struct scan *scan, uint32_t file, struct document *document)
{
	int rc = safetensors_read(scan, file, &document->root);

	return rc < 0 ? rc : dcp_safetensors_check_alone(scan, file, document->root);
}

const struct reader safetensors_reader = { "safetensors", "safetensors", .recognize = recognize,
					   .read = read_safetensors };
