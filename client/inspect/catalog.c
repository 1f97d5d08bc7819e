#include "client/inspect/catalog.h"

#include "client/inspect/datum.h"
#include "client/tensor/ties.h"
#include "proto/key.h"
#include "proto/limits.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* Bounds all keys together, since a long name above many leaves is repeated in the key of each. */
#define KEY_BYTES_MAX (256 * MIB)

#define BULK_VALUES 65536

static const char *own_tree_name(const struct document *document)
{
	return document->set ? document->set : document->name;
}

const char *catalog_tree_name(const struct catalog *catalog, const struct document *document)
{
	return catalog->many_trees ? own_tree_name(document) : "";
}

bool document_is_json(const struct document *document)
{
	return strcmp(document->format, "json") == 0;
}

/* Counts the documents that are not JSON files, up to 2. */
static size_t count_states(const struct source *source)
{
	size_t count = 0;
	for (uint32_t i = 0; i < source->document_count && count < 2; i++)
		count += !document_is_json(&source->documents[i]);
	return count;
}

bool catalog_holds_state(const struct source *source)
{
	return count_states(source) > 0;
}

bool document_is_folder(const struct document *document)
{
	return strcmp(document->format, "dcp") == 0 || strcmp(document->format, "orbax") == 0;
}

const char *catalog_file_name(const struct source *source, const struct document *document)
{
	if (source->kind != LAYOUT_FOLDER || !document->name[0])
		return NULL;
	return document_is_folder(document) && count_states(source) == 1 ? NULL : document->name;
}

struct collection {
	struct catalog *catalog;
	struct leaf next;
	struct buffer leaves;
	struct buffer bulk; /* const struct node *, in the order of key_walk */
	size_t bulk_passed;
	uint64_t count, key_bytes;
};

/* Lists the containers that count as one leaf because they hold so many plain values, such as a log
 * or a replay buffer. Gives the number of leaves that remain, or 0 if one is a tensor or code. */
static uint64_t find_bulk(const struct node *node, struct buffer *bulk)
{
	if (datum_is_leaf(node) && node->kind != NODE_CODE)
		return node->kind != NODE_TENSOR;

	size_t size = bulk->size;
	bool is_plain = node->kind != NODE_CODE;
	uint64_t count = 0;
	node_foreach(child, node) {
		uint64_t below = find_bulk(child, bulk);
		is_plain &= below > 0;
		count += below;
	}
	if (!is_plain || count <= BULK_VALUES)
		return is_plain ? count : 0;
	bulk->size = size;
	buffer_put(bulk, (const void *)&node, sizeof(const struct node *));
	return 1;
}

static bool pass_bulk(struct collection *collection, const struct node *node)
{
	const struct buffer *bulk = &collection->bulk;
	bool is_next = collection->bulk_passed < BUFFER_COUNT(bulk, const struct node *) &&
		       BUFFER_ITEMS(bulk, const struct node *)[collection->bulk_passed] == node;
	collection->bulk_passed += is_next;
	return is_next;
}

static int measure_leaf(const struct key_visit *visit, void *context)
{
	struct collection *collection = context;
	const struct node *node = visit->node;
	if (!pass_bulk(collection, node) && !datum_is_leaf(node) && node->kind != NODE_CODE)
		return 0;
	collection->key_bytes += strlen(visit->key);
	if (++collection->count > CATALOG_KEYS_MAX || collection->key_bytes > KEY_BYTES_MAX)
		return ERROR_UNSUPPORTED;
	return node->kind == NODE_CODE ? 0 : KEY_SKIP;
}

static int collect_leaf(const struct key_visit *visit, void *context)
{
	struct collection *collection = context;
	struct arena *arena = &collection->catalog->arena;
	const struct node *node = visit->node;
	struct leaf leaf = collection->next;
	leaf.is_bulk = pass_bulk(collection, node);
	if (!leaf.is_bulk && !datum_is_leaf(node) && node->kind != NODE_CODE)
		return 0;

	leaf.key = arena_string(arena, visit->key);
	leaf.node = node;
	leaf.tensor = node->kind == NODE_TENSOR ? node->tensor : NULL;
	buffer_put(&collection->leaves, &leaf, sizeof leaf);
	if (!leaf.key || collection->leaves.failed)
		return -ENOMEM;
	return node->kind == NODE_CODE ? 0 : KEY_SKIP;
}

int catalog_refuse_size(const struct source *source, struct error *err)
{
	return error_set(err, ERROR_UNSUPPORTED,
			 "%s: its keys pass the limit of %u, or of 256 MiB together; `ckpt cat` "
			 "still reads single values",
			 source->name, CATALOG_KEYS_MAX);
}

