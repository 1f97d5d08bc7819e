/* Digests of a state's tensors, by which ranks find out what they hold in common. A digest is of
 * the row-major elements, whatever the strides. */
#include "client/lib/core/client.h"
#include "client/lib/save/state.h"
#include "client/tensor/parallel.h"
#include "proto/limits.h"

#include <stdlib.h>
#include <sys/param.h>
#include <xxhash.h>

#define SLICE_BYTES (2 * MIB)
#define BLOCK_BYTES (32 * KIB)

struct slice {
	const struct state_array *array;
	uint64_t offset;
	size_t node;
	uint64_t digest;
};

static void slice_digest(void *context, size_t index)
{
	struct slice *slice = (struct slice *)context + index;
	const struct state_array *array = slice->array;
	uint64_t end = MIN(slice->offset + SLICE_BYTES, array->size_bytes);
	for (uint64_t at = slice->offset; at < end; at += BLOCK_BYTES) {
		uint8_t gathered[BLOCK_BYTES];
		uint64_t size = MIN(BLOCK_BYTES, end - at);
		if (array->strides)
			strided_gather(state_array_form(array), array->data, array->strides, at,
				       gathered, size);
		slice->digest = XXH3_64bits_withSeed(array->strides ? gathered : array->data + at,
						     size, slice->digest);
	}
}

static int slices_list(const ckpt_state *state, const ckpt_node *node, size_t index,
		       struct buffer *slices, struct error *err)
{
	const struct state_node *own = (const struct state_node *)node;
	if (!own || own->state != state || !own->array)
		return error_set(err, ERROR_INVALID,
				 "ckpt_digest: node %zu is not a tensor of this state", index);
	for (const struct state_array *array = own->array; array; array = array->next) {
		if (array->cuda)
			return error_set(err, ERROR_UNSUPPORTED,
					 "ckpt_digest: node %zu is in CUDA memory", index);
		for (uint64_t at = 0; at < array->size_bytes; at += SLICE_BYTES)
			buffer_put(slices, &(struct slice){ array, at, index, 0 },
				   sizeof(struct slice));
	}
	return slices->failed ? error_memory(err) : 0;
}

int ckpt_digest(ckpt_client *client, const ckpt_state *state, const ckpt_node *const *tensors,
		size_t count, uint64_t *digests)
{
	struct error *err = api_error();
	if (!client || !state || (count && (!tensors || !digests)))
		return error_set(err, ERROR_INVALID, "ckpt_digest: a required argument is NULL");
	if (!state_is_sound(state)) {
		*err = state->failure;
		return error_code(err);
	}
	struct buffer list = { 0 };
	int rc = 0;
	for (size_t i = 0; rc == 0 && i < count; i++)
		rc = slices_list(state, tensors[i], i, &list, err);
	if (rc == 0) {
		struct slice *slices = BUFFER_ITEMS(&list, struct slice);
		size_t slice_count = BUFFER_COUNT(&list, struct slice);
		parallel_for(client_options(client)->copy_threads, slice_count, slice_digest,
			     slices);
		for (size_t i = 0; i < count; i++)
			digests[i] = 0;
		for (const struct slice *slice = slices; slice_count--; slice++)
			digests[slice->node] = XXH3_64bits_withSeed(
				&slice->digest, sizeof(slice->digest), digests[slice->node]);
	}
	buffer_free(&list);
	return rc;
}
