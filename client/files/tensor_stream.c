/* Runs a tensor_cursor over one box, with a buffer that suits how the tensor is laid out. */
#include "client/files/tensor_stream.h"

#include "client/tensor/strided.h"
#include "proto/limits.h"

#include <stdlib.h>
#include <sys/param.h>

#define STREAM_BYTES (8 * MIB)

/* Each buffer of a transposed tensor takes a pass over all of it, so there are fewer of them. */
#define STREAM_STRIDED_BYTES (32 * MIB)

static size_t stream_capacity(const struct tensor_read *read)
{
	const struct tensor *tensor = read->tensor;
	const struct piece *piece = tensor->pieces;
	bool plain = tensor->piece_count == 1 &&
		     strided_is_row_major(
			     (struct strided){ tensor->element_size, tensor->dims, piece->shape },
			     piece->strides);
	uint64_t capacity =
		MIN(tensor_read_bytes(read), plain ? STREAM_BYTES : STREAM_STRIDED_BYTES);
	return MAX(capacity, tensor->element_size);
}

int tensor_stream(struct source *source, const struct tensor_read *read,
		  int (*sink)(void *context, const uint8_t *bytes, size_t size, struct error *err),
		  void *context, struct error *err)
{
	size_t capacity = stream_capacity(read);
	uint8_t *bytes = malloc(capacity);
	if (!bytes)
		return error_memory(err);

	struct tensor_cursor cursor = { .reads = read, .count = 1 };
	int rc = 0;
	while (rc == 0 && cursor.index < cursor.count) {
		size_t size = 0;
		rc = tensor_cursor_read(source, &cursor, bytes, capacity, &size, err);
		if (rc == 0 && size)
			rc = sink(context, bytes, size, err);
	}
	free(bytes);
	return rc;
}
