/* Finds checkpoints that load without an error and have lost their weights: there are none, there
 * are only placeholders, or zeros stand where the end of the file should be. */
#include "client/inspect/doctor/check.h"
#include "proto/limits.h"
#include "proto/quantity.h"
#include "proto/rules/divergence.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define ADVICE_GATHER                                                                              \
	"Save the model's whole state_dict. Under ZeRO-3 or FSDP, gather it from all ranks first."

#define META_TENSOR "torch._utils._rebuild_meta_tensor_no_storage"

#define TAIL_BYTES_MIN (4 * KIB)
#define TAIL_BLOCK_BYTES MIB

/* A row that was cut has this many zero bytes, after this many elements that are not zero. A
 * pruned or padded matrix has no such place. */
#define CUT_ROW_BYTES_MIN 32
#define CUT_DENSE_ELEMENTS 32

/* Some last layers start as zeros, but they are less than this share of a model. */
#define ZERO_LAYERS_SHARE 10

static bool is_empty_dict(const struct node *node)
{
	return node && node->kind == NODE_DICT && node->child_count == 0;
}

/* Other files are often empty by design, such as Stable-Baselines3's "pytorch_variables.pth". */
static bool is_for_weights(const struct source *source, const struct document *document)
{
	const char *slash = strrchr(document->name, '/');
	if (document_is_json(document) || strcmp(document->format, "pt2") == 0)
		return false;
	return source->document_count == 1 || strstr(slash ? slash : document->name, "model");
}

static bool is_beside_weights(const struct leaf *leaf)
{
	const char *name = leaf->document->name;
	return names_optimizer(name) || strstr(name, "rng_state") || strstr(name, "random_state");
}

static void check_absent(struct checkup *checkup)
{
	static const char *const keys[] = { "model", "state_dict", "model_state_dict" };
	const struct source *source = checkup->catalog->source;
	size_t found = json_array_size(checkup->findings);
	for (uint32_t i = 0; i < source->document_count; i++) {
		const struct document *document = &source->documents[i];
		struct finding finding = { "no-weights", "", catalog_file_name(source, document),
					   ADVICE_GATHER };
		if (is_empty_dict(document->root) && is_for_weights(source, document))
			checkup_add(checkup, finding, "it holds no weights, only an empty dict");
		for (size_t k = 0; !document_is_json(document) && k < sizeof keys / sizeof *keys;
		     k++) {
			finding.key = keys[k];
			if (is_empty_dict(node_child(document->root, keys[k])))
				checkup_add(checkup, finding,
					    "it holds no weights, only an empty dict");
		}
	}

	/* One file may well be an optimizer's or a scheduler's, but a folder is a whole checkpoint.
	 */
	if (source->kind != LAYOUT_FOLDER || source->problem_count ||
	    !catalog_holds_state(source) || json_array_size(checkup->findings) > found)
		return;
	catalog_foreach(leaf, checkup->catalog)
		if (leaf->tensor && !is_beside_weights(leaf))
			return;
	checkup_add(checkup,
		    (struct finding){ "no-weights", "", NULL,
				      "Find the model's file, or use an earlier checkpoint." },
		    "the folder has no weights in a format that ckpt reads");
}

/* ZeRO-3 and FSDP leave a tensor of shape [0] in place of a parameter that other ranks hold. In a
 * ZeRO folder that is as it should be, and the weights are in the ranks' other files. */
static bool is_placeholder(const struct row *row)
{
	const struct leaf *leaf = row->leaf;
	if (row->node && row->node->type && strcmp(row->node->type, META_TENSOR) == 0)
		return true;
	if (!leaf || !leaf->tensor || leaf->tensor->dims != 1 || leaf->tensor->shape[0] != 0)
		return false;
	return key_names_weights(leaf->key) && !names_optimizer(leaf->key) &&
	       !names_optimizer(leaf->document->name) && !strstr(leaf->tree, "_model_states.pt") &&
	       !strstr(leaf->key, "_model_states.pt");
}

static uint64_t find_placeholders(const struct row *row, const struct row **first)
{
	if (is_placeholder(row)) {
		*first = *first ? *first : row;
		return 1;
	}
	uint64_t count = 0;
	row_foreach(child, row)
		count += find_placeholders(child, first);
	return count;
}

int check_weights(struct checkup *checkup, struct error *err)
{
	const struct row *first = NULL;
	struct buffer key = { 0 };
	(void)err;
	check_absent(checkup);

	uint64_t count = find_placeholders(checkup->root, &first);
	if (!first)
		return 0;
	row_key(first, &key);
	checkup_add(checkup,
		    (struct finding){ "placeholder", buffer_text(&key),
				      catalog_file_name(checkup->catalog->source, first->document),
				      ADVICE_GATHER },
		    "a placeholder with no elements stands for the weight; there %s %ju in all",
		    count == 1 ? "is" : "are", (uintmax_t)count);
	buffer_free(&key);
	return 0;
}

/* A tensor that fills its blob, and where that lies in the file. */
struct placed {
	const struct leaf *leaf;
	uint64_t offset;
};

static int last_first(const void *left, const void *right)
{
	const struct placed *a = left, *b = right;
	return (a->offset < b->offset) - (a->offset > b->offset);
}

