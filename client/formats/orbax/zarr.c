/* Walks the grid of an array's shards, and the chunks in each. A chunk at an edge is stored whole,
 * and its piece covers only the part inside the array. */
#include "client/formats/orbax/zarr.h"
#include "client/formats/json_tree.h"
#include "client/formats/orbax/crc32c.h"

#include <string.h>

#define INDEX_ENTRY_BYTES 16
#define CHECKED_CHUNK_BYTES_MAX (16 * KIB)
#define DESCRIPTION_BYTES_MAX (64 * KIB) /* any number of arrays can name the same one */
#define ABSENT UINT64_MAX

struct walk {
	struct scan *scan;
	struct keyspace *keyspace;
	const char *name;
	bool all_stored;
	struct zarr_layout layout;
	struct tensor *tensor;
	uint64_t chunk_bytes;
	uint64_t absent_count;
	uint32_t zero_blob; /* 0, or one more than the blob of one zero element */
	struct buffer key, index;
};

/* Steps `at` through a grid in row-major order; false once it has wrapped. */
static bool advance(uint64_t *at, const uint64_t *step, const uint64_t *end, uint32_t dims)
{
	for (uint32_t d = dims; d-- > 0;) {
		at[d] += step[d];
		if (at[d] < end[d])
			return true;
		at[d] = 0;
	}
	return false;
}

/* How many cells it takes to cover a shape. It cannot overflow, since the shape's size does not. */
static uint64_t count_cells(const struct shape *shape, const struct shape *cell)
{
	uint64_t count = 1;

	for (uint32_t d = 0; d < shape->dims; d++)
		count *= (shape->sizes[d] + cell->sizes[d] - 1) / cell->sizes[d];
	return count;
}

static struct piece *add_piece(struct walk *walk, const uint64_t *start, uint32_t blob)
{
	struct piece *piece = &walk->tensor->pieces[walk->tensor->piece_count++];

	piece->blob = blob;
	for (uint32_t d = 0; d < walk->tensor->dims; d++) {
		uint64_t left = walk->tensor->shape[d] - start[d],
			 size = walk->layout.chunk.sizes[d];

		piece->start[d] = start[d];
		piece->shape[d] = size < left ? size : left;
	}
	return piece;
}

/* Adds a piece for an absent chunk. Its strides are zero, so one zero element fills it. */
static int add_absent(struct walk *walk, const uint64_t *start)
{
	static const uint8_t zeros[CHUNK_ELEMENT_BYTES_MAX];
	struct element element = walk->layout.element;
	struct storage storage = { STORAGE_MEMORY, .stored_bytes = element.size, .memory = zeros };

	if (walk->all_stored) {
		walk->absent_count++;
		return 0;
	}
	if (!walk->layout.fills_with_zero || element.size > sizeof(zeros))
		return scan_fail(walk->scan, FAULT_UNSUPPORTED, "it has a fill value other than 0");
	if (!walk->zero_blob) {
		int rc = scan_blob(walk->scan, element, element.size, &storage, &walk->zero_blob);
		if (rc < 0)
			return rc;
		walk->zero_blob++;
	}
	add_piece(walk, start, walk->zero_blob - 1);
	return 0;
}

/* TensorStore's zstd frames do not state their size, so only decoding tells it. That is done for
 * an array's first chunk if it is small; storage_read finds out about the rest. */
static int check_size(struct walk *walk, const struct storage *stored)
{
	uint64_t size = stored->stored_bytes;

	if (!storage_is_plain(stored) && size > 0) {
		if (walk->tensor->piece_count > 0 || walk->chunk_bytes > CHECKED_CHUNK_BYTES_MAX)
			return 0;

		/* Any number of arrays can name the same chunk, and it can be padded. */
		int rc = scan_work(walk->scan, size / 8);
		if (rc == 0)
			rc = scan_measure(walk->scan, stored, 2 * CHECKED_CHUNK_BYTES_MAX, &size);
		if (rc < 0)
			return error_prefix(walk->scan->err, "chunk %s", buffer_text(&walk->key));
	}
	if (size == walk->chunk_bytes)
		return 0;
	return scan_fail(walk->scan, FAULT_INCONSISTENT,
			 "chunk %s holds %s%ju bytes, but its shape and dtype need %ju",
			 buffer_text(&walk->key),
			 size == 2 * CHECKED_CHUNK_BYTES_MAX ? "at least " : "", (uintmax_t)size,
			 (uintmax_t)walk->chunk_bytes);
}

