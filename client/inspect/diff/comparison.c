#include "client/inspect/diff/comparison.h"

#include "client/inspect/datum.h"
#include "client/inspect/diff/distance.h"
#include "client/inspect/diff/pairing.h"
#include "client/inspect/ranking.h"
#include "proto/limits.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define FILE_BLOCK_BYTES (4 * MIB)
#define NUMBER_TEXT_BYTES_MAX 64

struct comparison {
	struct pairing pairing;
	json_t *changed;
	json_int_t same_count;
};

/* Millions of values would take gigabytes as JSON, and tell nobody anything. */
static json_t *side_json(const struct leaf *leaf)
{
	struct buffer text = { 0 };
	if (!leaf->is_bulk)
		return datum_json(leaf->node);
	datum_text(leaf->node, NUMBER_TEXT_BYTES_MAX, &text);
	json_t *json = text.failed ? NULL : datum_json_text(buffer_text(&text));
	buffer_free(&text);
	return json;
}

static json_t *change_json(const struct leaf *before, const struct leaf *after, const char *change)
{
	/* Bytes, such as a random generator's state, are given only as their size. */
	bool opaque = before->node->kind == NODE_BYTES && after->node->kind == NODE_BYTES;
	return json_pack(
		"{so so ss so so}", "key", datum_json_text(after->key), "file",
		datum_json_text(after->tree[0] ? after->file : NULL), "change",
		opaque ? "bytes" : change, "before",
		opaque ? json_integer((json_int_t)before->node->text.size) : side_json(before),
		"after",
		opaque ? json_integer((json_int_t)after->node->text.size) : side_json(after));
}

/* The text of a scalar, or of a tensor with one element; "" for any other tensor. */
static const char *number_spelled(const struct comparison *comparison, enum side_index side,
				  const struct leaf *leaf, struct buffer *out)
{
	struct view view = { comparison->pairing.catalogs[side]->source, leaf->tensor };
	struct error ignored;
	if (leaf->tensor)
		view_scalar_text(view, out, &ignored);
	else
		datum_text(leaf->node, NUMBER_TEXT_BYTES_MAX, out);
	return buffer_text(out);
}

static void add_numbers(const struct comparison *comparison, const struct leaf *before,
			const struct leaf *after, json_t *change)
{
	struct buffer texts[2] = { 0 };
	if (number_spelled(comparison, BEFORE, before, &texts[BEFORE])[0] &&
	    number_spelled(comparison, AFTER, after, &texts[AFTER])[0])
		for (int side = BEFORE; side <= AFTER; side++)
			json_object_set_new(
				json_object_get(change, side == BEFORE ? "before" : "after"),
				"text", json_string(buffer_text(&texts[side])));
	buffer_free(&texts[BEFORE]);
	buffer_free(&texts[AFTER]);
}

/* Orbax stores Python's numbers as arrays, where other formats keep them as they are. */
static bool same_python_number(const struct comparison *comparison, const struct leaf *before,
			       const struct leaf *after)
{
	const struct node *array = before->tensor ? before->node : after->node;
	if (!array->type || strncmp(array->type, "builtins.", strlen("builtins.")) != 0)
		return false;
	struct buffer a = { 0 }, b = { 0 };
	bool same = strcmp(number_spelled(comparison, BEFORE, before, &a),
			   number_spelled(comparison, AFTER, after, &b)) == 0;
	buffer_free(&a);
	buffer_free(&b);
	return same;
}

static int compare_tensors(struct comparison *comparison, const struct leaf *before,
			   const struct leaf *after, struct error *err)
{
	if (!view_same_shape(before->tensor, after->tensor)) {
		datum_json_append(&comparison->changed, change_json(before, after, "shape"));
		return 0;
	}
	struct catalog **catalogs = comparison->pairing.catalogs;
	struct distance distance;
	if (distance_measure((struct view){ catalogs[BEFORE]->source, before->tensor },
			     (struct view){ catalogs[AFTER]->source, after->tensor }, &distance,
			     err) < 0)
		return error_prefix(err, "compare %s", after->key);
	bool same_dtype = view_same_dtype(before->tensor, after->tensor);
	if (same_dtype && !distance.changed_elements) {
		comparison->same_count++;
		return 0;
	}
	json_t *json = change_json(before, after, same_dtype ? "elements" : "dtype");
	datum_json_set(&json, "elements", json_integer((json_int_t)tensor_elements(after->tensor)));
	datum_json_set(&json, "changed_elements",
		       json_integer((json_int_t)distance.changed_elements));
	add_numbers(comparison, before, after, json);
	if (distance.measured) {
		datum_json_set(&json, "max_abs", json_metric(distance.max_abs));
		datum_json_set(&json, "relative", json_metric(distance.relative));
	}
	datum_json_append(&comparison->changed, json);
	return 0;
}

