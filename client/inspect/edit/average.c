/* Pairs the sources' tensors, lays out the result with a blob for each item of a blend, and saves
 * the blend as its stream. */
#include "client/inspect/edit/average.h"

#include "client/files/model/blend.h"
#include "client/files/model/model.h"
#include "client/files/saved_folder.h"
#include "client/inspect/datum.h"
#include "client/inspect/edit/derived.h"
#include "client/tensor/ties.h"
#include "proto/field.h"
#include "proto/key.h"
#include "proto/rules/lineage.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct member {
	struct model model;
	struct node *root;
	json_t *indexes; /* of its entries, by name */
	struct ties ties;
};

struct average {
	const struct average_order *order;
	struct member *members, *newest;
	bool of_models;
	struct blend blend;
	const struct tensor **tensors; /* room for one of each member */
	struct layout layout;
	struct buffer blobs;
	json_t *tied_blobs; /* by the members' numbers for a tie */
	size_t next_entry;
	json_int_t averaged_count;
};

#define member_foreach(member, average)                                                            \
	for (struct member *member = (average)->members;                                           \
	     (member) < (average)->members + (average)->order->count; (member)++)

static const struct export_entry *entries_of(const struct member *member, size_t *count)
{
	*count = member->model.weights.plan.count;
	return BUFFER_ITEMS(&member->model.weights.plan.entries, struct export_entry);
}

static const struct node *member_find(const struct member *member, const char *name)
{
	size_t count;
	const json_t *index = json_object_get(member->indexes, name);
	return index ? entries_of(member, &count)[json_integer_value(index)].node : NULL;
}

/* ---- Pairing ---- */

static int member_index(struct member *member, struct error *err)
{
	size_t count;
	const struct export_entry *entries = entries_of(member, &count);
	json_decref(member->indexes);
	member->indexes = json_object();
	for (size_t i = 0; i < count; i++) {
		if (view_check_size(entries[i].node->tensor, err) < 0)
			return error_prefix(err, "%s", entries[i].name);
		if (json_object_set_new(member->indexes, entries[i].name,
					json_integer((json_int_t)i)) < 0)
			return error_memory(err);
		ties_add(&member->ties, entries[i].node);
	}
	return ties_find(&member->ties, member->model.source->blob_count, err);
}

/* Fails unless `other` has each tensor of floats that `one` has, in the same dtype and shape. */
static int members_compare(const struct member *one, const struct member *other, struct error *err)
{
	size_t count;
	const struct export_entry *entries = entries_of(one, &count);
	for (const struct export_entry *entry = entries; entry < entries + count; entry++) {
		const struct tensor *tensor = entry->node->tensor;
		const struct node *partner = member_find(other, entry->name);
		if (!blend_averages(tensor) ||
		    (partner && view_same_dtype(tensor, partner->tensor) &&
		     view_same_shape(tensor, partner->tensor)))
			continue;
		struct buffer text = { 0 };
		datum_text(entry->node, 200, &text);
		buffer_printf(&text, " in %s, but ", one->model.source->name);
		if (partner)
			datum_text(partner, text.size + 200, &text);
		int rc = error_set(err, ERROR_INVALID,
				   "\"%s\" is %s%s %s; average only what they share, with --only",
				   entry->name, buffer_text(&text), partner ? " in" : "absent from",
				   other->model.source->name);
		buffer_free(&text);
		return rc;
	}
	return 0;
}

static int members_pair(struct average *average, const struct model_options *options,
			struct error *err)
{
	const struct average_order *order = average->order;
	for (size_t i = 0; i < order->count; i++) {
		struct source *source = order->catalogs[i]->source;
		struct member *member = &average->members[i];
		if (source->info && strcmp(field_text(source->info, "run"), order->run) == 0)
			return error_set(
				err, ERROR_INVALID,
				"the average would take the place of a step of \"%s\" that "
				"it is made from; give --into another run",
				order->run);
		if (source_root(source, &member->root, err) < 0 ||
		    saved_folder_unfold(source, err) < 0)
			return error_code(err);
		average->of_models |=
			source->document_count > 1 || saved_folder_is_folder(member->root);
		average->blend.sources[i] =
			(struct blend_source){ source, .weight = order->weights[i] };
	}
	for (size_t i = 0; i < order->count; i++)
		if (model_find(&average->members[i].model, order->catalogs[i]->source, options,
			       !average->of_models, err) < 0 ||
		    member_index(&average->members[i], err) < 0)
			return error_code(err);
	member_foreach(member, average)
		if (members_compare(average->newest, member, err) < 0 ||
		    members_compare(member, average->newest, err) < 0)
			return error_code(err);
	return 0;
}

