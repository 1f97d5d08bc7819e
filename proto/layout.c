/* Checks layouts, and turns them into bytes and back. docs/format.md has the encoding. */
#include "proto/layout.h"

#include "proto/limits.h"

#include <stdlib.h>
#include <string.h>

void layout_free(struct layout *layout)
{
	arena_free(&layout->arena);
	*layout = (struct layout){ 0 };
}

int layout_check_blobs(uint64_t count, struct error *err)
{
	if (count > BLOBS_MAX)
		return error_set(err, ERROR_INVALID, "there are more tensors than the limit of %u",
				 BLOBS_MAX);
	return 0;
}

static int check_files(uint64_t count, struct error *err)
{
	if (count > FILES_MAX)
		return error_set(err, ERROR_INVALID, "there are more files than the limit of %u",
				 FILES_MAX);
	return 0;
}

int layout_check_bytes(uint64_t encoded_bytes, struct error *err)
{
	if (encoded_bytes > LAYOUT_BYTES_MAX)
		return error_set(err, ERROR_INVALID,
				 "the checkpoint's names and scalars exceed the limit of 224 MiB; "
				 "save large byte strings and lists as arrays");
	return 0;
}

int layout_place(struct layout *layout, struct error *err)
{
	if (layout_check_blobs(layout->blob_count, err) < 0)
		return error_code(err);
	uint64_t offset = 0;
	for (uint32_t i = 0; i < layout->blob_count; i++) {
		struct blob *blob = &layout->blobs[i];
		if (blob->element_size == 0 ? blob->size_bytes > 0
					    : blob->size_bytes % blob->element_size != 0)
			return error_set(err, ERROR_INVALID,
					 "\"%s\" is not a whole number of elements", blob->key);
		if (blob->size_bytes > PART_BYTES_MAX - offset)
			return error_set(
				err, ERROR_INVALID,
				"the checkpoint is larger than the limit of 16 TiB a rank");
		blob->stream_offset = offset;
		offset += blob->size_bytes;
	}
	layout->stream_bytes = offset;
	return 0;
}

const struct dtype *blob_dtype(const struct blob *blob)
{
	const struct dtype *dtype = dtype_find(blob->dtype);
	return dtype && dtype->size == blob->element_size ? dtype : NULL;
}

uint32_t layout_blob_at(const struct layout *layout, uint64_t stream_offset)
{
	uint32_t low = 0, high = layout->blob_count;
	while (high - low > 1) {
		uint32_t middle = low + (high - low) / 2;
		if (layout->blobs[middle].stream_offset <= stream_offset)
			low = middle;
		else
			high = middle;
	}
	return low;
}

bool file_name_is_safe(const char *name)
{
	if (strlen(name) > FILE_NAME_BYTES_MAX)
		return false;
	for (;;) {
		size_t size = strcspn(name, "/");
		if (size <= 2 && strspn(name, ".") == size)
			return false;
		if (!name[size])
			return true;
		name += size + 1;
	}
}

static void encode_text(struct buffer *out, const char *text)
{
	buffer_sized(out, text, text ? strlen(text) : 0);
}

static void encode_file(const struct file *file, struct buffer *out)
{
	encode_text(out, file->name);
	buffer_u8(out, file->kind);
	buffer_varint(out, file->mode);
	buffer_varint(out, file->extent_count);
	for (uint32_t i = 0; i < file->extent_count; i++) {
		buffer_varint(out, file->extents[i].blob);
		buffer_varint(out, file->extents[i].offset);
		buffer_varint(out, file->extents[i].size_bytes);
	}
}

int layout_encode(const struct layout *layout, struct buffer *out, struct error *err)
{
	if (check_files(layout->file_count, err) < 0)
		return error_code(err);
	size_t start = out->size;
	buffer_u8(out, layout->kind);
	buffer_varint(out, layout->blob_count);
	for (uint32_t i = 0; i < layout->blob_count; i++) {
		encode_text(out, layout->blobs[i].dtype);
		buffer_varint(out, layout->blobs[i].element_size);
		buffer_varint(out, layout->blobs[i].size_bytes);
		encode_text(out, layout->blobs[i].key);
	}

	if (layout->kind == LAYOUT_TREE) {
		int rc = tree_encode(layout->root, out, err);
		if (rc < 0)
			return rc;
	} else {
		buffer_varint(out, layout->file_count);
		for (uint32_t i = 0; i < layout->file_count; i++)
			encode_file(&layout->files[i], out);
	}
	return out->failed ? error_memory(err) : layout_check_bytes(out->size - start, err);
}

static int malformed(struct error *err, const char *what)
{
	return error_set(err, ERROR_DAMAGED, "layout: bad %s", what);
}

/* Reuses `previous` if it is the same text. NULL if memory runs out. */
static const char *decode_text(struct cursor *in, struct arena *arena, const char *previous)
{
	struct cursor text = cursor_sized(in);
	if (text.left == 0)
		return "";
	in->overrun |= memchr(text.at, 0, text.left) != NULL;
	if (previous && strlen(previous) == text.left && memcmp(previous, text.at, text.left) == 0)
		return previous;
	return arena_copy(arena, text.at, text.left);
}

