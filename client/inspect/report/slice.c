#include "client/inspect/report/slice.h"

#include "proto/limits.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* Element i of the result is element first + i * step. */
struct axis {
	int64_t first, step, count;
	bool dropped; /* by a single index */
};

struct bounds {
	int64_t values[3];
	bool given[3];
	size_t count;
};

static bool parse_bounds(char *text, struct bounds *bounds)
{
	for (char *field; (field = strsep(&text, ":")); bounds->count++) {
		if (bounds->count == 3)
			return false;
		char *end;
		long long value = strtoll(field, &end, 10);
		if (end[strspn(end, " ")])
			return false;
		bounds->values[bounds->count] = value < -INT64_MAX ? -INT64_MAX : value;
		bounds->given[bounds->count] = end != field;
	}
	return bounds->count > 1 || bounds->given[0];
}

static int64_t clamp(int64_t index, int64_t size, bool backward)
{
	if (index < 0)
		index += size;
	if (index < 0)
		return backward ? -1 : 0;
	return index >= size ? size - backward : index;
}

static int parse_axis(char *text, uint32_t dim, int64_t size, struct axis *axis, struct error *err)
{
	struct bounds bounds = { 0 };
	if (!parse_bounds(text, &bounds))
		return error_set(
			err, ERROR_INVALID,
			"write an index or START:STOP:STEP for each dimension, as in 0:2,-1");
	if (bounds.given[2] && bounds.values[2] == 0)
		return error_set(err, ERROR_INVALID, "a step cannot be 0");
	if (bounds.count == 1) {
		int64_t index = bounds.values[0];
		if (index < -size || index >= size)
			return error_set(err, ERROR_INVALID,
					 "index %" PRId64 " is outside dimension %" PRIu32
					 ", whose size is %" PRId64,
					 index, dim, size);
		*axis = (struct axis){ index < 0 ? index + size : index, 1, 1, true };
		return 0;
	}

	int64_t step = bounds.given[2] ? bounds.values[2] : 1;
	bool backward = step < 0;
	int64_t first = backward ? size - 1 : 0, stop = backward ? -1 : size;
	if (bounds.given[0])
		first = clamp(bounds.values[0], size, backward);
	if (bounds.given[1])
		stop = clamp(bounds.values[1], size, backward);

	int64_t distance = backward ? first - stop : stop - first;
	int64_t count = distance > 0 ? (distance - 1) / llabs(step) + 1 : 0;
	*axis = (struct axis){ .first = first, .step = count > 1 ? step : 1, .count = count };
	return 0;
}

static int parse_axes(const struct tensor *tensor, char *text, struct axis *axes, struct error *err)
{
	size_t size = strlen(text);
	if (text[0] == '[' && text[size - 1] == ']') {
		text[size - 1] = '\0';
		text++;
	}
	size_t given = strstr(text, "...") ? 0 : 1;
	for (const char *c = text; *c; c++)
		given += *c == ',';
	if (given > tensor->dims)
		return error_set(err, ERROR_INVALID,
				 "it has %zu dimensions and the tensor %" PRIu32, given,
				 tensor->dims);

	uint32_t dim = 0;
	bool skipped = false;
	for (char *field; (field = strsep(&text, ","));) {
		if (!skipped && strcmp(field + strspn(field, " "), "...") == 0) {
			dim += tensor->dims - (uint32_t)given;
			skipped = true;
			continue;
		}
		if (dim == tensor->dims)
			return error_set(err, ERROR_INVALID, "it has too many dimensions");
		int rc = parse_axis(field, dim, axes[dim].count, &axes[dim], err);
		if (rc < 0)
			return rc;
		dim++;
	}
	return 0;
}

/* The result's indices [*from, *to) whose elements lie in [low, high]. */
static void axis_overlap(const struct axis *axis, int64_t low, int64_t high, int64_t *from,
			 int64_t *to)
{
	int64_t stride = llabs(axis->step);
	int64_t near = axis->step > 0 ? low - axis->first : axis->first - high;
	int64_t far = axis->step > 0 ? high - axis->first : axis->first - low;
	*from = near > 0 ? (near - 1) / stride + 1 : 0;
	*to = far < 0 ? 0 : far / stride + 1;
	if (*to > axis->count)
		*to = axis->count;
}

/* False if the slice takes nothing from the piece. */
static bool slice_piece(const struct piece *piece, const struct axis *axes, uint32_t dims,
			struct piece *out)
{
	out->blob = piece->blob;
	out->offset = piece->offset;
	for (uint32_t d = 0, kept = 0; d < dims; d++) {
		int64_t low = (int64_t)piece->start[d], from, to;
		axis_overlap(&axes[d], low, low + (int64_t)piece->shape[d] - 1, &from, &to);
		if (from >= to)
			return false;
		out->offset += (uint64_t)(axes[d].first + from * axes[d].step - low) *
			       (uint64_t)piece->strides[d];
		if (axes[d].dropped)
			continue;
		out->start[kept] = (uint64_t)from;
		out->shape[kept] = (uint64_t)(to - from);
		out->strides[kept++] = to - from > 1 ? piece->strides[d] * axes[d].step : 0;
	}
	return true;
}

int slice_apply(const struct tensor *tensor, const char *text, struct arena *arena,
		const struct tensor **sliced, struct error *err)
{
	struct axis axes[TENSOR_DIMS_MAX] = { 0 };
	for (uint32_t d = 0; d < tensor->dims; d++) {
		if (tensor->shape[d] > INT64_MAX)
			return error_set(err, ERROR_UNSUPPORTED,
					 "the tensor is too large to slice");
		axes[d] = (struct axis){ .step = 1, .count = (int64_t)tensor->shape[d] };
	}
	char *copy = arena_string(arena, text);
	if (!copy)
		return error_memory(err);
	if (parse_axes(tensor, copy, axes, err) < 0)
		return error_prefix(err, "slice \"%s\"", text);

	uint64_t shape[TENSOR_DIMS_MAX];
	uint32_t dims = 0;
	for (uint32_t d = 0; d < tensor->dims; d++)
		if (!axes[d].dropped)
			shape[dims++] = (uint64_t)axes[d].count;
	struct node *node = node_new_tensor(arena, tensor->dtype, tensor->element_size, dims, shape,
					    tensor->piece_count);
	if (!node)
		return error_memory(err);

	struct tensor *result = node->tensor;
	result->big_endian = tensor->big_endian;
	result->negated = tensor->negated;
	result->conjugated = tensor->conjugated;
	result->piece_count = 0;
	for (uint32_t i = 0; i < tensor->piece_count; i++)
		if (slice_piece(&tensor->pieces[i], axes, tensor->dims,
				&result->pieces[result->piece_count]))
			result->piece_count++;
	*sliced = result;
	return 0;
}