/* Lists a chunk's CRC, which follows the chunk's stored bytes and covers them. */
static int list_checksum(struct walk *walk, const struct storage *whole, uint32_t blob)
{
	struct checksum checksum = { buffer_text(&walk->key),
				     BUFFER_ITEMS(&walk->scan->storages, struct storage)[blob],
				     .is_crc32c = true };

	checksum.storage.encoding = whole->encoding;
	int rc = scan_read(walk->scan, whole, checksum.storage.stored_bytes, &checksum.crc,
			   CRC32C_BYTES);
	return rc < 0 ? rc : scan_checksum(walk->scan, checksum);
}

static int add_chunk(struct walk *walk, const uint64_t *start, struct storage whole)
{
	const struct zarr_layout *layout = &walk->layout;
	struct storage stored = whole;
	bool has_checksum = layout->chunk_checksum && whole.stored_bytes >= CRC32C_BYTES;
	uint32_t blob;

	if (has_checksum)
		stored.stored_bytes -= CRC32C_BYTES;
	stored = storage_encoded(stored, layout->encoding);

	int rc = check_size(walk, &stored);
	if (rc < 0)
		return rc;
	rc = scan_blob(walk->scan, layout->element, walk->chunk_bytes, &stored, &blob);
	if (rc == 0)
		shape_strides(&layout->chunk, layout->element.size, layout->column_major,
			      add_piece(walk, start, blob)->strides);
	return rc == 0 && has_checksum ? list_checksum(walk, &whole, blob) : rc;
}

static int bad_index(struct walk *walk)
{
	return scan_fail(walk->scan, FAULT_DAMAGED, "the index of shard %s is damaged",
			 buffer_text(&walk->key));
}

static int load_index(struct walk *walk, const struct storage *shard)
{
	const struct zarr_layout *layout = &walk->layout;
	uint64_t size = count_cells(&layout->shard, &layout->chunk) * INDEX_ENTRY_BYTES +
			(layout->index_checksum ? CRC32C_BYTES : 0);

	if (size > shard->stored_bytes)
		return bad_index(walk);

	struct storage index =
		storage_slice(shard, layout->index_first ? 0 : shard->stored_bytes - size, size);
	walk->index.size = 0;
	int rc = scan_load(walk->scan, &index, &walk->index);
	if (rc == 0 && layout->index_checksum && !crc32c_matches_trailer(walk->index.data, size))
		return bad_index(walk);
	return rc;
}

/* `shard` is NULL if it is absent, as are then all its chunks. */
static int add_inner_chunks(struct walk *walk, const uint64_t *origin, const struct storage *shard)
{
	const struct zarr_layout *layout = &walk->layout;
	uint64_t within[TENSOR_DIMS_MAX] = { 0 }, start[TENSOR_DIMS_MAX];
	uint64_t unplaced = shard ? shard->stored_bytes : 0; /* chunks do not share bytes */

	int rc = scan_charge(walk->scan, count_cells(&layout->shard, &layout->chunk));
	if (rc == 0 && shard)
		rc = load_index(walk, shard);

	struct cursor index = cursor_over(walk->index.data, walk->index.size);
	for (bool more = true; rc == 0 && more;
	     more = advance(within, layout->chunk.sizes, layout->shard.sizes, layout->shape.dims)) {
		uint64_t offset = shard ? cursor_u64(&index) : ABSENT;
		uint64_t size = shard ? cursor_u64(&index) : ABSENT;
		bool inside = true;

		for (uint32_t d = 0; d < layout->shape.dims; d++) {
			start[d] = origin[d] + within[d];
			inside &= start[d] < layout->shape.sizes[d];
		}
		if (!inside)
			continue;
		if (offset == ABSENT && size == ABSENT) {
			rc = add_absent(walk, start);
		} else if (range_fits(offset, size, shard->stored_bytes) && size <= unplaced) {
			unplaced -= size;
			rc = add_chunk(walk, start, storage_slice(shard, offset, size));
		} else {
			rc = bad_index(walk);
		}
	}
	return rc;
}