/* A count of items that each take at least `item_bytes`, so that it cannot outgrow the input. */
static uint32_t decode_count(struct cursor *in, size_t item_bytes)
{
	uint64_t count = cursor_varint(in);
	in->overrun |= count > UINT32_MAX || count > in->left / item_bytes;
	return in->overrun ? 0 : (uint32_t)count;
}

static int decode_blobs(struct cursor *in, struct layout *layout, struct error *err)
{
	layout->blob_count = decode_count(in, 4);
	if (layout_check_blobs(layout->blob_count, err) < 0)
		return err->code = ERROR_DAMAGED;
	layout->blobs = arena_array(&layout->arena, layout->blob_count, sizeof(struct blob));
	if (!layout->blobs)
		return error_memory(err);
	for (uint32_t i = 0; i < layout->blob_count; i++) {
		struct blob *blob = &layout->blobs[i];
		blob->dtype = decode_text(in, &layout->arena, i ? blob[-1].dtype : NULL);
		uint64_t element_size = cursor_varint(in);
		in->overrun |= element_size > INT32_MAX;
		blob->element_size = (uint32_t)element_size;
		blob->size_bytes = cursor_varint(in);
		blob->key = decode_text(in, &layout->arena, NULL);
		if (!blob->dtype || !blob->key)
			return error_memory(err);
	}
	if (in->overrun)
		return malformed(err, "list of blobs");
	return layout_place(layout, err) < 0 ? (err->code = ERROR_DAMAGED) : 0;
}

static int decode_file(struct cursor *in, struct layout *layout, struct file *file,
		       struct error *err)
{
	file->name = decode_text(in, &layout->arena, NULL);
	uint8_t kind = cursor_u8(in);
	uint64_t mode = cursor_varint(in);
	file->extent_count = decode_count(in, 3);
	file->extents = arena_array(&layout->arena, file->extent_count, sizeof(struct extent));
	if (!file->name || !file->extents)
		return error_memory(err);
	if (strlen(file->name) > FILE_NAME_BYTES_MAX)
		return error_set(err, ERROR_DAMAGED, "a file name is over the limit of %d bytes",
				 FILE_NAME_BYTES_MAX);
	if (in->overrun || kind > FILE_FOLDER || mode > 0777 || !file_name_is_safe(file->name))
		return malformed(err, "file name, kind or mode");
	file->kind = kind;
	file->mode = (uint32_t)mode;

	for (uint32_t i = 0; i < file->extent_count; i++) {
		uint64_t blob = cursor_varint(in);
		uint64_t offset = cursor_varint(in);
		uint64_t size = cursor_varint(in);
		if (in->overrun || blob >= layout->blob_count ||
		    offset > layout->blobs[blob].size_bytes ||
		    size > layout->blobs[blob].size_bytes - offset ||
		    size > PART_BYTES_MAX - file->size_bytes)
			return malformed(err, "extent");
		file->extents[i] = (struct extent){ (uint32_t)blob, offset, size };
		file->size_bytes += size;
	}
	return 0;
}

static int decode_files(struct cursor *in, struct layout *layout, struct error *err)
{
	layout->file_count = decode_count(in, 4);
	if (check_files(layout->file_count, err) < 0)
		return err->code = ERROR_DAMAGED;
	layout->files = arena_array(&layout->arena, layout->file_count, sizeof(struct file));
	if (!layout->files)
		return error_memory(err);
	int rc = 0;
	for (uint32_t i = 0; rc == 0 && i < layout->file_count; i++)
		rc = decode_file(in, layout, &layout->files[i], err);
	return rc;
}

/* Keys and notes can hold tensors too. Stops at the first false. */
static bool each_piece(struct node *node,
		       bool (*visit)(const struct tensor *, struct piece *, void *), void *context)
{
	if (!node)
		return true;
	for (uint32_t i = 0; node->kind == NODE_TENSOR && i < node->tensor->piece_count; i++)
		if (!visit(node->tensor, &node->tensor->pieces[i], context))
			return false;
	node_foreach(child, node)
		if (!each_piece(child->key, visit, context) || !each_piece(child, visit, context))
			return false;
	return each_piece(node->notes, visit, context);
}

static bool piece_is_inside(const struct tensor *tensor, struct piece *piece, void *context)
{
	const struct layout *layout = context;
	uint64_t from, to;
	return piece->blob < layout->blob_count && piece_span(tensor, piece, &from, &to) &&
	       to <= layout->blobs[piece->blob].size_bytes;
}

