/* The restoring half of the C API: opens a checkpoint, finds its nodes and reads them. Stored
 * files are parsed only when the first key is asked for, so files that no parser understands can
 * still be opened and written out with ckpt_get. */
#include "client/lib/core/extra.h"
#include "client/lib/core/info.h"
#include "client/lib/core/lineage.h"
#include "client/lib/core/process.h"
#include "client/lib/read/restore.h"
#include "client/tensor/ties.h"
#include "proto/key.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

struct ckpt_checkpoint {
	struct source *source;
	struct arena arena;
	struct ckpt_info info;
	struct node *root;
	struct ties ties;
	ckpt_lineage *lineage; /* its client's */
	json_t *spoilt;	       /* as mirror_open gives it, or NULL */
};

static int null_argument(const char *function)
{
	return error_set(api_error(), ERROR_INVALID, "%s: a required argument is NULL", function);
}

int ckpt_open(ckpt_client *client, const char *run, const char *which,
	      const struct ckpt_open_options *options, ckpt_checkpoint **checkpoint)
{
	if (!client || !run || !checkpoint)
		return null_argument(__func__);
	struct error *err = api_error();
	struct ckpt_open_options own;
	int rc = api_options(options, &own, sizeof(own), err);
	if (rc < 0)
		return rc;
	if (own.ranks && own.rank >= own.ranks)
		return error_set(err, ERROR_INVALID, "there is no rank %u of %u", own.rank,
				 own.ranks);
	ckpt_checkpoint *made = calloc(1, sizeof(*made));
	if (!made)
		return error_memory(err);

	struct source_ref ref = {
		.run = run,
		.which = which,
		.unthinned = own.unthinned,
		.remote = own.remote,
		.remote_only = own.remote_only,
		.partial = own.partial,
		.rank = own.rank,
		.ranks = own.ranks,
	};
	const struct extra *mirror = NULL;
	struct deadline deadline = client_deadline(client, own.timeout_ms);
	if (!own.remote)
		rc = extra_for_mirror(client, &mirror, err);
	if (rc == 0 && mirror)
		rc = mirror->mirror_open(client, &ref, own.keep_best, deadline, &made->source,
					 &made->spoilt, err);
	else if (rc == 0)
		rc = source_open_stored(client, &ref, deadline, &made->source, err);
	if (rc == 0)
		rc = info_from_json(made->source->info, &made->arena, &made->info, err);
	if (rc == 0)
		made->lineage = lineage_hold(client_lineage(client, run));
	if (rc == ERROR_NOT_FOUND && !own.remote_only &&
	    (!which || strcmp(which, "latest") == 0 || strcmp(which, "healthy") == 0))
		lineage_note_absence(client, run);
	if (rc < 0)
		ckpt_close(made);
	else
		*checkpoint = made;
	return rc;
}

void ckpt_close(ckpt_checkpoint *checkpoint)
{
	if (!checkpoint)
		return;
	ties_free(&checkpoint->ties);
	arena_free(&checkpoint->arena);
	source_close(checkpoint->source);
	ckpt_lineage_free(checkpoint->lineage);
	json_decref(checkpoint->spoilt);
	free(checkpoint);
}

const struct ckpt_info *ckpt_checkpoint_info(const ckpt_checkpoint *checkpoint)
{
	return checkpoint ? &checkpoint->info : NULL;
}

/* Passes `rc` on. A mirror does not remember damage, so the client has to. */
static int note_damage(const ckpt_checkpoint *checkpoint, int rc)
{
	if (rc == ERROR_DAMAGED && checkpoint->spoilt) {
		process_lock();
		json_array_append_new(checkpoint->spoilt, json_string(checkpoint->info.uuid));
		process_unlock();
	}
	return rc;
}

static int root_load(ckpt_checkpoint *checkpoint, struct error *err)
{
	struct node *root;
	int rc = source_root(checkpoint->source, &root, err);
	if (rc == 0) {
		ties_add(&checkpoint->ties, root);
		rc = ties_find(&checkpoint->ties, checkpoint->source->blob_count, err);
	}
	if (rc < 0) {
		ties_free(&checkpoint->ties);
		return note_damage(checkpoint, rc);
	}
	checkpoint->root = root;
	lineage_note(checkpoint->lineage, CKPT_LOADED, checkpoint->source->info);
	return 0;
}