static int compare_leaves(struct comparison *comparison, const struct leaf *before,
			  const struct leaf *after, struct error *err)
{
	if (before->tensor && after->tensor)
		return compare_tensors(comparison, before, after, err);
	bool mixed = before->tensor || after->tensor;
	if (mixed ? same_python_number(comparison, before, after)
		  : datum_equal(before->node, after->node))
		comparison->same_count++;
	else
		datum_json_append(&comparison->changed,
				  change_json(before, after, mixed ? "kind" : "value"));
	return 0;
}

/* An empty dict that the other side has filled was neither added nor removed. */
static bool was_filled(const struct leaf *leaf, const struct ranking *parents)
{
	return node_has_children(leaf->node) && !leaf->node->child_count &&
	       ranking_find(parents, ranking_hash_text(leaf->key, 0)).count;
}

static json_t *unpaired_json(const struct pairing *pairing, enum side_index side)
{
	enum side_index other = side == BEFORE ? AFTER : BEFORE;
	struct ranking parents = { 0 };
	struct error ignored;
	ranking_add(&parents, ranking_hash_text("", 0), NULL);
	catalog_foreach(leaf, pairing->catalogs[other]) {
		const char *dot =
			pairing_partner(pairing, other, leaf) ? NULL : strchr(leaf->key, '.');
		for (size_t depth = 0; dot && depth < TREE_DEPTH_MAX;
		     depth++, dot = strchr(dot + 1, '.'))
			ranking_add(&parents, ranking_hash(leaf->key, (size_t)(dot - leaf->key), 0),
				    NULL);
	}
	json_t *keys = ranking_sort(&parents, &ignored) == 0 ? json_array() : NULL;
	/* A folder's JSON keys do not count as removed or added against weights with no JSON. */
	const struct source *other_source = pairing->catalogs[other]->source;
	bool with_json = !catalog_holds_state(pairing->catalogs[side]->source);
	for (uint32_t i = 0; i < other_source->document_count; i++)
		with_json |= document_is_json(&other_source->documents[i]);
	catalog_foreach(leaf, pairing->catalogs[side])
		with_json |=
			document_is_json(leaf->document) && pairing_partner(pairing, side, leaf);
	catalog_foreach(leaf, pairing->catalogs[side])
		if (!pairing_partner(pairing, side, leaf) && !was_filled(leaf, &parents) &&
		    (with_json || !document_is_json(leaf->document)))
			datum_json_append(&keys, datum_json_text(leaf->key));
	ranking_free(&parents);
	return keys;
}

static json_t *renamed_json(const struct pairing *pairing)
{
	const struct catalog *before = pairing->catalogs[BEFORE];
	json_t *renamed = json_array();
	for (size_t i = 0; i < before->count; i++)
		if (pairing->renamed[i])
			datum_json_append(
				&renamed,
				json_pack("{so so}", "from", datum_json_text(before->leaves[i].key),
					  "to",
					  datum_json_text(pairing->partners[BEFORE][i]->key)));
	return renamed;
}

/* Fails if the source has lost data, except in companions: files that are compared byte for
 * byte. */
static int check_whole(const struct source *source, const struct ranking *companions,
		       struct error *err)
{
	for (uint32_t i = 0; i < source->problem_count; i++) {
		const struct problem *problem = &source->problems[i];
		if (problem_loses_data(problem) &&
		    !ranking_find(companions, ranking_hash_text(problem->file, 0)).count)
			return problem_error(problem, err);
	}
	return 0;
}

