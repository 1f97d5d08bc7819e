/* The weights or the constants of a program that torch.export saved, inside its .pt2 archive. A
 * JSON file describes each tensor as a view of a raw file beside it. A tensor of a subclass is a
 * torch.save file instead. */
#include "client/formats/json_tree.h"
#include "client/formats/reader.h"
#include "client/formats/torch/torch.h"
#include "proto/dtype.h"

#include <stdlib.h>

/* By ScalarType of torch/_export/serde/schema.py. */
static const char *const dtypes[] = {
	[1] = "uint8",
	"int8",
	"int16",
	"int32",
	"int64",
	"float16",
	"float32",
	"float64",
	[10] = "complex64",
	"complex128",
	"bool",
	"bfloat16",
	[28] = "uint16",
	"float8_e4m3fn",
	"float8_e5m2",
	"float8_e4m3fnuz",
	"float8_e5m2fnuz",
	"float8_e8m0fnu",
	"uint32",
	"uint64",
};

static bool describes_folder(const char *name)
{
	return name_ends_with(name, "_weights_config.json") ||
	       name_ends_with(name, "_constants_config.json");
}

/* A number is written as {"as_int": 3}, since in a graph it could be a symbol. */
static bool parse_size(const json_t *json, uint64_t *size)
{
	const json_t *number = json_object_get(json, "as_int");

	*size = (uint64_t)json_integer_value(number);
	return json_is_integer(number) && json_integer_value(number) >= 0;
}

static bool parse_sizes(const json_t *json, struct shape *shape)
{
	shape->dims = (uint32_t)json_array_size(json);
	for (uint32_t d = 0; d < shape->dims; d++)
		if (d == TENSOR_DIMS_MAX || !parse_size(json_array_get(json, d), &shape->sizes[d]))
			return false;
	return json_is_array(json);
}

/* `*blob` is that of the file, plus one, or 0 if no tensor has viewed the file yet. */
static struct node *build_view(struct scan *scan, const json_t *meta, uint32_t file, uint32_t *blob)
{
	uint64_t code = (uint64_t)json_integer_value(json_object_get(meta, "dtype")), offset;
	const struct dtype *dtype = code < sizeof(dtypes) / sizeof(dtypes[0]) && dtypes[code]
					    ? dtype_find(dtypes[code])
					    : NULL;
	struct storage whole = scan_whole_file(scan, file);
	struct shape shape, strides;

	if (!parse_sizes(json_object_get(meta, "sizes"), &shape) ||
	    !parse_sizes(json_object_get(meta, "strides"), &strides) ||
	    strides.dims != shape.dims ||
	    !parse_size(json_object_get(meta, "storage_offset"), &offset))
		return scan_refuse(scan, FAULT_DAMAGED, "it has a bad offset, shape or stride");
	if (!dtype)
		return scan_refuse(scan, FAULT_UNSUPPORTED, "its dtype %ju is not known",
				   (uintmax_t)code);
	if (whole.stored_bytes == 0 && shape_bytes(&shape, 1) > 0)
		return scan_refuse(scan, FAULT_UNSUPPORTED,
				   "it was exported as a fake tensor, which has no elements");

	struct element element = { dtype->name, dtype->size, false };
	if (!*blob) {
		if (scan_blob(scan, element, whole.stored_bytes, &whole, blob) < 0)
			return NULL;
		++*blob;
	}
	return torch_view(scan, element, *blob - 1, offset, &shape, strides.sizes,
			  scan_name(scan, file));
}

/* `blobs` has an entry for each file of the folder, from its file `first` on. */
static int add_tensor(struct scan *scan, const char *folder, uint32_t first, uint32_t *blobs,
		      const char *key, const json_t *entry, struct node *root)
{
	const char *name = json_tree_text(entry, "path_name");
	const json_t *meta = json_object_get(entry, "tensor_meta");
	uint32_t file = scan_find(scan, folder, name);
	struct node *node = NULL;

	/* A constant that is no tensor is read as the file that it is. */
	if (!json_is_object(meta))
		return 0;
	if (file == NO_FILE)
		return scan_fail(scan, FAULT_MISSING_FILE, "its file \"%.200s\" is missing", name);

	struct storage whole = scan_whole_file(scan, file);
	if (!json_is_true(json_object_get(entry, "use_pickle")))
		node = build_view(scan, meta, file, &blobs[file - first]);
	else if (scan->claimed[file] || (torch_zip_read(scan, &whole, &node) == 0 && !node))
		return scan_fail(scan, FAULT_DAMAGED, "it has no PyTorch archive of its own");
	scan->claimed[file] = true;
	return scan_put(scan, root, key, node);
}

static int read_pt2(struct scan *scan, uint32_t file, struct document *document)
{
	struct storage whole = scan_whole_file(scan, file);
	const char *folder = scan_folder_of(scan, file), *key;
	uint32_t first, end;

	if (!folder)
		return scan_failure(scan);
	if (!name_ends_with(folder, "data/weights/") && !name_ends_with(folder, "data/constants/"))
		return 0;
	scan_folder_range(scan, folder, &first, &end);

	json_t *json = scan_work(scan, end - first) < 0 ? NULL : json_tree_parse(scan, &whole);
	json_t *config = json_object_get(json, "config"), *entry;
	uint32_t *blobs =
		json ? scan_check_memory(scan, calloc(end - first, sizeof(*blobs))) : NULL;
	struct node *root = blobs ? scan_node(scan, NODE_DICT, NULL) : NULL;
	int rc = root ? 0 : scan_failure(scan);

	if (root && json_is_object(config))
		document->root = root;
	json_object_foreach(config, key, entry)
		if (rc == 0 && blobs &&
		    add_tensor(scan, folder, first, blobs, key, entry, root) < 0)
			rc = error_prefix(scan->err, "tensor \"%.200s\"", key);
	free(blobs);
	json_decref(json);
	return rc;
}

const struct reader pt2_reader = { "pt2", "torch.export", .describes_folder = describes_folder,
				   .read = read_pt2 };
