/* A state stops growing at each limit, in a process that has no room for one far past it. The
 * limits that ckpt and the protocol can reach are in tests/integration/daemon/test_limits.py. */
#include "tests/unit/lib/fixture.h"

#include <sys/mman.h>
#include <sys/resource.h>

#define BYTES_TENSOR(...)                                                                          \
	(&(struct ckpt_tensor){ .size = sizeof(struct ckpt_tensor),                                \
				.dtype = "uint8",                                                  \
				.data = (uint8_t[1]){ 7 },                                         \
				__VA_ARGS__ })

/* The daemon inherits it. ASan's shadow alone is past any cap. */
static void cap_memory(uint64_t bytes)
{
#ifndef __SANITIZE_ADDRESS__
	ck_assert_int_eq(setrlimit(RLIMIT_DATA, &(struct rlimit){ bytes, bytes }), 0);
#endif
	(void)bytes;
}

/* Frees the state. */
static void assert_save_refused(ckpt_state *state, const char *words)
{
	ckpt_client *client = client_new();
	assert_fails(ckpt_save_start(client, "run", 1, state, NULL, NULL), CKPT_INVALID, words);
	ckpt_state_free(state);
	ckpt_client_close(client);
}

START_TEST(nodes_stop_at_their_limit)
{
	cap_memory(3 * GIB);
	ckpt_state *state = ckpt_state_new();
	uint64_t count = 1;
	while (ckpt_new_node(state, CKPT_NONE, NULL))
		count++;
	ck_assert_uint_eq(count, 16777216);
	assert_save_refused(state, "more than 16777216 keys and values");
}
END_TEST

START_TEST(tensors_stop_at_their_limit)
{
	cap_memory(GIB);
	ckpt_state *state = ckpt_state_new();
	uint64_t count = 0;
	while (ckpt_new_tensor(state, NULL, BYTES_TENSOR()))
		count++;
	ck_assert_uint_eq(count, 2097152);
	assert_save_refused(state, "more tensors than the limit of 2097152");
}
END_TEST

START_TEST(scalars_stop_at_their_limit)
{
	cap_memory(400 * MIB);
	size_t size = _i ? GIB : 16 * MIB;
	void *zeros = mmap(NULL, size, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	ck_assert_ptr_ne(zeros, MAP_FAILED);
	ckpt_state *state = ckpt_state_new();
	uint64_t count = 0;
	while (ckpt_new_text(state, CKPT_BYTES, NULL, zeros, size))
		count++;
	ck_assert_uint_eq(count, 224 * MIB / size);
	assert_save_refused(state, "the limit of 224 MiB");
}
END_TEST

START_TEST(part_past_its_limit_is_refused_before_a_byte_is_copied)
{
	cap_memory(64 * MIB);
	int64_t shape = 16 * TIB + 1, stride = 0;
	ckpt_state *state = ckpt_state_new();
	ckpt_add_tensor(state, NULL, "w",
			BYTES_TENSOR(.dims = 1, .shape = &shape, .strides = &stride));
	assert_save_refused(state, "the limit of 16 TiB");
}
END_TEST

START_TEST(dimensions_up_to_their_limit_come_back)
{
	cap_memory(GIB);
	int64_t ones[65];
	for (size_t i = 0; i < 65; i++)
		ones[i] = 1;
	ckpt_state *state = ckpt_state_new();
	ckpt_add_tensor(state, NULL, "w", BYTES_TENSOR(.dims = 65, .shape = ones));
	assert_save_refused(state, "65 dimensions, and the limit is 64");

	ckpt_client *client = client_new();
	ckpt_checkpoint *checkpoint = NULL;
	struct ckpt_tensor *tensor = BYTES_TENSOR(.dims = 64, .shape = ones);
	state = ckpt_state_new();
	ckpt_add_tensor(state, NULL, "w", tensor);
	assert_ok(ckpt_save_start(client, "run", 1, state, NULL, NULL));
	*(uint8_t *)tensor->data = 0;
	assert_ok(ckpt_open(client, "run", NULL, NULL, &checkpoint));
	assert_ok(ckpt_read_tensor(checkpoint, "w", tensor));
	ck_assert_uint_eq(*(uint8_t *)tensor->data, 7);
	ckpt_close(checkpoint);
	ckpt_state_free(state);
	ckpt_client_close(client);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("limits");
	TCase *tests = store_case(suite, "limits");
	tcase_add_test(tests, nodes_stop_at_their_limit);
	tcase_add_test(tests, tensors_stop_at_their_limit);
	tcase_add_loop_test(tests, scalars_stop_at_their_limit, 0, 2);
	tcase_add_test(tests, part_past_its_limit_is_refused_before_a_byte_is_copied);
	tcase_add_test(tests, dimensions_up_to_their_limit_come_back);
	return suite;
}
