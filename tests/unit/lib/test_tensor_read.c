/* Boxes of tensors with any strides and pieces, against a model that goes element by element. */
#include "client/files/source_files.h"
#include "client/tensor/tensor_read.h"

#include "client/tensor/coverage.h"
#include "proto/limits.h"
#include "tests/unit/lib/memory_parts.h"
#include "tests/unit/suite.h"

#include <stdlib.h>
#include <string.h>

#define DIMS_MAX 4
#define PIECES_MAX 8
#define UNTOUCHED 0xa5

static struct error err;

struct box {
	uint64_t start[DIMS_MAX], shape[DIMS_MAX];
};

/* An array in any order of dimensions, with gaps and reversals; a source may also broadcast. */
struct placement {
	int64_t strides[DIMS_MAX];
	uint64_t offset, size_bytes;
};

static struct placement placement_random(const struct tensor *tensor, const uint64_t *shape,
					 bool is_source)
{
	uint32_t order[DIMS_MAX] = { 0 };
	bool plain = test_random_below(3) == 0;
	for (uint32_t d = 0; d < tensor->dims; d++) {
		uint32_t other = plain ? d : (uint32_t)test_random_below(d + 1);
		order[d] = order[other];
		order[other] = d;
	}
	struct placement made = { .offset = test_random_below(3) };
	uint64_t step = tensor->element_size, lead = made.offset;
	for (uint32_t i = tensor->dims; i-- > 0;) {
		uint32_t d = order[i];
		uint64_t choice = plain ? 7 : test_random_below(8);
		if (choice == 0 && is_source)
			continue;
		if (choice == 1)
			step += i == 0 && shape[d] < 8 ? 40 * KIB : test_random_below(9);
		made.strides[d] = choice == 2 ? -(int64_t)step : (int64_t)step;
		if (choice == 2 && shape[d])
			made.offset += (shape[d] - 1) * step;
		step *= shape[d];
	}
	made.size_bytes = lead + step + 1;
	return made;
}

static int64_t place_of(uint32_t dims, const uint64_t *index, const uint64_t *start,
			const int64_t *strides)
{
	int64_t at = 0;
	for (uint32_t d = 0; d < dims; d++)
		at += (int64_t)(index[d] - start[d]) * strides[d];
	return at;
}

/* Cuts the tensor into uneven boxes, each in a blob of its own. */
static void pieces_make(struct memory *memory, struct tensor *tensor)
{
	struct box boxes[PIECES_MAX] = { 0 };
	for (uint32_t d = 0; d < tensor->dims; d++)
		boxes[0].shape[d] = tensor->shape[d];
	uint32_t count = 1;
	for (uint64_t cuts = test_random_below(PIECES_MAX); tensor->dims && cuts; cuts--) {
		struct box *old = &boxes[test_random_below(count)], *new = &boxes[count++];
		uint64_t d = test_random_below(tensor->dims);
		*new = *old;
		old->shape[d] = test_random_below(old->shape[d] + 1);
		new->start[d] += old->shape[d];
		new->shape[d] -= old->shape[d];
	}
	tensor->piece_count = count;
	for (uint32_t i = 0; i < count; i++) {
		struct placement placement = placement_random(tensor, boxes[i].shape, true);
		struct piece *piece = &tensor->pieces[i];
		piece->blob = memory_blob(memory, 0, placement.size_bytes);
		piece->offset = placement.offset;
		for (uint32_t d = 0; d < tensor->dims; d++) {
			piece->start[d] = boxes[i].start[d];
			piece->shape[d] = boxes[i].shape[d];
			piece->strides[d] = placement.strides[d];
		}
	}
}