/* Counts the zero bytes at the end of a tensor. In a sound file the first small read settles it. */
static int count_zeros(struct source *source, const struct tensor *tensor, uint8_t *block,
		       uint64_t *zeros, struct error *err)
{
	uint64_t total = tensor_bytes(tensor);
	*zeros = 0;
	while (*zeros < total) {
		size_t size = MIN(total - *zeros, *zeros ? TAIL_BLOCK_BYTES : TAIL_BYTES_MIN);
		struct blob_read read = { tensor->pieces->blob, total - *zeros - size, size,
					  block };
		int rc = source_read_blobs(source, &read, 1, err);
		if (rc < 0)
			return rc;
		for (; size > 0 && block[size - 1] == 0; size--)
			++*zeros;
		if (size > 0)
			break;
	}
	return 0;
}

static bool is_matrix_of_weights(const struct leaf *leaf)
{
	return leaf->tensor->dims >= 2 && key_names_weights(leaf->key);
}

/* 1 if the `zeros` at the end of a tensor begin in the middle of a dense row. */
static int is_cut(struct source *source, const struct leaf *leaf, uint64_t zeros, uint8_t *block,
		  struct error *err)
{
	const struct tensor *tensor = leaf->tensor;
	uint64_t step = tensor->element_size, size = CUT_DENSE_ELEMENTS * step;
	uint64_t end = (tensor_bytes(tensor) - zeros) / step * step;
	if (!is_matrix_of_weights(leaf) || end < size || size > TAIL_BLOCK_BYTES ||
	    zeros % (tensor->shape[tensor->dims - 1] * step) < CUT_ROW_BYTES_MIN)
		return 0;

	struct blob_read read = { tensor->pieces->blob, end - size, size, block };
	int rc = source_read_blobs(source, &read, 1, err);
	for (const uint8_t *element = block; rc == 0 && element < block + size; element += step)
		if (element[0] == 0 && memcmp(element, element + 1, step - 1) == 0)
			return 0;
	return rc < 0 ? rc : 1;
}

/* `tensors` are those of one file, with the last first. */
static int check_tail(struct checkup *checkup, const struct placed *tensors, size_t count,
		      uint8_t *block, struct error *err)
{
	struct source *source = checkup->catalog->source;
	uint64_t file_bytes = 0, tail_bytes = 0, matrix_bytes = 0, matrices = 0, zeros;
	const struct leaf *first = NULL;
	size_t touched = 0;
	int cut = 0;
	for (size_t i = 0; i < count; i++)
		file_bytes += tensor_bytes(tensors[i].leaf->tensor);
	for (size_t i = 0; i < count; i++) {
		const struct leaf *leaf = tensors[i].leaf;
		if (count_zeros(source, leaf->tensor, block, &zeros, err) < 0)
			return error_code(err);
		tail_bytes += zeros;
		if (zeros >= leaf->tensor->element_size) {
			first = leaf;
			touched++;
		}
		if (zeros < tensor_bytes(leaf->tensor)) {
			cut = tail_bytes < TAIL_BYTES_MIN ? 0
							  : is_cut(source, leaf, zeros, block, err);
			break;
		}
		/* An optimizer's moments start as zeros, and so does half of a LoRA adapter. */
		if (is_matrix_of_weights(leaf) && !names_optimizer(leaf->key) &&
		    !names_optimizer(leaf->document->name) && !strcasestr(leaf->key, "lora")) {
			matrices++;
			matrix_bytes += zeros;
		}
	}
	if (first && (cut > 0 || (matrices >= 2 && matrix_bytes >= file_bytes / ZERO_LAYERS_SHARE)))
		checkup_add(
			checkup,
			(struct finding){ "zeroed", first->key, first->file,
					  "A save or a download stopped after the file had been "
					  "given its size. Copy it again, or use an earlier "
					  "checkpoint." },
			"the last %s of the file are zeros, from this tensor on, in %zu of %zu "
			"tensors",
			size_text(tail_bytes).text, touched, count);
	return MIN(cut, 0);
}

/* In the other formats, metadata or a checksum follows the tensors, so the readers notice. */
static bool ends_in_tensors(const struct document *document)
{
	return strcmp(document->format, "safetensors") == 0 ||
	       strcmp(document->format, "gguf") == 0;
}

/* Tensors that cannot be read are left to the other checks. */
int check_tails(struct checkup *checkup, struct error *err)
{
	const struct catalog *catalog = checkup->catalog;
	struct buffer list = { 0 };
	uint8_t *block = malloc(TAIL_BLOCK_BYTES);
	int rc = block ? 0 : error_memory(err);
	for (size_t i = 0; rc == 0 && i < catalog->count;) {
		const struct document *document = catalog->leaves[i].document;
		list.size = 0;
		for (; i < catalog->count && catalog->leaves[i].document == document; i++) {
			const struct leaf *leaf = &catalog->leaves[i];
			if (!ends_in_tensors(document) || !leaf->tensor ||
			    !tensor_bytes(leaf->tensor))
				continue;
			struct placed placed = { leaf,
						 source_blob_offset(catalog->source,
								    leaf->tensor->pieces->blob) };
			buffer_put(&list, &placed, sizeof placed);
		}
		size_t count = BUFFER_COUNT(&list, struct placed);
		if (list.failed) {
			rc = error_memory(err);
		} else if (count > 0) {
			qsort(list.data, count, sizeof(struct placed), last_first);
			rc = check_tail(checkup, BUFFER_ITEMS(&list, struct placed), count, block,
					err);
			rc = rc == ERROR_DAMAGED ? 0 : rc;
		}
	}
	buffer_free(&list);
	free(block);
	return rc;
}