/* ---- The layout ---- */

static uint32_t blob_add(struct average *average, struct blob blob)
{
	buffer_put(&average->blobs, &blob, sizeof(blob));
	return (uint32_t)BUFFER_COUNT(&average->blobs, struct blob) - 1;
}

/* Adds the mean of the tensors with that name, which is `tensor` in the newest, and gives its
 * blob. With no name, or if it holds no floats, the tensor is copied. Tensors that are tied in
 * every source share a blob. */
static uint32_t tensor_add(struct average *average, const char *name, const struct tensor *tensor)
{
	bool is_mean = name && blend_averages(tensor), is_tied = true;
	struct buffer ties = { 0 };
	member_foreach(member, average) {
		if (!is_mean && member != average->newest)
			continue;
		const struct tensor *own = is_mean ? member_find(member, name)->tensor : tensor;
		average->tensors[member - average->members] = own;
		is_tied &= ties_get(&member->ties, own) != 0;
		buffer_printf(&ties, "%" PRId64 " ", ties_get(&member->ties, own));
	}
	const json_t *earlier = json_object_get(average->tied_blobs, buffer_text(&ties));
	uint32_t blob = (uint32_t)json_integer_value(earlier);
	if (!earlier) {
		if (is_mean)
			blend_add_tensor(&average->blend, name, average->tensors, NULL);
		else
			blend_add_copy(&average->blend, tensor);
		blob = blob_add(average,
				(struct blob){ tensor->dtype, tensor->element_size,
					       tensor_bytes(tensor), .key = name ? name : "" });
	}
	if (!earlier && is_tied && !ties.failed)
		json_object_set_new(average->tied_blobs, buffer_text(&ties), json_integer(blob));
	buffer_free(&ties);
	average->averaged_count += is_mean;
	return blob;
}

static int file_order(const void *left, const void *right)
{
	return strcmp(((const struct file *)left)->name, ((const struct file *)right)->name);
}

static int folder_lay_out(struct average *average, const struct model_options *options,
			  struct error *err)
{
	struct model *model = &average->newest->model;
	struct layout *layout = &average->layout;
	/* Planning may drop a tied tensor, and so move the others. */
	ties_free(&average->newest->ties);
	if (model_plan_folder(model, options, err) < 0 || member_index(average->newest, err) < 0)
		return error_code(err);
	layout->kind = LAYOUT_FOLDER;
	layout->files = arena_array(&layout->arena, BUFFER_COUNT(&model->files, struct model_file),
				    sizeof(struct file));
	if (!layout->files)
		return error_memory(err);
	mode_t withheld = 0;
	member_foreach(member, average)
		withheld |= model_withheld(&member->model);

	model_file_foreach(planned, model) {
		struct extent *extents =
			arena_array(&layout->arena, planned->tensor_count + 1, sizeof(*extents));
		if (!extents)
			return error_memory(err);
		uint32_t count = 0;
		uint64_t size = planned->text.size;
		blend_add_text(&average->blend, planned->text.data, size);
		if (size)
			extents[count++] = (struct extent){
				blob_add(average, (struct blob){ "", 1, size, .key = "" }), 0, size
			};
		for (size_t i = 0; i < planned->tensor_count; i++) {
			const struct export_entry *entry = planned->tensors[i];
			size = tensor_bytes(entry->node->tensor);
			if (size)
				extents[count++] = (struct extent){ tensor_add(average, entry->name,
									       entry->node->tensor),
								    0, size };
		}
		layout->files[layout->file_count++] =
			(struct file){ planned->name,	    FILE_REGULAR, 0644 & ~withheld,
				       planned->size_bytes, count,	  extents };
	}
	qsort(layout->files, layout->file_count, sizeof(*layout->files), file_order);
	return 0;
}

struct pruning {
	struct selection selection;
	struct buffer key;
};

/* Leaves out what is not selected below a node, and gives whether anything is. An item of a list
 * becomes None instead, so that the others keep their keys. */
