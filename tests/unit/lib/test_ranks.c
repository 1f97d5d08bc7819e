/* The parts of a checkpoint of two ranks, through the C API and a real daemon. */
#include "tests/unit/lib/fixture.h"

static int32_t whole[6] = { 10, 11, 12, 13, 14, 15 };
static const int64_t one[] = { 1 }, six[] = { 6 }, places[] = { 0, 1, 2, 3, 4, 5 };

static struct ckpt_tensor integers(int32_t *data, const int64_t *shape, const int64_t *start)
{
	return (struct ckpt_tensor){ sizeof(struct ckpt_tensor),
				     "int32",
				     .dims = 1,
				     .shape = shape,
				     .data = data,
				     .start = start,
				     .global_shape = start ? six : NULL };
}

/* A rank has every other element of "split". Rank 1 writes "copied" for both. */
static void part_save(ckpt_client *client, const struct ckpt_proposal *agreed, uint32_t rank)
{
	ckpt_state *state = ckpt_state_new();
	struct ckpt_tensor tensor = integers(&whole[rank], one, &places[rank]);
	ckpt_node *split = ckpt_add_tensor(state, NULL, "split", &tensor);
	for (uint32_t i = rank + 2; i < 6; i += 2) {
		tensor = integers(&whole[i], one, &places[i]);
		ckpt_add_shard(state, split, &tensor);
	}
	tensor = integers(whole, six, NULL);
	ckpt_node *copied = ckpt_add_tensor(state, NULL, "copied", &tensor);
	if (rank == 0)
		ckpt_omit(state, copied);
	ckpt_attach_note(state, ckpt_add_int(state, NULL, "seen", 100 + rank), CKPT_PER_RANK_NOTE,
			 ckpt_new_int(state, CKPT_BOOL, NULL, true));

	struct ckpt_save_options options = { sizeof(options),	   .rank = rank,
					     .ranks = 2,	   .id = agreed->id,
					     .uuid = agreed->uuid, .writer = agreed->writer };
	assert_ok(ckpt_save_start(client, "run", 5, state, &options, NULL));
	assert_ok(ckpt_client_wait(client, CKPT_FOREVER));
	ckpt_state_free(state);
}

static struct ckpt_proposal propose(ckpt_client *client)
{
	struct ckpt_proposal proposal = { .size = sizeof(proposal) };
	assert_ok(ckpt_propose(client, "run", CKPT_FOREVER, &proposal));
	return proposal;
}

static void assert_number(ckpt_checkpoint *checkpoint, const char *key, int64_t expected)
{
	int64_t value = 0;
	assert_ok(ckpt_read_int(checkpoint, key, &value));
	ck_assert_int_eq(value, expected);
}

START_TEST(parts_join_and_each_rank_can_have_its_own_tree)
{
	ckpt_client *client = client_new();
	struct ckpt_proposal agreed = propose(client);
	part_save(client, &agreed, 0);
	part_save(client, &agreed, 1);
	for (uint32_t ranks = 2; ranks <= 3; ranks++) {
		struct ckpt_open_options options = { sizeof(options), .rank = 1, .ranks = ranks };
		ckpt_checkpoint *checkpoint = NULL;
		assert_ok(ckpt_open(client, "run", NULL, &options, &checkpoint));
		assert_number(checkpoint, ranks == 2 ? "seen" : "seen.1", 101);
		for (int i = 0; i < 2; i++) {
			int32_t got[6] = { 0 };
			struct ckpt_tensor array = integers(got, six, NULL);
			assert_ok(ckpt_read_tensor(checkpoint, i ? "split" : "copied", &array));
			ck_assert_mem_eq(got, whole, sizeof(got));
		}
		ckpt_close(checkpoint);
	}
	ckpt_client_close(client);
}
END_TEST

START_TEST(a_node_reads_its_own_part_once_it_is_marked_and_no_other)
{
	ckpt_client *client = client_new();
	struct ckpt_proposal agreed = propose(client);
	part_save(client, &agreed, 0);
	struct ckpt_proposal next = propose(client);
	ck_assert(next.id == agreed.id + 1 && next.daemon == agreed.daemon);

	struct ckpt_open_options options = { sizeof(options), .partial = true, .ranks = 2 };
	ckpt_checkpoint *checkpoint = NULL;
	assert_fails(ckpt_open(client, "run", NULL, &options, &checkpoint), CKPT_NOT_FOUND,
		     "incomplete");
	assert_fails(ckpt_complete(client, "run", agreed.id, next.uuid, false, CKPT_FOREVER),
		     CKPT_CONFLICT, "another attempt");
	assert_ok(ckpt_complete(client, "run", agreed.id, agreed.uuid, false, CKPT_FOREVER));
	assert_ok(ckpt_open(client, "run", NULL, &options, &checkpoint));
	const struct ckpt_info *info = ckpt_checkpoint_info(checkpoint);
	ck_assert(info->ranks == 2 && info->part_count == 1 && info->parts[0] == 0);
	assert_number(checkpoint, "seen", 100);

	int32_t got = 0;
	const ckpt_node *split = NULL;
	struct ckpt_tensor own = integers(&got, one, &places[4]);
	struct ckpt_tensor other = integers(&got, one, &places[3]);
	assert_ok(ckpt_find(checkpoint, "split", &split));
	assert_fails(ckpt_check_many(checkpoint, &split, &other, 1), CKPT_PART_MISSING, "[3]");
	assert_ok(ckpt_check_many(checkpoint, &split, &own, 1));
	ck_assert_int_eq(got, 0);
	assert_ok(ckpt_read_many(checkpoint, &split, &own, 1));
	ck_assert_int_eq(got, 14);
	ckpt_close(checkpoint);

	options.rank = 1;
	assert_fails(ckpt_open(client, "run", NULL, &options, &checkpoint), CKPT_PART_MISSING,
		     "rank 1");
	ckpt_client_close(client);
}
END_TEST

START_TEST(a_digest_follows_the_elements_and_not_their_strides)
{
	ckpt_client *client = client_new();
	ckpt_state *state = ckpt_state_new();
	int32_t backwards[6] = { 15, 14, 13, 12, 11, 10 };
	struct ckpt_tensor tensors[] = { integers(whole, six, NULL),
					 integers(&backwards[5], six, NULL),
					 integers(backwards, six, NULL) };
	tensors[1].strides = (int64_t[]){ -4 };
	const ckpt_node *nodes[3];
	uint64_t digests[3];
	for (int i = 0; i < 3; i++)
		nodes[i] = ckpt_new_tensor(state, NULL, &tensors[i]);
	assert_ok(ckpt_digest(client, state, nodes, 3, digests));
	ck_assert(digests[0] == digests[1] && digests[0] != digests[2]);

	struct ckpt_save_options unagreed = { sizeof(unagreed), .ranks = 2 };
	assert_fails(ckpt_save_start(client, "run", 0, state, &unagreed, NULL), CKPT_INVALID,
		     "ckpt_propose");
	ckpt_state_free(state);
	ckpt_client_close(client);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("ranks");
	TCase *tests = store_case(suite, "ranks");
	tcase_add_test(tests, parts_join_and_each_rank_can_have_its_own_tree);
	tcase_add_test(tests, a_node_reads_its_own_part_once_it_is_marked_and_no_other);
	tcase_add_test(tests, a_digest_follows_the_elements_and_not_their_strides);
	return suite;
}
