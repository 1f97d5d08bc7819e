#define XXH_STATIC_LINKING_ONLY /* for a hash state on the stack */
#include "client/cli/inspect/view.h"

#include "client/cli/inspect/element.h"
#include "proto/limits.h"
#include "proto/quantity.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define BLOCK_BYTES (8 * MIB)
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

/* Names each blob by its digest if there are `facts`, and else by its number. */
static XXH128_hash_t hash_pieces(const struct tensor *tensor, const struct blob_facts *facts)
{
	XXH3_state_t state;
	XXH3_128bits_reset(&state);
	hash_number(&state, view_form(tensor));
	hash_number(&state, tensor->big_endian);
	for (uint32_t i = 0; i < tensor->piece_count; i++) {
		const struct piece *piece = &tensor->pieces[i];
		if (facts)
			XXH3_128bits_update(&state, facts[piece->blob].digest,
					    sizeof facts->digest);
		else
			hash_number(&state, piece->blob);
		hash_number(&state, piece->offset);
		for (uint32_t d = 0; d < tensor->dims; d++) {
			hash_number(&state, piece->start[d]);
			hash_number(&state, piece->shape[d]);
			hash_number(&state, piece->shape[d] > 1 ? (uint64_t)piece->strides[d] : 0);
		}
	}
	return XXH3_128bits_digest(&state);
}

XXH128_hash_t view_place(const struct tensor *tensor)
{
	return hash_pieces(tensor, NULL);
}

int view_digest(struct view view, XXH128_hash_t *digest, bool *known, struct error *err)
{
	const struct blob_facts *facts;
	int rc = source_blob_facts(view.source, &facts, err);
	if (rc < 0)
		return rc;
	*known = true;
	for (uint32_t i = 0; i < view.tensor->piece_count; i++)
		*known &= facts[view.tensor->pieces[i].blob].known;
	*digest = hash_pieces(view.tensor, facts);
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
	struct buffer first;
	size_t element_size;
	bool uniform;
};

static int content_sink(void *context, const uint8_t *bytes, size_t size, struct error *err)
{
	struct content_pass *pass = context;
	size_t step = pass->element_size;
	if (!size)
		return 0;
	if (!pass->first.size)
		buffer_put(&pass->first, bytes, step);
	if (pass->first.failed)
		return error_memory(err);
	pass->uniform = pass->uniform && memcmp(pass->first.data, bytes, step) == 0 &&
			memcmp(bytes, bytes + step, size - step) == 0;
	XXH3_128bits_update(&pass->state, bytes, size);
	return 0;
}

int view_read_content(struct view view, struct view_content *content, struct error *err)
{
	int rc = view_check_size(view.tensor, err);
	if (rc < 0)
		return rc;
	struct content_pass pass = { .element_size = view.tensor->element_size, .uniform = true };
	XXH3_128bits_reset(&pass.state);
	hash_number(&pass.state, view_form(view.tensor));
	rc = tensor_stream(view.source, &(struct tensor_read){ .tensor = view.tensor },
			   content_sink, &pass, err);
	buffer_free(&pass.first);
	if (rc == 0)
		*content = (struct view_content){ XXH3_128bits_digest(&pass.state), pass.uniform };
	return rc;
}

struct nan_pass {
	const struct dtype *dtype;
	uint64_t count;
};

static int nan_sink(void *context, const uint8_t *bytes, size_t size, struct error *err)
{
	struct nan_pass *pass = context;
	(void)err;
	if (element_is_inexact(pass->dtype))
		for (size_t at = 0; at < size; at += pass->dtype->size)
			pass->count += isnan(element_number(pass->dtype, bytes + at)) != 0;
	return 0;
}

static int scan_piece(struct view view, const struct piece *piece, struct nan_pass *pass,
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

	/* Windows that overlap would visit the same bytes again and again. */
	uint64_t span = span_bytes(view.tensor, piece, &from);
	int64_t dense = box.element_size;
	if (tensor_bytes(&box) > span) {
		box.dims = 1;
		shape[0] = span / box.element_size;
		own.offset = from;
		own.strides = &dense;
	}
	return tensor_stream(view.source, &(struct tensor_read){ .tensor = &box }, nan_sink, pass,
			     err);
}

