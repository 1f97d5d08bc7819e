/* Restores tensors into the caller's arrays. Every array is checked before any is written.
 * Arrays in host memory are read into directly, and arrays on a GPU through one buffer on the
 * host. */
#include "client/lib/read/restore.h"

#include "client/tensor/cuda.h"
#include "client/tensor/strided.h"
#include "client/tensor/tensor_read.h"
#include "proto/dtype.h"
#include "proto/key.h"
#include "proto/limits.h"
#include "proto/spelling.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

#define HUGE_PAGE_BYTES (2 * MIB)
#define DEVICE_BUFFER_BYTES (32 * MIB)

struct restore {
	struct source *source;
	struct buffer host;    /* struct tensor_read */
	struct buffer device;  /* struct tensor_read */
	struct buffer streams; /* void *, for each of `device` */
};

static int shape_check(const struct tensor *tensor, const struct ckpt_tensor *array,
		       struct error *err)
{
	if (array->dims > TENSOR_DIMS_MAX || (array->dims && !array->shape))
		return error_set(err, ERROR_INVALID, "the array's shape is NULL or too long");
	const uint64_t *shape = (const uint64_t *)array->shape;
	bool fits = array->dims == tensor->dims;
	for (uint32_t d = 0; fits && d < array->dims; d++)
		fits = array->start ? shape[d] <= tensor->shape[d] : shape[d] == tensor->shape[d];
	if (fits)
		return 0;

	struct buffer text = { 0 };
	shape_spell(tensor->dims, tensor->shape, &text);
	buffer_printf(&text, ", but the array's is ");
	shape_spell(array->dims, shape, &text);
	int rc = error_set(err, ERROR_INVALID, "its shape is %s", buffer_text(&text));
	buffer_free(&text);
	return rc;
}

static bool read_is_row_major(const struct tensor_read *read)
{
	struct strided array = { read->tensor->element_size, read->tensor->dims, read->shape };
	return strided_is_row_major(array, read->strides);
}

static uint32_t element_size_of(const struct ckpt_tensor *array)
{
	const struct dtype *dtype = array->element_size ? NULL : dtype_find(array->dtype);
	return dtype ? dtype->size : array->element_size;
}

static int array_check(const struct source *source, const struct node *node,
		       const struct ckpt_tensor *array, struct tensor_read *read, struct error *err)
{
	if (node->kind != NODE_TENSOR)
		return error_set(err, ERROR_INVALID, "it is not a tensor");
	const struct tensor *tensor = node->tensor;
	if (!array->dtype || strcmp(array->dtype, tensor->dtype) != 0)
		return error_set(err, ERROR_INVALID, "its dtype is %s, but the array's is %s",
				 tensor->dtype, array->dtype ? array->dtype : "NULL");
	if (element_size_of(array) != tensor->element_size)
		return error_set(err, ERROR_INVALID,
				 "its elements have %" PRIu32 " bytes; set element_size to that",
				 tensor->element_size);
	int rc = shape_check(tensor, array, err);
	if (rc < 0)
		return rc;

	*read = (struct tensor_read){ tensor, (const uint64_t *)array->start,
				      (const uint64_t *)array->shape, array->data, array->strides };
	if (!array->data && tensor_read_bytes(read))
		return error_set(err, ERROR_INVALID, "the array's data is NULL");
	if (array->cuda && !read_is_row_major(read))
		return error_set(err, ERROR_INVALID, "an array in CUDA memory must be row-major");
	return tensor_read_check(source, read, err);
}

struct naming {
	const struct node *node;
	struct error *err;
};

static int error_name(const struct key_visit *visit, void *context)
{
	const struct naming *naming = context;
	if (visit->node != naming->node)
		return 0;
	return error_prefix(naming->err, "cannot restore \"%s\"", visit->key);
}

static int array_add(struct restore *restore, struct node *root, const struct node *node,
		     const void *given, struct error *err)
{
	if (!node)
		return error_set(err, ERROR_INVALID, "a node to restore is NULL");
	struct ckpt_tensor array;
	struct tensor_read read;
	int rc = api_options(given, &array, sizeof(array), err);
	if (rc == 0)
		rc = array_check(restore->source, node, &array, &read, err);
	if (rc < 0) {
		key_walk(root, error_name, &(struct naming){ node, err });
		return rc;
	}
	if (tensor_read_bytes(&read) == 0)
		return 0;
	buffer_put(array.cuda ? &restore->device : &restore->host, &read, sizeof(read));
	if (array.cuda)
		buffer_put(&restore->streams, &array.cuda_stream, sizeof(array.cuda_stream));
	return 0;
}

