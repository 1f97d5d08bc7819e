/* What a state stores, and what it refuses. */
#include "tests/unit/lib/fixture.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#define SHAPE(...) ((int64_t[]){ __VA_ARGS__ })
#define TENSOR(...) (&(struct ckpt_tensor){ .size = sizeof(struct ckpt_tensor), __VA_ARGS__ })
#define INT32S(...) TENSOR(.dtype = "int32", __VA_ARGS__)

static int32_t numbers[12] = { 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11 };

/* Saves and frees the state. */
static ckpt_checkpoint *round_trip(ckpt_client *client, ckpt_state *state)
{
	ckpt_checkpoint *checkpoint = NULL;
	assert_ok(ckpt_save_start(client, "run", CKPT_NEXT_STEP, state, NULL, NULL));
	ckpt_state_free(state);
	assert_ok(ckpt_client_wait(client, CKPT_FOREVER));
	assert_ok(ckpt_open(client, "run", NULL, NULL, &checkpoint));
	return checkpoint;
}

static struct ckpt_node_info describe(ckpt_checkpoint *checkpoint, const char *key)
{
	const ckpt_node *node = NULL;
	struct ckpt_node_info info = { .size = sizeof(info) };
	assert_ok(ckpt_find(checkpoint, key, &node));
	ckpt_describe(checkpoint, node, &info);
	return info;
}

static ckpt_node *text(ckpt_state *state, const char *value)
{
	return ckpt_new_text(state, CKPT_STRING, NULL, value, strlen(value));
}

/* Frees the state. */
static void assert_refused(ckpt_state *state, const char *words)
{
	ckpt_client *client = client_new();
	ck_assert_ptr_null(ckpt_add_int(state, NULL, "later", 1));
	assert_fails(ckpt_save_start(client, "run", 0, state, NULL, NULL), CKPT_INVALID, words);
	ck_assert_int_eq(daemon_pid(), 0);
	ckpt_client_close(client);
	ckpt_state_free(state);
}

START_TEST(scalars_keys_classes_and_notes_come_back)
{
	ckpt_state *state = ckpt_state_new();
	ckpt_node *object = ckpt_new_node(state, CKPT_OBJECT, "optax.State");
	ckpt_node *tuple = ckpt_new_node(state, CKPT_TUPLE, NULL);
	ckpt_attach(state, tuple, NULL, ckpt_new_node(state, CKPT_NONE, NULL));
	ckpt_attach(state, tuple, NULL, ckpt_new_float(state, CKPT_COMPLEX, NULL, 1, -2));
	ckpt_attach(state, tuple, NULL, ckpt_new_text(state, CKPT_BYTES, NULL, "a\0b", 3));
	ckpt_attach(state, tuple, NULL, ckpt_new_text(state, CKPT_BIGINT, NULL, "-123", 4));
	ckpt_attach(state, object, ckpt_new_int(state, CKPT_INT, NULL, 7), tuple);
	ckpt_add_int(state, object, "count", INT64_MIN);
	ckpt_add_float(state, object, "best", NAN);
	ckpt_attach_note(state, object, "device", text(state, "cuda:3"));
	ckpt_state_set_root(state, object);

	ckpt_client *client = client_new();
	ckpt_checkpoint *checkpoint = round_trip(client, state);
	ck_assert_str_eq(describe(checkpoint, NULL).type, "optax.State");
	ck_assert_ptr_nonnull(describe(checkpoint, NULL).notes);
	ck_assert_int_eq(describe(checkpoint, "[7, 0]").kind, CKPT_NONE);
	ck_assert(describe(checkpoint, "7.1").imaginary == -2);
	ck_assert_mem_eq(describe(checkpoint, "7.2").text, "a\0b", 3);
	ck_assert_str_eq(describe(checkpoint, "7.3").text, "-123");
	ck_assert(describe(checkpoint, "count").integer == INT64_MIN);
	ck_assert(isnan(describe(checkpoint, "best").real));
	ckpt_close(checkpoint);
	ckpt_client_close(client);
}
END_TEST

