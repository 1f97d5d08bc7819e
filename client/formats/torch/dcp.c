/* A folder of torch.distributed.checkpoint. The pickle in .metadata names each value, and places
 * each of its shards in a .distcp file, where the shard is a whole torch.save archive. */
#include "client/formats/path_tree.h"
#include "client/formats/reader.h"
#include "client/formats/torch/torch.h"

#include <stdio.h>
#include <stdlib.h>

#define METADATA_NAME ".metadata"

/* An entry of a dict that is about the value of that name. */
struct entry {
	const char *name;
	const struct value *key, *value;
	uint32_t position;
};

struct entries {
	struct entry *items; /* by name */
	size_t count;
};

struct checkpoint {
	struct scan *scan;
	const char *folder, *metadata_name;
	bool of_one_rank;      /* so its shards need not fill their tensors */
	uint64_t unread_bytes; /* of the folder: bounds the work that the metadata can ask for */
	struct entries shards, paths;
	struct path_tree tree;
};

/* A save without collectives leaves a "__RANK.metadata" for each rank instead. */
static bool describes_folder(const char *name)
{
	return strcmp(name, METADATA_NAME) == 0 ||
	       (strncmp(name, "__", 2) == 0 && name_ends_with(name, METADATA_NAME));
}

static int compare_entries(const void *left, const void *right)
{
	const struct entry *a = left, *b = right;
	int order = strcmp(a->name, b->name);

	return order ? order : (a->position > b->position) - (a->position < b->position);
}

/* The keys are names, or objects whose "fqn" is one. */
static int index_entries(struct value_pool *pool, const struct value *dict, struct entries *entries)
{
	entries->count = value_is(dict, VALUE_DICT) ? dict->count / 2 : 0;
	entries->items = value_pool_array(pool, entries->count + 1, sizeof(struct entry));
	if (!entries->items)
		return scan_failure(pool->scan);
	for (uint32_t i = 0; i < entries->count; i++) {
		const struct value *key = dict->items[2 * (size_t)i];
		const struct value *name = pickle_attribute(key, "fqn");

		entries->items[i] = (struct entry){ value_text(name ? name : key), key,
						    dict->items[2 * (size_t)i + 1], i };
	}
	qsort(entries->items, entries->count, sizeof(struct entry), compare_entries);
	return 0;
}

static struct entries entries_named(const struct entries *entries, const char *name)
{
	size_t low = 0, high = entries->count;

	while (low < high) {
		size_t middle = low + (high - low) / 2;

		if (strcmp(entries->items[middle].name, name) < 0)
			low = middle + 1;
		else
			high = middle;
	}
	while (high < entries->count && strcmp(entries->items[high].name, name) == 0)
		high++;
	return (struct entries){ entries->items + low, high - low };
}

static int locate_shard(struct checkpoint *checkpoint, const struct value *info,
			struct storage *span)
{
	struct scan *scan = checkpoint->scan;
	const char *name = value_text(pickle_attribute(info, "relative_path"));
	uint32_t file = scan_find(scan, checkpoint->folder, name);
	uint64_t offset, size;

	if (!*name || !value_size(pickle_attribute(info, "offset"), &offset) ||
	    !value_size(pickle_attribute(info, "length"), &size))
		return scan_fail(scan, FAULT_DAMAGED, "the metadata gives a shard no place");
	if (file == NO_FILE)
		return scan_fail(scan, FAULT_MISSING_FILE,
				 "the metadata places shards in this file, but it is missing");
	scan->claimed[file] = true;
	if (value_item(pickle_attribute(info, "transform_descriptors"), 0) ||
	    name_ends_with(name, ".safetensors"))
		return scan_fail(scan, FAULT_UNSUPPORTED,
				 "its shards are compressed, or are not PyTorch archives");

	struct storage whole = scan_whole_file(scan, file);
	if (!range_fits(offset, size, whole.stored_bytes))
		return scan_fail(scan, FAULT_TRUNCATED,
				 "a shard ends at byte %ju, but the file has only %ju bytes",
				 (uintmax_t)(offset + size), (uintmax_t)whole.stored_bytes);
	if (size > checkpoint->unread_bytes)
		return scan_fail(scan, FAULT_DAMAGED, "the metadata makes shards overlap");
	checkpoint->unread_bytes -= size;
	*span = storage_slice(&whole, offset, size);
	return 0;
}