static struct node *tensor_random(struct memory *memory, uint64_t side_max)
{
	static const struct {
		const char *name;
		uint32_t size;
	} dtypes[] = { { "uint8", 1 },	   { "bfloat16", 2 },	 { "float32", 4 },
		       { "complex64", 8 }, { "complex128", 16 }, { "rgb", 3 } };
	uint64_t type = test_random_below(sizeof(dtypes) / sizeof(*dtypes)), shape[DIMS_MAX];
	uint32_t dims = side_max > 100 ? 2 : (uint32_t)test_random_below(DIMS_MAX + 1);
	for (uint32_t d = 0; d < dims; d++)
		shape[d] = test_random_below(30) ? 1 + test_random_below(side_max) : 0;
	struct node *node = node_new_tensor(&memory->arena, dtypes[type].name, dtypes[type].size,
					    dims, shape, PIECES_MAX);
	node->tensor->big_endian = test_random_below(5) == 0;
	pieces_make(memory, node->tensor);
	return node;
}

static void element_model(const struct memory *memory, const struct tensor *tensor,
			  const uint64_t *index, uint8_t *out)
{
	const struct piece *piece = tensor->pieces;
	for (uint32_t d = 0; d < tensor->dims;) {
		if (index[d] - piece->start[d] < piece->shape[d]) {
			d++;
			continue;
		}
		piece++;
		d = 0;
	}
	const uint8_t *bytes = memory_bytes(memory, 0, piece->blob) + piece->offset +
			       place_of(tensor->dims, index, piece->start, piece->strides);
	uint32_t width = tensor->element_size / (tensor->dtype[0] == 'c' ? 2 : 1);
	for (uint32_t i = 0; i < tensor->element_size; i++)
		out[i] = bytes[tensor->big_endian ? i - i % width + width - 1 - i % width : i];
}

/* Writes the box to `read->out`, and in row-major order to `dense`. */
static void box_model(const struct memory *memory, const struct tensor_read *read,
		      struct buffer *dense)
{
	const struct tensor *tensor = read->tensor;
	uint64_t index[DIMS_MAX], count = tensor_read_bytes(read) / tensor->element_size;
	for (uint64_t n = 0; n < count; n++) {
		uint64_t rest = n;
		for (uint32_t d = tensor->dims; d-- > 0; rest /= read->shape[d])
			index[d] = read->start[d] + rest % read->shape[d];
		uint8_t *out = (uint8_t *)read->out +
			       place_of(tensor->dims, index, read->start, read->strides);
		element_model(memory, tensor, index, out);
		buffer_put(dense, out, tensor->element_size);
	}
}

static void cursor_check(struct source *source, const struct tensor_read *reads, size_t count,
			 const struct buffer *dense)
{
	struct tensor_cursor cursor = { .reads = reads, .count = count };
	size_t capacity = 16 + test_random_below(dense->size + 1), done = 0;
	capacity += dense->size / 16;
	uint8_t *bytes = malloc(capacity);
	for (size_t size = 1; size; done += size) {
		ck_assert_int_eq(tensor_cursor_read(source, &cursor, bytes, capacity, &size, &err),
				 0);
		ck_assert(size == 0 ||
			  (size <= dense->size - done && !memcmp(bytes, dense->data + done, size)));
	}
	ck_assert_uint_eq(done, dense->size);
	free(bytes);
}

