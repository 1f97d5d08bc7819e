/* Turns reads of boxes into reads of blobs.
 *
 * A tensor is stored as pieces. Where a piece overlaps the box, the overlap is a block: one
 * strided copy from a blob to the destination. A long run of bytes that is contiguous on both
 * sides is read straight into the destination. For the rest, a span of the blob that holds many
 * short runs is read into a bounce buffer, and copied on from there. The reads are queued in a
 * batch, so that many tensors share one transfer. */
#include "client/tensor/tensor_read.h"

#include "client/tensor/coverage.h"
#include "client/tensor/parallel.h"
#include "client/tensor/strided.h"
#include "proto/dtype.h"
#include "proto/limits.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define BOUNCE_BYTES_MIN (128 * KIB)
#define BOUNCE_BYTES_MAX (32 * MIB)
#define BOUNCE_GROWTH 16
#define SPAN_BYTES_MAX (2 * MIB)
#define DIRECT_RUN_BYTES_MIN (4 * KIB)
#define BATCH_READS_MAX (1U << 17)

/* The most unwanted bytes in a row that a span may have. It is less than any chunk, so no chunk
 * is read for unwanted bytes alone. */
#define GAP_BYTES_MAX (32 * KIB)

/* The largest box. Every dimension of a block has at least two indexes, so this limit also keeps
 * their number within TENSOR_DIMS_MAX. */
#define BOX_BYTES_MAX ((uint64_t)1 << 60)

/* Dimensions are in falling order of their stride in the blob, which is never negative. */
struct block {
	uint32_t blob;
	uint32_t element_size;
	uint32_t dims;
	uint64_t offset;
	uint8_t *out;
	uint64_t shape[TENSOR_DIMS_MAX];
	int64_t from_strides[TENSOR_DIMS_MAX];
	int64_t to_strides[TENSOR_DIMS_MAX];
};

struct bounced {
	struct strided array;
	void *to;
	const void *from;
	const int64_t *to_strides, *from_strides;
};

struct batch {
	struct source *source;
	struct buffer reads;  /* struct blob_read */
	struct buffer copies; /* struct bounced */
	struct arena arena;   /* their shapes and strides */
	uint8_t *bounce;
	size_t bounce_used, bounce_capacity;
	struct error *err;
};

static void bounced_copy(void *context, size_t index)
{
	const struct bounced *copy = (const struct bounced *)context + index;
	strided_copy(copy->array, copy->to, copy->to_strides, copy->from, copy->from_strides);
}

static int batch_flush(struct batch *batch)
{
	if (batch->reads.failed || batch->copies.failed)
		return error_memory(batch->err);
	int rc = source_read_blobs(batch->source, BUFFER_ITEMS(&batch->reads, struct blob_read),
				   BUFFER_COUNT(&batch->reads, struct blob_read), batch->err);
	if (rc < 0)
		return rc;
	uint32_t threads = batch->bounce_used > SPAN_BYTES_MAX ? batch->source->copy_threads : 1;
	parallel_for(MAX(threads, 1), BUFFER_COUNT(&batch->copies, struct bounced), bounced_copy,
		     batch->copies.data);
	batch->reads.size = batch->copies.size = batch->bounce_used = 0;
	arena_free(&batch->arena);
	return 0;
}

static int batch_add(struct batch *batch, struct blob_read read)
{
	buffer_put(&batch->reads, &read, sizeof(read));
	if (BUFFER_COUNT(&batch->reads, struct blob_read) < BATCH_READS_MAX && !batch->reads.failed)
		return 0;
	return batch_flush(batch);
}

static int bounce_reserve(struct batch *batch, uint64_t size)
{
	if (size <= batch->bounce_capacity - batch->bounce_used)
		return 0;
	int rc = batch->bounce_used ? batch_flush(batch) : 0;
	/* The buffer starts small, as most reads are. Only a huge element takes it past its
	 * limit. */
	size_t wanted = MIN(MAX(size, batch->bounce_capacity) * BOUNCE_GROWTH, BOUNCE_BYTES_MAX);
	wanted = MAX(wanted, MAX(size, BOUNCE_BYTES_MIN));
	if (rc < 0 || wanted <= batch->bounce_capacity)
		return rc;
	free(batch->bounce);
	batch->bounce_capacity = wanted;
	batch->bounce = malloc(batch->bounce_capacity);
	return batch->bounce ? 0 : error_memory(batch->err);
}

/* Queues a read of the block's dimensions from `dim` on, through the bounce buffer. */
static int batch_add_span(struct batch *batch, const struct block *block, uint32_t dim,
			  uint64_t span_bytes)
{
	int rc = bounce_reserve(batch, span_bytes);
	if (rc < 0)
		return rc;
	uint32_t dims = block->dims - dim;
	size_t size = dims * sizeof(int64_t);
	uint64_t *shape = arena_array(&batch->arena, 3, size);
	if (!shape)
		return error_memory(batch->err);

	uint8_t *span = batch->bounce + batch->bounce_used;
	batch->bounce_used += span_bytes;
	struct bounced copy = {
		.array = { block->element_size, dims, memcpy(shape, block->shape + dim, size) },
		.to = block->out,
		.from = span,
		.to_strides = memcpy(shape + dims, block->to_strides + dim, size),
		.from_strides = memcpy(shape + dims + dims, block->from_strides + dim, size),
	};
	buffer_put(&batch->copies, &copy, sizeof(copy));
	return batch_add(batch, (struct blob_read){ block->blob, block->offset, span_bytes, span });
}

