/* A folder that DCP's HuggingFaceStorageWriter wrote with save_distributed. Each rank has its own
 * safetensors files, whose metadata gives the offset of each slice. No file states the whole shape,
 * so, as in PyTorch's reader, a tensor ends where its last slice does. */
#include "client/formats/json_tree.h"
#include "client/formats/reader.h"
#include "client/formats/safetensors.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <sys/param.h>

struct slice {
	const char *name;
	struct tensor *tensor; /* its one piece has the slice's place in the whole */
	size_t position;
};

static bool is_shard_name(const char *name)
{
	return fnmatch("shard-[0-9]*-model-[0-9]*-of-[0-9]*.safetensors", name, FNM_PATHNAME) == 0;
}

/* Leaves `*offsets` NULL for a file that DCP did not write. */
static int read_offsets(struct scan *scan, uint32_t file, const struct node *root, json_t **offsets)
{
	const struct node *text =
		node_child(node_child(root->notes, "__metadata__"), "DCP_SHARDING_INFO");

	*offsets = NULL;
	if (!text || text->kind != NODE_STRING)
		return 0;

	struct storage storage = { STORAGE_MEMORY, file, .stored_bytes = text->text.size,
				   .memory = (const uint8_t *)text->text.bytes };
	*offsets = json_tree_parse(scan, &storage);
	return *offsets ? 0 : error_prefix(scan->err, "DCP_SHARDING_INFO");
}

static bool find_start(const json_t *offsets, const struct node *slice, struct shape *start)
{
	return json_tree_shape(json_object_get(json_object_get(offsets, slice->key->text.bytes),
					       "saved_offsets"),
			       start) &&
	       start->dims == slice->tensor->dims;
}

int dcp_safetensors_check_alone(struct scan *scan, uint32_t file, const struct node *root)
{
	json_t *offsets;

	int rc = read_offsets(scan, file, root, &offsets);
	if (rc < 0 || !offsets)
		return rc;

	/* The first rank's slices all start at 0, so only the name of its file gives it away. */
	bool is_part = is_shard_name(name_base(scan_name(scan, file)));
	node_foreach(slice, root) {
		struct shape start;

		if (find_start(offsets, slice, &start))
			for (uint32_t d = 0; d < start.dims; d++)
				is_part |= start.sizes[d] > 0;
	}
	json_decref(offsets);
	if (!is_part)
		return 0;
	rc = scan_fail(scan, FAULT_MISSING_FILE,
		       "it holds one rank's slices of a PyTorch DCP checkpoint, which can be read "
		       "only as a whole folder of shard-*.safetensors");
	return scan_report(scan, rc, scan_name(scan, file), "", false);
}

/* 1 if DCP wrote the file. */
static int add_slices(struct scan *scan, uint32_t file, struct buffer *slices)
{
	struct node *root = NULL;
	json_t *offsets = NULL;

	int rc = safetensors_read(scan, file, &root);
	if (rc == 0)
		rc = read_offsets(scan, file, root, &offsets);
	if (rc < 0 || !offsets)
		return rc;
	node_foreach(child, root) {
		struct slice slice = { child->key->text.bytes, child->tensor,
				       BUFFER_COUNT(slices, struct slice) };
		struct shape start;

		if (!find_start(offsets, child, &start)) {
			rc = scan_fail(scan, FAULT_DAMAGED,
				       "tensor \"%.200s\" has no valid offsets", slice.name);
			break;
		}
		for (uint32_t d = 0; d < start.dims; d++)
			slice.tensor->pieces->start[d] = start.sizes[d];
		buffer_put(slices, &slice, sizeof(slice));
	}
	json_decref(offsets);
	if (rc == 0 && slices->failed)
		rc = error_memory(scan->err);
	return rc < 0 ? rc : 1;
}

static int compare_slices(const void *left, const void *right)
{
	const struct slice *a = left, *b = right;
	int order = strcmp(a->name, b->name);

	return order ? order : (a->position > b->position) - (a->position < b->position);
}

static struct node *join_slices(struct scan *scan, uint32_t file, const struct slice *slices,
				size_t count)
{
	const struct tensor *first = slices->tensor;
	struct shape shape = { .dims = first->dims };
	uint64_t covered = 0;

	for (size_t i = 0; i < count; i++) {
		const struct tensor *slice = slices[i].tensor;

		if (slice->dims != first->dims || slice->element_size != first->element_size ||
		    strcmp(slice->dtype, first->dtype) != 0)
			return scan_refuse(scan, FAULT_INCONSISTENT,
					   "the slices of \"%.200s\" differ in dtype or dimensions",
					   slices->name);
		for (uint32_t d = 0; d < shape.dims; d++)
			shape.sizes[d] =
				MAX(shape.sizes[d], slice->pieces->start[d] + slice->shape[d]);
	}

	struct element element = { first->dtype, first->element_size, false };
	struct node *node = scan_tensor(scan, NULL, element, &shape, (uint32_t)count);
	if (!node)
		return NULL;
	for (size_t i = 0; i < count; i++) {
		node->tensor->pieces[i] = *slices[i].tensor->pieces;
		covered += tensor_elements(slices[i].tensor);
	}
	if (covered >= tensor_elements(node->tensor))
		return node;

	int rc = scan_fail(scan, FAULT_MISSING_FILE,
			   "the shards in its folder hold only %ju of the %ju elements",
			   (uintmax_t)covered, (uintmax_t)tensor_elements(node->tensor));
	return scan_report(scan, rc, scan_name(scan, file), slices->name, false) < 0 ? NULL : node;
}

static struct node *join_all(struct scan *scan, uint32_t file, struct slice *slices, size_t count)
{
	struct node *root = scan_node(scan, NODE_DICT, NULL);

	if (count > 1)
		qsort(slices, count, sizeof(*slices), compare_slices);
	for (size_t first = 0, end = 0; root && first < count; first = end) {
		while (end < count && strcmp(slices[end].name, slices[first].name) == 0)
			end++;
		if (scan_put(scan, root, slices[first].name,
			     join_slices(scan, file, slices + first, end - first)) < 0)
			return NULL;
	}
	return root;
}

static int read_shards(struct scan *scan, uint32_t file, struct document *document)
{
	const char *folder = scan_folder_of(scan, file);
	struct buffer slices = { 0 };
	uint32_t first, end;

	int rc = folder ? add_slices(scan, file, &slices) : scan_failure(scan);
	if (rc == 0 || !folder)
		return rc;

	/* After a failure the other shards are still claimed, since none is of use alone. */
	scan_folder_range(scan, folder, &first, &end);
	for (uint32_t other = file + 1; other < end; other++) {
		const char *name = scan_name(scan, other) + strlen(folder);

		if (!is_shard_name(name) || scan->files->files[other].kind != FILE_REGULAR)
			continue;
		scan->claimed[other] = true;
		if (rc < 0)
			continue;
		rc = add_slices(scan, other, &slices);
		if (rc == 0)
			rc = scan_fail(scan, FAULT_INCONSISTENT, "it gives its tensors no offsets");
		if (rc < 0)
			rc = error_prefix(scan->err, "%s beside it", name);
	}
	if (rc > 0)
		document->name = scan_folder_name(scan, folder);
	if (rc > 0 && document->name)
		document->root = join_all(scan, file, BUFFER_ITEMS(&slices, struct slice),
					  BUFFER_COUNT(&slices, struct slice));
	buffer_free(&slices);
	return document->root ? 0 : scan_failure(scan);
}

const struct reader dcp_safetensors_reader = { "dcp", DCP_TITLE, .describes_folder = is_shard_name,
					       .read = read_shards };