static int compare_bytes(struct source *const sources[2], const struct file *const files[2],
			 bool *same, struct error *err)
{
	uint64_t total = files[BEFORE]->size_bytes;
	uint8_t *blocks = malloc(2 * FILE_BLOCK_BYTES);
	int rc = blocks ? 0 : error_memory(err);
	*same = total == files[AFTER]->size_bytes;
	for (uint64_t offset = 0; rc == 0 && *same && offset < total; offset += FILE_BLOCK_BYTES) {
		size_t size = MIN(total - offset, FILE_BLOCK_BYTES);
		for (int side = BEFORE; rc == 0 && side <= AFTER; side++)
			rc = source_read_file(sources[side],
					      (uint32_t)(files[side] - sources[side]->files),
					      offset, blocks + side * FILE_BLOCK_BYTES, size, err);
		*same = rc == 0 && memcmp(blocks, blocks + FILE_BLOCK_BYTES, size) == 0;
	}
	free(blocks);
	return rc;
}

/* Appends to `lists`: removed, added and changed. */
static int compare_companions(struct source *const sources[2], const struct ranking names[2],
			      json_t *lists[3], struct error *err)
{
	int rc = 0;
	for (int side = BEFORE; side <= AFTER; side++) {
		for (uint32_t i = 0; rc == 0 && i < sources[side]->file_count; i++) {
			const char *name = sources[side]->files[i].name;
			struct rank_run own =
				ranking_find(&names[side], ranking_hash_text(name, 0));
			struct rank_run other =
				ranking_find(&names[!side], ranking_hash_text(name, 0));
			bool same = true;
			if (own.count && !other.count)
				datum_json_append(&lists[side], datum_json_text(name));
			else if (own.count && side == BEFORE)
				rc = compare_bytes(sources,
						   (const struct file *[]){ own.ranks[0].item,
									    other.ranks[0].item },
						   &same, err);
			if (!same)
				datum_json_append(&lists[2], datum_json_text(name));
		}
	}
	return rc;
}

/* Compares the files that hold no tree, such as a vocabulary, if both sources are folders. */
static int compare_files(struct source *const sources[2], json_t **report, struct error *err)
{
	struct ranking names[2] = { 0 };
	json_t *lists[3] = { json_array(), json_array(), json_array() };
	bool comparable =
		sources[BEFORE]->kind == LAYOUT_FOLDER && sources[AFTER]->kind == LAYOUT_FOLDER;
	int rc = 0;
	for (int side = BEFORE; rc == 0 && side <= AFTER; side++) {
		for (uint32_t i = 0; comparable && i < sources[side]->file_count; i++) {
			const struct file *file = &sources[side]->files[i];
			if (file->kind == FILE_REGULAR && !sources[side]->claimed[i])
				ranking_add(&names[side], ranking_hash_text(file->name, 0), file);
		}
		rc = ranking_sort(&names[side], err);
		if (rc == 0)
			rc = check_whole(sources[side], &names[side], err);
	}
	if (rc == 0)
		rc = compare_companions(sources, names, lists, err);
	datum_json_set(report, "files",
		       json_pack("{so so so}", "added", lists[AFTER], "removed", lists[BEFORE],
				 "changed", lists[2]));
	ranking_free(&names[BEFORE]);
	ranking_free(&names[AFTER]);
	return rc;
}

int comparison_make(struct catalog *before, struct catalog *after, json_t **report,
		    struct error *err)
{
	struct comparison comparison = { 0 };
	struct pairing *pairing = &comparison.pairing;
	bool is_tree = before->source->kind == LAYOUT_TREE;
	if (is_tree != (after->source->kind == LAYOUT_TREE) &&
	    catalog_as_files(is_tree ? before : after, err) < 0)
		return error_code(err);
	if (pairing_by_key(before, after, pairing, err) < 0 || pairing_by_rename(pairing, err) < 0)
		return error_code(err);

	int rc = 0;
	comparison.changed = json_array();
	catalog_foreach(leaf, after) {
		const struct leaf *earlier = pairing_partner(pairing, AFTER, leaf);
		if (rc == 0 && earlier)
			rc = compare_leaves(&comparison, earlier, leaf, err);
	}
	json_t *json = json_pack(
		"{so so so so sI s{so so}}", "added", unpaired_json(pairing, AFTER), "removed",
		unpaired_json(pairing, BEFORE), "renamed", renamed_json(pairing), "changed",
		comparison.changed, "same", comparison.same_count, "versions", "before",
		catalog_versions(before), "after", catalog_versions(after));
	if (rc == 0)
		rc = compare_files((struct source *[]){ before->source, after->source }, &json,
				   err);
	datum_json_set(&json, "bytes_read",
		       json_integer((json_int_t)(source_bytes_read(before->source) +
						 source_bytes_read(after->source))));
	return datum_json_finish(rc, json, report, err);
}
