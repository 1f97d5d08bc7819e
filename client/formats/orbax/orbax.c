/* A folder that Orbax wrote for a pytree. _METADATA lists each leaf with its path and kind. An
 * array is a zarr array named by its dotted path, and strings are in _strings.json.
 *
 * Early versions keep the tree, with its small values, in the aggregate file "checkpoint". There a
 * placeholder stands for each zarr array. The earliest write no _METADATA. */
#include "client/formats/json_tree.h"
#include "client/formats/msgpack/msgpack.h"
#include "client/formats/orbax/zarr.h"
#include "client/formats/path_tree.h"
#include "client/formats/reader.h"
#include "proto/dtype.h"

#include <fnmatch.h>
#include <stdlib.h>

#define MANIFEST_NAME "manifest.ocdbt"
#define METADATA_NAME "_METADATA"
#define AGGREGATE_NAME "checkpoint"
#define KEY_TYPE_SEQUENCE 1

struct checkpoint {
	struct scan *scan;
	const char *folder, *metadata_name;
	bool all_stored;
	struct keyspace keyspace;
	json_t *strings;   /* by name, or NULL */
	json_t *key_impls; /* by name: the generator of an array of JAX's random keys */
	json_t *values;	   /* by name: the value_metadata, if the tree is the aggregate's */
	struct path_tree tree;
	struct buffer name;
};

static bool describes_folder(const char *name)
{
	return strcmp(name, METADATA_NAME) == 0 || strcmp(name, AGGREGATE_NAME) == 0;
}

static const char *scalar_type(const struct tensor *tensor)
{
	const struct dtype *dtype = dtype_find(tensor->dtype);

	if (!dtype || tensor->dims > 0)
		return "numpy.ndarray";
	switch (dtype->class) {
	case DTYPE_BOOL:
		return "builtins.bool";
	case DTYPE_FLOAT:
		return "builtins.float";
	case DTYPE_COMPLEX:
		return "builtins.complex";
	default:
		return "builtins.int";
	}
}

/* Each device wrote a shard of `write_shape`, which the stored array must have room for. */
static int check_write_shape(struct scan *scan, const json_t *value, const struct tensor *tensor)
{
	struct shape written;

	if (!json_tree_shape(json_object_get(value, "write_shape"), &written))
		return 0;

	bool fits = written.dims <= tensor->dims;
	for (uint32_t d = 0; fits && d < written.dims; d++)
		fits = written.sizes[d] <= tensor->shape[d];
	return fits ? 0
		    : scan_fail(scan, FAULT_INCONSISTENT,
				"the stored array is smaller than the metadata says");
}

/* Builds one array. If it is lost, that is reported and the rest of the tree is still read. */
static struct node *build_array(struct checkpoint *checkpoint, const char *name,
				const json_t *value)
{
	struct scan *scan = checkpoint->scan;
	const char *kind = json_tree_text(value, "value_type");
	const char *key_impl = json_tree_text(checkpoint->key_impls, name);
	struct node *node;

	int rc = zarr_read(&checkpoint->keyspace, name, checkpoint->all_stored, &node);
	if (rc == 0 && node)
		rc = check_write_shape(scan, value, node->tensor);
	if (scan->fault == FAULT_TOO_LARGE ||
	    scan_report(scan, rc, checkpoint->metadata_name, name, false) < 0)
		return NULL;
	if (!node)
		return scan_lost(scan);
	if (strcmp(kind, "scalar") == 0)
		node->type = scalar_type(node->tensor);
	else
		node->type = strcmp(kind, "np.ndarray") == 0 ? "numpy.ndarray" : "jax.Array";
	if (*key_impl && scan_note(scan, node, "prng_impl", scan_string(scan, key_impl)) < 0)
		return NULL;
	return node;
}

/* NODE_TENSOR unless the leaf is None or an empty container, of which nothing is stored. */
static enum node_kind empty_kind(const json_t *value)
{
	static const struct {
		const char *name;
		enum node_kind kind;
	} empties[] = { { "None", NODE_NONE },
			{ "Dict", NODE_DICT },
			{ "List", NODE_LIST },
			{ "Tuple", NODE_TUPLE },
			{ "NamedTuple", NODE_TUPLE } };

