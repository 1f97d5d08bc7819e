/* TensorStore's OCDBT: a manifest names the root of a B+tree, whose leaves hold short values and
 * place long ones in data files. Tables are stored column by column, and sorted strings as what
 * each adds to the one before. */
#include "client/formats/orbax/crc32c.h"
#include "client/formats/orbax/keyspace.h"

#include <stdio.h>
#include <string.h>

#define MANIFEST_MAGIC "\x0c\xdb\x3a\x2a"
#define NODE_MAGIC "\x0c\xdb\x20\xde"
#define MAGIC_BYTES 4
#define UUID_BYTES 16
#define COMPRESSION_ZSTD 1
#define HEIGHT_MAX 32
#define STRING_BYTES_MAX 4095

/* A table of strings, and for each a length of some prefix of it. */
struct strings {
	size_t count;
	const char **texts;
	uint64_t *prefix_sizes;
};

/* A manifest or a node, being decoded. */
struct block {
	struct keyspace *keyspace;
	const char *base; /* the folder that its files are named from */
	const char *key_prefix;
	uint32_t file;
	struct cursor in;
	struct strings files; /* each prefix is the base of the nodes in that file */
};

struct reference {
	uint64_t file_id, offset, size;
};

static int damaged(const struct block *block, const char *cause)
{
	struct scan *scan = block->keyspace->scan;

	(void)scan_fail(scan, FAULT_DAMAGED, "the OCDBT index in %s %s",
			scan_name(scan, block->file), cause);
	return ERROR_DAMAGED;
}

static void *allocate(const struct block *block, size_t count, size_t size)
{
	struct keyspace *keyspace = block->keyspace;

	if (keyspace->arena.total_bytes + count * size > PARSED_BYTES_MAX)
		return scan_refuse(keyspace->scan, FAULT_TOO_LARGE,
				   "its OCDBT index needs more than %ju GiB of memory",
				   (uintmax_t)(PARSED_BYTES_MAX / GIB));
	if (scan_hold(keyspace->scan, count * size, &keyspace->held_bytes) < 0)
		return NULL;
	return scan_check_memory(keyspace->scan, arena_array(&keyspace->arena, count, size));
}

/* NULL after a failure. */
static const char *join(const struct block *block, const char *head, size_t head_size,
			const void *tail, size_t tail_size)
{
	if (head_size + tail_size > STRING_BYTES_MAX) {
		(void)damaged(block, "has too long a name");
		return NULL;
	}

	char *text = allocate(block, head_size + tail_size + 1, 1);
	if (text) {
		memcpy(text, head, head_size);
		memcpy(text + head_size, tail, tail_size);
	}
	return text;
}

/* The body stays in the keyspace's memory, since short values lie in it. */
static int unwrap(struct block *block, const struct buffer *raw, const char *magic)
{
	struct cursor in = cursor_over(raw->data, raw->size);
	const uint8_t *found = cursor_take(&in, MAGIC_BYTES);
	uint64_t size = cursor_u64(&in);
	uint64_t version = cursor_varint(&in), compression = cursor_varint(&in);

	if (in.overrun || in.left < CRC32C_BYTES || memcmp(found, magic, MAGIC_BYTES) != 0 ||
	    size != raw->size)
		return damaged(block, "has a bad header");
	if (!crc32c_matches_trailer(raw->data, raw->size))
		return damaged(block, "fails its checksum");
	if (version != 0 || compression > COMPRESSION_ZSTD)
		return scan_fail(block->keyspace->scan, FAULT_UNSUPPORTED,
				 "its OCDBT index is of a newer version");

	struct storage body = { compression ? STORAGE_ZSTD : STORAGE_MEMORY, block->file,
				.stored_bytes = in.left - CRC32C_BYTES, .memory = in.at };
	struct buffer plain = { 0 };
	int rc = scan_load(block->keyspace->scan, &body, &plain);
	uint8_t *kept = rc == 0 ? allocate(block, plain.size + 1, 1) : NULL;
	if (kept)
		block->in = cursor_over(memcpy(kept, plain.data, plain.size), plain.size);
	buffer_free(&plain);
	return kept ? 0 : scan_failure(block->keyspace->scan);
}

static int load(struct block *block, const struct storage *span, const char *magic)
{
	struct buffer raw = { 0 };

	block->file = span->file;
	int rc = scan_load(block->keyspace->scan, span, &raw);
	if (rc == 0)
		rc = unwrap(block, &raw, magic);
	buffer_free(&raw);
	return rc;
}