/* The bytes of the block's innermost run that are contiguous on both sides. */
static uint64_t run_bytes(const struct block *block)
{
	uint32_t last = block->dims - 1;
	int64_t size = block->element_size;
	if (block->dims && block->from_strides[last] == size && block->to_strides[last] == size)
		return block->shape[last] * block->element_size;
	return block->element_size;
}

/* Gives the bytes of the blob that the block's dimensions from `dim` on reach over. Sets
 * `sparse` if that range has a gap of more than GAP_BYTES_MAX. */
static uint64_t span_measure(const struct block *block, uint32_t dim, bool *sparse)
{
	uint64_t span = block->element_size;
	*sparse = false;
	for (uint32_t d = block->dims; d-- > dim;) {
		uint64_t stride = (uint64_t)block->from_strides[d];
		*sparse |= block->shape[d] > 1 && stride > span + GAP_BYTES_MAX;
		span += (block->shape[d] - 1) * stride;
	}
	return span;
}

/* Queues the block, halving it until each half is one run or a span that is small and dense. The
 * block is changed on the way, and is as it was on return. */
static int block_queue(struct batch *batch, struct block *block, uint32_t dim)
{
	while (dim < block->dims && block->shape[dim] == 1)
		dim++;
	uint64_t run = run_bytes(block);
	bool runs = run > block->element_size;
	if (dim == block->dims || (dim == block->dims - 1 && runs))
		return batch_add(batch,
				 (struct blob_read){ block->blob, block->offset, run, block->out });

	bool sparse;
	uint64_t span = span_measure(block, dim, &sparse);
	bool direct = runs && run >= DIRECT_RUN_BYTES_MIN;
	if (span == block->element_size || (!direct && !sparse && span <= SPAN_BYTES_MAX))
		return batch_add_span(batch, block, dim, span);

	uint64_t whole = block->shape[dim], half = whole / 2;
	uint64_t offset = block->offset;
	uint8_t *out = block->out;
	block->shape[dim] = half;
	int rc = block_queue(batch, block, dim);

	block->shape[dim] = whole - half;
	block->offset += half * (uint64_t)block->from_strides[dim];
	block->out += (int64_t)half * block->to_strides[dim];
	if (rc == 0)
		rc = block_queue(batch, block, dim);

	block->shape[dim] = whole;
	block->offset = offset;
	block->out = out;
	return rc;
}

static void block_set_dim(struct block *block, uint32_t dim, uint64_t count, int64_t from,
			  int64_t to)
{
	block->shape[dim] = count;
	block->from_strides[dim] = from;
	block->to_strides[dim] = to;
}

static void block_add_dim(struct block *block, uint64_t count, int64_t from, int64_t to)
{
	if (count == 1)
		return;
	if (from < 0) {
		block->offset += (count - 1) * (uint64_t)from;
		block->out += (int64_t)(count - 1) * to;
		from = -from;
		to = -to;
	}
	uint32_t at = block->dims++;
	for (; at > 0 && block->from_strides[at - 1] < from; at--)
		block_set_dim(block, at, block->shape[at - 1], block->from_strides[at - 1],
			      block->to_strides[at - 1]);
	block_set_dim(block, at, count, from, to);
}

static bool is_complex(const struct tensor *tensor)
{
	const struct dtype *dtype = dtype_find(tensor->dtype);
	return dtype && dtype->class == DTYPE_COMPLEX && dtype->size == tensor->element_size;
}

/* Swapping is a strided copy too: of single bytes, with one more dimension that runs backwards. */
static void block_swap_bytes(struct block *block, const struct tensor *tensor)
{
	uint32_t numbers = is_complex(tensor) ? 2 : 1, width = tensor->element_size / numbers;
	block->element_size = 1;
	block->out += width - 1;
	block_add_dim(block, numbers, width, width);
	block_add_dim(block, width, 1, -1);
}

static void block_merge_dims(struct block *block)
{
	uint32_t kept = 0;
	for (uint32_t d = 0; d < block->dims; d++) {
		uint64_t count = block->shape[d];
		int64_t from = block->from_strides[d], to = block->to_strides[d];
		if (kept && block->from_strides[kept - 1] == (int64_t)count * from &&
		    block->to_strides[kept - 1] == (int64_t)count * to)
			count *= block->shape[--kept];
		block_set_dim(block, kept++, count, from, to);
	}
	block->dims = kept;
}