static int read_shard(struct checkpoint *checkpoint, const struct entry *shard, struct node **node)
{
	struct scan *scan = checkpoint->scan;
	struct storage span;

	int rc = locate_shard(checkpoint, shard->value, &span);
	if (rc < 0)
		return rc;
	rc = torch_zip_read(scan, &span, node);
	if (rc == 0 && !*node)
		rc = scan_fail(scan, FAULT_DAMAGED, "it is no PyTorch archive");
	if (rc < 0 && scan->fault == FAULT_TRUNCATED)
		scan->fault = FAULT_DAMAGED;
	return rc < 0 ? error_prefix(scan->err, "the shard at byte %ju", (uintmax_t)span.offset)
		      : 0;
}

/* Reports a lost shard as a problem of its tensor alone, so that the rest can still be read. */
static int report_shard(struct checkpoint *checkpoint, const struct entry *shard, int rc)
{
	struct scan *scan = checkpoint->scan;
	char file[FILE_NAME_BYTES_MAX + 1];

	if (rc == 0 || scan->fault == FAULT_TOO_LARGE)
		return rc;
	(void)snprintf(file, sizeof(file), "%s%s", checkpoint->folder,
		       value_text(pickle_attribute(shard->value, "relative_path")));
	return scan_report(scan, rc, file, shard->name, false);
}

static bool shard_fits(const struct tensor *whole, const struct node *shard,
		       const struct shape *start)
{
	if (shard->kind != NODE_TENSOR || shard->tensor->dims != whole->dims ||
	    start->dims != whole->dims || strcmp(shard->tensor->dtype, whole->dtype) != 0 ||
	    shard->tensor->element_size != whole->element_size || shard->tensor->big_endian)
		return false;
	for (uint32_t d = 0; d < whole->dims && tensor_elements(shard->tensor) > 0; d++)
		if (!range_fits(start->sizes[d], shard->tensor->shape[d], whole->shape[d]))
			return false;
	return true;
}

/* Takes a shard's lazy negation and conjugation, which all the shards of a tensor must share. */
static int take_signs(struct scan *scan, struct tensor *whole, const struct tensor *shard)
{
	if (whole->piece_count > 0 &&
	    (whole->negated != shard->negated || whole->conjugated != shard->conjugated))
		return scan_fail(scan, FAULT_UNSUPPORTED,
				 "only some of its shards are conjugated or negated views");
	whole->negated = shard->negated;
	whole->conjugated = shard->conjugated;
	return 0;
}

/* Counts the tensors under a node, and keeps the last. */
static uint64_t find_tensors(struct node *node, struct node **last)
{
	uint64_t count = node->kind == NODE_TENSOR;

	if (count)
		*last = node;
	node_foreach(child, node)
		count += find_tensors(child, last);
	return count;
}

/* Files a shard under its start, as "at_16_0". */
static int add_object(struct scan *scan, struct node *objects, const struct shape *start,
		      struct node *shard)
{
	struct buffer key = { 0 };

	buffer_printf(&key, "at");
	for (uint32_t d = 0; d < start->dims; d++)
		buffer_printf(&key, "_%ju", (uintmax_t)start->sizes[d]);

	int rc = key.failed ? error_memory(scan->err)
			    : scan_put(scan, objects, buffer_text(&key), shard);
	buffer_free(&key);
	return rc;
}

/* A shard may be of a tensor subclass, as torchao's are. If that only wraps the elements, they are
 * joined as usual. A quantized one holds other tensors than the metadata describes, so it goes into
 * `objects` as it is. */
static int join_shard(struct checkpoint *checkpoint, const struct entry *entry,
		      struct tensor *whole, struct node *objects, uint64_t *covered)
{
	struct node *shard;
	struct shape start;

	int rc = read_shard(checkpoint, entry, &shard);
	if (rc < 0)
		return rc;

	bool has_start = value_shape(pickle_attribute(entry->key, "offset"), &start);
	if (has_start && shard->kind == NODE_OBJECT) {
		struct node *inner = shard;

		if (find_tensors(shard, &inner) != 1 || !shard_fits(whole, inner, &start))
			return add_object(checkpoint->scan, objects, &start, shard);
		shard = inner;
	}
	if (!has_start || !shard_fits(whole, shard, &start))
		return scan_fail(
			checkpoint->scan, FAULT_INCONSISTENT,
			"a shard does not fit the dtype and shape that the metadata gives");
	if (tensor_elements(shard->tensor) == 0 && tensor_elements(whole) > 0)
		return 0;