START_TEST(only_the_attached_elements_are_stored_and_ties_once)
{
	ckpt_state *state = ckpt_state_new();
	ckpt_new_tensor(state, NULL, INT32S(.dims = 1, .shape = SHAPE(12), .data = numbers));
	ckpt_add_tensor(state, NULL, "empty", INT32S(.dims = 2, .shape = SHAPE(0, 5)));
	ckpt_node *view = ckpt_add_tensor(state, NULL, "view",
					  INT32S(.dims = 2, .shape = SHAPE(2, 3),
						 .strides = SHAPE(-4, 16), .data = numbers + 2));
	ckpt_attach(state, NULL, text(state, "tied"), ckpt_new_tie(state, NULL, view));
	ckpt_add_tensor(state, NULL, "own",
			TENSOR(.dtype = "rgb8", .element_size = 3, .data = numbers));

	ckpt_client *client = client_new();
	ckpt_checkpoint *checkpoint = round_trip(client, state);
	ck_assert_uint_eq(ckpt_checkpoint_info(checkpoint)->logical_bytes, 6 * 4 + 3);
	int32_t got[6] = { 0 }, expected[6] = { 2, 6, 10, 1, 5, 9 };
	assert_ok(ckpt_read_tensor(checkpoint, "tied",
				   INT32S(.dims = 2, .shape = SHAPE(2, 3), .data = got)));
	ck_assert_int_eq(memcmp(got, expected, sizeof(got)), 0);
	ck_assert_int_ne(describe(checkpoint, "view").tie, 0);
	ck_assert_int_eq(describe(checkpoint, "view").tie, describe(checkpoint, "tied").tie);
	ck_assert_int_eq(describe(checkpoint, "empty").shape[1], 5);
	ck_assert_str_eq(describe(checkpoint, "own").dtype, "rgb8");
	ckpt_close(checkpoint);
	ckpt_client_close(client);
}
END_TEST

START_TEST(shard_keeps_its_place_in_the_whole)
{
	ckpt_state *state = ckpt_state_new();
	ckpt_add_tensor(state, NULL, "w",
			INT32S(.dims = 2, .shape = SHAPE(3, 4), .data = numbers,
			       .start = SHAPE(5, 4), .global_shape = SHAPE(8, 10)));
	ckpt_client *client = client_new();
	ckpt_checkpoint *checkpoint = round_trip(client, state);
	ck_assert_mem_eq(describe(checkpoint, "w").shape, SHAPE(8, 10), 16);
	int32_t got[2] = { 0 };
	assert_ok(ckpt_read_tensor(
		checkpoint, "w",
		INT32S(.dims = 2, .shape = SHAPE(2, 1), .start = SHAPE(6, 5), .data = got)));
	ck_assert(got[0] == 5 && got[1] == 9);
	ckpt_close(checkpoint);
	ckpt_client_close(client);
}
END_TEST

START_TEST(state_may_grow_between_saves)
{
	struct sample sample = sample_new(1000);
	ckpt_client *client = client_new();
	sample_save(client, "run", 1, &sample);
	ckpt_add_tensor(sample.state, NULL, "more",
			INT32S(.dims = 1, .shape = SHAPE(12), .data = numbers));
	ckpt_checkpoint *checkpoint = round_trip(client, sample.state);
	ck_assert_uint_eq(ckpt_checkpoint_info(checkpoint)->logical_bytes, 1048);
	assert_stored(client, "run", "2", &sample);
	ckpt_close(checkpoint);
	ckpt_client_close(client);
	free(sample.bytes);
}
END_TEST