/* Points each leaf at the first that it is tied to. */
static int link_ties(struct catalog *catalog, struct error *err)
{
	struct ties ties = { 0 };
	catalog_foreach(leaf, catalog)
		if (leaf->tensor && tensor_bytes(leaf->tensor))
			ties_add(&ties, leaf->node);
	const struct leaf **firsts = calloc(catalog->count + 1, sizeof(const struct leaf *));
	int rc = firsts ? ties_find(&ties, catalog->source->blob_count, err) : error_memory(err);
	for (size_t i = 0; rc == 0 && i < catalog->count; i++) {
		struct leaf *leaf = &catalog->leaves[i];
		int64_t number = ties_get(&ties, leaf->tensor);
		leaf->tie = firsts[number];
		if (number && !leaf->tie)
			firsts[number] = leaf;
	}
	free(firsts);
	ties_free(&ties);
	return rc;
}

int catalog_read(struct source *source, struct catalog *catalog, struct error *err)
{
	catalog->source = source;
	int rc = source_parse(source, err);
	if (rc < 0)
		return rc;
	for (uint32_t i = 1; i < source->document_count; i++)
		if (strcmp(own_tree_name(&source->documents[i]),
			   own_tree_name(source->documents)) != 0)
			catalog->many_trees = true;

	struct collection collection = { .catalog = catalog };
	for (uint32_t i = 0; i < source->document_count; i++)
		find_bulk(source->documents[i].root, &collection.bulk);
	rc = collection.bulk.failed ? -ENOMEM : 0;
	for (uint32_t i = 0; rc == 0 && i < source->document_count; i++)
		rc = key_walk(source->documents[i].root, measure_leaf, &collection);
	collection.bulk_passed = 0;
	for (uint32_t i = 0; rc == 0 && i < source->document_count; i++) {
		const struct document *document = &source->documents[i];
		collection.next = (struct leaf){ .file = catalog_file_name(source, document),
						 .tree = catalog_tree_name(catalog, document),
						 .document = document };
		rc = key_walk(document->root, collect_leaf, &collection);
	}
	catalog->leaves = BUFFER_ITEMS(&collection.leaves, struct leaf);
	catalog->count = BUFFER_COUNT(&collection.leaves, struct leaf);
	buffer_free(&collection.bulk);
	if (rc == ERROR_UNSUPPORTED)
		return catalog_refuse_size(source, err);
	return rc < 0 ? error_memory(err) : link_ties(catalog, err);
}

/* Whether a problem makes its file unfit to look at, and does not just hide some keys or shards. */
static bool spoils_file(const struct problem *problem)
{
	if (strcmp(problem->kind, "unsupported") == 0)
		return false;
	return problem->unreadable ||
	       (problem_loses_data(problem) && strcmp(problem->kind, "inconsistent") != 0);
}

int catalog_check(const struct source *source, const char *file, struct buffer *warnings,
		  struct error *err)
{
	for (uint32_t i = 0; i < source->problem_count; i++) {
		const struct problem *problem = &source->problems[i];
		if (file && strcmp(file, problem->file) != 0)
			continue;
		if (spoils_file(problem) || !catalog_holds_state(source))
			return error_set(err, ERROR_DAMAGED, "%s", problem->message);
		buffer_put(warnings, &problem->message, sizeof problem->message);
	}
	if (!source->document_count)
		return error_set(err, ERROR_UNSUPPORTED,
				 "%s is in no format that ckpt reads; `ckpt put` and `ckpt get` "
				 "still keep it byte for byte",
				 source->name);
	return 0;
}

int catalog_foreign_format(struct source *source, uint32_t file, const char **what,
			   struct error *err)
{
	uint8_t head[FORMAT_HEAD_BYTES] = { 0 };
	size_t size = MIN(source->files[file].size_bytes, sizeof head);
	*what = NULL;
	if (size == 0 || source->claimed[file])
		return 0;
	int rc = source_read_file(source, file, 0, head, size, err);
	if (rc == 0)
		*what = format_foreign(head);
	return rc;
}

int catalog_as_files(struct catalog *catalog, struct error *err)
{
	struct source *files;
	int rc = source_open_made_files(catalog->source, &files, err);
	if (rc <= 0)
		return rc;
	catalog->source = NULL;
	catalog_close(catalog);
	return catalog_read(files, catalog, err) < 0 ? error_code(err) : 1;
}

void catalog_close(struct catalog *catalog)
{
	source_close(catalog->source);
	arena_free(&catalog->arena);
	free(catalog->leaves);
	*catalog = (struct catalog){ 0 };
}

json_t *catalog_versions(const struct catalog *catalog)
{
	const struct source *source = catalog->source;
	json_t *versions = json_object();
	json_object_update(versions, json_object_get(source->info, "versions"));
	struct buffer text = { 0 };
	for (uint32_t i = 0; i < source->document_count; i++) {
		if (!source->documents[i].versions)
			continue;
		node_foreach(version, source->documents[i].versions) {
			if (!version->key || version->key->kind != NODE_STRING)
				continue;
			text.size = 0;
			datum_text(version, 80, &text);
			datum_json_set(&versions, version->key->text.bytes,
				       datum_json_text(version->kind == NODE_STRING
							       ? version->text.bytes
							       : buffer_text(&text)));
		}
	}
	buffer_free(&text);
	return versions;
}