	rc = take_signs(checkpoint->scan, whole, shard->tensor);
	if (rc < 0)
		return rc;

	struct piece *piece = &whole->pieces[whole->piece_count++];
	*piece = *shard->tensor->pieces;
	for (uint32_t d = 0; d < whole->dims; d++) {
		bool empty = tensor_elements(whole) == 0;

		piece->start[d] = empty ? 0 : start.sizes[d];
		piece->shape[d] = empty ? whole->shape[d] : piece->shape[d];
	}
	*covered += tensor_elements(shard->tensor);
	return 0;
}

static int join_shards(struct checkpoint *checkpoint, const char *name, struct entries shards,
		       struct tensor *whole, struct node *objects)
{
	uint64_t covered = 0;
	bool lost = false;

	whole->piece_count = 0;
	for (size_t i = 0; i < shards.count; i++) {
		int rc = join_shard(checkpoint, &shards.items[i], whole, objects, &covered);

		lost |= rc < 0;
		rc = report_shard(checkpoint, &shards.items[i], rc);
		if (rc < 0)
			return rc;
	}
	if (lost || checkpoint->of_one_rank || (objects->child_count > 0 && covered == 0) ||
	    covered >= tensor_elements(whole))
		return 0;

	int rc = scan_fail(checkpoint->scan, FAULT_INCONSISTENT,
			   "its shards hold only %ju of its %ju elements", (uintmax_t)covered,
			   (uintmax_t)tensor_elements(whole));
	return scan_report(checkpoint->scan, rc, checkpoint->metadata_name, name, false);
}

static struct node *build_tensor(struct checkpoint *checkpoint, const char *name,
				 const struct value *description, struct entries shards)
{
	struct scan *scan = checkpoint->scan;
	const struct value *properties = pickle_attribute(description, "properties");
	const struct value *dtype = pickle_attribute(properties, "dtype");
	struct element element;
	struct shape shape;

	/* The state of the properties is a tuple now, and once was a dict. */
	if (!dtype && value_is(properties, VALUE_CALL))
		dtype = value_item(properties->call.state, 0);
	if (scan_check_dims(scan, value_dims(pickle_attribute(description, "size"))) < 0)
		return NULL;
	if (!torch_dtype(dtype, &element) ||
	    !value_shape(pickle_attribute(description, "size"), &shape))
		return scan_refuse(scan, FAULT_DAMAGED, "it has no valid dtype or size");

	struct node *node =
		scan_tensor(scan, "torch.Tensor", element, &shape, (uint32_t)shards.count);
	struct node *objects = node ? scan_node(scan, NODE_DICT, NULL) : NULL;
	if (!objects || join_shards(checkpoint, name, shards, node->tensor, objects) < 0)
		return NULL;
	if (objects->child_count == 0 || node->tensor->piece_count > 0)
		return node;
	return shards.count == 1 ? objects->children.first : objects;
}

/* Anything but a tensor is one archive. */
static struct node *build_other(struct checkpoint *checkpoint, struct entries shards)
{
	struct node *node = NULL;

	if (shards.count == 0)
		return scan_refuse(checkpoint->scan, FAULT_INCONSISTENT, "it is stored nowhere");

	int rc = read_shard(checkpoint, shards.items, &node);
	if (rc == 0)
		return node;
	return report_shard(checkpoint, shards.items, rc) == 0 ? scan_lost(checkpoint->scan) : NULL;
}

/* The planner's data has the nesting that the dotted name was made from. */
static size_t find_path(const struct checkpoint *checkpoint, const char *name,
			struct path_step path[NESTING_MAX])
{
	struct entries found = entries_named(&checkpoint->paths, name);
	const struct value *steps = found.count ? found.items->value : NULL;
	uint32_t length = 0;

	for (const struct value *step; length < NESTING_MAX && (step = value_item(steps, length));
	     length++) {
		path[length] = (struct path_step){ 0 };
		if (!value_size(step, &path[length].index))
			path[length].name = value_text(step);
	}
	if (length > 0 && length < NESTING_MAX)
		return length;
	path[0] = (struct path_step){ .name = name };
	return 1;
}

