#define XXH_STATIC_LINKING_ONLY /* for a hash state on the stack */
#include "client/inspect/view.h"

#include "client/files/tensor_stream.h"
#include "client/inspect/element.h"
#include "proto/limits.h"
#include "proto/quantity.h"

#include <math.h>
#include <string.h>
#include <sys/param.h>

#define REPEATED_BYTES_MAX (16 * GIB)

bool view_same_shape(const struct tensor *a, const struct tensor *b)
{
	return a->dims == b->dims &&
	       (!a->dims || memcmp(a->shape, b->shape, a->dims * sizeof *a->shape) == 0);
}

bool view_same_dtype(const struct tensor *a, const struct tensor *b)
{
	return a->element_size == b->element_size && strcmp(a->dtype, b->dtype) == 0;
}

uint64_t view_form(const struct tensor *tensor)
{
	uint64_t dtype =
		XXH3_64bits_withSeed(tensor->dtype, strlen(tensor->dtype), tensor->element_size);
	return XXH3_64bits_withSeed(tensor->shape, tensor->dims * sizeof *tensor->shape, dtype);
}

static void hash_number(XXH3_state_t *state, uint64_t number)
{
	XXH3_128bits_update(state, &number, sizeof number);
}

int view_digest(struct view view, XXH128_hash_t *digest, bool *known, struct error *err)
{
	const struct blob_facts *facts;
	int rc = source_blob_facts(view.source, &facts, err);
	if (rc < 0)
		return rc;
	*known = true;
	const struct tensor *tensor = view.tensor;
	XXH3_state_t state;
	XXH3_128bits_reset(&state);
	hash_number(&state, view_form(tensor));
	hash_number(&state, tensor->big_endian | tensor->negated << 1 | tensor->conjugated << 2);
	for (uint32_t i = 0; i < tensor->piece_count; i++) {
		const struct piece *piece = &tensor->pieces[i];
		*known &= facts[piece->blob].known;
		XXH3_128bits_update(&state, facts[piece->blob].digest, sizeof facts->digest);
		hash_number(&state, piece->offset);
		for (uint32_t d = 0; d < tensor->dims; d++) {
			hash_number(&state, piece->start[d]);
			hash_number(&state, piece->shape[d]);
			hash_number(&state, piece->shape[d] > 1 ? (uint64_t)piece->strides[d] : 0);
		}
	}
	*digest = XXH3_128bits_digest(&state);
	return 0;
}

static uint64_t span_bytes(const struct tensor *tensor, const struct piece *piece, uint64_t *from)
{
	uint64_t to;
	return piece_span(tensor, piece, from, &to) ? to - *from : 0;
}

int view_check_size(const struct tensor *tensor, struct error *err)
{
	uint64_t held = 0, from;
	for (uint32_t i = 0; i < tensor->piece_count; i++)
		held += span_bytes(tensor, &tensor->pieces[i], &from);
	uint64_t implied = tensor_bytes(tensor);
	if (implied <= held || implied - held <= REPEATED_BYTES_MAX)
		return 0;
	return error_set(err, ERROR_UNSUPPORTED,
			 "the tensor's shape implies %s but only %s are stored, and the limit on "
			 "repeated elements is 16 GiB; look at a part with `ckpt cat --slice`",
			 size_text(implied).text, size_text(held).text);
}

int view_scalar_text(struct view view, struct buffer *out, struct error *err)
{
	uint8_t element[CHUNK_ELEMENT_BYTES_MAX];
	if (tensor_elements(view.tensor) != 1 || !element_dtype(view.tensor))
		return error_set(err, ERROR_INVALID, "the tensor is not one number");
	int rc = tensor_read_many(view.source,
				  &(struct tensor_read){ .tensor = view.tensor, .out = element }, 1,
				  err);
	if (rc == 0)
		element_text(element_dtype(view.tensor), element, view.tensor->element_size, false,
			     out);
	return rc;
}

struct content_pass {
	XXH3_state_t state;
	struct buffer values; /* the first three that differ */
	size_t element_size;
};

static bool is_two_valued(const struct content_pass *pass)
{
	return pass->values.size <= 2 * pass->element_size;
}