/* `read` has its box and strides filled in. */
static int piece_queue(struct batch *batch, const struct tensor_read *read,
		       const struct piece *piece)
{
	const struct tensor *tensor = read->tensor;
	if (!piece_meets(piece, tensor->dims, read->start, read->shape))
		return 0;

	/* The arrays are filled as dimensions are added: zeroing them would dwarf a tiny tensor. */
	struct block block;
	block.blob = piece->blob;
	block.element_size = tensor->element_size;
	block.dims = 0;
	block.offset = piece->offset;
	block.out = read->out;
	for (uint32_t d = 0; d < tensor->dims; d++) {
		uint64_t from = MAX(read->start[d], piece->start[d]);
		uint64_t to =
			MIN(read->start[d] + read->shape[d], piece->start[d] + piece->shape[d]);
		block.offset += (from - piece->start[d]) * (uint64_t)piece->strides[d];
		block.out += (int64_t)(from - read->start[d]) * read->strides[d];
		block_add_dim(&block, to - from, piece->strides[d], read->strides[d]);
	}
	if (tensor->big_endian)
		block_swap_bytes(&block, tensor);
	block_merge_dims(&block);
	return block_queue(batch, &block, 0);
}

uint64_t tensor_read_bytes(const struct tensor_read *read)
{
	struct tensor box = *read->tensor;
	if (read->shape)
		box.shape = (uint64_t *)read->shape;
	return tensor_bytes(&box);
}

struct tensor_read tensor_read_boxed(const struct tensor_read *read)
{
	static const uint64_t origin[TENSOR_DIMS_MAX];
	struct tensor_read boxed = *read;
	if (!boxed.start)
		boxed.start = origin;
	if (!boxed.shape)
		boxed.shape = read->tensor->shape;
	return boxed;
}

/* Gives the read with its box and strides filled in. `row_major` is room for the strides. */
static struct tensor_read read_complete(const struct tensor_read *given, int64_t *row_major)
{
	struct tensor_read read = tensor_read_boxed(given);
	if (!read.strides) {
		strided_row_major((struct strided){ read.tensor->element_size, read.tensor->dims,
						    read.shape },
				  row_major);
		read.strides = row_major;
	}
	return read;
}

static int read_queue(struct batch *batch, const struct tensor_read *given)
{
	if (tensor_read_bytes(given) == 0)
		return 0;
	int64_t row_major[TENSOR_DIMS_MAX];
	struct tensor_read read = read_complete(given, row_major);
	const struct tensor *tensor = read.tensor;
	int rc = 0;
	for (uint32_t i = 0; rc == 0 && i < tensor->piece_count; i++)
		rc = piece_queue(batch, &read, &tensor->pieces[i]);
	return rc;
}

/* Flips the top bit of one byte in each element of the box, from dimension `dim` on. */
static void top_bits_flip(const struct tensor_read *read, uint32_t dim, uint8_t *byte)
{
	if (dim == read->tensor->dims) {
		*byte ^= 0x80;
		return;
	}
	uint64_t count = read->strides[dim] ? read->shape[dim] : 1;
	for (uint64_t i = 0; i < count; i++)
		top_bits_flip(read, dim + 1, byte + (int64_t)i * read->strides[dim]);
}

/* The elements have arrived, and are little-endian: a number's sign is in its last byte. */
static void signs_flip(const struct tensor_read *given)
{
	const struct tensor *tensor = given->tensor;
	if ((!tensor->negated && !tensor->conjugated) || tensor_read_bytes(given) == 0)
		return;
	int64_t row_major[TENSOR_DIMS_MAX];
	struct tensor_read read = read_complete(given, row_major);
	uint32_t size = tensor->element_size;
	bool pair = is_complex(tensor);
	if (tensor->negated)
		top_bits_flip(&read, 0, (uint8_t *)read.out + (pair ? size / 2 : size) - 1);
	if (pair && tensor->negated != tensor->conjugated)
		top_bits_flip(&read, 0, (uint8_t *)read.out + size - 1);
}

int tensor_read_check(const struct source *source, const struct tensor_read *given,
		      struct error *err)
{
	struct tensor_read read = tensor_read_boxed(given);
	const struct tensor *tensor = read.tensor;
	int rc = tensor_read_bytes(&read) > BOX_BYTES_MAX
			 ? error_set(err, -EOVERFLOW, "it is too large to read")
			 : coverage_check(tensor, read.start, read.shape, err);
	if (rc == 0)
		return 0;
	const char *key = tensor->piece_count ? source->blobs[tensor->pieces[0].blob].key : "";
	if (*key)
		return error_prefix(err, "tensor \"%s\" of %s", key, source->name);
	return error_prefix(err, "a tensor of %s", source->name);
}

int tensor_read_many(struct source *source, const struct tensor_read *reads, size_t count,
		     struct error *err)
{
	struct batch batch = { .source = source, .err = err };
	int rc = 0;
	for (size_t i = 0; rc == 0 && i < count; i++)
		rc = tensor_read_check(source, &reads[i], err);
	for (size_t i = 0; rc == 0 && i < count; i++)
		rc = read_queue(&batch, &reads[i]);
	if (rc == 0)
		rc = batch_flush(&batch);
	for (size_t i = 0; rc == 0 && i < count; i++)
		signs_flip(&reads[i]);
	buffer_free(&batch.reads);
	buffer_free(&batch.copies);
	arena_free(&batch.arena);
	free(batch.bounce);
	return rc;
}
