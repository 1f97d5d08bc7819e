/* Serves parts from memory through the same scatter that a daemon's bytes go through. */
#include "tests/unit/lib/memory_parts.h"

#include "client/lib/read/scatter.h"
#include "proto/key.h"
#include "tests/unit/suite.h"

#include <stdlib.h>

static int memory_layout(struct parts *parts, uint32_t rank, struct layout *layout,
			 struct buffer *nan_counts, struct error *err)
{
	struct memory_part *part = &((struct memory *)parts)->by_rank[rank];
	layout->blobs = BUFFER_ITEMS(&part->blobs, struct blob);
	layout->blob_count = (uint32_t)BUFFER_COUNT(&part->blobs, struct blob);
	layout->root = part->root;
	for (uint32_t i = 0; i < layout->blob_count; i++)
		buffer_u64(nan_counts, 0);
	return layout_place(layout, err);
}

static void ranges_serve(const struct buffer *stream, struct scatter *scatter)
{
	struct buffer ranges = { 0 }, bytes = { 0 };
	uint64_t size = scatter_ranges(scatter, &ranges), end = 0;
	for (struct cursor in = cursor_over(ranges.data, ranges.size); in.left;) {
		uint64_t offset = cursor_u64(&in), range_bytes = cursor_u64(&in);
		if (offset < end || range_bytes == 0 || offset + range_bytes > stream->size)
			ck_abort_msg("a range is out of order, empty or outside the stream");
		buffer_put(&bytes, stream->data + offset, range_bytes);
		end = offset + range_bytes;
	}
	ck_assert_uint_eq(bytes.size, size);
	for (uint64_t at = 0, portion; at < size && test_random_below(8); at += portion) {
		portion = 1 + test_random_below(size - at);
		scatter_deliver(scatter, bytes.data + at, portion);
	}
	buffer_free(&ranges);
	buffer_free(&bytes);
}

static int memory_read(struct parts *parts, uint32_t rank, const struct stream_read *reads,
		       size_t count, struct error *err)
{
	struct memory *memory = (struct memory *)parts;
	struct scatter scatter;
	int rc = scatter_open(&scatter, reads, count, 2, err);
	if (rc < 0)
		return rc;
	while (scatter.done_bytes < scatter.size_bytes)
		ranges_serve(&memory->by_rank[rank].stream, &scatter);
	parts->bytes_read += scatter.size_bytes;
	memory->transfer_count++;
	scatter_close(&scatter);
	return 0;
}

static void memory_close(struct parts *parts)
{
	struct memory *memory = (struct memory *)parts;
	for (uint32_t rank = 0; rank < parts->count; rank++) {
		buffer_free(&memory->by_rank[rank].blobs);
		buffer_free(&memory->by_rank[rank].stream);
	}
	arena_free(&memory->arena);
	json_decref(parts->info);
	free(memory);
}

struct memory *memory_new(uint32_t ranks)
{
	static const struct parts_ops ops = {
		.layout = memory_layout,
		.read = memory_read,
		.close = memory_close,
	};
	struct memory *memory = calloc(1, sizeof(*memory));
	memory->parts = (struct parts){
		.ops = &ops,
		.info = json_pack("{s:s, s:i}", "run", "memory", "step", 1),
		.count = ranks,
	};
	for (uint32_t rank = 0; rank < ranks; rank++)
		memory->by_rank[rank].root = node_new(&memory->arena, NODE_DICT);
	return memory;
}

uint32_t memory_blob(struct memory *memory, uint32_t rank, uint64_t size_bytes)
{
	struct memory_part *part = &memory->by_rank[rank];
	struct blob blob = { "", 1, size_bytes, "", part->stream.size };
	buffer_put(&part->blobs, &blob, sizeof(blob));
	test_random_fill(buffer_extend(&part->stream, size_bytes), size_bytes);
	return (uint32_t)BUFFER_COUNT(&part->blobs, struct blob) - 1;
}

uint8_t *memory_bytes(const struct memory *memory, uint32_t rank, uint32_t blob)
{
	const struct memory_part *part = &memory->by_rank[rank];
	return part->stream.data + BUFFER_ITEMS(&part->blobs, struct blob)[blob].stream_offset;
}

void memory_add(struct memory *memory, uint32_t rank, const char *key, struct node *node)
{
	node_append(memory->by_rank[rank].root, node_new_string(&memory->arena, key), node);
}

struct node *memory_tensor(struct memory *memory, uint32_t rank, uint32_t dims,
			   const uint64_t *shape)
{
	struct node *node = node_new_tensor(&memory->arena, "float32", 4, dims, shape, 1);
	tensor_lay_out(node->tensor, memory_blob(memory, rank, tensor_bytes(node->tensor)), 0);
	return node;
}

struct source *memory_open(struct memory *memory)
{
	struct source *source = NULL;
	struct error err;
	ck_assert_msg(source_open_parts(&memory->parts, &source, &err) == 0, "%s", err.message);
	source->copy_threads = 2;
	return source;
}

struct node *source_node(struct source *source, const char *key)
{
	struct node *node = NULL;
	struct error err;
	ck_assert_msg(source_root(source, &node, &err) == 0 &&
			      key_find(node, key, &node, &err) == 0,
		      "%s", err.message);
	return node;
}
