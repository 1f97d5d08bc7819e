/* Names the tensors to export and writes their safetensors header. */
#include "client/files/export.h"

#include "client/files/saved_folder.h"
#include "client/files/tree_json.h"
#include "client/formats/formats.h"
#include "proto/frame.h"
#include "proto/key.h"
#include "proto/limits.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define METADATA_NAME "__metadata__"
#define HEADER_BYTES_MAX 100000000 /* what the safetensors library reads */

struct gathering {
	struct export_plan *plan;
	struct selection *selection;
	const struct document *document;
	bool several; /* documents */
	struct buffer text;
};

/* Puts the document's name in front of a key, as the tree of all documents has it. */
static const char *key_qualify(struct buffer *text, const struct document *document,
			       const char *key)
{
	const char *prefix = document->set ? document->set : document->name;
	text->size = 0;
	buffer_printf(text, "%s%s%s", prefix, *prefix && *key ? "." : "", key);
	return buffer_text(text);
}

/* Names in a header are UTF-8. */
static const char *name_copy(struct arena *arena, const char *name)
{
	json_t *text = json_text(name);
	const char *copy = text ? arena_string(arena, json_string_value(text)) : NULL;
	json_decref(text);
	return copy;
}

static int entry_gather(const struct key_visit *visit, void *context)
{
	struct gathering *gathering = context;
	struct export_plan *plan = gathering->plan;
	if (visit->depth == 1 && saved_folder_is_recipes(visit->node))
		return 1;
	bool selected = selection_has(gathering->selection, visit->key, '.');
	if (gathering->several)
		selected |= selection_has(
			gathering->selection,
			key_qualify(&gathering->text, gathering->document, visit->key), '.');
	if (!selected || visit->node->kind != NODE_TENSOR)
		return 0;

	struct export_entry entry = { visit->node, gathering->document,
				      name_copy(&plan->arena,
						*visit->key ? visit->key : "tensor") };
	buffer_put(&plan->entries, &entry, sizeof(entry));
	plan->count++;
	return entry.name && !plan->entries.failed ? 0 : -ENOMEM;
}

/* Where several documents have a tensor of one name, puts each document's name in front.
 * `owners` is an empty table, in which each name gets the index of its only document, or -1. */
static bool names_qualify(const struct document *documents, struct export_plan *plan,
			  json_t *owners)
{
	struct export_entry *entries = BUFFER_ITEMS(&plan->entries, struct export_entry);
	bool ok = true;
	for (size_t i = 0; ok && i < plan->count; i++) {
		const json_t *owner = json_object_get(owners, entries[i].name);
		json_int_t own = entries[i].document - documents;
		if (owner && json_integer_value(owner) != own)
			own = -1;
		ok = json_object_set_new(owners, entries[i].name, json_integer(own)) == 0;
	}

	struct buffer text = { 0 };
	for (size_t i = 0; ok && i < plan->count; i++) {
		struct export_entry *entry = &entries[i];
		if (json_integer_value(json_object_get(owners, entry->name)) >= 0)
			continue;
		const char *key = entry->node == entry->document->root ? "" : entry->name;
		entry->name = name_copy(&plan->arena, key_qualify(&text, entry->document, key));
		ok = entry->name && !text.failed;
	}
	buffer_free(&text);
	return ok;
}

/* Adds "#2", "#3" and so on to names that are still taken. `uses` is an empty table, in which
 * each name gets the number of tensors that have asked for it. */
static bool names_number(struct export_plan *plan, json_t *uses)
{
	struct export_entry *entries = BUFFER_ITEMS(&plan->entries, struct export_entry);
	struct buffer text = { 0 };
	bool ok = json_object_set_new(uses, METADATA_NAME, json_integer(1)) == 0;
	for (size_t i = 0; ok && i < plan->count; i++) {
		const char *name = entries[i].name;
		json_t *count = json_object_get(uses, name);
		while (count && !text.failed && json_object_get(uses, name)) {
			json_integer_set(count, json_integer_value(count) + 1);
			text.size = 0;
			buffer_printf(&text, "%s#%" JSON_INTEGER_FORMAT, entries[i].name,
				      json_integer_value(count));
			name = buffer_text(&text);
		}
		if (count) {
			entries[i].name = arena_string(&plan->arena, name);
			plan->renamed_count++;
		}
		ok = entries[i].name && !text.failed &&
		     json_object_set_new(uses, name, json_integer(1)) == 0;
	}
	buffer_free(&text);
	return ok;
}

/* Writes the header's metadata. transformers looks there for the format "pt". */
static void metadata_write(struct export_plan *plan)
{
	const struct export_entry *entries = BUFFER_ITEMS(&plan->entries, struct export_entry);
	struct buffer *out = &plan->header, name = { 0 };
	buffer_printf(out, "{\"" METADATA_NAME "\":{\"format\":\"pt\"");
	for (size_t i = 0; i < plan->count; i++) {
		const struct tensor *tensor = entries[i].node->tensor;
		if (safetensors_dtype_code(tensor))
			continue;
		plan->untyped_count++;
		name.size = 0;
		buffer_printf(&name, "dtype:%s", entries[i].name);
		buffer_u8(out, ',');
		json_quote(out, buffer_text(&name));
		buffer_u8(out, ':');
		json_quote(out, tensor->dtype);
	}
	buffer_u8(out, '}');
	out->failed |= name.failed;
	buffer_free(&name);
}