	for (size_t i = 0; i < sizeof(empties) / sizeof(empties[0]); i++)
		if (strcmp(json_tree_text(value, "value_type"), empties[i].name) == 0)
			return empties[i].kind;
	return NODE_TENSOR;
}

static struct node *build_leaf(struct checkpoint *checkpoint, const char *name, const json_t *value)
{
	struct scan *scan = checkpoint->scan;
	const char *kind = json_tree_text(value, "value_type");

	if (empty_kind(value) != NODE_TENSOR)
		return scan_node(scan, empty_kind(value), NULL);
	if (strcmp(kind, "string") != 0)
		return build_array(checkpoint, name, value);

	json_t *string = json_object_get(checkpoint->strings, name);
	if (!json_is_string(string))
		return scan_refuse(scan, FAULT_INCONSISTENT, "it is not in _strings.json");
	return json_tree_build(scan, string);
}

static int add_leaf(struct checkpoint *checkpoint, const json_t *entry)
{
	const json_t *keys = json_object_get(entry, "key_metadata");
	size_t length = json_array_size(keys);
	struct path_step path[NESTING_MAX];

	if (length == 0 || length > NESTING_MAX)
		return scan_fail(checkpoint->scan, length ? FAULT_TOO_LARGE : FAULT_DAMAGED,
				 "a leaf has a path of %zu keys, and not 1 to %d", length,
				 NESTING_MAX);
	checkpoint->name.size = 0;
	for (size_t i = 0; i < length; i++) {
		const json_t *key = json_array_get(keys, i);
		const char *text = json_tree_text(key, "key");
		bool is_index =
			json_integer_value(json_object_get(key, "key_type")) == KEY_TYPE_SEQUENCE;

		path[i] = (struct path_step){ is_index ? NULL : text, strtoull(text, NULL, 10) };
		buffer_printf(&checkpoint->name, "%s%s", i ? "." : "", text);
	}

	const char *name = buffer_text(&checkpoint->name);
	json_t *value = json_object_get(entry, "value_metadata");
	if (checkpoint->name.failed)
		return error_memory(checkpoint->scan->err);
	if (checkpoint->values)
		return !value || json_object_set_nocheck(checkpoint->values, name, value) == 0
			       ? 0
			       : error_memory(checkpoint->scan->err);
	if (path_tree_add(&checkpoint->tree, path, length, build_leaf(checkpoint, name, value)) < 0)
		return error_prefix(checkpoint->scan->err, "key \"%.200s\"", name);
	return 0;
}

static bool is_zarr_description(const char *name)
{
	return strcmp(name_base(name), ZARR_V2_NAME) == 0 ||
	       strcmp(name_base(name), ZARR_V3_NAME) == 0;
}

static int report_unlisted(struct checkpoint *checkpoint)
{
	const struct buffer *list = &checkpoint->keyspace.entries;
	int rc = 0;

	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(list, struct keyspace_entry); i++) {
		const struct keyspace_entry *entry = &BUFFER_ITEMS(list, struct keyspace_entry)[i];
		const char *base = name_base(entry->key);

		if (entry->used || base == entry->key || !is_zarr_description(base))
			continue;

		const char *name = scan_printf(checkpoint->scan, "%.*s",
					       (int)(base - 1 - entry->key), entry->key);
		if (!name)
			return scan_failure(checkpoint->scan);
		/* An aggregate may refer to its arrays in ways that are not known here. */
		rc = scan_fail(checkpoint->scan,
			       checkpoint->values ? FAULT_UNSUPPORTED : FAULT_INCONSISTENT,
			       "this array is stored, but the metadata does not list it");
		rc = scan_report(checkpoint->scan, rc, checkpoint->metadata_name, name, false);
	}
	return rc;
}

/* Leaves `*json` NULL if there is no such file. */
static int read_optional(struct checkpoint *checkpoint, const char *name, json_t **json)
{
	uint32_t file = scan_find(checkpoint->scan, checkpoint->folder, name);

	if (file == NO_FILE)
		return 0;

	struct storage whole = scan_whole_file(checkpoint->scan, file);
	*json = json_tree_parse(checkpoint->scan, &whole);
	return *json ? 0 : error_prefix(checkpoint->scan->err, "%s", name);
}

