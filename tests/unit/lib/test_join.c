/* The trees of several ranks as one, and trees as JSON. */
#include "client/files/source_files.h"
#include "client/files/tree_json.h"
#include "tests/unit/lib/memory_parts.h"
#include "tests/unit/suite.h"

#include <math.h>
#include <string.h>

static struct error err;

/* Rows [first, first + count) of a tensor of `rows` by 2. */
static struct node *shard(struct memory *memory, uint32_t rank, uint64_t rows, uint64_t first,
			  uint64_t count)
{
	struct node *node = memory_tensor(memory, rank, 2, (uint64_t[]){ count, 2 });
	node->tensor->shape[0] = rows;
	node->tensor->pieces[0].start[0] = first;
	return node;
}

static void assert_tree(struct source *source, const char *wanted)
{
	struct selection selection;
	struct export_plan plan = { 0 };
	struct buffer text = { 0 };
	ck_assert_int_eq(selection_open(&selection, &(struct ckpt_get_options){ 0 }, &err), 0);
	ck_assert_int_eq(export_plan_make(source, &selection, &plan, &err), 0);
	ck_assert_int_eq(tree_json_write(source, &plan, &text, &err), 0);

	json_t *got = json_loads(buffer_text(&text), JSON_REJECT_DUPLICATES, NULL);
	struct buffer tree = { 0 };
	tree.size = json_dumpb(json_object_get(got, "tree"), buffer_extend(&tree, text.size),
			       text.size, JSON_COMPACT);
	for (size_t i = 0; i < tree.size; i++)
		tree.data[i] = tree.data[i] == '"' ? '\'' : tree.data[i];
	ck_assert_str_eq(buffer_text(&tree), wanted);
	json_decref(got);
	buffer_free(&tree);
	buffer_free(&text);
	export_plan_free(&plan);
	selection_close(&selection);
}

START_TEST(uneven_shards_join_and_a_replica_is_read_once)
{
	struct memory *memory = memory_new(4);
	memory_add(memory, 0, "w", shard(memory, 0, 7, 4, 3));
	memory_add(memory, 1, "w", shard(memory, 1, 7, 0, 1));
	memory_add(memory, 2, "w", shard(memory, 2, 7, 1, 3));
	memory_add(memory, 3, "w", shard(memory, 3, 7, 4, 3));
	struct source *source = memory_open(memory);

	uint8_t got[7][8];
	struct tensor_read read = { source_node(source, "w")->tensor, .out = got };
	ck_assert_int_eq(tensor_read_many(source, &read, 1, &err), 0);
	ck_assert_mem_eq(got[0], memory_bytes(memory, 1, 0), 8);
	ck_assert_mem_eq(got[1], memory_bytes(memory, 2, 0), 24);
	ck_assert_mem_eq(got[4], memory_bytes(memory, 0, 0), 24);
	ck_assert_uint_eq(source_bytes_read(source), sizeof(got));
	source_close(source);
}

START_TEST(a_whole_tensor_comes_from_the_lowest_rank_that_has_it)
{
	struct memory *memory = memory_new(3);
	memory_add(memory, 0, "w", node_new(&memory->arena, NODE_NONE));
	memory_add(memory, 1, "w", shard(memory, 1, 3, 0, 3));
	memory_add(memory, 2, "w", shard(memory, 2, 3, 0, 3));
	struct source *source = memory_open(memory);

	uint8_t got[24];
	struct tensor_read read = { source_node(source, "w")->tensor, .out = got };
	ck_assert_int_eq(tensor_read_many(source, &read, 1, &err), 0);
	ck_assert_mem_eq(got, memory_bytes(memory, 1, 0), sizeof(got));
	source_close(source);
}

START_TEST(keys_are_united_in_the_order_that_they_first_appear)
{
	struct memory *memory = memory_new(2);
	struct arena *arena = &memory->arena;
	for (uint32_t rank = 0; rank < 2; rank++) {
		struct node *own = node_new(arena, NODE_DICT), *list = node_new(arena, NODE_LIST);
		node_append(own, rank ? node_new_string(arena, "0") : node_new_int(arena, 0),
			    node_new_int(arena, rank));
		for (uint32_t i = 0; i <= rank; i++)
			node_append(list, NULL, node_new_int(arena, 10L * rank + i));
		memory_add(memory, rank, rank ? "b" : "z", node_new_int(arena, rank));
		memory_add(memory, rank, "own", own);
		memory_add(memory, rank, "list", list);
	}
	struct source *source = memory_open(memory);
	assert_tree(source, "{'z':0,'own':{'$kind':'dict','items':[[0,0],['0',1]]},"
			    "'list':[0,11],'b':1}");
	source_close(source);
}