static int add_shard(struct walk *walk, const uint64_t *origin)
{
	const struct zarr_layout *layout = &walk->layout;

	walk->key.size = 0;
	buffer_printf(&walk->key, "%s/%s", walk->name, layout->key_has_c ? "c" : "");
	for (uint32_t d = 0; d < layout->shape.dims; d++)
		buffer_printf(&walk->key, "%.*s%ju", d > 0 || layout->key_has_c, &layout->separator,
			      (uintmax_t)(origin[d] / layout->shard.sizes[d]));
	if (layout->shape.dims == 0 && !layout->key_has_c)
		buffer_u8(&walk->key, '0');

	const struct keyspace_entry *entry = keyspace_find(walk->keyspace, buffer_text(&walk->key));
	if (walk->key.failed)
		return error_memory(walk->scan->err);
	if (entry && entry->lost)
		return 0;
	if (layout->sharded)
		return add_inner_chunks(walk, origin, entry ? &entry->value : NULL);
	return entry ? add_chunk(walk, origin, entry->value) : add_absent(walk, origin);
}

static int build(struct walk *walk, struct node **node)
{
	const struct zarr_layout *layout = &walk->layout;
	uint64_t origin[TENSOR_DIMS_MAX] = { 0 };
	uint64_t count = count_cells(&layout->shape, &layout->chunk);
	int rc = 0;

	if (count > BLOBS_MAX)
		return scan_fail(walk->scan, FAULT_TOO_LARGE, "it has more than %u chunks",
				 BLOBS_MAX);
	*node = scan_tensor(walk->scan, NULL, layout->element, &layout->shape, (uint32_t)count);
	if (!*node)
		return scan_failure(walk->scan);
	walk->tensor = (*node)->tensor;
	walk->tensor->piece_count = 0;
	walk->chunk_bytes = shape_bytes(&layout->chunk, layout->element.size);
	for (bool more = count > 0; rc == 0 && more;
	     more = advance(origin, layout->shard.sizes, layout->shape.sizes, layout->shape.dims))
		rc = add_shard(walk, origin);
	if (rc == 0 && walk->absent_count > 0)
		return scan_fail(walk->scan, FAULT_INCONSISTENT,
				 "%ju of its %ju chunks are missing", (uintmax_t)walk->absent_count,
				 (uintmax_t)count);
	return rc;
}

static struct keyspace_entry *find_description(struct walk *walk)
{
	for (int version = 2; version <= 3; version++) {
		walk->key.size = 0;
		buffer_printf(&walk->key, "%s/%s", walk->name,
			      version == 2 ? ZARR_V2_NAME : ZARR_V3_NAME);

		struct keyspace_entry *entry =
			keyspace_find(walk->keyspace, buffer_text(&walk->key));
		if (entry) {
			walk->layout.version = version;
			return entry;
		}
	}
	if (walk->key.failed)
		return scan_check_memory(walk->scan, NULL);
	return scan_refuse(walk->scan, FAULT_INCONSISTENT,
			   "the metadata lists this array, but it is not stored");
}

static int read_described(struct walk *walk, const struct storage *stored, struct node **node)
{
	if (stored->stored_bytes > DESCRIPTION_BYTES_MAX)
		return scan_fail(walk->scan, FAULT_TOO_LARGE,
				 "its description is larger than %ju KiB",
				 (uintmax_t)(DESCRIPTION_BYTES_MAX / KIB));

	json_t *description = json_tree_parse(walk->scan, stored);
	if (!description)
		return scan_failure(walk->scan);

	int rc = zarr_layout_parse(walk->scan, description, &walk->layout);
	json_decref(description);
	if (rc == 0)
		rc = scan_version(walk->scan, "zarr", walk->layout.version == 2 ? "2" : "3");
	return rc < 0 ? rc : build(walk, node);
}

int zarr_read(struct keyspace *keyspace, const char *name, bool all_stored, struct node **node)
{
	struct walk walk = { keyspace->scan, keyspace, name, .all_stored = all_stored };
	struct keyspace_entry *entry = find_description(&walk);
	int rc = entry ? 0 : scan_failure(walk.scan);

	*node = NULL;
	if (entry)
		entry->used = true;
	if (entry && !entry->lost)
		rc = read_described(&walk, &entry->value, node);
	buffer_free(&walk.key);
	buffer_free(&walk.index);
	return rc;
}
