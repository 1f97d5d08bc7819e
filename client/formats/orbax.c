/* A folder that Orbax wrote for a pytree. _METADATA lists each leaf with its path and kind. An
 * array is a zarr array named by its dotted path, and strings are in _strings.json. */
#include "client/formats/json_tree.h"
#include "client/formats/path_tree.h"
#include "client/formats/reader.h"
#include "client/formats/zarr.h"
#include "proto/dtype.h"

#include <stdlib.h>

#define MANIFEST_NAME "manifest.ocdbt"
#define KEY_TYPE_SEQUENCE 1

struct checkpoint {
	struct scan *scan;
	const char *folder, *metadata_name;
	bool all_stored;
	struct keyspace keyspace;
	json_t *strings;   /* by name, or NULL */
	json_t *key_impls; /* by name: the generator of an array of JAX's random keys */
	struct path_tree tree;
	struct buffer name;
};

static bool describes_folder(const char *name)
{
	return strcmp(name, "_METADATA") == 0;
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

/* A lost array costs only itself. */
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

static struct node *build_leaf(struct checkpoint *checkpoint, const char *name, const json_t *value)
{
	static const struct {
		const char *name;
		enum node_kind kind;
	} empties[] = { { "None", NODE_NONE },
			{ "Dict", NODE_DICT },
			{ "List", NODE_LIST },
			{ "Tuple", NODE_TUPLE },
			{ "NamedTuple", NODE_TUPLE } };
	struct scan *scan = checkpoint->scan;
	const char *kind = json_tree_text(value, "value_type");

	for (size_t i = 0; i < sizeof(empties) / sizeof(empties[0]); i++)
		if (strcmp(kind, empties[i].name) == 0)
			return scan_node(scan, empties[i].kind, NULL);
	if (json_is_true(json_object_get(value, "skip_deserialize")))
		return scan_refuse(scan, FAULT_UNSUPPORTED,
				   "it is kept in the \"checkpoint\" file of an early Orbax");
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
	if (checkpoint->name.failed)
		return error_memory(checkpoint->scan->err);
	if (path_tree_add(&checkpoint->tree, path, length,
			  build_leaf(checkpoint, name, json_object_get(entry, "value_metadata"))) <
	    0)
		return error_prefix(checkpoint->scan->err, "key \"%.200s\"", name);
	return 0;
}

static int report_unlisted(struct checkpoint *checkpoint)
{
	const struct buffer *list = &checkpoint->keyspace.entries;
	int rc = 0;

	for (size_t i = 0; rc == 0 && i < BUFFER_COUNT(list, struct keyspace_entry); i++) {
		const struct keyspace_entry *entry = &BUFFER_ITEMS(list, struct keyspace_entry)[i];
		const char *base = name_base(entry->key);

		if (entry->used || base == entry->key ||
		    (strcmp(base, ZARR_V2_NAME) != 0 && strcmp(base, ZARR_V3_NAME) != 0))
			continue;

		const char *name = scan_printf(checkpoint->scan, "%.*s",
					       (int)(base - 1 - entry->key), entry->key);
		if (!name)
			return scan_failure(checkpoint->scan);
		rc = scan_fail(checkpoint->scan, FAULT_INCONSISTENT,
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

static int add_leaves(struct checkpoint *checkpoint, const json_t *metadata)
{
	json_t *leaves = json_object_get(metadata, "tree_metadata"), *entry;
	const char *spelling;

	if (!json_is_object(leaves))
		return scan_fail(checkpoint->scan, FAULT_DAMAGED, "it has no tree_metadata");
	checkpoint->all_stored =
		json_is_true(json_object_get(metadata, "store_array_data_equal_to_fill_value"));

	int rc = open_keyspace(checkpoint, metadata);
	if (rc == 0)
		rc = read_optional(checkpoint, "_strings.json", &checkpoint->strings);
	if (rc == 0)
		rc = read_key_impls(checkpoint);
	json_object_foreach(leaves, spelling, entry)
		if (rc == 0)
			rc = add_leaf(checkpoint, entry);
	return rc < 0 ? rc : report_unlisted(checkpoint);
}

/* Files that someone put beside Orbax's own are still read. */
static void claim_files(struct scan *scan, const char *folder)
{
	uint32_t first, end;

	scan_folder_range(scan, folder, &first, &end);
	for (uint32_t file = first; file < end; file++) {
		const char *name = scan_name(scan, file) + strlen(folder);

		if (strchr(name, '/') || strcmp(name, MANIFEST_NAME) == 0 ||
		    (*name == '_' && strcmp(name, "_CHECKPOINT_METADATA") != 0))
			scan->claimed[file] = true;
	}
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
	claim_files(scan, checkpoint.folder);

	json_t *metadata = json_tree_parse(scan, &whole);
	if (metadata && add_leaves(&checkpoint, metadata) == 0) {
		document->name = scan_folder_name(scan, checkpoint.folder);
		document->root = document->name ? path_tree_finish(&checkpoint.tree) : NULL;
	}
	path_tree_free(&checkpoint.tree);
	keyspace_close(&checkpoint.keyspace);
	buffer_free(&checkpoint.name);
	json_decref(checkpoint.strings);
	json_decref(checkpoint.key_impls);
	json_decref(metadata);
	return document->root ? 0 : scan_failure(scan);
}

const struct reader orbax_reader = { "orbax", ORBAX_TITLE, .describes_folder = describes_folder,
				     .read = read_orbax };