static int add_value(struct checkpoint *checkpoint, const char *name,
		     const struct value *description)
{
	struct entries shards = entries_named(&checkpoint->shards, name);
	struct path_step path[NESTING_MAX];
	size_t length = find_path(checkpoint, name, path);

	checkpoint->scan->depth = (uint32_t)length;
	struct node *leaf = pickle_attribute(description, "chunks")
				    ? build_tensor(checkpoint, name, description, shards)
				    : build_other(checkpoint, shards);
	if (path_tree_add(&checkpoint->tree, path, length, leaf) < 0)
		return error_prefix(checkpoint->scan->err, "key \"%.200s\"", name);
	return 0;
}

static int add_values(struct checkpoint *checkpoint, struct value_pool *pool,
		      const struct value *metadata)
{
	const struct value *values = pickle_attribute(metadata, "state_dict_metadata");
	const char *version = value_text(pickle_attribute(metadata, "version"));

	if (!value_is(values, VALUE_DICT))
		return scan_fail(pool->scan, FAULT_DAMAGED, "the pickle is not DCP's metadata");

	int rc = *version ? scan_version(pool->scan, "dcp", version) : 0;
	if (rc == 0)
		rc = index_entries(pool, pickle_attribute(metadata, "storage_data"),
				   &checkpoint->shards);
	if (rc == 0)
		rc = index_entries(pool, pickle_attribute(metadata, "planner_data"),
				   &checkpoint->paths);
	for (uint32_t i = 0; rc == 0 && i < values->count; i += 2)
		rc = add_value(checkpoint, value_text(values->items[i]), values->items[i + 1]);
	return rc;
}

/* Other programs have a .metadata too. It is DCP's if there are shards beside it, or it says so. */
static int claim_shards(struct checkpoint *checkpoint, uint32_t metadata)
{
	struct scan *scan = checkpoint->scan;
	const char *folder = checkpoint->folder;
	struct storage whole = scan_whole_file(scan, metadata);
	const char signature[] = "torch.distributed";
	char head[64];
	size_t size = whole.stored_bytes < sizeof(head) ? whole.stored_bytes : sizeof(head);
	uint32_t first, end;

	int rc = scan_read(scan, &whole, 0, head, size);
	if (rc < 0)
		return rc;

	bool is_dcp = memmem(head, size, signature, strlen(signature));
	scan_folder_range(scan, folder, &first, &end);
	for (uint32_t file = first; file < end; file++) {
		const char *name = scan_name(scan, file) + strlen(folder);

		checkpoint->unread_bytes += scan->files->files[file].size_bytes;
		if (name_ends_with(name, ".distcp") && !strchr(name, '/'))
			is_dcp = scan->claimed[file] = true;
	}
	return is_dcp;
}

static int read_dcp(struct scan *scan, uint32_t file, struct document *document)
{
	struct storage whole = scan_whole_file(scan, file);
	struct checkpoint checkpoint = {
		.scan = scan,
		.folder = scan_folder_of(scan, file),
		.metadata_name = scan_name(scan, file),
		.of_one_rank = strcmp(name_base(scan_name(scan, file)), METADATA_NAME) != 0,
		.tree = { .scan = scan },
	};
	struct value_pool pool;
	struct stream in;
	struct pickle pickle;

	int rc = checkpoint.folder ? claim_shards(&checkpoint, file) : scan_failure(scan);
	if (rc <= 0)
		return rc;
	value_pool_open(&pool, scan, &whole);
	stream_open(&in, scan, &whole);
	rc = pickle_run(&pool, &in, &pickle);
	if (rc == 0)
		rc = add_values(&checkpoint, &pool, pickle.root);
	if (rc == 0 && !checkpoint.of_one_rank)
		document->name = scan_folder_name(scan, checkpoint.folder);
	if (rc == 0 && document->name)
		document->root = path_tree_finish(&checkpoint.tree);
	path_tree_free(&checkpoint.tree);
	value_pool_close(&pool);
	return document->root ? 0 : scan_failure(scan);
}

const struct reader dcp_reader = { "dcp", DCP_TITLE, .describes_folder = describes_folder,
				   .read = read_dcp };
