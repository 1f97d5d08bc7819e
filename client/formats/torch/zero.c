/* A folder of DeepSpeed ZeRO. Its files are ordinary PyTorch files, but none holds a whole weight:
 * each rank's "optim_states" has a part of some flat fp32 vectors, and the "model_states" lists
 * the parameters that those were made from. This runs after the files have been read. It reports
 * the ranks that are missing, and adds a document of the weights as zero_to_fp32.py joins them.
 *
 * A layout that the script does not join either, such as tensor parallelism, experts or NVMe
 * offload, is sound. It gets no problem and no joined document. */
#include "client/formats/reader.h"
#include "client/formats/torch/flat.h"

#include "client/include/ckpt.h"
#include <fnmatch.h>
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define TITLE "DeepSpeed ZeRO"
#define RANKS_MAX 65536

/* The files of one model-parallel rank. */
struct zero {
	struct scan *scan;
	const char *folder;
	uint32_t mp_rank, ranks;
	const char *precision;	 /* "bf16_" or "", in front of the names of the optimizer's files */
	bool partitions_weights; /* stage 3, where each rank has a model_states too */
	const struct node **models, **optimizers; /* by rank; below stage 3, only models[0] */
	struct node *weights;
	json_t *placed; /* each name in `weights`, with the address of its node */
	struct arena arena;
};

static int64_t integer_of(const struct node *node)
{
	return node && node->kind == NODE_INT ? node->integer : 0;
}

static const char *text_of(const struct node *node)
{
	return node && node->kind == NODE_STRING ? node->text.bytes : "";
}

static struct node *first_child(const struct node *node)
{
	return node && node_has_children(node) ? node->children.first : NULL;
}

/* Below stage 3 there is a count for each group of parameters, and those of experts are lower. */
static int64_t partition_count(const struct node *optimizer, bool *uniform)
{
	const struct node *counts = node_child(optimizer, "partition_count");
	int64_t most = integer_of(first_child(counts) ? first_child(counts) : counts);

	for (const struct node *count = first_child(counts); count; count = count->next) {
		*uniform &= integer_of(count) == most;
		most = MAX(most, integer_of(count));
	}
	return most;
}

static bool shape_of(const struct node *sizes, struct shape *shape)
{
	if (!sizes || sizes->child_count > TENSOR_DIMS_MAX ||
	    (sizes->kind != NODE_TUPLE && sizes->kind != NODE_LIST))
		return false;
	shape->dims = 0;
	node_foreach(size, sizes) {
		if (size->kind != NODE_INT || size->integer < 0)
			return false;
		shape->sizes[shape->dims++] = (uint64_t)size->integer;
	}
	return shape_bytes(shape, 1) != UINT64_MAX;
}

/* The functions that join give 1, or 0 for a layout that is not known. */

static int place(struct zero *zero, const char *name, struct node *weight)
{
	if (!weight)
		return scan_failure(zero->scan);
	if (json_object_get(zero->placed, name))
		return 1;
	if (json_object_set_new_nocheck(zero->placed, name, json_integer((intptr_t)weight)) < 0)
		return error_memory(zero->scan->err);
	return scan_put(zero->scan, zero->weights, name, weight) < 0 ? scan_failure(zero->scan) : 1;
}

/* Places a tensor that is whole already, as a tie to it. */
static int place_whole(struct zero *zero, const char *name, const struct node *whole)
{
	if (!whole || whole->kind != NODE_TENSOR)
		return 1;

	const struct tensor *from = whole->tensor;
	struct node *copy = scan_node(zero->scan, NODE_TENSOR, "torch.Tensor");
	if (copy)
		copy->tensor = (struct tensor *)arena_copy(zero->scan->arena, from, sizeof(*from));
	return place(zero, name, copy && scan_check_memory(zero->scan, copy->tensor) ? copy : NULL);
}

/* Places the parameter whose shape is `sizes`. Each of the vectors has an equal share of it next,
 * and the last shares are padded. */
static int place_joined(struct zero *zero, const struct node *sizes, struct flat *flats,
			uint32_t count)
{
	struct shape shape;
	struct node *weight;

	if (!*text_of(sizes->key) || !shape_of(sizes, &shape))
		return 0;

	int rc = flat_join(zero->scan, flats, count, &shape, &weight);
	return rc <= 0 ? rc : place(zero, text_of(sizes->key), weight);
}

/* Stages 1 and 2 make one vector of each group's parameters, and cut it into a part for each rank.
 */