/* Finds the node of `key`, or the root for NULL. If a damaged file has left tensors out, a key
 * that is still there can be read. Asking for the root, or for a missing key, reports the
 * damage. */
static int node_find(ckpt_checkpoint *checkpoint, const char *key, struct node **node)
{
	struct error *err = api_error();
	int rc = checkpoint->root ? 0 : root_load(checkpoint, err);
	if (rc < 0)
		return rc;
	*node = checkpoint->root;
	if (key)
		rc = key_find(checkpoint->root, key, node, err);
	if (rc < 0)
		error_format_prefix(err, "%s", checkpoint->source->name);
	const struct source *source = checkpoint->source;
	bool checks = *node == checkpoint->root && source->ops->check_root;
	int whole = checks ? source->ops->check_root(source, err) : 0;
	return whole < 0 ? whole : rc;
}

int ckpt_find(ckpt_checkpoint *checkpoint, const char *key, const ckpt_node **node)
{
	if (!checkpoint || !node)
		return null_argument(__func__);
	struct node *found;
	int rc = node_find(checkpoint, key, &found);
	if (rc == 0)
		*node = (const ckpt_node *)found;
	return rc;
}

static void node_describe(const ckpt_checkpoint *checkpoint, const struct node *node,
			  struct ckpt_node_info *info)
{
	info->kind = (enum ckpt_kind)node->kind;
	info->type = node->type;
	info->key = (const ckpt_node *)node->key;
	info->next = (const ckpt_node *)node->next;
	info->notes = (const ckpt_node *)node->notes;
	if (node_has_children(node)) {
		info->first = (const ckpt_node *)node->children.first;
		info->child_count = node->child_count;
	} else if (node->kind == NODE_BOOL || node->kind == NODE_INT) {
		info->integer = node->integer;
	} else if (node->kind == NODE_FLOAT || node->kind == NODE_COMPLEX) {
		info->real = node->number.real;
		info->imaginary = node->number.imaginary;
	} else if (node->kind >= NODE_BIGINT && node->kind <= NODE_BYTES) {
		info->text = node->text.bytes;
		info->text_size = node->text.size;
	} else if (node->kind == NODE_TENSOR) {
		const struct tensor *tensor = node->tensor;
		info->dtype = tensor->dtype;
		info->element_size = tensor->element_size;
		info->dims = tensor->dims;
		info->shape = (const int64_t *)tensor->shape;
		info->tie = ties_get(&checkpoint->ties, tensor);
		for (uint32_t i = 0; i < tensor->piece_count; i++)
			if (i == 0 || tensor->pieces[i].blob != tensor->pieces[i - 1].blob)
				info->nan_count += source_nan_count(checkpoint->source,
								    tensor->pieces[i].blob);
	}
}

void ckpt_describe(const ckpt_checkpoint *checkpoint, const ckpt_node *node,
		   struct ckpt_node_info *info)
{
	if (!info)
		return;
	struct ckpt_node_info own = { .size = info->size };
	if (checkpoint && node)
		node_describe(checkpoint, (const struct node *)node, &own);
	memset(info, 0, own.size);
	memcpy(info, &own, MIN(own.size, sizeof(own)));
}

static int restore_many(const char *function, ckpt_checkpoint *checkpoint,
			const ckpt_node *const *nodes, const struct ckpt_tensor *arrays,
			size_t count, bool check_only)
{
	if (!checkpoint || (count && (!nodes || !arrays)))
		return null_argument(function);
	if (count && !checkpoint->root)
		return error_set(api_error(), ERROR_INVALID,
				 "%s: the nodes are not this checkpoint's", function);
	return note_damage(checkpoint, restore_arrays(checkpoint->source, checkpoint->root, nodes,
						      arrays, count, check_only, api_error()));
}

int ckpt_read_many(ckpt_checkpoint *checkpoint, const ckpt_node *const *nodes,
		   const struct ckpt_tensor *arrays, size_t count)
{
	return restore_many(__func__, checkpoint, nodes, arrays, count, false);
}