static int read_column(struct block *block, uint64_t count, uint64_t **column)
{
	if (block->in.overrun || count > block->in.left)
		return damaged(block, "ends inside a table");
	*column = allocate(block, count + 1, sizeof(**column));
	if (!*column)
		return scan_failure(block->keyspace->scan);
	for (uint64_t i = 0; i < count; i++)
		(*column)[i] = cursor_varint(&block->in);
	return block->in.overrun ? damaged(block, "ends inside a table") : 0;
}

/* Charges the budget for a table's strings. Shared prefixes let a few bytes stand for a long
 * string. */
static int afford_strings(const struct block *block, uint64_t count, const uint64_t *shared)
{
	uint64_t bytes = 0;

	for (size_t i = 0; i + 1 < count; i++)
		bytes += shared[i] <= STRING_BYTES_MAX ? shared[i] : 0;
	return scan_afford(block->keyspace->scan, bytes);
}

static int read_strings(struct block *block, bool with_prefixes, struct strings *strings)
{
	uint64_t count = cursor_varint(&block->in), *shared, *added;
	const char *previous = "";

	int rc = read_column(block, count ? count - 1 : 0, &shared);
	if (rc == 0)
		rc = afford_strings(block, count, shared);
	if (rc == 0)
		rc = read_column(block, count, &added);
	if (rc == 0 && with_prefixes)
		rc = read_column(block, count, &strings->prefix_sizes);
	if (rc != 0)
		return rc;
	strings->count = count;
	strings->texts = (const char **)allocate(block, count + 1, sizeof(void *));
	for (size_t i = 0; strings->texts && i < count; i++) {
		uint64_t kept = i > 0 ? shared[i - 1] : 0;
		const uint8_t *tail = cursor_take(&block->in, added[i]);

		if (block->in.overrun || kept > strlen(previous))
			return damaged(block, "has a bad table of names");
		previous = strings->texts[i] = join(block, previous, kept, tail, added[i]);
		if (!previous)
			return scan_failure(block->keyspace->scan);
		if (with_prefixes && strings->prefix_sizes[i] > strlen(previous))
			return damaged(block, "has a bad table of names");
	}
	return strings->texts ? 0 : scan_failure(block->keyspace->scan);
}

/* Gives the file's name even if it fails, unless the reference itself is bad. */
static int resolve(const struct block *block, struct reference reference, struct storage *span,
		   char name[FILE_NAME_BYTES_MAX + 1])
{
	struct scan *scan = block->keyspace->scan;

	*name = '\0';
	if (reference.file_id >= block->files.count)
		return damaged(block, "refers to a file that it does not list");
	(void)snprintf(name, FILE_NAME_BYTES_MAX + 1, "%s%s", block->base,
		       block->files.texts[reference.file_id]);

	uint32_t file = scan_find(scan, "", name);
	if (file == NO_FILE)
		return scan_fail(scan, FAULT_MISSING_FILE, "the data file %s is missing", name);

	struct storage whole = scan_whole_file(scan, file);
	if (!range_fits(reference.offset, reference.size, whole.stored_bytes))
		return scan_fail(scan, FAULT_TRUNCATED,
				 "the data file %s should reach byte %ju, but has only %ju bytes",
				 name, (uintmax_t)(reference.offset + reference.size),
				 (uintmax_t)whole.stored_bytes);
	*span = storage_slice(&whole, reference.offset, reference.size);
	return 0;
}

static int place_value(const struct block *block, struct reference reference,
		       struct keyspace_entry *entry)
{
	char name[FILE_NAME_BYTES_MAX + 1];
	int rc = resolve(block, reference, &entry->value, name);

	entry->lost = rc < 0;
	return *name ? scan_report(block->keyspace->scan, rc, name, "", false) : rc;
}

static int read_leaf(struct block *block, const struct strings *keys)
{
	uint64_t *sizes, *indirect, *file_ids, *offsets, placed = 0;

	int rc = read_column(block, keys->count, &sizes);
	if (rc == 0)
		rc = read_column(block, keys->count, &indirect);
	for (size_t i = 0; rc == 0 && i < keys->count; i++)
		placed += indirect[i] != 0;
	if (rc == 0)
		rc = read_column(block, placed, &file_ids);
	if (rc == 0)
		rc = read_column(block, placed, &offsets);

	for (size_t i = 0; rc == 0 && i < keys->count; i++) {
		struct keyspace_entry entry = {
			.key = join(block, block->key_prefix, strlen(block->key_prefix),
				    keys->texts[i], strlen(keys->texts[i])),
			.value = { STORAGE_MEMORY, block->file, .stored_bytes = sizes[i] },
		};

		if (!entry.key)
			return scan_failure(block->keyspace->scan);
		if (indirect[i])
			rc = place_value(block,
					 (struct reference){ *file_ids++, *offsets++, sizes[i] },
					 &entry);
		else
			entry.value.memory = cursor_take(&block->in, sizes[i]);
		if (rc == 0)
			rc = block->in.overrun ? damaged(block, "ends inside a value")
					       : keyspace_add(block->keyspace, &entry);
	}
	return rc;
}