static int join_groups(struct zero *zero)
{
	const struct node **parts = arena_array(&zero->arena, zero->ranks, sizeof(void *));
	const struct node *paddings =
		first_child(node_child(zero->optimizers[0], "param_alignment_paddings"));
	int rc = 1;

	if (!parts)
		return error_memory(zero->scan->err);
	for (uint32_t rank = 0; rank < zero->ranks; rank++)
		parts[rank] = first_child(
			node_child(zero->optimizers[rank], "single_partition_of_fp32_groups"));
	for (const struct node *group = first_child(node_child(zero->models[0], "param_shapes"));
	     rc > 0 && group; group = group->next) {
		struct flat flat = { .parts = parts, .count = zero->ranks };
		const struct node *padding = first_child(paddings);

		for (const struct node *sizes = first_child(group); rc > 0 && sizes;
		     sizes = sizes->next) {
			rc = place_joined(zero, sizes, &flat, 1);
			if (rc > 0)
				rc = flat_skip(zero->scan, &flat, (uint64_t)integer_of(padding));
			padding = padding ? padding->next : NULL;
		}
		/* The vector is padded to a multiple of twice the number of ranks. */
		if (rc > 0 && flat_left(&flat) >= 2 * (uint64_t)zero->ranks)
			rc = 0;
		if (rc > 0 && scan_work(zero->scan, zero->ranks) < 0)
			rc = scan_failure(zero->scan);
		for (uint32_t rank = 0; rank < zero->ranks; rank++)
			parts[rank] = parts[rank] ? parts[rank]->next : NULL;
		paddings = paddings ? paddings->next : NULL;
	}
	return rc;
}

/* Stage 3 cuts each parameter into a share for each rank. A rank's vectors hold its shares in
 * order. The shares of frozen parameters are in its model_states instead. */
static int join_shares(struct zero *zero)
{
	struct flat *flats = arena_array(&zero->arena, zero->ranks, sizeof(*flats));
	const struct node **fragments = arena_array(&zero->arena, zero->ranks, sizeof(void *));
	int rc = 1;

	if (!flats || !fragments)
		return error_memory(zero->scan->err);
	for (uint32_t rank = 0; rank < zero->ranks; rank++) {
		const struct node *vectors = node_child(zero->optimizers[rank], "fp32_flat_groups");

		if (!first_child(vectors) ||
		    node_child(zero->optimizers[rank], "ds_zero_partition_groups"))
			return 0;
		flats[rank].parts = arena_array(&zero->arena, vectors->child_count, sizeof(void *));
		if (!flats[rank].parts)
			return error_memory(zero->scan->err);
		node_foreach(vector, vectors)
			flats[rank].parts[flats[rank].count++] = vector;
		fragments[rank] =
			first_child(node_child(zero->models[rank], "frozen_param_fragments"));
	}
	for (const struct node *group = first_child(node_child(zero->models[0], "param_shapes"));
	     rc > 0 && group; group = group->next)
		for (const struct node *sizes = first_child(group); rc > 0 && sizes;
		     sizes = sizes->next)
			rc = place_joined(zero, sizes, flats, zero->ranks);
	for (uint32_t rank = 0; rc > 0 && rank < zero->ranks; rank++)
		rc = flat_left(&flats[rank]) == 0;

	for (const struct node *sizes =
		     first_child(node_child(zero->models[0], "frozen_param_shapes"));
	     rc > 0 && sizes; sizes = sizes->next) {
		for (uint32_t rank = 0; rank < zero->ranks; rank++) {
			if (!fragments[rank] ||
			    strcmp(text_of(fragments[rank]->key), text_of(sizes->key)) != 0)
				return 0;
			flats[rank] = (struct flat){ .parts = &fragments[rank], .count = 1 };
		}
		rc = place_joined(zero, sizes, flats, zero->ranks);
		for (uint32_t rank = 0; rank < zero->ranks; rank++)
			fragments[rank] = fragments[rank]->next;
	}
	return rc;
}

/* Adds the other names of tied parameters, and then what the module's own state holds whole:
 * buffers and, below stage 3, frozen parameters. */