int ckpt_check_many(ckpt_checkpoint *checkpoint, const ckpt_node *const *nodes,
		    const struct ckpt_tensor *arrays, size_t count)
{
	return restore_many(__func__, checkpoint, nodes, arrays, count, true);
}

int ckpt_read_tensor(ckpt_checkpoint *checkpoint, const char *key, const struct ckpt_tensor *array)
{
	const ckpt_node *node;
	int rc = ckpt_find(checkpoint, key, &node);
	return rc < 0 ? rc : ckpt_read_many(checkpoint, &node, array, 1);
}

/* `kinds` has a bit for each kind that will do. */
static int scalar_find(ckpt_checkpoint *checkpoint, const char *key, unsigned kinds,
		       const char *what, struct node **node)
{
	int rc = node_find(checkpoint, key, node);
	if (rc < 0 || (kinds & 1U << (*node)->kind))
		return rc;
	return error_set(api_error(), ERROR_INVALID, "\"%s\" of %s is not %s", key ? key : "",
			 checkpoint->source->name, what);
}

int ckpt_read_int(ckpt_checkpoint *checkpoint, const char *key, int64_t *value)
{
	if (!checkpoint || !value)
		return null_argument(__func__);
	struct node *node;
	int rc = scalar_find(checkpoint, key, 1U << NODE_INT | 1U << NODE_BOOL,
			     "an integer of 64 bits", &node);
	if (rc == 0)
		*value = node->integer;
	return rc;
}

int ckpt_read_float(ckpt_checkpoint *checkpoint, const char *key, double *value)
{
	if (!checkpoint || !value)
		return null_argument(__func__);
	struct node *node;
	int rc = scalar_find(checkpoint, key, 1U << NODE_FLOAT | 1U << NODE_INT, "a real number",
			     &node);
	if (rc == 0)
		*value = node->kind == NODE_INT ? (double)node->integer : node->number.real;
	return rc;
}

int ckpt_read_string(ckpt_checkpoint *checkpoint, const char *key, const char **value)
{
	if (!checkpoint || !value)
		return null_argument(__func__);
	struct node *node;
	int rc = scalar_find(checkpoint, key, 1U << NODE_STRING, "a string", &node);
	if (rc == 0)
		*value = node->text.bytes;
	return rc;
}

int ckpt_get(ckpt_checkpoint *checkpoint, const char *folder,
	     const struct ckpt_get_options *options)
{
	if (!checkpoint || !folder)
		return null_argument(__func__);
	const struct extra *extra;
	int rc = extra_load(&extra, api_error());
	if (rc < 0)
		return rc;
	return note_damage(checkpoint,
			   extra->get_folder(checkpoint->source, folder, options,
					     (struct progress){ 0 }, NULL, api_error()));
}

int ckpt_open_source(ckpt_client *client, const char *src, ckpt_checkpoint **checkpoint)
{
	if (!client || !src || !checkpoint)
		return null_argument(__func__);
	struct error *err = api_error();
	const struct extra *extra;
	ckpt_checkpoint *made = calloc(1, sizeof(*made));
	int rc = made ? extra_load(&extra, err) : error_memory(err);
	if (rc == 0 && (rc = extra->inspect_open(client, src, &made->source, err)) == 0 &&
	    made->source->info)
		rc = info_from_json(made->source->info, &made->arena, &made->info, err);
	if (rc < 0)
		ckpt_close(made);
	else
		*checkpoint = made;
	return rc;
}

int ckpt_keys(ckpt_checkpoint *checkpoint, char **json)
{
	if (!checkpoint || !json)
		return null_argument(__func__);
	const struct extra *extra;
	int rc = extra_load(&extra, api_error());
	return rc < 0 ? rc : extra->inspect_keys(checkpoint->source, json, api_error());
}

int ckpt_lookup(ckpt_checkpoint *checkpoint, const char *key, const ckpt_node **node,
		const ckpt_node **tree)
{
	if (!checkpoint || !key || !node || !tree)
		return null_argument(__func__);
	const struct extra *extra;
	int rc = checkpoint->root ? 0 : root_load(checkpoint, api_error());
	if (rc == 0 && (rc = extra_load(&extra, api_error())) == 0)
		rc = extra->inspect_lookup(checkpoint->source, key, node, tree, api_error());
	return rc;
}
