/* Reads and writes manifests. docs/format.md has the encoding. */
#include "daemon/store/manifest.h"

#include "daemon/store/stamp.h"
#include "proto/limits.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <zstd.h>

#define MAGIC "CKPTMNFT"
#define HEAD_BYTES (STAMP_BYTES + 5 * 8)
#define BLOCK_BYTES(chunks) (8 + (chunks) * sizeof(struct manifest_chunk) + 8)
#define WRITE_BYTES MIB

_Static_assert(sizeof(struct manifest_chunk) == 40, "chunks are written as they lie in memory");

static void put_head(const struct manifest_draft *contents, struct buffer *out)
{
	struct buffer plain = { 0 }, packed = { 0 };
	buffer_put(&plain, contents->layout, contents->layout_bytes);
	buffer_put(&plain, contents->nan_counts, contents->blob_count * sizeof(uint64_t));
	buffer_extend(&packed, ZSTD_compressBound(plain.size));
	out->failed |= plain.failed || packed.failed;
	size_t size = out->failed
			      ? 0
			      : ZSTD_compress(packed.data, packed.size, plain.data, plain.size, 1);
	out->failed |= ZSTD_isError(size);

	stamp_put(out, MAGIC);
	buffer_u64(out, size);
	buffer_u64(out, contents->layout_bytes);
	buffer_u64(out, contents->blob_count);
	buffer_u64(out, contents->chunk_count);
	checksum_put(out, 0);
	buffer_put(out, packed.data, size);
	checksum_put(out, HEAD_BYTES);
	buffer_free(&plain);
	buffer_free(&packed);
}

static size_t chunks_in_block(uint64_t chunk_count, uint64_t first)
{
	uint64_t left = chunk_count - first;
	return left < MANIFEST_BLOCK_CHUNKS ? left : MANIFEST_BLOCK_CHUNKS;
}

int manifest_write(struct store *store, const struct manifest_draft *contents, struct draft *draft,
		   struct error *err)
{
	int rc = draft_open(store, draft, err);
	if (rc < 0)
		return rc;

	struct buffer out = { 0 };
	put_head(contents, &out);
	for (uint64_t first = 0, written = 0;
	     rc == 0 && (written == 0 || first < contents->chunk_count);) {
		while (first < contents->chunk_count && out.size < WRITE_BYTES) {
			size_t from = out.size,
			       count = chunks_in_block(contents->chunk_count, first);
			buffer_u64(&out, first ? contents->chunks[first - 1].end : 0);
			buffer_put(&out, contents->chunks + first,
				   count * sizeof(*contents->chunks));
			checksum_put(&out, from);
			first += count;
		}
		rc = out.failed ? -ENOMEM : fs_write(draft->fd, out.data, out.size, written);
		written += out.size;
		out.size = 0;
	}
	buffer_free(&out);
	if (rc == 0)
		return 0;
	draft_discard(store, draft);
	return error_errno(err, rc, "write a manifest");
}

static int blame(struct manifest *manifest, struct error *err)
{
	return store_blame(manifest->store, STORE_KEY(SECTION_MANIFESTS, manifest->number), err);
}

/* `size` counts the checksum at the end. */
static int read_checked(struct manifest *manifest, void *bytes, size_t size, uint64_t offset,
			struct error *err)
{
	ssize_t got = fs_read(manifest->fd, bytes, size, offset);
	if (got < 0)
		error_format_errno(err, (int)got, "read");
	else if ((size_t)got < size || !checksum_holds(bytes, size))
		error_format(err, ERROR_DAMAGED, "it is damaged near byte %" PRIu64, offset);
	else
		return 0;
	return blame(manifest, err);
}

static int read_head(struct manifest *manifest, struct error *err)
{
	uint8_t head[HEAD_BYTES];
	struct fs_status status;
	ssize_t got = fs_stat(manifest->fd, "", &status);
	if (got == 0)
		got = fs_read(manifest->fd, head, sizeof(head), 0);
	if (got < 0)
		return error_errno(err, (int)got, "read");
	struct cursor in = cursor_over(head, (size_t)got);
	int rc = stamp_check(&in, MAGIC, err);
	if (rc < 0)
		return rc;

	manifest->file_bytes = status.size_bytes;
	manifest->packed_bytes = cursor_u64(&in);
	manifest->layout_bytes = cursor_u64(&in);
	uint64_t blob_count = cursor_u64(&in);
	manifest->chunk_count = cursor_u64(&in);
	manifest->blob_count = (uint32_t)blob_count;
	if (got != HEAD_BYTES || !checksum_holds(head, HEAD_BYTES) || blob_count > BLOBS_MAX ||
	    manifest->layout_bytes > LAYOUT_BYTES_MAX)
		return error_set(err, ERROR_DAMAGED, "its header is damaged");
	if (manifest->packed_bytes > status.size_bytes ||
	    manifest->chunk_count > status.size_bytes / sizeof(struct manifest_chunk))
		return error_set(err, ERROR_DAMAGED, "it is cut short");
	return 0;
}

int manifest_open(struct store *store, uint64_t number, struct manifest **manifest,
		  struct error *err)
{
	struct manifest *made = malloc(sizeof(*made));
	if (!made)
		return error_memory(err);
	*made = (struct manifest){ .store = store, .number = number, .block_index = UINT64_MAX };
	int rc = made->fd = store_open_file(store, STORE_KEY(SECTION_MANIFESTS, number), err);
	if (rc == -ENOENT)
		rc = err->code = ERROR_DAMAGED;
	if (rc >= 0 && read_head(made, err) < 0)
		rc = blame(made, err);
	if (rc < 0) {
		manifest_close(made);
		return rc;
	}
	*manifest = made;
	return 0;
}