static bool node_prune(struct pruning *pruning, struct node *node)
{
	if (!node_has_children(node))
		return false;
	struct node *child = node->children.first;
	node->children.first = node->children.last = NULL;
	node->child_count = 0;
	size_t size = pruning->key.size;
	bool keeps_any = false;
	for (uint32_t index = 0; child; index++) {
		struct node *next = child->next;
		buffer_printf(&pruning->key, "%s", size ? "." : "");
		key_component(child, index, &pruning->key);
		bool keeps = selection_has(&pruning->selection, buffer_text(&pruning->key), '.') ||
			     node_prune(pruning, child);
		pruning->key.size = size;
		if (!keeps && !node_has_keys(node))
			*child = (struct node){ .kind = NODE_NONE };
		if (keeps || !node_has_keys(node))
			node_append(node, child->key, child);
		keeps_any |= keeps;
		child = next;
	}
	return keeps_any;
}

/* Points each tensor at its new blob. The entries come in the same order as the tree's tensors,
 * less those that are no state: in notes, and in the recipe of a file. */
static bool node_place(struct average *average, struct node *node)
{
	if (!node)
		return true;
	if (node->kind == NODE_TENSOR) {
		size_t count;
		const struct export_entry *entry =
			entries_of(average->newest, &count) + average->next_entry;
		bool is_state = average->next_entry < count && entry->node == node;
		average->next_entry += is_state;
		const struct tensor *old = node->tensor;
		const struct node *made =
			node_new_tensor(&average->layout.arena, old->dtype, old->element_size,
					old->dims, old->shape, 1);
		if (!made)
			return false;
		tensor_lay_out(made->tensor,
			       tensor_add(average, is_state ? entry->name : NULL, old), 0);
		node->tensor = made->tensor;
	}
	node_foreach(child, node)
		if (!node_place(average, child))
			return false;
	return node_place(average, node->key) && node_place(average, node->notes);
}

/* A recipe that has storages of its own would write those as they were in the newest. */
static bool is_still_true(struct node *child, void *context)
{
	(void)context;
	node_foreach(recipe, child) {
		const struct node *storages = node_child(recipe, "storages");
		if (saved_folder_is_recipes(child) && storages && storages->child_count)
			return false;
	}
	return true;
}

static int tree_lay_out(struct average *average, struct error *err)
{
	const struct average_order *order = average->order;
	struct node *root = average->newest->root;
	struct ckpt_get_options only = { .only = order->only, .only_count = order->only_count };
	struct pruning pruning = { 0 };
	int rc = selection_open(&pruning.selection, &only, err);
	if (rc == 0 && order->only_count)
		node_prune(&pruning, root);
	node_filter(root, is_still_true, NULL);
	if (rc == 0 && (pruning.key.failed || !node_place(average, root)))
		rc = error_memory(err);
	selection_close(&pruning.selection);
	buffer_free(&pruning.key);
	average->layout.kind = LAYOUT_TREE;
	average->layout.root = root;
	return rc;
}

/* ---- Saving ---- */

static int fill(void *context, uint64_t offset, uint8_t *out, uint64_t size, struct error *err)
{
	return blend_read(context, offset, out, size, err);
}

int64_t average_step(const struct catalog *catalog)
{
	const struct source *source = catalog->source;
	return derived_step(source, source->document_count == 1 ? source->documents->root : NULL);
}

static int average_store(ckpt_client *client, struct average *average, int64_t step,
			 json_t **report, struct error *err)
{
	const struct average_order *order = average->order;
	average->layout.blobs = BUFFER_ITEMS(&average->blobs, struct blob);
	average->layout.blob_count = (uint32_t)BUFFER_COUNT(&average->blobs, struct blob);
	if (average->blobs.failed)
		return error_memory(err);
	if (average->averaged_count == 0)
		return error_set(err, ERROR_NOT_FOUND, "%s has no tensor of floats%s",
				 average->newest->model.source->name,
				 order->only_count ? " under those keys" : "");
	if (layout_place(&average->layout, err) < 0)
		return error_code(err);

	struct buffer names = { 0 };
	json_t *sources = json_array(), *json = NULL;
	for (size_t i = 0; i < order->count; i++) {
		const char *name = order->catalogs[i]->source->name;
		buffer_printf(&names, "%s%s", i ? ", " : "", name);
		datum_json_append(&sources, json_pack("{so sf}", "source", datum_json_text(name),
						      "weight", order->weights[i]));
	}
	struct derived derived = { order->catalogs[average->blend.lead],
				   order->run,
				   step,
				   order->options,
				   "averaged_from",
				   .meta_value = buffer_text(&names) };
	struct save_input input = { .layout = &average->layout,
				    .fill = fill,
				    .context = &average->blend,
				    .progress = order->progress };
	int rc = derived_save(client, &derived, input, &json, err);
	buffer_free(&names);
	datum_json_set(&json, "sources", sources);
	datum_json_set(&json, "averaged", json_integer(average->averaged_count));
	datum_json_set(&json, "left_out", weights_left_out(&average->newest->model.weights));
	return datum_json_finish(rc, json, report, err);
}