static int place_rest(struct zero *zero)
{
	const struct node *model = zero->models[0];
	int rc = 1;

	for (const struct node *alias = first_child(node_child(model, "shared_params"));
	     rc > 0 && alias; alias = alias->next) {
		intptr_t tied = json_integer_value(json_object_get(zero->placed, text_of(alias)));

		/* NOLINTNEXTLINE(performance-no-int-to-ptr) */
		rc = place_whole(zero, text_of(alias->key), (const struct node *)tied);
	}
	for (const struct node *entry = first_child(node_child(model, "module")); rc > 0 && entry;
	     entry = entry->next) {
		bool is_placeholder = zero->partitions_weights && entry->kind == NODE_TENSOR &&
				      tensor_elements(entry->tensor) == 0;

		/* In a store, a buffer that differs between nodes has each one's value. */
		bool is_by_rank = entry->type && strcmp(entry->type, CKPT_PER_RANK_TYPE) == 0;

		if (!is_placeholder)
			rc = place_whole(zero, text_of(entry->key),
					 is_by_rank ? first_child(entry) : entry);
	}
	return rc;
}

static int join(struct zero *zero, struct buffer *joined)
{
	struct scan *scan = zero->scan;

	if (!first_child(first_child(node_child(zero->models[0], "param_shapes"))) ||
	    !first_child(node_child(zero->models[0], "module")) ||
	    integer_of(node_child(zero->models[0], "mp_world_size")) > 1)
		return 0;
	zero->weights = scan_node(scan, NODE_DICT, NULL);
	zero->placed = scan_check_memory(scan, json_object());
	if (!zero->weights || !zero->placed)
		return scan_failure(scan);

	int rc = zero->partitions_weights ? join_shares(zero) : join_groups(zero);
	if (rc > 0)
		rc = place_rest(zero);
	if (rc <= 0)
		return rc;

	struct document document = { scan_printf(scan, "%s" ZERO_WEIGHTS_NAME, zero->folder),
				     "deepspeed", .root = zero->weights };
	buffer_put(joined, &document, sizeof(document));
	return document.name && !joined->failed ? 0 : error_memory(scan->err);
}

/* Gives the tree of a rank's file, or NULL. `name` receives the file's name. */
static const struct node *find_file(const struct zero *zero, uint32_t rank, bool of_optimizer,
				    char name[FILE_NAME_BYTES_MAX + 1])
{
	char prefix[48] = "";

	if (of_optimizer || zero->partitions_weights)
		(void)snprintf(prefix, sizeof(prefix), "%szero_pp_rank_%u_",
			       of_optimizer ? zero->precision : "", rank);
	(void)snprintf(name, FILE_NAME_BYTES_MAX + 1, "%s%smp_rank_%02u_%s_states.pt", zero->folder,
		       prefix, zero->mp_rank, of_optimizer ? "optim" : "model");

	const struct document *document = scan_document(zero->scan, name);
	if (!document)
		return NULL;
	return of_optimizer ? node_child(document->root, "optimizer_state_dict") : document->root;
}

static bool steps_differ(const struct node *model, const struct node *other)
{
	return other && integer_of(node_child(model, "global_steps")) !=
				integer_of(node_child(other, "global_steps"));
}

/* Finds every rank's files, and reports those that are missing or of another save. Gives 1 if all
 * are there, and can be joined. */
static int gather(struct zero *zero)
{
	struct scan *scan = zero->scan;
	char name[FILE_NAME_BYTES_MAX + 1];
	bool whole = true;

	for (uint32_t i = 0; i < 2 * zero->ranks; i++) {
		uint32_t rank = i / 2;
		bool of_optimizer = i % 2;

		if (!of_optimizer && rank > 0 && !zero->partitions_weights)
			continue;

		const struct node *tree = find_file(zero, rank, of_optimizer, name);
		int rc = scan_work(scan, tree ? 1 : PROBLEMS_MAX);
		if (rc < 0)
			return rc;
		(of_optimizer ? zero->optimizers : zero->models)[rank] = tree;
		if (!tree && !scan_document(scan, name) && !scan_has_problem(scan, name))
			rc = scan_fail(
				scan, FAULT_MISSING_FILE,
				"%u ranks took part in the save, but this file of rank %u is "
				"missing",
				zero->ranks, rank);
		else if (tree && (of_optimizer ? partition_count(tree, &whole) != zero->ranks
					       : steps_differ(tree, zero->models[0])))
			rc = scan_fail(scan, FAULT_INCONSISTENT,
				       "it is of another step or number of ranks than the rest");
		whole &= tree && rc == 0;
		if (scan_report(scan, rc, name, "", !tree) < 0)
			return scan_failure(scan);
	}
	return whole;
}

