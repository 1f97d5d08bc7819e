/* A copy is first reduced to the fewest axes and the longest contiguous runs. What is left is
 * copied in square tiles, so that a transpose uses each cache line whole on both sides. */
#include "client/tensor/strided.h"

#include "proto/limits.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define TILE 32

struct axis {
	int64_t extent, to, from;
};

/* Axes run from the innermost outwards, and there are at least two. */
struct plan {
	size_t run_bytes;
	uint32_t count;
	struct axis axes[TENSOR_DIMS_MAX];
};

static bool is_empty(struct strided array)
{
	for (uint32_t d = 0; d < array.dims; d++)
		if (array.shape[d] == 0)
			return true;
	return false;
}

bool strided_is_row_major(struct strided array, const int64_t *strides)
{
	if (!strides || is_empty(array))
		return true;
	uint64_t expected = array.element_size;
	for (uint32_t d = array.dims; d--; expected *= array.shape[d])
		if (array.shape[d] != 1 && (uint64_t)strides[d] != expected)
			return false;
	return true;
}

void strided_row_major(struct strided array, int64_t *strides)
{
	uint64_t stride = array.element_size;
	for (uint32_t d = array.dims; d--; stride *= array.shape[d])
		strides[d] = (int64_t)stride;
}

/* Lists the axes by their stride in the destination, and leaves out axes of one element. */
static void plan_sort(struct plan *plan, struct strided array, const int64_t *to,
		      const int64_t *from)
{
	plan->count = 0;
	for (uint32_t d = array.dims; d--;) {
		if (array.shape[d] == 1)
			continue;
		uint32_t at = plan->count++;
		for (; at && llabs(plan->axes[at - 1].to) > llabs(to[d]); at--)
			plan->axes[at] = plan->axes[at - 1];
		plan->axes[at] = (struct axis){ (int64_t)array.shape[d], to[d], from[d] };
	}
}

/* Joins neighbouring axes that are contiguous in both arrays. */
static void plan_merge(struct plan *plan)
{
	uint32_t kept = 0;
	for (uint32_t i = 0; i < plan->count; i++) {
		struct axis axis = plan->axes[i], *inner = kept ? &plan->axes[kept - 1] : NULL;
		if (!inner && axis.to == (int64_t)plan->run_bytes && axis.from == axis.to)
			plan->run_bytes *= axis.extent;
		else if (inner && axis.to == inner->to * inner->extent &&
			 axis.from == inner->from * inner->extent)
			inner->extent *= axis.extent;
		else
			plan->axes[kept++] = axis;
	}
	while (kept < 2)
		plan->axes[kept++] = (struct axis){ .extent = 1 };
	plan->count = kept;
}

/* The tile's second side is the axis along which the source is densest. */
static void plan_pair(struct plan *plan)
{
	for (uint32_t i = 2; i < plan->count; i++) {
		struct axis axis = plan->axes[i];
		if (llabs(axis.from) < llabs(plan->axes[1].from)) {
			plan->axes[i] = plan->axes[1];
			plan->axes[1] = axis;
		}
	}
}

static inline __attribute__((always_inline)) void
copy_runs(size_t run_bytes, struct axis axis, int64_t count, uint8_t *to, const uint8_t *from)
{
	for (int64_t i = 0; i < count; i++)
		memcpy(to + i * axis.to, from + i * axis.from, run_bytes);
}

/* A constant size turns memcpy into one move. */
static void copy_row(size_t run_bytes, struct axis axis, int64_t count, uint8_t *to,
		     const uint8_t *from)
{
	if (run_bytes == 1)
		copy_runs(1, axis, count, to, from);
	else if (run_bytes == 2)
		copy_runs(2, axis, count, to, from);
	else if (run_bytes == 4)
		copy_runs(4, axis, count, to, from);
	else if (run_bytes == 8)
		copy_runs(8, axis, count, to, from);
	else
		copy_runs(run_bytes, axis, count, to, from);
}

static void copy_plane(const struct plan *plan, uint8_t *to, const uint8_t *from)
{
	struct axis inner = plan->axes[0], outer = plan->axes[1];
	int64_t width =
		llabs(outer.from) < llabs(inner.from) && outer.extent > 1 ? TILE : inner.extent;
	for (int64_t top = 0; top < outer.extent; top += TILE)
		for (int64_t left = 0; left < inner.extent; left += width)
			for (int64_t row = top; row < MIN(top + TILE, outer.extent); row++)
				copy_row(plan->run_bytes, inner, MIN(width, inner.extent - left),
					 to + row * outer.to + left * inner.to,
					 from + row * outer.from + left * inner.from);
}

static void copy_axis(const struct plan *plan, uint32_t index, uint8_t *to, const uint8_t *from)
{
	if (index == 1) {
		copy_plane(plan, to, from);
		return;
	}
	struct axis axis = plan->axes[index];
	for (int64_t i = 0; i < axis.extent; i++)
		copy_axis(plan, index - 1, to + i * axis.to, from + i * axis.from);
}

void strided_copy(struct strided array, void *to, const int64_t *to_strides, const void *from,
		  const int64_t *from_strides)
{
	if (is_empty(array))
		return;
	int64_t dense[TENSOR_DIMS_MAX];
	if (!to_strides || !from_strides)
		strided_row_major(array, dense);

	struct plan plan;
	plan.run_bytes = array.element_size;
	plan_sort(&plan, array, to_strides ? to_strides : dense,
		  from_strides ? from_strides : dense);
	plan_merge(&plan);
	plan_pair(&plan);
	copy_axis(&plan, plan.count - 1, to, from);
}

/* A range is the end of one slice of the first axis, some whole slices, and the start of another.
 */
void strided_gather(struct strided array, const void *from, const int64_t *from_strides,
		    uint64_t offset, uint8_t *out, uint64_t size)
{
	if (size == 0)
		return;
	if (strided_is_row_major(array, from_strides)) {
		memcpy(out, (const uint8_t *)from + offset, size);
		return;
	}

	uint64_t shape[TENSOR_DIMS_MAX], slice_bytes = array.element_size;
	memcpy(shape, array.shape, array.dims * sizeof(*shape));
	struct strided slice = { array.element_size, array.dims - 1, array.shape + 1 };
	for (uint32_t d = 0; d < slice.dims; d++)
		slice_bytes *= slice.shape[d];

	for (uint64_t done; size; offset += done, out += done, size -= done) {
		const uint8_t *at =
			(const uint8_t *)from + (int64_t)(offset / slice_bytes) * from_strides[0];
		uint64_t within = offset % slice_bytes;
		if (within || size < slice_bytes) {
			done = MIN(size, slice_bytes - within);
			strided_gather(slice, at, from_strides + 1, within, out, done);
		} else {
			shape[0] = size / slice_bytes;
			done = shape[0] * slice_bytes;
			strided_copy((struct strided){ array.element_size, array.dims, shape }, out,
				     NULL, at, from_strides);
		}
	}
}
