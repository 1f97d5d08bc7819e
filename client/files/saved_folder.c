/* Turns the recipes of a saved folder into one list of segments. */
#include "client/files/saved_folder.h"

#include "client/files/selection.h"
#include "client/formats/formats.h"
#include "client/include/ckpt.h"
#include "client/lib/read/source_stored.h"
#include "proto/key.h"

#include <string.h>

#define FILES_KEY "__files__"
#define FILE_KEY "__file__"

struct planning {
	struct saved_folder *folder;
	json_t *indexes;       /* by key, the index in `tensors` */
	struct buffer tensors; /* const struct tensor * */
	json_t *parents;       /* the folders that are listed already */
	struct error *err;
};

static const struct node *of_lowest_rank(const struct node *node)
{
	bool by_rank = node && node->kind == NODE_DICT && node->child_count && node->type &&
		       strcmp(node->type, CKPT_PER_RANK_TYPE) == 0;
	return by_rank ? node->children.first : node;
}

static const struct node *member(const struct node *parent, const char *key)
{
	return of_lowest_rank(node_child(parent, key));
}

static const char *name_of(const struct node *child)
{
	return child->key && child->key->kind == NODE_STRING ? child->key->text.bytes : "";
}

bool saved_folder_is_recipes(const struct node *child)
{
	return strcmp(name_of(child), FILES_KEY) == 0 || strcmp(name_of(child), FILE_KEY) == 0;
}

bool saved_folder_is_recipe_key(const char *key)
{
	return strncmp(key, FILE_KEY ".", strlen(FILE_KEY ".")) == 0;
}

bool saved_folder_is_folder(const struct node *root)
{
	return node_child(root, FILES_KEY) != NULL;
}

/* Of tensors whose keys are spelled alike, the first counts. */
static bool tensors_index(struct planning *planning, const struct node *node, struct buffer *key)
{
	node = of_lowest_rank(node);
	if (node->kind == NODE_TENSOR && !json_object_get(planning->indexes, buffer_text(key))) {
		size_t index = BUFFER_COUNT(&planning->tensors, struct tensor *);
		buffer_put(&planning->tensors, (const void *)&node->tensor,
			   sizeof(struct tensor *));
		if (json_object_set_new_nocheck(planning->indexes, buffer_text(key),
						json_integer((json_int_t)index)) < 0)
			return false;
	}
	size_t size = key->size;
	uint32_t index = 0;
	node_foreach(child, node) {
		if (size)
			buffer_u8(key, '.');
		key_component(child, index++, key);
		if (!tensors_index(planning, child, key))
			return false;
		key->size = size;
	}
	return !key->failed && !planning->tensors.failed;
}

/* Gives false unless the node is bytes or a uint8 tensor. */
static bool segment_of_plain(const struct node *node, struct segment *segment)
{
	if (node && node->kind == NODE_BYTES)
		*segment = (struct segment){ .size_bytes = node->text.size,
					     .text = (const uint8_t *)node->text.bytes };
	else if (node && node->kind == NODE_TENSOR && strcmp(node->tensor->dtype, "uint8") == 0)
		*segment = (struct segment){ .size_bytes = tensor_bytes(node->tensor),
					     .tensor = node->tensor };
	else
		return false;
	return true;
}

const struct node *saved_folder_plain(const struct node *child, const char **name,
				      uint64_t *size_bytes)
{
	struct segment segment;
	if (!segment_of_plain(of_lowest_rank(child), &segment))
		return NULL;
	*name = name_of(child);
	*size_bytes = segment.size_bytes;
	return of_lowest_rank(child);
}

const struct document *saved_folder_documents(const struct source *source, struct arena *arena,
					      uint32_t *count)
{
	*count = source->document_count;
	if (source->kind != LAYOUT_TREE || *count != 1 ||
	    !saved_folder_is_folder(source->documents->root))
		return source->documents;
	struct node *root = source->documents->root;
	struct document *documents = arena_array(arena, root->child_count, sizeof(*documents));
	if (!documents)
		return NULL;
	*count = 0;
	node_foreach(child, root)
		if (node_has_children(child) && *name_of(child) && !saved_folder_is_recipes(child))
			documents[(*count)++] =
				(struct document){ name_of(child), "ckptd", .root = child };
	return documents;
}

int saved_folder_unfold(struct source *source, struct error *err)
{
	struct reading reading = { 0 };
	struct arena arena = { 0 };
	uint32_t count;
	const struct document *documents = saved_folder_documents(source, &arena, &count);
	if (documents == source->documents)
		return 0;
	int rc = documents ? formats_join(documents, count, &reading, err) : error_memory(err);
	arena_free(&arena);
	if (rc < 0)
		return rc;
	((struct stored *)source)->unfolded = reading.arena;
	source->documents = reading.documents;
	source->document_count = reading.document_count;
	source->problems = reading.problems;
	source->problem_count = reading.problem_count;
	return 0;
}

/* Gives false unless the hole is well formed and its tensor is as it was saved. `earlier` has the
 * segments of the `count` holes before it. */