/* A model-parallel rank may have left no file at all, and then only the others tell of it. */
static int check_mp_ranks(const struct zero *zero)
{
	struct scan *scan = zero->scan;
	int64_t count = MIN(integer_of(node_child(zero->models[0], "mp_world_size")), RANKS_MAX);
	char name[FILE_NAME_BYTES_MAX + 1];
	struct zero other = *zero;
	int rc = 0;

	for (other.mp_rank = 0; rc == 0 && other.mp_rank < count; other.mp_rank++) {
		const struct node *tree = find_file(&other, 0, false, name);

		rc = scan_work(scan, tree ? 1 : PROBLEMS_MAX);
		if (rc == 0 && !tree && !scan_has_problem(scan, name))
			rc = scan_report(
				scan,
				scan_fail(scan, FAULT_MISSING_FILE,
					  "the model is in %jd parts, but this one is missing",
					  (intmax_t)count),
				name, "", true);
	}
	return rc;
}

/* Reads the checkpoint that a file belongs to, unless `seen` has it already. The optimizer's files
 * are looked at first, since they state the number of parts that matters. */
static int read_checkpoint(struct zero *zero, const struct document *file, bool of_optimizer,
			   json_t *seen, struct buffer *joined)
{
	struct scan *scan = zero->scan;
	const char *base = name_base(file->name);
	const struct node *optimizer = node_child(file->root, "optimizer_state_dict");
	bool uniform = true;

	if (fnmatch(of_optimizer ? "*zero_pp_rank_*_mp_rank_*_optim_states.pt"
				 : "zero_pp_rank_*_mp_rank_*_model_states.pt",
		    base, 0) != 0)
		return 0;

	/* Without an optimizer, stage 3 saves whole weights and lists no shapes. */
	int64_t ranks = of_optimizer ? partition_count(optimizer, &uniform)
			: first_child(node_child(file->root, "param_shapes"))
				? integer_of(node_child(file->root, "dp_world_size"))
				: 0;
	if (ranks < 1)
		return 0;
	if (ranks > RANKS_MAX)
		return scan_fail(scan, FAULT_TOO_LARGE, "it is of more than %d ranks", RANKS_MAX);
	zero->ranks = (uint32_t)ranks;
	zero->mp_rank =
		(uint32_t)strtoul(strstr(base, "_mp_rank_") + strlen("_mp_rank_"), NULL, 10);
	zero->precision = strncmp(base, "bf16_", strlen("bf16_")) == 0 ? "bf16_" : "";
	zero->partitions_weights = !of_optimizer || node_child(optimizer, "fp32_flat_groups");
	zero->folder = arena_copy(&zero->arena, file->name, (size_t)(base - file->name));
	if (!zero->folder)
		return error_memory(scan->err);

	char name[FILE_NAME_BYTES_MAX + 16];
	(void)snprintf(name, sizeof(name), "%s%u", zero->folder, zero->mp_rank);
	if (json_object_get(seen, name))
		return 0;
	zero->models = arena_array(&zero->arena, zero->ranks, sizeof(void *));
	zero->optimizers = arena_array(&zero->arena, zero->ranks, sizeof(void *));
	if (!zero->models || !zero->optimizers ||
	    json_object_set_new_nocheck(seen, name, json_true()) < 0)
		return error_memory(scan->err);

	uint32_t first, end;
	scan_folder_range(scan, zero->folder, &first, &end);
	scan_budget_turn(scan, first, end);
	scan->node_count = 0;

	int rc = gather(zero);
	if (rc >= 0 && check_mp_ranks(zero) < 0)
		return scan_failure(scan);
	return rc > 0 && zero->mp_rank == 0 ? join(zero, joined) : MIN(rc, 0);
}

int zero_join(struct scan *scan)
{
	const struct document *files = BUFFER_ITEMS(&scan->documents, struct document);
	size_t count = BUFFER_COUNT(&scan->documents, struct document);
	struct buffer joined = { 0 };
	json_t *seen = json_object();
	int rc = seen ? 0 : error_memory(scan->err);

	scan->title = TITLE;
	for (size_t i = 0; rc == 0 && i < 2 * count; i++) {
		struct zero zero = { .scan = scan };
		const struct document *file = &files[i % count];

		rc = scan_report(scan, read_checkpoint(&zero, file, i < count, seen, &joined),
				 file->name, "", false);
		json_decref(zero.placed);
		arena_free(&zero.arena);
	}
	buffer_put(&scan->documents, joined.data, joined.size);
	buffer_free(&joined);
	json_decref(seen);
	return rc == 0 && scan->documents.failed ? error_memory(scan->err) : rc;
}