int average_save(ckpt_client *client, const struct average_order *order, json_t **report,
		 struct error *err)
{
	struct average average = { order, .tied_blobs = json_object() };
	struct arena *arena = &average.layout.arena;
	average.members = arena_array(arena, order->count, sizeof(struct member));
	average.tensors =
		(const struct tensor **)arena_array(arena, order->count, sizeof(struct tensor *));
	average.blend.sources = arena_array(arena, order->count, sizeof(struct blend_source));
	int rc =
		average.members && average.tensors && average.blend.sources ? 0 : error_memory(err);
	average.blend.source_count = rc == 0 ? order->count : 0;

	/* Where the step of one source is not known, the order in which they were named tells. */
	int64_t step = CKPT_NEXT_STEP;
	bool are_known = true;
	for (size_t i = 0; i < order->count; i++)
		are_known &= average_step(order->catalogs[i]) >= 0;
	for (size_t i = 0; rc == 0 && i < order->count; i++) {
		if (are_known && average_step(order->catalogs[i]) < step)
			continue;
		step = average_step(order->catalogs[i]);
		average.blend.lead = i;
		average.newest = &average.members[i];
	}

	struct model_options options = { .only = order->only,
					 .only_count = order->only_count,
					 .shard_bytes = MODEL_SHARD_BYTES };
	if (rc == 0)
		rc = members_pair(&average, &options, err);
	if (rc == 0)
		rc = average.of_models ? folder_lay_out(&average, &options, err)
				       : tree_lay_out(&average, err);
	if (rc == 0)
		rc = average_store(client, &average, step, report, err);

	for (size_t i = 0; i < average.blend.source_count; i++) {
		struct member *member = &average.members[i];
		ties_free(&member->ties);
		json_decref(member->indexes);
		model_free(&member->model);
	}
	blend_free(&average.blend);
	buffer_free(&average.blobs);
	json_decref(average.tied_blobs);
	layout_free(&average.layout);
	return rc;
}

int average_list_last(ckpt_client *client, const json_t *info, size_t count, json_t **checkpoints,
		      struct error *err)
{
	const char *run = field_text(info, "run");
	json_t *all;
	int rc = client_collect(client,
				json_pack("{ss ss so}", "op", "list", "run", run, "owner",
					  json_sprintf("%lld", field_integer(info, "uid"))),
				client_deadline(client, 0), &all, err);
	if (rc < 0)
		return rc;

	/* The line is the one that led to that checkpoint, even if it has been abandoned since. */
	json_t *last = json_array();
	json_int_t later_step = -1;
	for (size_t i = json_array_size(all); i-- > 0 && json_array_size(last) < count;) {
		json_t *each = json_array_get(all, i);
		struct place place = checkpoint_place(each);
		if (place_compare(place, checkpoint_place(info)) > 0 ||
		    lineage_standing(json_object_get(info, "lineage"), place) != ON_LINE ||
		    !field_flag(each, "complete") || !field_flag(each, "healthy") ||
		    field_integer(each, "step") == later_step)
			continue;
		later_step = field_integer(each, "step");
		if (json_array_insert(last, 0, each) < 0)
			rc = error_memory(err);
	}
	if (rc == 0 && json_array_size(last) < count)
		rc = error_set(
			err, ERROR_NOT_FOUND,
			"--last asks for %zu checkpoints, but up to step %lld run \"%s\" has "
			"only %zu that are healthy",
			count, field_integer(info, "step"), run, json_array_size(last));
	json_decref(all);
	return datum_json_finish(rc, last, checkpoints, err);
}