static bool segment_of_hole(const struct planning *planning, json_t *hole, struct segment **earlier,
			    size_t count, struct segment *segment)
{
	json_int_t offset, number;
	const char *key, *dtype;
	if (json_unpack(hole, "[II!]", &offset, &number) == 0) {
		if ((uint64_t)number >= count || !earlier[number]->tensor)
			return false;
		*segment = (struct segment){ .size_bytes = SEGMENT_CRC_BYTES,
					     .crc_of = earlier[number] };
		return true;
	}
	if (json_unpack(hole, "[IssI!]", &offset, &key, &dtype, &number) < 0)
		return false;
	const json_t *index = json_object_get(planning->indexes, key);
	if (!index)
		return false;
	const struct tensor *tensor =
		BUFFER_ITEMS(&planning->tensors, const struct tensor *)[json_integer_value(index)];
	*segment = (struct segment){ .size_bytes = (uint64_t)number, .tensor = tensor };
	return strcmp(tensor->dtype, dtype) == 0 && tensor_bytes(tensor) == segment->size_bytes;
}

/* This and the functions below give 1, or 0 if the tree does not fit, or an error. */
static int holes_plan(struct planning *planning, struct segment text, const json_t *holes)
{
	struct saved_folder *folder = planning->folder;
	if (!text.text) {
		struct tensor_read read = { .tensor = text.tensor };
		read.out = arena_array(&folder->arena, text.size_bytes + 1, 1);
		int rc = read.out ? tensor_read_many(folder->bytes.source, &read, 1, planning->err)
				  : error_memory(planning->err);
		if (rc < 0)
			return rc;
		text.text = read.out;
	}
	size_t count = json_array_size(holes);
	struct segment **filled =
		(struct segment **)arena_array(&folder->arena, count + 1, sizeof(struct segment *));
	if (!filled)
		return error_memory(planning->err);

	uint64_t at = 0;
	for (size_t i = 0; i <= count; i++) {
		json_t *hole = json_array_get(holes, i);
		uint64_t offset = hole ? (uint64_t)json_integer_value(json_array_get(hole, 0))
				       : text.size_bytes;
		struct segment segment = { 0 };
		if (offset < at || offset > text.size_bytes ||
		    (hole && !segment_of_hole(planning, hole, filled, i, &segment)))
			return 0;
		struct segment before = { .size_bytes = offset - at, .text = text.text + at };
		filled[i] = segments_add(&folder->bytes, before)
				    ? segments_add(&folder->bytes, segment)
				    : NULL;
		if (!filled[i])
			return error_memory(planning->err);
		at = offset;
	}
	return 1;
}

static int contents_plan(struct planning *planning, const struct node *content,
			 const struct node *recipe)
{
	struct saved_folder *folder = planning->folder;
	struct segment plain;
	if (!segment_of_plain(recipe ? member(recipe, "text") : content, &plain))
		return 0;
	if (!recipe)
		return segments_add(&folder->bytes, plain) ? 1 : error_memory(planning->err);

	const struct node *listed = member(recipe, "holes");
	json_t *holes = listed && listed->kind == NODE_STRING
				? json_loadb(listed->text.bytes, listed->text.size, 0, NULL)
				: NULL;
	int rc = json_is_array(holes) ? holes_plan(planning, plain, holes) : 0;
	json_decref(holes);
	return rc;
}

static int file_plan(struct planning *planning, const char *name, const struct node *content,
		     const struct node *recipe)
{
	struct saved_folder *folder = planning->folder;
	uint64_t start = folder->bytes.size_bytes;
	int rc = file_name_is_safe(name) ? contents_plan(planning, content, recipe) : 0;
	if (rc <= 0)
		return rc;

	for (const char *slash = strchr(name, '/'); slash; slash = strchr(slash + 1, '/')) {
		struct file parent = { .kind = FILE_FOLDER };
		parent.name = arena_copy(&folder->arena, name, (size_t)(slash - name));
		if (parent.name && json_object_get(planning->parents, parent.name))
			continue;
		if (json_object_set_new_nocheck(planning->parents, parent.name, json_true()) < 0)
			return error_memory(planning->err);
		buffer_put(&folder->files, &parent, sizeof(parent));
	}
	struct file file = { .name = name, .size_bytes = folder->bytes.size_bytes - start };
	buffer_put(&folder->files, &file, sizeof(file));
	return folder->files.failed ? error_memory(planning->err) : 1;
}

int saved_folder_open(struct saved_folder *folder, struct source *source,
		      struct selection *selection, struct error *err)
{
	struct node *root;
	int rc = source_root(source, &root, err);
	if (rc < 0)
		return rc;
	/* With one file, the patterns select keys, as in any tree. */
	bool is_folder = saved_folder_is_folder(root);
	const struct node *recipes = member(root, is_folder ? FILES_KEY : FILE_KEY);
	if (!recipes || (!is_folder && (selection->count || recipes->child_count != 1)))
		return 0;

	folder->bytes.source = source;
	struct planning planning = {
		.folder = folder, .indexes = json_object(), .parents = json_object(), .err = err
	};
	struct buffer key = { 0 };
	bool ready = planning.indexes && planning.parents && tensors_index(&planning, root, &key);
	rc = ready ? 1 : error_memory(err);
	node_foreach(child, is_folder ? root : recipes) {
		const char *name = name_of(child);
		if (rc > 0 && !saved_folder_is_recipes(child) &&
		    selection_has(selection, name, '/'))
			rc = file_plan(&planning, name, of_lowest_rank(child),
				       member(recipes, name));
	}
	buffer_free(&key);
	buffer_free(&planning.tensors);
	json_decref(planning.indexes);
	json_decref(planning.parents);
	return rc;
}

void saved_folder_close(struct saved_folder *folder)
{
	arena_free(&folder->arena);
	buffer_free(&folder->files);
	segments_free(&folder->bytes);
}
