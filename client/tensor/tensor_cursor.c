/* Reads tensors in row-major order through a buffer of any size, by cutting them into slabs: boxes
 * that follow one another in that order. */
#include "client/tensor/tensor_read.h"

#include <inttypes.h>
#include <sys/param.h>

/* The largest slab that starts `done` elements into the box and has at most `room` of them, which
 * is not 0. Gives its number of elements. */
static uint64_t slab_cut(const struct tensor_read *box, uint64_t done, uint64_t room,
			 uint64_t *start, uint64_t *shape)
{
	uint64_t elements = 1;
	bool whole = true; /* in every dimension so far */
	for (uint32_t d = box->tensor->dims; d-- > 0;) {
		uint64_t index = done % box->shape[d];
		done /= box->shape[d];
		start[d] = box->start[d] + index;
		shape[d] = whole ? MIN(box->shape[d] - index, room / elements) : 1;
		whole &= shape[d] == box->shape[d];
		elements *= shape[d];
	}
	return elements;
}

struct slabs {
	struct buffer reads; /* struct tensor_read */
	struct arena boxes;
	uint8_t *out;
	size_t room_bytes;
};

/* Gives 1 if the buffer is full. */
static int cursor_advance(struct source *source, struct tensor_cursor *cursor, struct slabs *slabs,
			  struct error *err)
{
	struct tensor_read slab = tensor_read_boxed(&cursor->reads[cursor->index]);
	const struct tensor *tensor = slab.tensor;
	uint64_t total = tensor_read_bytes(&slab) / tensor->element_size;
	uint64_t room = slabs->room_bytes / tensor->element_size, elements = total;
	if (total && room == 0)
		return 1;

	if (cursor->done_elements || total > room) {
		/* Missing elements must fail the read before any of the tensor is handed out. */
		int rc = cursor->done_elements ? 0 : tensor_read_check(source, &slab, err);
		if (rc < 0)
			return rc;
		uint64_t *box = arena_array(&slabs->boxes, 2, tensor->dims * sizeof(*box));
		if (!box)
			return error_memory(err);
		elements = slab_cut(&slab, cursor->done_elements, room, box, box + tensor->dims);
		slab.start = box;
		slab.shape = box + tensor->dims;
	}
	slab.out = slabs->out;
	slab.strides = NULL;
	buffer_put(&slabs->reads, &slab, sizeof(slab));
	slabs->out += elements * tensor->element_size;
	slabs->room_bytes -= elements * tensor->element_size;

	cursor->done_elements += elements;
	if (cursor->done_elements == total) {
		cursor->index++;
		cursor->done_elements = 0;
	}
	return slabs->reads.failed ? error_memory(err) : 0;
}

int tensor_cursor_read(struct source *source, struct tensor_cursor *cursor, uint8_t *out,
		       size_t capacity, size_t *size, struct error *err)
{
	struct slabs slabs = { .out = out, .room_bytes = capacity };
	int rc = 0;
	while (rc == 0 && cursor->index < cursor->count)
		rc = cursor_advance(source, cursor, &slabs, err);
	if (rc > 0 && slabs.room_bytes == capacity)
		rc = error_set(err, ERROR_UNSUPPORTED, "elements of %" PRIu32 " bytes are too wide",
			       cursor->reads[cursor->index].tensor->element_size);
	if (rc >= 0)
		rc = tensor_read_many(source, BUFFER_ITEMS(&slabs.reads, struct tensor_read),
				      BUFFER_COUNT(&slabs.reads, struct tensor_read), err);
	if (rc == 0)
		*size = capacity - slabs.room_bytes;
	buffer_free(&slabs.reads);
	arena_free(&slabs.boxes);
	return rc;
}