void manifest_close(struct manifest *manifest)
{
	if (manifest)
		fs_close(manifest->fd);
	free(manifest);
}

int manifest_read_contents(struct manifest *manifest, struct buffer *out, struct error *err)
{
	size_t size = manifest->layout_bytes + manifest->blob_count * sizeof(uint64_t);
	uint8_t *plain = buffer_extend(out, size);
	uint8_t *packed = malloc(manifest->packed_bytes + 8);
	int rc = !plain || !packed ? error_memory(err)
				   : read_checked(manifest, packed, manifest->packed_bytes + 8,
						  HEAD_BYTES, err);
	if (rc == 0 && ZSTD_decompress(plain, size, packed, manifest->packed_bytes) != size) {
		error_format(err, ERROR_DAMAGED, "its layout does not decompress");
		rc = blame(manifest, err);
	}
	free(packed);
	return rc;
}

int manifest_read_layout(struct manifest *manifest, bool with_tree, struct layout *layout,
			 uint64_t **nan_counts, struct error *err)
{
	struct buffer bytes = { 0 };
	int rc = manifest_read_contents(manifest, &bytes, err);
	if (rc == 0)
		rc = layout_decode(bytes.data, manifest->layout_bytes, with_tree, layout, err);
	if (rc == 0 && layout->blob_count != manifest->blob_count)
		rc = error_set(err, ERROR_DAMAGED, "a manifest disagrees with its layout");
	if (rc == 0 && nan_counts) {
		*nan_counts =
			(void *)arena_copy(&layout->arena, bytes.data + manifest->layout_bytes,
					   bytes.size - manifest->layout_bytes);
		rc = *nan_counts ? 0 : error_memory(err);
	}
	if (rc < 0)
		layout_free(layout);
	buffer_free(&bytes);
	return rc;
}

static int load_block(struct manifest *manifest, uint64_t index, struct error *err)
{
	if (manifest->block_index == index)
		return 0;
	manifest->block_index = UINT64_MAX;
	size_t count = chunks_in_block(manifest->chunk_count, index * MANIFEST_BLOCK_CHUNKS);
	uint64_t offset = HEAD_BYTES + manifest->packed_bytes + 8 +
			  index * BLOCK_BYTES(MANIFEST_BLOCK_CHUNKS);
	int rc = read_checked(manifest, &manifest->block, BLOCK_BYTES(count), offset, err);
	if (rc < 0)
		return rc;

	uint64_t start = manifest->block.start;
	for (size_t i = 0; i < count; start = manifest->block.chunks[i++].end) {
		uint64_t end = manifest->block.chunks[i].end;
		if (end <= start || end - start > CHUNK_BYTES_MAX) {
			error_format(err, ERROR_DAMAGED, "a chunk has an impossible size");
			return blame(manifest, err);
		}
	}
	manifest->block_index = index;
	return 0;
}

int manifest_chunk_at(struct manifest *manifest, uint64_t index, struct chunk_place *chunk,
		      struct error *err)
{
	if (index >= manifest->chunk_count)
		return error_set(err, ERROR_INVALID, "the part has no chunk %" PRIu64, index);
	int rc = load_block(manifest, index / MANIFEST_BLOCK_CHUNKS, err);
	if (rc < 0)
		return rc;
	size_t slot = index % MANIFEST_BLOCK_CHUNKS;
	const struct manifest_chunk *chunks = manifest->block.chunks;
	*chunk = (struct chunk_place){ index, slot ? chunks[slot - 1].end : manifest->block.start,
				       chunks[slot].end, chunks[slot].digest };
	return 0;
}

int manifest_chunk_holding(struct manifest *manifest, uint64_t offset, struct chunk_place *chunk,
			   struct error *err)
{
	/* Reads mostly go forward, so the ends of the block at hand, and of the next, are tried
	 * before the middle. */
	uint64_t first = manifest->block_index * MANIFEST_BLOCK_CHUNKS;
	const uint64_t guesses[] = { first, first + MANIFEST_BLOCK_CHUNKS - 1,
				     first + 2 * (uint64_t)MANIFEST_BLOCK_CHUNKS - 1 };
	uint64_t low = 0, high = manifest->chunk_count;
	for (size_t round = 0; low < high; round++) {
		uint64_t index = round < 3 ? guesses[round] : low + (high - low) / 2;
		if (index < low || index >= high)
			continue;
		int rc = manifest_chunk_at(manifest, index, chunk, err);
		if (rc < 0 || (chunk->start <= offset && offset < chunk->end))
			return rc;
		if (offset < chunk->start)
			high = index;
		else
			low = index + 1;
	}
	return error_set(err, ERROR_INVALID, "the part has no byte %" PRIu64, offset);
}

int manifest_each_chunk(struct manifest *manifest,
			int (*visit)(const struct chunk_place *chunk, void *context,
				     struct error *err),
			void *context, struct error *err)
{
	int rc = 0;
	for (uint64_t i = 0; rc == 0 && i < manifest->chunk_count; i++) {
		struct chunk_place chunk;
		rc = manifest_chunk_at(manifest, i, &chunk, err);
		if (rc == 0)
			rc = visit(&chunk, context, err);
	}
	return rc;
}

int manifest_each_in_range(struct manifest *manifest, uint64_t from, uint64_t to,
			   int (*visit)(const struct chunk_place *, void *, struct error *),
			   void *context, struct error *err)
{
	int rc = 0;
	for (struct chunk_place chunk = { .end = from }; rc == 0 && chunk.end < to;) {
		rc = manifest_chunk_holding(manifest, chunk.end, &chunk, err);
		if (rc == 0)
			rc = visit(&chunk, context, err);
	}
	return rc;
}