static int read_key_impls(struct checkpoint *checkpoint)
{
	json_t *file = NULL, *entry;
	size_t index;

	int rc = read_optional(checkpoint, "array_metadatas/process_0", &file);
	checkpoint->key_impls = json_object();
	json_array_foreach(json_object_get(file, "array_metadatas"), index, entry) {
		json_t *array = json_object_get(entry, "array_metadata");
		json_t *impl =
			json_object_get(json_object_get(array, "ext_metadata"), "random_key_impl");

		if (rc == 0 && impl &&
		    json_object_set(checkpoint->key_impls, json_tree_text(array, "param_name"),
				    impl) < 0)
			rc = error_memory(checkpoint->scan->err);
	}
	json_decref(file);
	return rc;
}

static int open_keyspace(struct checkpoint *checkpoint, const json_t *metadata)
{
	struct scan *scan = checkpoint->scan;
	uint32_t manifest = scan_find(scan, checkpoint->folder, MANIFEST_NAME);

	if (manifest != NO_FILE)
		return keyspace_open_ocdbt(&checkpoint->keyspace, checkpoint->folder, manifest);

	/* A tree without arrays has no database. Otherwise, each process's are merged last. */
	if (json_is_true(json_object_get(metadata, "use_ocdbt")) &&
	    scan_find(scan, checkpoint->folder, "ocdbt.process_0/" MANIFEST_NAME) != NO_FILE)
		return scan_fail(scan, FAULT_UNFINISHED,
				 "there is no " MANIFEST_NAME " beside it, which is written last");
	return keyspace_open_folder(&checkpoint->keyspace, checkpoint->folder);
}

static int fill_placeholders(struct checkpoint *checkpoint, struct node *node)
{
	const char *name = msgpack_placeholder(node);

	if (name) {
		struct node *leaf =
			build_leaf(checkpoint, name, json_object_get(checkpoint->values, name));

		if (!leaf)
			return error_prefix(checkpoint->scan->err, "key \"%.200s\"", name);
		leaf->key = node->key;
		leaf->next = node->next;
		*node = *leaf;
		return 0;
	}
	node_foreach(child, node)
		if (fill_placeholders(checkpoint, child) < 0)
			return scan_failure(checkpoint->scan);
	return 0;
}

static struct node *read_aggregate(struct checkpoint *checkpoint)
{
	struct scan *scan = checkpoint->scan;
	uint32_t file = scan_find(scan, checkpoint->folder, AGGREGATE_NAME);
	uint64_t size;

	if (file == NO_FILE)
		return scan_refuse(scan, FAULT_MISSING_FILE,
				   "it places values in the file \"" AGGREGATE_NAME
				   "\", which is missing");

	struct storage whole = scan_whole_file(scan, file);
	struct node *root = msgpack_read(scan, &whole, &size);
	if (!root) {
		(void)error_prefix(scan->err, AGGREGATE_NAME);
		return NULL;
	}
	if (size < whole.stored_bytes &&
	    scan_unread(scan, file, "the bytes from byte %ju on are not read", (uintmax_t)size) < 0)
		return NULL;
	return fill_placeholders(checkpoint, root) == 0 ? root : NULL;
}

static bool has_aggregated_leaf(json_t *leaves)
{
	const char *spelling;
	json_t *entry;

	json_object_foreach(leaves, spelling, entry) {
		const json_t *value = json_object_get(entry, "value_metadata");

		if (json_is_true(json_object_get(value, "skip_deserialize")) &&
		    empty_kind(value) == NODE_TENSOR)
			return true;
	}
	return false;
}

/* `metadata` is NULL if there is only the aggregate file. */
static struct node *read_tree(struct checkpoint *checkpoint, const json_t *metadata)
{
	struct scan *scan = checkpoint->scan;
	json_t *leaves = json_object_get(metadata, "tree_metadata"), *entry;
	const char *spelling;

	if (metadata && !json_is_object(leaves))
		return scan_refuse(scan, FAULT_DAMAGED, "it has no tree_metadata");
	checkpoint->all_stored =
		json_is_true(json_object_get(metadata, "store_array_data_equal_to_fill_value"));
	if (!metadata || has_aggregated_leaf(leaves)) {
		checkpoint->values = json_object();
		if (!scan_check_memory(scan, checkpoint->values))
			return NULL;
	}

