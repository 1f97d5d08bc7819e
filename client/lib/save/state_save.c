/* Saves a state: gives each array a blob, and copies them all into the window, which is the
 * memory shared with the daemon. This copy is the time that a trainer waits. */
#include "client/lib/core/lineage.h"
#include "client/lib/save/save.h"
#include "client/lib/save/state.h"
#include "client/tensor/parallel.h"
#include "proto/key.h"
#include "proto/limits.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

/* Threads take slices of the stream, not tensors, so one huge tensor is shared out as evenly as a
 * million tiny ones. */
#define SLICE_BYTES (2 * MIB)

#define UNCACHED_STREAM_BYTES_MIN (16 * MIB)
#define UNCACHED_RUN_BYTES_MIN (4 * KIB)

struct filling {
	const ckpt_state *state;
	uint32_t threads;
	uint64_t offset, size; /* of the stream */
	uint8_t *out;
	const struct ckpt_overlap *overlap; /* or NULL */
	bool *is_late;			    /* by blob, during fill_early */
};

static int place_array(const struct key_visit *visit, void *context)
{
	ckpt_state *state = context;
	const struct state_node *node = (const struct state_node *)visit->node;
	struct state_array *array = node->array;
	if (!node->has_tensor)
		return KEY_SKIP;
	if (!array || array->edition == state->edition || array->tensor->piece_count == 0)
		return 0;
	for (; array; array = array->next) {
		array->edition = state->edition;
		array->tensor->pieces[array->piece].blob = BUFFER_COUNT(&state->blobs, struct blob);
		struct blob blob = {
			.dtype = array->tensor->dtype,
			.element_size = array->tensor->element_size,
			.size_bytes = array->size_bytes,
			.key = state_intern(state, visit->key, &array->key),
		};
		buffer_put(&state->blobs, &blob, sizeof(blob));
		buffer_put(&state->arrays, &array, sizeof(struct state_array *));
		if (!blob.key || state->blobs.failed || state->arrays.failed)
			return -ENOMEM;
		if (array->cuda && array->size_bytes && !state->device_pointer)
			state->device_pointer = array->data;
	}
	return 0;
}

/* Gives each array a blob and a place in the stream, unless the tree is unchanged since the last
 * save. It walks the tree, so a tensor that was never attached is not stored. */
static int state_place(ckpt_state *state, struct error *err)
{
	if (state->failure.code < 0) {
		*err = state->failure;
		return error_code(err);
	}
	if (state->placed_edition == state->edition)
		return 0;
	if (((const struct state_node *)state->layout.root)->parent)
		return error_set(err, ERROR_INVALID,
				 "the state's root is attached under another node");

	state->edition++;
	state->device_pointer = NULL;
	buffer_free(&state->blobs);
	buffer_free(&state->arrays);
	if (key_walk(state->layout.root, place_array, state) < 0)
		return error_memory(err);
	state->layout.blobs = BUFFER_ITEMS(&state->blobs, struct blob);
	state->layout.blob_count = BUFFER_COUNT(&state->blobs, struct blob);
	int rc = layout_place(&state->layout, err);
	if (rc == 0)
		state->placed_edition = state->edition;
	return rc;
}

/* The part of one array that a range of the stream starts with. */
struct span {
	const struct state_array *array;
	uint64_t within, size;
};

/* `*blob` is at or before the one that holds `offset`, and is moved to it. */
static struct span span_at(const ckpt_state *state, uint32_t *blob, uint64_t offset, uint64_t end)
{
	const struct blob *blobs = state->layout.blobs;
	while (blobs[*blob].stream_offset + blobs[*blob].size_bytes <= offset)
		++*blob;
	uint64_t within = offset - blobs[*blob].stream_offset;
	return (struct span){ BUFFER_ITEMS(&state->arrays, struct state_array *)[*blob], within,
			      MIN(blobs[*blob].size_bytes - within, end - offset) };
}

static void fill_slice(void *context, size_t index)
{
	const struct filling *filling = context;
	const struct layout *layout = &filling->state->layout;
	uint64_t at = filling->offset + index * SLICE_BYTES;
	uint64_t end = MIN(at + SLICE_BYTES, filling->offset + filling->size);
	bool large = layout->stream_bytes >= UNCACHED_STREAM_BYTES_MIN;

	for (uint32_t blob = layout_blob_at(layout, at); at < end;) {
		struct span span = span_at(filling->state, &blob, at, end);
		const struct state_array *array = span.array;
		uint8_t *out = filling->out + (at - filling->offset);
		at += span.size;
		if (array->cuda || (filling->is_late && filling->is_late[blob]))
			continue;
		if (large && !array->strides && span.size >= UNCACHED_RUN_BYTES_MIN)
			copy_uncached(out, array->data + span.within, span.size);
		else
			strided_gather(state_array_form(array), array->data, array->strides,
				       span.within, out, span.size);
	}
}