int view_count_nan(struct view view, uint64_t *count, struct error *err)
{
	const struct blob_facts *facts;
	int rc = source_blob_facts(view.source, &facts, err);
	struct nan_pass pass = { .dtype = element_dtype(view.tensor) };
	for (uint32_t i = 0; rc == 0 && i < view.tensor->piece_count; i++) {
		const struct piece *piece = &view.tensor->pieces[i];
		bool counted =
			facts[piece->blob].known &&
			strcmp(view.source->blobs[piece->blob].dtype, view.tensor->dtype) == 0;
		if (!counted || facts[piece->blob].nan_count)
			rc = scan_piece(view, piece, &pass, err);
	}
	if (rc == 0)
		*count = pass.count;
	return rc;
}

struct side {
	struct view view;
	const struct dtype *dtype;
	uint8_t *block;
	struct tensor_cursor cursor;
};

struct tally {
	struct view_distance distance;
	double difference_squares, first_squares;
};

static void tally_block(const struct side *a, const struct side *b, uint64_t count,
			struct tally *tally)
{
	size_t size_a = a->view.tensor->element_size, size_b = b->view.tensor->element_size;
	bool same_dtype = view_same_dtype(a->view.tensor, b->view.tensor);
	struct view_distance *distance = &tally->distance;
	for (uint64_t i = 0; i < count; i++) {
		const uint8_t *x = a->block + i * size_a, *y = b->block + i * size_b;
		double first = distance->measured ? element_number(a->dtype, x) : 0;
		if (isfinite(first))
			tally->first_squares += first * first;
		if (same_dtype && memcmp(x, y, size_a) == 0)
			continue;
		if (!distance->measured) {
			distance->changed_elements++;
			continue;
		}
		double second = element_number(b->dtype, y);
		bool alike = isnan(first) ? isnan(second) : isinf(first) && first == second;
		double apart = alike ? 0 : element_distance(a->dtype, x, b->dtype, y);
		distance->changed_elements += same_dtype || apart != 0;
		tally->difference_squares += apart * apart;
		if (apart > distance->max_abs || isnan(apart))
			distance->max_abs = apart;
	}
}

/* Reads the next `count` elements. */
static int read_block(struct side *side, uint64_t count, struct error *err)
{
	size_t size;
	return tensor_cursor_read(side->view.source, &side->cursor, side->block,
				  count * side->view.tensor->element_size, &size, err);
}

static int measure(struct view view_a, struct view view_b, struct view_distance *distance,
		   struct error *err)
{
	uint64_t widest = MAX(view_a.tensor->element_size, view_b.tensor->element_size);
	uint64_t left = tensor_elements(view_a.tensor);
	uint64_t room = MIN(left, BLOCK_BYTES / widest + 1);
	struct tensor_read whole_a = { .tensor = view_a.tensor },
			   whole_b = { .tensor = view_b.tensor };
	struct side a = { view_a,
			  element_dtype(view_a.tensor),
			  malloc(room * widest),
			  { .reads = &whole_a, .count = 1 } };
	struct side b = { view_b,
			  element_dtype(view_b.tensor),
			  malloc(room * widest),
			  { .reads = &whole_b, .count = 1 } };
	struct tally tally = { .distance.measured = a.dtype && b.dtype };

	int rc = a.block && b.block ? 0 : error_memory(err);
	for (uint64_t count; rc == 0 && (count = MIN(left, room)); left -= count) {
		rc = read_block(&a, count, err);
		if (rc == 0)
			rc = read_block(&b, count, err);
		if (rc == 0)
			tally_block(&a, &b, count, &tally);
	}
	free(a.block);
	free(b.block);
	if (tally.difference_squares != 0)
		tally.distance.relative = sqrt(tally.difference_squares / tally.first_squares);
	if (rc == 0)
		*distance = tally.distance;
	return rc;
}

int view_compare(struct view a, struct view b, struct view_distance *distance, struct error *err)
{
	XXH128_hash_t digest_a, digest_b;
	bool known_a, known_b;
	int rc = view_digest(a, &digest_a, &known_a, err);
	if (rc == 0)
		rc = view_digest(b, &digest_b, &known_b, err);
	if (rc < 0)
		return rc;
	if (!tensor_bytes(a.tensor) || (known_a && known_b && XXH128_isEqual(digest_a, digest_b))) {
		*distance = (struct view_distance){ .measured = true };
		return 0;
	}
	rc = view_check_size(a.tensor, err);
	return rc < 0 ? rc : measure(a, b, distance, err);
}