static int content_sink(void *context, const uint8_t *bytes, size_t size, struct error *err)
{
	struct content_pass *pass = context;
	size_t step = pass->element_size;
	for (size_t at = 0; at < size && is_two_valued(pass); at += step) {
		bool seen = false;
		for (size_t value = 0; !seen && value < pass->values.size; value += step)
			seen = memcmp(pass->values.data + value, bytes + at, step) == 0;
		if (!seen)
			buffer_put(&pass->values, bytes + at, step);
	}
	XXH3_128bits_update(&pass->state, bytes, size);
	return pass->values.failed ? error_memory(err) : 0;
}

int view_read_content(struct view view, struct view_content *content, struct error *err)
{
	int rc = view_check_size(view.tensor, err);
	if (rc < 0)
		return rc;
	struct content_pass pass = { .element_size = view.tensor->element_size };
	XXH3_128bits_reset(&pass.state);
	hash_number(&pass.state, view_form(view.tensor));
	rc = tensor_stream(view.source, &(struct tensor_read){ .tensor = view.tensor },
			   content_sink, &pass, err);
	if (rc == 0)
		*content = (struct view_content){ XXH3_128bits_digest(&pass.state),
						  is_two_valued(&pass) };
	buffer_free(&pass.values);
	return rc;
}

struct census_pass {
	const struct dtype *dtype;
	struct census census;
};

static int census_sink(void *context, const uint8_t *bytes, size_t size, struct error *err)
{
	struct census_pass *pass = context;
	(void)err;
	size_t left = element_is_inexact(pass->dtype) ? size / pass->dtype->size : 0;
	double numbers[ELEMENT_BATCH];
	for (size_t count; (count = MIN(left, ELEMENT_BATCH)); left -= count) {
		struct census *census = &pass->census;
		uint64_t finite = 0, zero = 0;
		element_numbers(pass->dtype, bytes, count, numbers);
		for (size_t i = 0; i < count; i++) {
			finite += isfinite(numbers[i]) != 0;
			zero += numbers[i] == 0;
		}
		census->zero += zero;
		census->other += finite - zero;
		for (size_t i = 0; finite < count && i < count; i++) {
			census->nan += isnan(numbers[i]) != 0;
			census->infinite += isinf(numbers[i]) != 0;
			census->minus_infinite += numbers[i] == -INFINITY;
		}
		bytes += count * pass->dtype->size;
	}
	return 0;
}

static int scan_piece(struct view view, const struct piece *piece, struct census_pass *pass,
		      struct error *err)
{
	uint64_t start[TENSOR_DIMS_MAX] = { 0 }, shape[TENSOR_DIMS_MAX], from = 0;
	struct piece own = { piece->blob, piece->offset, start, shape, piece->strides };
	struct tensor box = *view.tensor;
	box.shape = shape;
	box.piece_count = 1;
	box.pieces = &own;
	for (uint32_t d = 0; d < box.dims; d++)
		shape[d] = piece->strides[d] || !piece->shape[d] ? piece->shape[d] : 1;

	/* Overlapping strides would visit bytes many times, so scan the span once instead. */
	uint64_t span = span_bytes(view.tensor, piece, &from);
	int64_t dense = box.element_size;
	if (tensor_bytes(&box) > span) {
		box.dims = 1;
		shape[0] = span / box.element_size;
		own.offset = from;
		own.strides = &dense;
	}
	return tensor_stream(view.source, &(struct tensor_read){ .tensor = &box }, census_sink,
			     pass, err);
}

int view_take_census(struct view view, struct census *census, struct error *err)
{
	const struct blob_facts *facts;
	int rc = source_blob_facts(view.source, &facts, err);
	struct census_pass pass = { .dtype = element_dtype(view.tensor) };
	for (uint32_t i = 0; rc == 0 && i < view.tensor->piece_count; i++) {
		const struct piece *piece = &view.tensor->pieces[i];
		bool counted =
			facts[piece->blob].known &&
			strcmp(view.source->blobs[piece->blob].dtype, view.tensor->dtype) == 0;
		if (!counted || facts[piece->blob].nan_count)
			rc = scan_piece(view, piece, &pass, err);
	}
	if (rc == 0)
		*census = pass.census;
	return rc;
}