static void boxes_check(uint64_t side_max)
{
	enum {
		READS = 3
	};
	struct memory *memory = memory_new(1);
	const struct tensor *tensor = tensor_random(memory, side_max)->tensor;
	struct source *source = memory_open(memory);

	struct box boxes[READS];
	struct placement places[READS];
	struct tensor_read reads[READS];
	uint8_t *got[READS], *wanted[READS];
	struct buffer dense = { 0 };
	for (size_t i = 0; i < READS; i++) {
		for (uint32_t d = 0; d < tensor->dims; d++) {
			uint64_t side = tensor->shape[d];
			bool whole = side == 0 || test_random_below(2);
			boxes[i].shape[d] = whole ? side : 1 + test_random_below(side);
			boxes[i].start[d] = test_random_below(side - boxes[i].shape[d] + 1);
		}
		places[i] = placement_random(tensor, boxes[i].shape, false);
		got[i] = memset(malloc(places[i].size_bytes), UNTOUCHED, places[i].size_bytes);
		wanted[i] = memset(malloc(places[i].size_bytes), UNTOUCHED, places[i].size_bytes);
		reads[i] = (struct tensor_read){ tensor, boxes[i].start, boxes[i].shape,
						 wanted[i] + places[i].offset, places[i].strides };
		box_model(memory, &reads[i], &dense);
		reads[i].out = got[i] + places[i].offset;
	}
	ck_assert_msg(tensor_read_many(source, reads, READS, &err) == 0, "%s", err.message);
	cursor_check(source, reads, READS, &dense);
	for (size_t i = 0; i < READS; i++) {
		ck_assert(memcmp(got[i], wanted[i], places[i].size_bytes) == 0);
		free(got[i]);
		free(wanted[i]);
	}
	buffer_free(&dense);
	source_close(source);
}

START_TEST(any_box_of_any_pieces_lands_by_index_and_nowhere_else)
{
	for (int i = 0; i < 2000; i++)
		boxes_check(7);
}

START_TEST(boxes_larger_than_a_span_land_by_index)
{
	for (int i = 0; i < 6; i++)
		boxes_check(1200);
}

START_TEST(a_transpose_larger_than_the_bounce_buffer_lands_by_index)
{
	enum {
		SIDE = 3000
	};
	struct memory *memory = memory_new(1);
	struct tensor *tensor = memory_tensor(memory, 0, 2, (uint64_t[]){ SIDE, SIDE })->tensor;
	struct source *source = memory_open(memory);
	uint32_t *got = malloc(tensor_bytes(tensor));
	struct tensor_read read = { tensor, .out = got, .strides = (int64_t[]){ 4, 4L * SIDE } };
	ck_assert_int_eq(tensor_read_many(source, &read, 1, &err), 0);
	ck_assert_uint_gt(memory->transfer_count, 1);

	const uint32_t *stored = (const uint32_t *)memory_bytes(memory, 0, 0);
	size_t wrong = 0;
	for (size_t i = 0; i < (size_t)SIDE * SIDE; i++)
		wrong += got[i % SIDE * SIDE + i / SIDE] != stored[i];
	ck_assert_uint_eq(wrong, 0);
	free(got);
	source_close(source);
}

START_TEST(a_hundred_thousand_tiny_tensors_are_one_transfer)
{
	enum {
		COUNT = 100000
	};
	struct memory *memory = memory_new(1);
	struct tensor_read *reads = calloc(COUNT, sizeof(*reads));
	uint8_t(*got)[8] = malloc(COUNT * sizeof(*got));
	for (size_t i = 0; i < COUNT; i++)
		reads[COUNT - 1 - i] = (struct tensor_read){
			memory_tensor(memory, 0, 1, (uint64_t[]){ 2 })->tensor, .out = got[i]
		};
	struct source *source = memory_open(memory);
	ck_assert_int_eq(tensor_read_many(source, reads, COUNT, &err), 0);
	ck_assert_uint_eq(memory->transfer_count, 1);
	ck_assert(memcmp(got, memory_bytes(memory, 0, 0), COUNT * sizeof(*got)) == 0);
	free(got);
	free(reads);
	source_close(source);
}

START_TEST(a_column_of_wide_rows_reads_only_its_own_bytes)
{
	struct memory *memory = memory_new(1);
	struct tensor *tensor = memory_tensor(memory, 0, 2, (uint64_t[]){ 10, 100000 })->tensor;
	struct source *source = memory_open(memory);
	float got[10][2];
	struct tensor_read read = { tensor, (uint64_t[]){ 0, 77 }, (uint64_t[]){ 10, 2 }, got,
				    NULL };
	ck_assert_int_eq(tensor_read_many(source, &read, 1, &err), 0);
	ck_assert_uint_eq(source_bytes_read(source), sizeof(got));
	source_close(source);
}

