/* Layouts and their trees, as bytes and by key. */
#include "proto/key.h"
#include "proto/key_pattern.h"
#include "proto/layout.h"
#include "proto/limits.h"
#include "tests/unit/suite.h"

#include <string.h>

static struct error err;

static struct node *add(struct arena *arena, struct node *parent, const char *name,
			struct node *child)
{
	node_append(parent, node_new_string(arena, name), child);
	return child;
}

/* {"a.b": tensor, "a": {"b": 1, 0: tensor transposed, "0": [None]}}, and an unused blob first. */
static struct layout sample(void)
{
	struct layout layout = { .blob_count = 2 };
	struct arena *arena = &layout.arena;
	layout.blobs = arena_array(arena, 2, sizeof(struct blob));
	layout.blobs[0] = (struct blob){ "", 1, 10, "", 0 };
	layout.blobs[1] = (struct blob){ "float32", 4, 24, "a.b", 0 };
	ck_assert_int_eq(layout_place(&layout, &err), 0);

	struct node *plain = node_new_tensor(arena, "float32", 4, 2, (uint64_t[]){ 2, 3 }, 1);
	struct node *turned = node_new_tensor(arena, "float32", 4, 2, (uint64_t[]){ 3, 2 }, 1);
	tensor_lay_out(plain->tensor, 1, 0);
	tensor_lay_out(turned->tensor, 1, 0);
	memcpy(turned->tensor->pieces->strides, (int64_t[]){ 4, 12 }, 16);

	layout.root = node_new(arena, NODE_DICT);
	add(arena, layout.root, "a.b", plain)->type = "torch.Tensor";
	struct node *inner = add(arena, layout.root, "a", node_new(arena, NODE_DICT));
	add(arena, inner, "b", node_new_int(arena, 1));
	node_append(inner, node_new_int(arena, 0), turned);
	node_append(add(arena, inner, "0", node_new(arena, NODE_LIST)), NULL,
		    node_new(arena, NODE_NONE));
	return layout;
}

static int check_view(const struct key_visit *visit, void *context)
{
	const struct layout *layout = context;
	const struct tensor *tensor = visit->node->tensor;
	for (uint32_t i = 0; visit->node->kind == NODE_TENSOR && i < tensor->piece_count; i++) {
		uint64_t from, to;
		if (tensor->pieces[i].blob >= layout->blob_count ||
		    !piece_span(tensor, &tensor->pieces[i], &from, &to) ||
		    to > layout->blobs[tensor->pieces[i].blob].size_bytes)
			return -ERANGE;
	}
	return 0;
}

START_TEST(a_layout_comes_back_and_a_changed_one_stays_inside_its_blobs)
{
	struct layout layout = sample(), decoded = { 0 };
	struct buffer bytes = { 0 }, again = { 0 };
	ck_assert_int_eq(layout_encode(&layout, &bytes, &err), 0);
	ck_assert_int_eq(layout_decode(bytes.data, bytes.size, true, &decoded, &err), 0);
	ck_assert_int_eq(layout_encode(&decoded, &again, &err), 0);
	ck_assert_uint_eq(again.size, bytes.size);
	ck_assert_mem_eq(again.data, bytes.data, bytes.size);
	layout_free(&decoded);

	for (size_t size = 0; size < bytes.size; size++)
		ck_assert_int_eq(layout_decode(bytes.data, size, true, &decoded, &err),
				 ERROR_DAMAGED);
	for (int round = 0; round < 20000; round++) {
		memcpy(again.data, bytes.data, bytes.size);
		for (int change = 0; change <= round % 3; change++)
			again.data[test_random_below(again.size)] = (uint8_t)test_random();
		if (layout_decode(again.data, again.size, true, &decoded, &err) == 0 &&
		    decoded.root)
			ck_assert_int_eq(key_walk(decoded.root, check_view, &decoded), 0);
		layout_free(&decoded);
	}
	buffer_free(&bytes);
	buffer_free(&again);
	layout_free(&layout);
}
END_TEST

START_TEST(nesting_past_the_limit_is_refused)
{
	struct buffer bytes = { 0 };
	buffer_put(&bytes, "\0\0", 2);
	for (int i = 0; i < 100000; i++)
		buffer_put(&bytes, (uint8_t[]){ NODE_LIST, 1 }, 2);
	struct layout decoded = { 0 };
	ck_assert_int_eq(layout_decode(bytes.data, bytes.size, true, &decoded, &err),
			 ERROR_DAMAGED);
	ck_assert_ptr_nonnull(strstr(err.message, "deeper than 256"));
	buffer_free(&bytes);
}
END_TEST

START_TEST(an_ambiguous_key_names_its_choices)
{
	struct layout layout = sample();
	struct node *found;
	ck_assert_int_eq(key_find(layout.root, "a.b", &found, &err), ERROR_INVALID);
	ck_assert_ptr_nonnull(strstr(err.message, "'[\"a.b\"]' or '[\"a\", \"b\"]'"));
	ck_assert_int_eq(key_find(layout.root, "[\"a\", 0]", &found, &err), 0);
	ck_assert_int_eq(found->kind, NODE_TENSOR);
	ck_assert_int_eq(key_find(layout.root, "a.0.0", &found, &err), 0);
	ck_assert_int_eq(found->kind, NODE_NONE);
	ck_assert_int_eq(key_find(layout.root, "a.", &found, &err), ERROR_NOT_FOUND);
	layout_free(&layout);
}
END_TEST

START_TEST(a_pattern_selects_whole_components_and_what_is_below)
{
	ck_assert(key_matches("optimizer", "optimizer.state.0", '.'));
	ck_assert(key_matches("*.state", "optimizer.state.0", '.'));
	ck_assert(key_matches("logs/", "logs/a[1].txt", '/'));
	ck_assert(key_matches("a[1].txt", "a[1].txt", '/'));
	ck_assert(key_matches("*.pt", "caf\xe9.pt", '/'));
	ck_assert(!key_matches("optim", "optimizer.state", '.'));
	ck_assert(!key_matches("model", "model.safetensors", '/'));
}
END_TEST

START_TEST(unused_blobs_are_dropped_and_views_follow)
{
	struct layout layout = sample();
	uint32_t origins[2];
	ck_assert_int_eq(layout_drop_unused(&layout, origins, &err), 0);
	ck_assert(layout.blob_count == 1 && origins[0] == 1 && layout.stream_bytes == 24);
	ck_assert_int_eq(key_walk(layout.root, check_view, &layout), 0);
	layout_free(&layout);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("layout");
	TCase *all = tcase_create("all");
	tcase_add_test(all, a_layout_comes_back_and_a_changed_one_stays_inside_its_blobs);
	tcase_add_test(all, nesting_past_the_limit_is_refused);
	tcase_add_test(all, an_ambiguous_key_names_its_choices);
	tcase_add_test(all, a_pattern_selects_whole_components_and_what_is_below);
	tcase_add_test(all, unused_blobs_are_dropped_and_views_follow);
	suite_add_tcase(suite, all);
	return suite;
}