	int rc = open_keyspace(checkpoint, metadata);
	if (rc == 0)
		rc = read_optional(checkpoint, "_strings.json", &checkpoint->strings);
	if (rc == 0)
		rc = read_key_impls(checkpoint);
	json_object_foreach(leaves, spelling, entry)
		if (rc == 0)
			rc = add_leaf(checkpoint, entry);
	if (rc < 0)
		return NULL;

	struct node *root = checkpoint->values ? read_aggregate(checkpoint)
					       : path_tree_finish(&checkpoint->tree);
	return root && report_unlisted(checkpoint) == 0 ? root : NULL;
}

/* Whether Orbax wrote a file of this name, which is relative to its folder. */
static bool is_own_file(const char *name)
{
	static const char *const patterns[] = { "d/*",		"ocdbt.*/*",   "array_metadatas/*",
						"descriptor/*", MANIFEST_NAME, AGGREGATE_NAME };
	const char *base = name_base(name);

	for (size_t i = 0; i < sizeof(patterns) / sizeof(patterns[0]); i++)
		if (fnmatch(patterns[i], name, 0) == 0)
			return true;
	if (base == name)
		return *name == '_' && strcmp(name, "_CHECKPOINT_METADATA") != 0;

	/* A zarr chunk is named by its place in the grid. */
	return is_zarr_description(base) || base[strspn(base, "0123456789.c")] == '\0';
}

/* Many programs write a file named "checkpoint". 1 if it is MessagePack with arrays beside it. */
static int is_aggregate(struct scan *scan, uint32_t file, const char *folder)
{
	struct storage whole = scan_whole_file(scan, file);
	struct probe probe;
	uint32_t first, end;

	int rc = probe_read(scan, &whole, &probe);
	if (rc < 0 || msgpack_reader.recognize(&probe) == MATCH_NO)
		return rc;
	scan_folder_range(scan, folder, &first, &end);
	for (uint32_t i = first; i < end; i++) {
		const char *name = scan_name(scan, i) + strlen(folder);

		if (strcmp(name, MANIFEST_NAME) == 0 ||
		    (is_zarr_description(name) && strchr(name, '/') == strrchr(name, '/')))
			return 1;
	}
	return 0;
}

static int read_orbax(struct scan *scan, uint32_t file, struct document *document)
{
	struct storage whole = scan_whole_file(scan, file);
	struct checkpoint checkpoint = { .scan = scan,
					 .folder = scan_folder_of(scan, file),
					 .metadata_name = scan_name(scan, file),
					 .keyspace = { .scan = scan },
					 .tree = { .scan = scan } };

	if (!checkpoint.folder)
		return scan_failure(scan);

	bool has_metadata = strcmp(name_base(checkpoint.metadata_name), METADATA_NAME) == 0;
	int rc = has_metadata ? 1 : is_aggregate(scan, file, checkpoint.folder);
	if (rc <= 0)
		return rc;

	/* Only Orbax's own files are claimed, so that others beside them are still read. */
	uint32_t first, end;
	scan_folder_range(scan, checkpoint.folder, &first, &end);
	for (uint32_t i = first; i < end; i++)
		scan->claimed[i] |= is_own_file(scan_name(scan, i) + strlen(checkpoint.folder));

	json_t *metadata = has_metadata ? json_tree_parse(scan, &whole) : NULL;
	document->name = scan_folder_name(scan, checkpoint.folder);
	if (document->name && (metadata || !has_metadata))
		document->root = read_tree(&checkpoint, metadata);
	path_tree_free(&checkpoint.tree);
	keyspace_close(&checkpoint.keyspace);
	buffer_free(&checkpoint.name);
	json_decref(checkpoint.strings);
	json_decref(checkpoint.values);
	json_decref(checkpoint.key_impls);
	json_decref(metadata);
	return document->root ? 0 : scan_failure(scan);
}

const struct reader orbax_reader = { "orbax", ORBAX_TITLE, .describes_folder = describes_folder,
				     .read = read_orbax };