static int decode(struct cursor *in, bool with_tree, struct layout *layout, struct error *err)
{
	uint8_t kind = cursor_u8(in);
	if (kind > LAYOUT_FOLDER)
		return malformed(err, "kind");
	layout->kind = kind;
	int rc = decode_blobs(in, layout, err);
	if (rc < 0 || (kind == LAYOUT_TREE && !with_tree))
		return rc;

	rc = kind == LAYOUT_TREE ? tree_decode(in, &layout->arena, &layout->root, err)
				 : decode_files(in, layout, err);
	if (rc < 0)
		return rc;
	if (in->overrun || in->left > 0)
		return malformed(err, "length");
	return each_piece(layout->root, piece_is_inside, layout) ? 0
								 : malformed(err, "tensor view");
}

int layout_decode(const void *bytes, size_t size, bool with_tree, struct layout *layout,
		  struct error *err)
{
	struct cursor in = cursor_over(bytes, size);
	int rc = decode(&in, with_tree, layout, err);
	if (rc < 0)
		layout_free(layout);
	return rc;
}

/* In one pass over the users of blobs, `numbers` learns which are used; in the next, it gives
 * their new numbers. */
struct renumbering {
	uint32_t *numbers;
	bool marking;
};

static void renumber(struct renumbering *renumbering, uint32_t *blob)
{
	if (renumbering->marking)
		renumbering->numbers[*blob] = 1;
	else
		*blob = renumbering->numbers[*blob];
}

static bool renumber_piece(const struct tensor *tensor, struct piece *piece, void *context)
{
	(void)tensor;
	renumber(context, &piece->blob);
	return true;
}

static void renumber_all(struct layout *layout, struct renumbering renumbering)
{
	each_piece(layout->root, renumber_piece, &renumbering);
	for (uint32_t f = 0; f < layout->file_count; f++)
		for (uint32_t i = 0; i < layout->files[f].extent_count; i++)
			renumber(&renumbering, &layout->files[f].extents[i].blob);
}

int layout_drop_unused(struct layout *layout, uint32_t *origins, struct error *err)
{
	uint32_t *numbers = calloc(layout->blob_count + 1, sizeof(*numbers));
	if (!numbers)
		return error_memory(err);
	renumber_all(layout, (struct renumbering){ numbers, true });

	uint32_t kept = 0;
	for (uint32_t i = 0; i < layout->blob_count; i++) {
		if (!numbers[i])
			continue;
		if (origins)
			origins[kept] = i;
		layout->blobs[kept] = layout->blobs[i];
		numbers[i] = kept++;
	}
	layout->blob_count = kept;
	renumber_all(layout, (struct renumbering){ numbers, false });
	free(numbers);
	return layout_place(layout, err);
}

struct blob_name blob_name(const struct layout *layout, uint32_t blob)
{
	for (uint32_t f = 0; f < layout->file_count; f++)
		for (uint32_t i = 0; i < layout->files[f].extent_count; i++)
			if (layout->files[f].extents[i].blob == blob)
				return (struct blob_name){ layout->blobs[blob].key,
							   layout->files[f].name };
	return (struct blob_name){ layout->blobs[blob].key, "" };
}

static int compare_tensors(const struct blob *a, const struct blob *b)
{
	int order = strcmp(a->key, b->key);
	if (order == 0)
		order = strcmp(a->dtype, b->dtype);
	return order ? order : (a->size_bytes > b->size_bytes) - (a->size_bytes < b->size_bytes);
}

static int compare_blobs(const void *left, const void *right)
{
	const struct blob *a = *(const struct blob *const *)left;
	const struct blob *b = *(const struct blob *const *)right;
	int order = compare_tensors(a, b);
	return order ? order : (a > b) - (a < b);
}

static const struct blob **blobs_sorted(const struct layout *layout, struct arena *arena)
{
	const struct blob **blobs =
		arena_array(arena, layout->blob_count + 1, sizeof(struct blob *));
	size_t count = 0;
	for (uint32_t i = 0; blobs && i < layout->blob_count; i++)
		if (blob_dtype(&layout->blobs[i]))
			blobs[count++] = &layout->blobs[i];
	if (blobs)
		qsort((void *)blobs, count, sizeof(struct blob *), compare_blobs);
	return blobs;
}

int layout_match_blobs(struct layout *own, const struct layout *other, const struct blob ***twins,
		       struct error *err)
{
	const struct blob **left = blobs_sorted(own, &own->arena),
			  **right = blobs_sorted(other, &own->arena);
	const struct blob **made =
		arena_array(&own->arena, own->blob_count + 1, sizeof(struct blob *));
	if (!left || !right || !made)
		return error_memory(err);
	while (*left && *right) {
		int order = compare_tensors(*left, *right);
		if (order == 0)
			made[*left - own->blobs] = *right;
		left += order <= 0;
		right += order >= 0;
	}
	*twins = made;
	return 0;
}

void layout_blame(const struct layout *layout, uint64_t stream_offset, struct error *err)
{
	struct blob_name name = blob_name(layout, layout_blob_at(layout, stream_offset));
	if (name.key[0] || !name.file[0])
		error_format_prefix(err, "tensor \"%s\"%s%s is damaged", name.key,
				    name.file[0] ? " of " : "", name.file);
	else
		error_format_prefix(err, "the file %s is damaged", name.file);
}