static void entry_write(struct export_plan *plan, const struct export_entry *entry)
{
	struct buffer *out = &plan->header;
	const struct tensor *tensor = entry->node->tensor;
	const char *spelling = safetensors_dtype_code(tensor);
	buffer_u8(out, ',');
	json_quote(out, entry->name);
	buffer_printf(out, ":{\"dtype\":\"%s\",\"shape\":[", spelling ? spelling : "U8");
	for (uint32_t d = 0; d < tensor->dims; d++)
		buffer_printf(out, "%s%" PRIu64, d ? "," : "", tensor->shape[d]);
	if (!spelling)
		buffer_printf(out, "%s%" PRIu32, tensor->dims ? "," : "", tensor->element_size);
	uint64_t start = plan->data_bytes;
	plan->data_bytes += tensor_bytes(tensor);
	buffer_printf(out, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", start,
		      plan->data_bytes);
}

/* Writes the header and decides the order of the tensors. The format allows no padding between
 * them, so the widest elements go first, which keeps every tensor aligned to its element size. */
static int header_write(const struct source *source, struct export_plan *plan, struct error *err)
{
	const struct export_entry *entries = BUFFER_ITEMS(&plan->entries, struct export_entry);
	struct buffer *out = &plan->header;
	buffer_u64(out, 0);
	metadata_write(plan);
	struct tensor_read *read = plan->reads;
	for (uint32_t width = sizeof(uint64_t); width; width /= 2) {
		for (size_t i = 0; i < plan->count; i++) {
			const struct tensor *tensor = entries[i].node->tensor;
			if ((safetensors_dtype_code(tensor) ? tensor->element_size : 1) != width)
				continue;
			if (tensor_bytes(tensor) > PART_BYTES_MAX - plan->data_bytes)
				return error_set(err, -EFBIG,
						 "%s is too large for one file, at \"%s\"",
						 source->name, entries[i].name);
			(read++)->tensor = tensor;
			entry_write(plan, &entries[i]);
		}
	}
	buffer_u8(out, '}');
	while (out->size % sizeof(uint64_t) && !out->failed)
		buffer_u8(out, ' ');
	if (out->failed)
		return error_memory(err);

	uint64_t size = out->size - sizeof(size);
	memcpy(out->data, &size, sizeof(size));
	if (size > HEADER_BYTES_MAX)
		return error_set(err, -EFBIG,
				 "%s has too many tensors for one safetensors file; choose some "
				 "with --only",
				 source->name);
	return 0;
}

/* The source's documents. In a saved folder each file that is no plain one is a document, so that
 * its tensors get the names that they would have if the folder had been put. */
static const struct document *documents_of(const struct source *source, struct arena *arena,
					   uint32_t *count)
{
	*count = source->document_count;
	if (source->kind != LAYOUT_TREE || *count != 1 ||
	    !saved_folder_is_folder(source->documents->root))
		return source->documents;
	struct node *root = source->documents->root;
	struct document *documents = arena_array(arena, root->child_count, sizeof(*documents));
	if (!documents)
		return source->documents;
	*count = 0;
	node_foreach(child, root)
		if (node_has_children(child) && child->key->kind == NODE_STRING &&
		    !saved_folder_is_recipes(child))
			documents[(*count)++] =
				(struct document){ .name = child->key->text.bytes, .root = child };
	return documents;
}

int export_plan_make(const struct source *source, struct selection *selection,
		     struct export_plan *plan, struct error *err)
{
	uint32_t count;
	const struct document *documents = documents_of(source, &plan->arena, &count);
	struct gathering gathering = { plan, selection,
				       .several = count > 1 || documents != source->documents };
	int rc = 0;
	for (uint32_t i = 0; rc == 0 && i < count; i++) {
		gathering.document = &documents[i];
		rc = key_walk(gathering.document->root, entry_gather, &gathering);
	}
	buffer_free(&gathering.text);
	rc = rc < 0 ? error_memory(err) : selection_check(selection, "key", source->name, err);
	if (rc < 0)
		return rc;

	json_t *table = json_object();
	bool named = table && (count == 1 || names_qualify(documents, plan, table)) &&
		     json_object_clear(table) == 0 && names_number(plan, table);
	json_decref(table);
	if (!named)
		return error_memory(err);

	plan->reads = arena_array(&plan->arena, plan->count, sizeof(*plan->reads));
	return plan->reads ? header_write(source, plan, err) : error_memory(err);
}

void export_plan_free(struct export_plan *plan)
{
	arena_free(&plan->arena);
	buffer_free(&plan->entries);
	buffer_free(&plan->header);
}
