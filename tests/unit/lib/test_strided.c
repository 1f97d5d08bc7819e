/* Strided copies against a copy of one element at a time, over random views. */
#include "client/tensor/strided.h"
#include "tests/unit/suite.h"

#include <stdlib.h>
#include <string.h>

#define DIMS_MAX 4
#define ROUNDS 400

struct view {
	uint8_t *memory;
	size_t memory_bytes, origin;
	int64_t strides[DIMS_MAX];
};

static struct strided random_array(uint64_t *shape)
{
	static const uint32_t sizes[] = { 1, 2, 3, 4, 8, 16 };
	struct strided array = { sizes[test_random_below(6)], test_random_below(DIMS_MAX + 1),
				 shape };
	for (uint32_t d = 0; d < array.dims; d++)
		shape[d] = test_random_below(array.dims <= 2 ? 80 : 8);
	return array;
}

/* Axes in any order, some reversed, some with gaps and, if it is only read, some broadcast. */
static struct view random_view(struct strided array, bool read_only)
{
	uint32_t order[DIMS_MAX] = { 3, 2, 1, 0 };
	for (uint64_t swaps = test_random_below(4); swaps; swaps--) {
		uint32_t *a = &order[test_random_below(DIMS_MAX)], kept = *a;
		uint32_t *b = &order[test_random_below(DIMS_MAX)];
		*a = *b;
		*b = kept;
	}

	struct view view = { .memory_bytes = array.element_size };
	for (uint32_t i = 0; i < DIMS_MAX; i++) {
		uint32_t d = order[i];
		if (d >= array.dims || array.shape[d] == 0 || (read_only && !test_random_below(8)))
			continue;
		size_t stride =
			view.memory_bytes + (test_random_below(4) ? 0 : test_random_below(9));
		bool reversed = !test_random_below(4);
		view.strides[d] = reversed ? -(int64_t)stride : (int64_t)stride;
		view.origin += reversed ? stride * (array.shape[d] - 1) : 0;
		view.memory_bytes = stride * array.shape[d];
	}
	view.memory = malloc(view.memory_bytes);
	test_random_fill(view.memory, view.memory_bytes);
	return view;
}

static uint64_t element_count(struct strided array)
{
	uint64_t count = 1;
	for (uint32_t d = 0; d < array.dims; d++)
		count *= array.shape[d];
	return count;
}

static int64_t element_at(struct strided array, const struct view *view, uint64_t index)
{
	int64_t at = view->origin;
	for (uint32_t d = array.dims; d--; index /= array.shape[d])
		at += (int64_t)(index % array.shape[d]) * view->strides[d];
	return at;
}

START_TEST(copy_moves_every_element_and_touches_nothing_else)
{
	for (int round = 0; round < ROUNDS; round++) {
		uint64_t shape[DIMS_MAX];
		struct strided array = random_array(shape);
		struct view from = random_view(array, true), to = random_view(array, false);
		uint8_t *expected = memcpy(malloc(to.memory_bytes), to.memory, to.memory_bytes);
		for (uint64_t i = 0; i < element_count(array); i++)
			memcpy(expected + element_at(array, &to, i),
			       from.memory + element_at(array, &from, i), array.element_size);

		strided_copy(array, to.memory + to.origin, to.strides, from.memory + from.origin,
			     from.strides);
		ck_assert(memcmp(to.memory, expected, to.memory_bytes) == 0);
		free(expected);
		free(from.memory);
		free(to.memory);
	}
}
END_TEST

START_TEST(gather_gives_any_range_of_the_row_major_form)
{
	for (int round = 0; round < ROUNDS; round++) {
		uint64_t shape[DIMS_MAX];
		struct strided array = random_array(shape);
		struct view from = random_view(array, true);
		uint64_t total = element_count(array) * array.element_size;
		uint8_t *expected = malloc(total + 1);
		for (uint64_t i = 0; i < element_count(array); i++)
			memcpy(expected + i * array.element_size,
			       from.memory + element_at(array, &from, i), array.element_size);

		for (uint64_t at = 0, size; at < total; at += size) {
			size = 1 + test_random_below(total - at);
			uint8_t *out = malloc(size);
			strided_gather(array, from.memory + from.origin, from.strides, at, out,
				       size);
			ck_assert(memcmp(out, expected + at, size) == 0);
			free(out);
		}
		free(expected);
		free(from.memory);
	}
}
END_TEST

START_TEST(strides_of_single_and_empty_axes_do_not_matter)
{
	struct strided array = { 4, 3, (uint64_t[]){ 2, 1, 3 } };
	ck_assert(strided_is_row_major(array, (int64_t[]){ 12, -999, 4 }));
	ck_assert(!strided_is_row_major(array, (int64_t[]){ 4, 4, 8 }));
	ck_assert(!strided_is_row_major(array, (int64_t[]){ 0, 12, 4 }));
	array.shape = (uint64_t[]){ 2, 0, 3 };
	ck_assert(strided_is_row_major(array, (int64_t[]){ 7, 7, 7 }));
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("strided");
	TCase *tests = tcase_create("strided");
	tcase_add_test(tests, copy_moves_every_element_and_touches_nothing_else);
	tcase_add_test(tests, gather_gives_any_range_of_the_row_major_form);
	tcase_add_test(tests, strides_of_single_and_empty_axes_do_not_matter);
	suite_add_tcase(suite, tests);
	return suite;
}
