/* Checks an array that is to be saved, so that copying it can take its numbers on trust. */
#include "client/lib/save/state.h"

#include "proto/dtype.h"
#include "proto/limits.h"

#include <string.h>

static int resolve_dtype(ckpt_state *state, struct ckpt_tensor *given, struct error *err)
{
	if (!given->dtype)
		return error_set(err, ERROR_INVALID, "the tensor has no dtype");
	const struct dtype *known = dtype_find(given->dtype);
	if (known && given->element_size && given->element_size != known->size)
		return error_set(err, ERROR_INVALID, "an element of %s has %u bytes, not %u",
				 known->name, known->size, given->element_size);
	if (known) {
		given->dtype = known->name;
		given->element_size = known->size;
		return 0;
	}

	if (given->dtype[0] == '\0' || given->element_size == 0 || given->element_size > INT32_MAX)
		return error_set(
			err, ERROR_INVALID,
			"\"%s\" is not a known dtype such as \"float32\"; a dtype of your own "
			"needs a name, and an element_size below 2 GiB",
			given->dtype);
	given->dtype = state_intern(state, given->dtype, &state->last_dtype);
	return given->dtype ? 0 : error_memory(err);
}

/* Extents of 0 count as 1, so that the strides of an empty array are in range too. */
static int check_shape(const struct ckpt_tensor *given, const int64_t *shape, struct error *err)
{
	int64_t bytes = given->element_size;
	for (uint32_t d = 0; d < given->dims; d++) {
		if (shape[d] < 0)
			return error_set(
				err, ERROR_INVALID,
				"dimension %u of the tensor is %lld, and cannot be negative", d,
				(long long)shape[d]);
		if (shape[d] && __builtin_mul_overflow(bytes, shape[d], &bytes))
			return error_set(err, ERROR_INVALID,
					 "the tensor's shape overflows 64 bits of bytes");
	}
	return 0;
}

static int check_box(const struct ckpt_tensor *given, struct error *err)
{
	if (given->dims > TENSOR_DIMS_MAX)
		return error_set(err, ERROR_INVALID,
				 "the tensor has %u dimensions, and the limit is %d", given->dims,
				 TENSOR_DIMS_MAX);
	if (given->dims && !given->shape)
		return error_set(err, ERROR_INVALID, "the tensor has dimensions but no shape");
	if (given->dims && !given->start != !given->global_shape)
		return error_set(err, ERROR_INVALID, "a shard needs both start and global_shape");

	int rc = check_shape(given, given->shape, err);
	if (rc < 0 || !given->global_shape)
		return rc;
	rc = check_shape(given, given->global_shape, err);
	for (uint32_t d = 0; rc == 0 && d < given->dims; d++)
		if (given->start[d] < 0 ||
		    given->start[d] > given->global_shape[d] - given->shape[d])
			rc = error_set(
				err, ERROR_INVALID,
				"the shard has %lld elements from %lld in dimension %u, where "
				"the whole has %lld",
				(long long)given->shape[d], (long long)given->start[d], d,
				(long long)given->global_shape[d]);
	return rc;
}

static struct tensor *tensor_new(struct arena *arena, const struct ckpt_tensor *given)
{
	struct node *node = node_new_tensor(arena, given->dtype, given->element_size, given->dims,
					    (const uint64_t *)given->shape, 1);
	if (!node)
		return NULL;
	struct tensor *tensor = node->tensor;
	tensor_lay_out(tensor, 0, 0);
	for (uint32_t d = 0; given->global_shape && d < given->dims; d++) {
		tensor->shape[d] = given->global_shape[d];
		tensor->pieces[0].start[d] = given->start[d];
	}
	return tensor;
}

static int keep_strides(struct arena *arena, const struct ckpt_tensor *given,
			struct state_array *array, struct error *err)
{
	if (given->cuda)
		return error_set(err, ERROR_UNSUPPORTED,
				 "a CUDA tensor must be row-major; save a contiguous copy of it");
	int64_t *strides = arena_array(arena, given->dims, sizeof(*strides));
	if (!strides)
		return error_memory(err);

	uint64_t reach = 0;
	for (uint32_t d = 0; d < given->dims; d++) {
		strides[d] = given->shape[d] > 1 ? given->strides[d] : 0;
		uint64_t span = strides[d] < 0 ? -(uint64_t)strides[d] : (uint64_t)strides[d];
		if (__builtin_mul_overflow(span, given->shape[d], &span) ||
		    __builtin_add_overflow(reach, span, &reach) || reach > INT64_MAX)
			return error_set(err, ERROR_INVALID,
					 "the tensor's strides overflow 64 bits");
	}
	array->strides = strides;
	return 0;
}

int state_array_new(ckpt_state *state, const struct ckpt_tensor *given, struct state_array **array,
		    struct error *err)
{
	struct ckpt_tensor own;
	int rc = api_options(given, &own, sizeof(own), err);
	if (rc == 0)
		rc = resolve_dtype(state, &own, err);
	if (rc == 0)
		rc = check_box(&own, err);
	if (rc == 0)
		rc = layout_check_blobs(++state->array_count, err);
	if (rc < 0)
		return rc;

	struct arena *arena = &state->layout.arena;
	struct state_array *made = arena_array(arena, 1, sizeof(*made));
	if (!made || !(made->tensor = tensor_new(arena, &own)))
		return error_memory(err);
	made->data = own.data;
	made->cuda = own.cuda;
	made->cuda_stream = own.cuda_stream;
	made->size_bytes = own.element_size;
	for (uint32_t d = 0; d < own.dims; d++)
		made->size_bytes *= own.shape[d];

	if (made->size_bytes && !own.data)
		return error_set(err, ERROR_INVALID, "the tensor's data is NULL");
	if (!strided_is_row_major(state_array_form(made), own.strides))
		rc = keep_strides(arena, &own, made, err);
	if (rc == 0)
		*array = made;
	return rc;
}

static bool same_whole(const struct tensor *a, const struct tensor *b)
{
	return strcmp(a->dtype, b->dtype) == 0 && a->element_size == b->element_size &&
	       a->dims == b->dims &&
	       (a->dims == 0 || memcmp(a->shape, b->shape, a->dims * sizeof(*a->shape)) == 0);
}

int state_array_extend(ckpt_state *state, struct state_array *first,
		       const struct ckpt_tensor *given, struct error *err)
{
	struct tensor *tensor = first->tensor;
	struct state_array *made = NULL;
	int rc = state_array_new(state, given, &made, err);
	if (!made)
		return rc;
	if (tensor->piece_count == 0 || !same_whole(tensor, made->tensor))
		return error_set(err, ERROR_INVALID,
				 "a further shard needs the dtype and global_shape of the first, "
				 "which must not be omitted");

	/* The list of pieces grows by doubling, so it is full whenever the count is a power of
	 * two. */
	uint32_t count = tensor->piece_count;
	if ((count & (count - 1)) == 0) {
		struct piece *grown =
			arena_array(&state->layout.arena, 2UL * count, sizeof(*grown));
		if (!grown)
			return error_memory(err);
		tensor->pieces = memcpy(grown, tensor->pieces, count * sizeof(*grown));
	}
	tensor->pieces[tensor->piece_count++] = made->tensor->pieces[0];
	made->tensor = tensor;
	made->piece = count;
	made->next = first->next;
	first->next = made;
	return 0;
}