/* Three columns, of which the caller takes a row at a time. */
struct references {
	uint64_t *file_ids, *offsets, *sizes;
};

static int read_references(struct block *block, uint64_t count, struct references *references)
{
	int rc = read_column(block, count, &references->file_ids);

	if (rc == 0)
		rc = read_column(block, count, &references->offsets);
	return rc < 0 ? rc : read_column(block, count, &references->sizes);
}

static struct reference reference_at(const struct references *references, size_t row)
{
	return (struct reference){ references->file_ids[row], references->offsets[row],
				   references->sizes[row] };
}

static int read_node(const struct block *parent, struct reference reference, uint8_t height,
		     const char *key_prefix);

static int read_interior(struct block *block, const struct strings *keys, uint8_t height)
{
	struct references children;
	int rc = read_references(block, keys->count, &children);

	for (size_t i = 0; rc == 0 && i < keys->count; i++) {
		const char *prefix = join(block, block->key_prefix, strlen(block->key_prefix),
					  keys->texts[i], keys->prefix_sizes[i]);

		rc = prefix ? read_node(block, reference_at(&children, i), height - 1, prefix)
			    : scan_failure(block->keyspace->scan);
	}
	return rc;
}

/* The height falls at each level, which bounds the recursion. No node is empty and keys must
 * rise, which bounds the work however nodes are shared. */
static int read_node(const struct block *parent, struct reference reference, uint8_t height,
		     const char *key_prefix)
{
	struct block block = { .keyspace = parent->keyspace, .key_prefix = key_prefix };
	char name[FILE_NAME_BYTES_MAX + 1];
	struct storage span = { 0 };
	struct strings keys = { 0 };

	int rc = resolve(parent, reference, &span, name);
	if (rc == 0)
		rc = load(&block, &span, NODE_MAGIC);
	if (rc < 0)
		return rc;
	block.base = join(parent, parent->base, strlen(parent->base),
			  parent->files.texts[reference.file_id],
			  parent->files.prefix_sizes[reference.file_id]);
	if (!block.base)
		return scan_failure(block.keyspace->scan);
	if (cursor_u8(&block.in) != height || height > HEIGHT_MAX)
		return damaged(&block, "has a node of the wrong height");
	rc = read_strings(&block, true, &block.files);
	if (rc == 0)
		rc = read_strings(&block, height > 0, &keys);
	if (rc < 0)
		return rc;
	if (keys.count == 0)
		return damaged(&block, "has an empty node");
	return height > 0 ? read_interior(&block, &keys, height) : read_leaf(&block, &keys);
}

static int skip_configuration(struct block *manifest)
{
	struct cursor *in = &manifest->in;

	cursor_take(in, UUID_BYTES);
	if (cursor_varint(in) != 0)
		return scan_fail(manifest->keyspace->scan, FAULT_UNSUPPORTED,
				 "its OCDBT manifest is of the numbered kind");
	cursor_varint(in); /* the longest inline value */
	cursor_varint(in); /* the largest node */
	cursor_u8(in);	   /* the arity of the tree of versions */
	if (cursor_varint(in) == COMPRESSION_ZSTD)
		cursor_u32(in); /* the level */
	return 0;
}

/* The manifest itself lists the latest versions of the tree, with the newest last. */
int keyspace_open_ocdbt(struct keyspace *keyspace, const char *folder, uint32_t manifest)
{
	struct block block = { .keyspace = keyspace, .base = folder };
	struct storage whole = scan_whole_file(keyspace->scan, manifest);
	struct references roots;
	uint64_t *generations;

	int rc = load(&block, &whole, MANIFEST_MAGIC);
	if (rc == 0)
		rc = skip_configuration(&block);
	if (rc == 0)
		rc = read_strings(&block, true, &block.files);
	if (rc < 0)
		return rc;

	uint64_t count = cursor_varint(&block.in);
	rc = count ? read_column(&block, count, &generations) : damaged(&block, "has no version");
	if (rc < 0)
		return rc;

	const uint8_t *heights = cursor_take(&block.in, count);
	rc = read_references(&block, count, &roots);
	if (rc < 0)
		return rc;
	if (roots.offsets[count - 1] == UINT64_MAX)
		return 0; /* an empty tree has no root */
	return read_node(&block, reference_at(&roots, count - 1), heights[count - 1], "");
}