/* Large enough for the slices of several threads, and for stores that bypass the cache. */
START_TEST(tensors_of_mixed_sizes_and_layouts_come_back)
{
	enum {
		COUNT = 3000
	};
	static struct ckpt_tensor arrays[COUNT];
	static int64_t sizes[COUNT];
	static const ckpt_node *nodes[COUNT];
	struct sample source = sample_new(40 * MIB);
	uint8_t *restored = malloc(source.size);
	ckpt_state *state = ckpt_state_new();
	int64_t total = 0, backwards = -1;
	char name[16];
	for (int i = 0; i < COUNT; total += sizes[i++]) {
		sizes[i] = i % 500 ? test_random_below(i % 2 ? 8000 : 3) : 3 * MIB + i;
		bool reversed = i % 3 == 0 && sizes[i];
		arrays[i] = *TENSOR(.dtype = "uint8", .dims = 1, .shape = &sizes[i],
				    .strides = reversed ? &backwards : NULL,
				    .data = source.bytes + total + (reversed ? sizes[i] - 1 : 0));
		snprintf(name, sizeof(name), "t%d", i);
		ckpt_add_tensor(state, NULL, name, &arrays[i]);
		arrays[i].data = restored + ((uint8_t *)arrays[i].data - source.bytes);
	}

	ckpt_client *client = client_with((struct ckpt_client_options){ .copy_threads = 3 });
	ckpt_checkpoint *checkpoint = round_trip(client, state);
	struct ckpt_node_info info = describe(checkpoint, NULL);
	for (int i = 0; i < COUNT; i++) {
		nodes[i] = i ? info.next : info.first;
		ckpt_describe(checkpoint, nodes[i], &info);
	}
	assert_ok(ckpt_read_many(checkpoint, nodes, arrays, COUNT));
	ck_assert(memcmp(restored, source.bytes, total) == 0);
	ckpt_close(checkpoint);
	ckpt_client_close(client);
	sample_free(&source);
	free(restored);
}
END_TEST

START_TEST(hundred_thousand_tensors_come_back)
{
	ckpt_state *state = ckpt_state_new();
	ckpt_node *list = ckpt_new_node(state, CKPT_LIST, NULL);
	for (int i = 0; i < 100000; i++)
		ckpt_attach(state, list, NULL,
			    ckpt_new_tensor(state, NULL, INT32S(.data = &numbers[i % 12])));
	ckpt_state_set_root(state, list);

	ckpt_client *client = client_new();
	ckpt_checkpoint *checkpoint = round_trip(client, state);
	int32_t last = -1;
	assert_ok(ckpt_read_tensor(checkpoint, "99999", INT32S(.data = &last)));
	ck_assert_int_eq(last, 99999 % 12);
	ckpt_close(checkpoint);
	ckpt_client_close(client);
}
END_TEST

START_TEST(bad_tensor_is_refused_by_its_path)
{
	const struct {
		struct ckpt_tensor *tensor;
		const char *words;
	} cases[] = {
		{ NULL, "no dtype" },
		{ TENSOR(.dtype = "float", .data = numbers), "not a known dtype" },
		{ INT32S(.element_size = 8, .data = numbers), "has 4 bytes" },
		{ INT32S(.dims = 1, .data = numbers), "no shape" },
		{ INT32S(.dims = 65, .shape = SHAPE(1)), "65 dimensions" },
		{ INT32S(.dims = 2, .shape = SHAPE(2, -1)), "negative" },
		{ INT32S(.dims = 2, .shape = SHAPE(1LL << 31, 1LL << 31)), "overflows" },
		{ INT32S(.dims = 1, .shape = SHAPE(1)), "data is NULL" },
		{ INT32S(.dims = 1, .shape = SHAPE(3), .strides = SHAPE(INT64_MIN),
			 .data = numbers),
		  "strides" },
		{ INT32S(.dims = 1, .shape = SHAPE(3), .start = SHAPE(0)), "both" },
		{ INT32S(.dims = 1, .shape = SHAPE(3), .start = SHAPE(2), .global_shape = SHAPE(4)),
		  "the whole has 4" },
		{ &(struct ckpt_tensor){ .dtype = "int32" }, "sizeof" },
	};
	for (size_t i = 0; i < sizeof(cases) / sizeof(*cases); i++) {
		ckpt_state *state = ckpt_state_new();
		ckpt_node *model = ckpt_add_dict(state, NULL, "model");
		ck_assert_ptr_null(ckpt_add_tensor(state, model, "w", cases[i].tensor));
		assert_refused(state, cases[i].words);
		ck_assert_ptr_nonnull(strstr(ckpt_last_error(), "\"model.w\""));
	}
}
END_TEST