START_TEST(a_hole_is_found_even_where_pieces_overlap)
{
	enum {
		SIDE = 4
	};
	struct memory *memory = memory_new(1);
	uint32_t blob = memory_blob(memory, 0, 1);
	struct source *source = memory_open(memory);
	for (int round = 0; round < 2000; round++) {
		struct tensor *tensor =
			node_new_tensor(&memory->arena, "uint8", 1, 2, (uint64_t[]){ SIDE, SIDE },
					(uint32_t)test_random_below(24))
				->tensor;
		uint8_t held[SIDE][SIDE] = { 0 }, got[SIDE][SIDE];
		for (struct piece *p = tensor->pieces; p < tensor->pieces + tensor->piece_count;
		     p++) {
			p->blob = blob;
			for (int d = 0; d < 2; d++) {
				p->shape[d] = test_random_below(SIDE + 1);
				p->start[d] = test_random_below(SIDE - p->shape[d] + 1);
			}
			for (uint64_t row = p->start[0]; row < p->start[0] + p->shape[0]; row++)
				memset(&held[row][p->start[1]], 1, p->shape[1]);
		}
		int rc = tensor_read_many(source, &(struct tensor_read){ tensor, .out = got }, 1,
					  &err);
		ck_assert_int_eq(rc, memchr(held, 0, sizeof(held)) ? -ENODATA : 0);
	}
	source_close(source);
}

START_TEST(a_box_that_leaves_its_tensor_is_refused)
{
	struct memory *memory = memory_new(1);
	struct tensor *tensor = memory_tensor(memory, 0, 1, (uint64_t[]){ 4 })->tensor;
	struct source *source = memory_open(memory);
	const uint64_t boxes[][2] = { { 3, 2 }, { 5, 0 }, { UINT64_MAX, 2 } };
	for (size_t i = 0; i < sizeof(boxes) / sizeof(*boxes); i++) {
		struct tensor_read read = { tensor, &boxes[i][0], &boxes[i][1], NULL, NULL };
		ck_assert_int_eq(tensor_read_many(source, &read, 1, &err), ERROR_INVALID);
	}
	source_close(source);
}

/* One piece is whole, and each other is the first half of one dimension. */
START_TEST(pieces_that_cut_a_tensor_into_every_element_are_refused)
{
	enum {
		DIMS = 50
	};
	uint64_t shape[DIMS];
	for (uint32_t d = 0; d < DIMS; d++)
		shape[d] = 2;
	struct arena arena = { 0 };
	struct tensor *tensor = node_new_tensor(&arena, "uint8", 1, DIMS, shape, DIMS + 1)->tensor;
	for (uint32_t i = 0; i <= DIMS; i++)
		for (uint32_t d = 0; d < DIMS; d++)
			tensor->pieces[i].shape[d] = d == i ? 1 : 2;
	ck_assert_int_eq(coverage_check(tensor, tensor->pieces->start, shape, &err),
			 ERROR_UNSUPPORTED);
	arena_free(&arena);
}

Suite *test_suite(void)
{
	Suite *suite = suite_create("tensor_read");
	TCase *tests = tcase_create("boxes");
	tcase_add_test(tests, any_box_of_any_pieces_lands_by_index_and_nowhere_else);
	tcase_add_test(tests, boxes_larger_than_a_span_land_by_index);
	tcase_add_test(tests, a_transpose_larger_than_the_bounce_buffer_lands_by_index);
	tcase_add_test(tests, a_hundred_thousand_tiny_tensors_are_one_transfer);
	tcase_add_test(tests, a_column_of_wide_rows_reads_only_its_own_bytes);
	tcase_add_test(tests, a_hole_is_found_even_where_pieces_overlap);
	tcase_add_test(tests, a_box_that_leaves_its_tensor_is_refused);
	tcase_add_test(tests, pieces_that_cut_a_tensor_into_every_element_are_refused);
	suite_add_tcase(suite, tests);
	return suite;
}