/* Copies the arrays that are on a GPU. This runs on the caller's thread, since a CUDA stream's
 * handle may mean "the calling thread's own stream". */
static int fill_from_devices(const struct filling *filling, struct error *err)
{
	struct buffer copies = { 0 };
	uint64_t at = filling->offset, end = at + filling->size;
	for (uint32_t blob = layout_blob_at(&filling->state->layout, at); at < end;) {
		struct span span = span_at(filling->state, &blob, at, end);
		struct cuda_copy copy = {
			.device = (void *)(span.array->data + span.within),
			.host = filling->out + (at - filling->offset),
			.size_bytes = span.size,
			.stream = span.array->cuda_stream,
		};
		if (span.array->cuda && !(filling->is_late && filling->is_late[blob]))
			buffer_put(&copies, &copy, sizeof(copy));
		at += span.size;
	}
	int rc = copies.failed ? error_memory(err)
			       : cuda_copy_to_host(BUFFER_ITEMS(&copies, struct cuda_copy),
						   BUFFER_COUNT(&copies, struct cuda_copy), err);
	buffer_free(&copies);
	return rc;
}

/* Devices go first: their streams may still be writing into pinned host tensors of this state. */
static int fill(void *context, uint64_t offset, uint8_t *out, uint64_t size, struct error *err)
{
	struct filling *filling = context;
	filling->offset = offset;
	filling->size = size;
	filling->out = out;
	int rc = filling->state->device_pointer ? fill_from_devices(filling, err) : 0;
	if (rc == 0)
		parallel_for(filling->threads, howmany(size, SLICE_BYTES), fill_slice, filling);
	return rc;
}

static int fill_early(void *context, struct late_copy *late, struct error *err)
{
	struct filling *filling = context;
	const struct layout *layout = &filling->state->layout;
	late->overlap = filling->overlap;
	late->threads = filling->threads;
	if (!(filling->is_late = calloc(layout->blob_count + 1, sizeof(bool))))
		return error_memory(err);
	for (size_t i = 0; i < layout->blob_count; i++) {
		const struct state_array *array =
			BUFFER_ITEMS(&filling->state->arrays, struct state_array *)[i];
		struct cuda_copy copy = { (void *)array->data,
					  late->window + layout->blobs[i].stream_offset,
					  array->size_bytes, array->cuda_stream };
		filling->is_late[i] = !array->strides && late_copy_add(late, copy, array->cuda);
	}
	int rc = fill(filling, 0, late->window, layout->stream_bytes, err);
	free(filling->is_late);
	filling->is_late = NULL;
	return rc < 0 ? rc : late_copy_seal(late, err);
}

static int input_of(const ckpt_client *client, ckpt_state *state, struct filling *filling,
		    struct save_input *input, struct error *err)
{
	if (!client || !state)
		return error_set(err, ERROR_INVALID, "the client or the state is NULL");
	int rc = state_place(state, err);
	if (rc < 0)
		return rc;
	*filling =
		(struct filling){ .state = state, .threads = client_options(client)->copy_threads };
	*input = (struct save_input){
		.layout = &state->layout,
		.fill = fill,
		.context = filling,
		.device_pointer = state->device_pointer,
	};
	return 0;
}

int ckpt_save_start(ckpt_client *client, const char *run, int64_t step, ckpt_state *state,
		    const struct ckpt_save_options *options, ckpt_save **save)
{
	struct error *err = api_error();
	struct ckpt_save_options own;
	struct filling filling;
	struct save_input input;
	json_t *description = NULL;
	int rc = input_of(client, state, &filling, &input, err);
	if (rc == 0)
		rc = api_options(options, &own, sizeof(own), err);
	if (rc == 0)
		rc = save_describe(run, step, &own, &description, err);
	if (rc == 0) {
		filling.overlap = own.overlap;
		input.fill_early = own.overlap && own.overlap->range_count ? fill_early : NULL;
		input.lineage = own.lineage ? own.lineage : client_lineage(client, run);
		rc = lineage_describe(client, input.lineage, &own, description, err);
	}
	if (rc == 0)
		rc = save_start(client, description, &input,
				client_deadline(client, own.timeout_ms), save, err);
	json_decref(description);
	return rc;
}

int ckpt_warm(ckpt_client *client, ckpt_state *state)
{
	struct error *err = api_error();
	struct filling filling;
	struct save_input input;
	int rc = input_of(client, state, &filling, &input, err);
	return rc < 0 ? rc : save_warm(client, &input, client_deadline(client, 0), err);
}