/* Asks for huge pages, so that fresh memory takes one page fault for each 2 MiB instead of 512. */
static void huge_pages_advise(const struct tensor_read *read)
{
	uint64_t size = tensor_read_bytes(read);
	size_t before = -(uintptr_t)read->out % HUGE_PAGE_BYTES;
	if (size >= before + HUGE_PAGE_BYTES && read_is_row_major(read))
		madvise((uint8_t *)read->out + before,
			(size - before) / HUGE_PAGE_BYTES * HUGE_PAGE_BYTES, MADV_HUGEPAGE);
}

/* Copies to the GPU the `size` bytes that were read from `cursor` on. */
static int device_copy(const struct restore *restore, struct tensor_cursor cursor, uint8_t *bytes,
		       size_t size, struct error *err)
{
	struct buffer copies = { 0 };
	uint64_t offset = cursor.done_elements * cursor.reads[cursor.index].tensor->element_size;
	for (size_t i = cursor.index, done = 0; done < size; i++, offset = 0) {
		struct cuda_copy copy = {
			.device = (uint8_t *)cursor.reads[i].out + offset,
			.host = bytes + done,
			.size_bytes =
				MIN(size - done, tensor_read_bytes(&cursor.reads[i]) - offset),
			.stream = BUFFER_ITEMS(&restore->streams, void *)[i],
		};
		buffer_put(&copies, &copy, sizeof(copy));
		done += copy.size_bytes;
	}
	int rc = copies.failed ? error_memory(err)
			       : cuda_copy_to_device(BUFFER_ITEMS(&copies, struct cuda_copy),
						     BUFFER_COUNT(&copies, struct cuda_copy), err);
	buffer_free(&copies);
	return rc;
}

static int device_restore(struct restore *restore, struct error *err)
{
	struct tensor_cursor cursor = {
		.reads = BUFFER_ITEMS(&restore->device, struct tensor_read),
		.count = BUFFER_COUNT(&restore->device, struct tensor_read),
	};
	if (cursor.count == 0)
		return 0;
	uint8_t *bytes = malloc(DEVICE_BUFFER_BYTES);
	int rc = bytes ? 0 : error_memory(err);
	while (rc == 0 && cursor.index < cursor.count) {
		struct tensor_cursor before = cursor;
		size_t size = 0;
		rc = tensor_cursor_read(restore->source, &cursor, bytes, DEVICE_BUFFER_BYTES, &size,
					err);
		if (rc == 0)
			rc = device_copy(restore, before, bytes, size, err);
	}
	free(bytes);
	return rc;
}

int restore_arrays(struct source *source, struct node *root, const ckpt_node *const *nodes,
		   const struct ckpt_tensor *arrays, size_t count, bool check_only,
		   struct error *err)
{
	struct restore restore = { .source = source };
	int rc = 0;
	/* The caller's structs may be of another version, and so of another size, than ours. */
	for (size_t i = 0; rc == 0 && i < count; i++)
		rc = array_add(&restore, root, (const struct node *)nodes[i],
			       (const uint8_t *)arrays + i * arrays->size, err);
	if (rc == 0 && (restore.host.failed || restore.device.failed || restore.streams.failed))
		rc = error_memory(err);
	if (rc == 0 && !check_only)
		rc = device_restore(&restore, err);
	if (rc == 0 && !check_only) {
		const struct tensor_read *reads = BUFFER_ITEMS(&restore.host, struct tensor_read);
		size_t read_count = BUFFER_COUNT(&restore.host, struct tensor_read);
		for (size_t i = 0; i < read_count; i++)
			huge_pages_advise(&reads[i]);
		rc = tensor_read_many(source, reads, read_count, err);
	}
	buffer_free(&restore.host);
	buffer_free(&restore.device);
	buffer_free(&restore.streams);
	return rc;
}
