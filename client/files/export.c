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

	struct export_entry entry = { visit->node, .document = gathering->document };
	entry.name = name_copy(&plan->arena, *visit->key ? visit->key : "tensor");
	const char *parent_type = visit->parent ? visit->parent->node->type : NULL;
	if (parent_type && strcmp(parent_type, CKPT_PER_RANK_TYPE) == 0)
		entry.rank_place = visit->index + 1;
	buffer_put(&plan->entries, &entry, sizeof(entry));
	plan->count++;
	return entry.name && !plan->entries.failed ? 0 : -ENOMEM;
}

/* Where several documents have a tensor of one name, puts each document's name in front.
 * `owners` is an empty table, in which each name gets the index of its only document, or -1. */
static bool names_qualify(struct export_plan *plan, json_t *owners)
{
	struct export_entry *entries = BUFFER_ITEMS(&plan->entries, struct export_entry);
	bool ok = true;
	for (size_t i = 0; ok && i < plan->count; i++) {
		const json_t *owner = json_object_get(owners, entries[i].name);
		json_int_t own = entries[i].document - entries->document;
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
	bool ok = json_object_set_new(uses, EXPORT_METADATA_NAME, json_integer(1)) == 0;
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

int export_gather(const struct source *source, struct selection *selection,
		  struct export_plan *plan, struct error *err)
{
	uint32_t count;
	const struct document *documents = saved_folder_documents(source, &plan->arena, &count);
	if (!documents && count)
		return error_memory(err);
	struct gathering gathering = { plan, .selection = selection };
	gathering.several = count > 1 || (count && source->kind == LAYOUT_TREE && *documents->name);
	int rc = 0;
	for (uint32_t i = 0; rc == 0 && i < count; i++) {
		gathering.document = &documents[i];
		rc = key_walk(gathering.document->root, entry_gather, &gathering);
	}
	buffer_free(&gathering.text);
	return rc < 0 ? error_memory(err) : selection_check(selection, "key", source->name, err);
}

int export_name(struct export_plan *plan, struct error *err)
{
	json_t *table = json_object();
	bool named = table && names_qualify(plan, table) && json_object_clear(table) == 0 &&
		     names_number(plan, table);
	json_decref(table);
	return named ? 0 : error_memory(err);
}

struct tensor export_entry_tensor(const struct export_entry *entry)
{
	struct tensor tensor = *entry->node->tensor;
	if (entry->cast) {
		tensor.dtype = entry->cast->name;
		tensor.element_size = entry->cast->size;
	}
	return tensor;
}

uint64_t export_untyped_count(const struct export_plan *plan)
{
	uint64_t count = 0;
	for (size_t i = 0; i < plan->count; i++) {
		struct tensor tensor =
			export_entry_tensor(&BUFFER_ITEMS(&plan->entries, struct export_entry)[i]);
		count += !safetensors_dtype_code(&tensor);
	}
	return count;
}

/* Writes the header's metadata. transformers looks there for the format "pt". */
static void metadata_write(const struct export_entry *entries, size_t count, struct buffer *out)
{
	struct buffer name = { 0 };
	buffer_printf(out, "{\"" EXPORT_METADATA_NAME "\":{\"format\":\"pt\"");
	for (size_t i = 0; i < count; i++) {
		struct tensor tensor = export_entry_tensor(&entries[i]);
		if (safetensors_dtype_code(&tensor))
			continue;
		name.size = 0;
		buffer_printf(&name, "dtype:%s", entries[i].name);
		buffer_u8(out, ',');
		json_quote(out, buffer_text(&name));
		buffer_u8(out, ':');
		json_quote(out, tensor.dtype);
	}
	buffer_u8(out, '}');
	out->failed |= name.failed;
	buffer_free(&name);
}

static void entry_write(const char *name, const struct tensor *tensor, uint64_t start,
			struct buffer *out)
{
	const char *spelling = safetensors_dtype_code(tensor);
	buffer_u8(out, ',');
	json_quote(out, name);
	buffer_printf(out, ":{\"dtype\":\"%s\",\"shape\":[", spelling ? spelling : "U8");
	for (uint32_t d = 0; d < tensor->dims; d++)
		buffer_printf(out, "%s%" PRIu64, d ? "," : "", tensor->shape[d]);
	if (!spelling)
		buffer_printf(out, "%s%" PRIu32, tensor->dims ? "," : "", tensor->element_size);
	buffer_printf(out, "],\"data_offsets\":[%" PRIu64 ",%" PRIu64 "]}", start,
		      start + tensor_bytes(tensor));
}

/* The format allows no padding between tensors, so the widest elements go first, which keeps every
 * tensor aligned to its element size. */
int export_header_write(const struct source *source, const struct export_entry *entries,
			size_t count, struct buffer *out, const struct export_entry **order,
			uint64_t *data_bytes, struct error *err)
{
	buffer_u64(out, 0);
	metadata_write(entries, count, out);
	uint64_t end = 0;
	for (uint32_t width = sizeof(uint64_t); width; width /= 2) {
		for (size_t i = 0; i < count; i++) {
			struct tensor tensor = export_entry_tensor(&entries[i]);
			if ((safetensors_dtype_code(&tensor) ? tensor.element_size : 1) != width)
				continue;
			if (tensor_bytes(&tensor) > PART_BYTES_MAX - end)
				return error_set(err, -EFBIG,
						 "%s is too large for one file, at \"%s\"",
						 source->name, entries[i].name);
			*order++ = &entries[i];
			entry_write(entries[i].name, &tensor, end, out);
			end += tensor_bytes(&tensor);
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
	*data_bytes = end;
	return 0;
}

int export_plan_make(const struct source *source, struct selection *selection,
		     struct export_plan *plan, struct error *err)
{
	if (export_gather(source, selection, plan, err) < 0 || export_name(plan, err) < 0)
		return error_code(err);
	const struct export_entry **order = (const struct export_entry **)arena_array(
		&plan->arena, plan->count, sizeof(struct export_entry *));
	plan->reads = arena_array(&plan->arena, plan->count, sizeof(*plan->reads));
	if (!order || !plan->reads)
		return error_memory(err);
	int rc = export_header_write(source, BUFFER_ITEMS(&plan->entries, struct export_entry),
				     plan->count, &plan->header, order, &plan->data_bytes, err);
	for (size_t i = 0; rc == 0 && i < plan->count; i++)
		plan->reads[i].tensor = order[i]->node->tensor;
	return rc;
}

void export_plan_free(struct export_plan *plan)
{
	arena_free(&plan->arena);
	buffer_free(&plan->entries);
	buffer_free(&plan->header);
}