START_TEST(name_added_twice_is_refused)
{
	ckpt_state *state = ckpt_state_new();
	ckpt_node *inner = ckpt_add_dict(state, NULL, "inner");
	for (int i = 0; i < 1000; i++) {
		char name[16];
		snprintf(name, sizeof(name), "%d", i / 2);
		ck_assert_ptr_nonnull(ckpt_add_int(state, i % 2 ? inner : NULL, name, i));
	}
	ckpt_add_float(state, inner, "17", 0);
	assert_refused(state, "at \"inner.17\": this name is added twice");
}
END_TEST

START_TEST(whatever_is_no_tree_is_refused)
{
	ckpt_state *state = ckpt_state_new();
	ckpt_attach(state, NULL, text(state, "b"), ckpt_add_dict(state, NULL, "a"));
	assert_refused(state, "attached already");

	state = ckpt_state_new();
	ckpt_node *outer = ckpt_new_node(state, CKPT_DICT, NULL);
	ckpt_attach(state, ckpt_add_dict(state, outer, "inner"), text(state, "loop"), outer);
	assert_refused(state, "contain itself");

	state = ckpt_state_new();
	ckpt_add_int(state, ckpt_add_int(state, NULL, "leaf", 1), "child", 2);
	assert_refused(state, "no children");

	state = ckpt_state_new();
	ckpt_add_int(state, ckpt_new_node(state, CKPT_LIST, NULL), "name", 2);
	assert_refused(state, "have keys");

	state = ckpt_state_new();
	ckpt_attach_note(state, NULL, "n", ckpt_new_tensor(state, NULL, INT32S(.data = numbers)));
	assert_refused(state, "cannot hold a tensor");

	state = ckpt_state_new();
	ckpt_new_text(state, CKPT_BIGINT, NULL, "1e9", 3);
	assert_refused(state, "decimal");

	ckpt_state *other = ckpt_state_new();
	state = ckpt_state_new();
	ckpt_attach(state, NULL, text(state, "a"), text(other, "b"));
	assert_refused(state, "another state");
	ckpt_state_free(other);
}
END_TEST

static ckpt_state *nest(int depth, bool from_below)
{
	ckpt_state *state = ckpt_state_new();
	ckpt_node *at = ckpt_new_node(state, CKPT_LIST, NULL), *top = at;
	for (int i = 0; i < depth; i++) {
		ckpt_node *next = ckpt_new_node(state, CKPT_LIST, NULL);
		ckpt_attach(state, from_below ? next : at, NULL, from_below ? at : next);
		at = next;
	}
	ckpt_state_set_root(state, from_below ? at : top);
	return state;
}

START_TEST(depth_is_limited_to_what_can_be_read_back)
{
	assert_refused(nest(TREE_DEPTH_MAX + 1, _i), "deeper");
	ckpt_client *client = client_new();
	ckpt_checkpoint *checkpoint = round_trip(client, nest(TREE_DEPTH_MAX, _i));
	ck_assert_uint_eq(describe(checkpoint, "0.0.0").child_count, 1);
	ckpt_close(checkpoint);
	ckpt_client_close(client);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("state");
	TCase *tests = store_case(suite, "state");
	tcase_add_test(tests, scalars_keys_classes_and_notes_come_back);
	tcase_add_test(tests, only_the_attached_elements_are_stored_and_ties_once);
	tcase_add_test(tests, shard_keeps_its_place_in_the_whole);
	tcase_add_test(tests, state_may_grow_between_saves);
	tcase_add_test(tests, tensors_of_mixed_sizes_and_layouts_come_back);
	tcase_add_test(tests, hundred_thousand_tensors_come_back);
	tcase_add_test(tests, bad_tensor_is_refused_by_its_path);
	tcase_add_test(tests, name_added_twice_is_refused);
	tcase_add_test(tests, whatever_is_no_tree_is_refused);
	tcase_add_loop_test(tests, depth_is_limited_to_what_can_be_read_back, 0, 2);
	return suite;
}