START_TEST(ranks_that_disagree_are_named_with_the_key)
{
	struct memory *memory = memory_new(3);
	memory_add(memory, 0, "w", shard(memory, 0, 4, 0, 2));
	memory_add(memory, 2, "w",
		   _i ? node_new_int(&memory->arena, 1) : shard(memory, 2, 5, 2, 3));
	struct source *source;
	ck_assert_int_eq(source_open_parts(&memory->parts, &source, &err), ERROR_INVALID);
	ck_assert_msg(strstr(err.message, "ranks 0 and 2 saved \"w\""), "%s", err.message);
}

static struct node *number(struct arena *arena, enum node_kind kind, double real, double imaginary)
{
	struct node *node = node_new(arena, kind);
	node->number.real = real;
	node->number.imaginary = imaginary;
	return node;
}

START_TEST(json_keeps_the_scalars_that_it_has_no_word_for)
{
	struct memory *memory = memory_new(1);
	struct arena *arena = &memory->arena;
	struct node *values[] = {
		node_new_int(arena, INT64_MIN),
		node_new_text(arena, NODE_BIGINT, "18446744073709551616", 20),
		number(arena, NODE_FLOAT, -0.0, 0),
		number(arena, NODE_FLOAT, NAN, 0),
		number(arena, NODE_COMPLEX, -INFINITY, nan("5")),
		node_new_text(arena, NODE_BYTES, "\0\xff", 2),
		node_new_text(arena, NODE_STRING, "a\0b", 3),
		node_new(arena, NODE_SET),
	};
	struct node *list = node_new(arena, NODE_LIST);
	for (size_t i = 0; i < sizeof(values) / sizeof(struct node *); i++)
		node_append(list, NULL, values[i]);
	memory_add(memory, 0, "$kind", list);
	struct source *source = memory_open(memory);
	assert_tree(source, "{'$kind':'dict','value':{'$kind':["
			    "{'$kind':'int','value':'-9223372036854775808'},"
			    "{'$kind':'int','value':'18446744073709551616'},"
			    "-0.0,{'$kind':'float','value':'nan'},"
			    "{'$kind':'complex','value':['-inf','nan:7ff8000000000005']},"
			    "{'$kind':'bytes','hex':'00ff'},{'$kind':'string','hex':'610062'},"
			    "{'$kind':'set','value':[]}]}}");
	source_close(source);
}

START_TEST(tensors_with_one_dotted_key_get_names_of_their_own)
{
	struct memory *memory = memory_new(1);
	struct node *inner = node_new(&memory->arena, NODE_LIST);
	node_append(inner, NULL, memory_tensor(memory, 0, 0, NULL));
	memory_add(memory, 0, "a.0", memory_tensor(memory, 0, 0, NULL));
	memory_add(memory, 0, "a", inner);
	memory_add(memory, 0, "__metadata__", memory_tensor(memory, 0, 0, NULL));
	struct source *source = memory_open(memory);
#define TENSOR(name) "{'$kind':'tensor','name':'" name "','dtype':'float32','shape':[]}"
	assert_tree(source, "{'a.0':" TENSOR("a.0") ",'a':[" TENSOR(
				    "a.0#2") "],'__metadata__':" TENSOR("__metadata__#2") "}");
	source_close(source);
}

Suite *test_suite(void)
{
	Suite *suite = suite_create("join");
	TCase *tests = tcase_create("trees");
	tcase_add_test(tests, uneven_shards_join_and_a_replica_is_read_once);
	tcase_add_test(tests, a_whole_tensor_comes_from_the_lowest_rank_that_has_it);
	tcase_add_test(tests, keys_are_united_in_the_order_that_they_first_appear);
	tcase_add_loop_test(tests, ranks_that_disagree_are_named_with_the_key, 0, 2);
	tcase_add_test(tests, json_keeps_the_scalars_that_it_has_no_word_for);
	tcase_add_test(tests, tensors_with_one_dotted_key_get_names_of_their_own);
	suite_add_tcase(suite, tests);
	return suite;
}
