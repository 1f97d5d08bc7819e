/* Restoring through the C API from a real daemon, which may die on the way. */
#include "tests/unit/lib/fixture.h"

#include "client/lib/save/save.h"

#include <math.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static float matrix[2][3] = { { 1, 2, 3 }, { 4, NAN, 6 } };
static const int64_t matrix_shape[] = { 2, 3 };

static struct ckpt_tensor floats(void *data, const int64_t *shape)
{
	return (struct ckpt_tensor){ sizeof(struct ckpt_tensor), "float32", .dims = 2,
				     .shape = shape, .data = data };
}

static ckpt_checkpoint *open_latest(ckpt_client *client)
{
	ckpt_checkpoint *checkpoint = NULL;
	assert_ok(ckpt_open(client, "run", NULL, NULL, &checkpoint));
	return checkpoint;
}

/* Its client is already closed, which must not matter. */
static ckpt_checkpoint *small_checkpoint(void)
{
	ckpt_client *client = client_new();
	ckpt_state *state = ckpt_state_new();
	struct ckpt_tensor tensor = floats(matrix, matrix_shape);
	ckpt_node *model = ckpt_add_dict(state, NULL, "model");
	ckpt_node *weight = ckpt_add_tensor(state, model, "weight", &tensor);
	ckpt_attach(state, model, ckpt_new_text(state, CKPT_STRING, NULL, "head", 4),
		    ckpt_new_tie(state, NULL, weight));
	float equal[2][3];
	tensor.data = memcpy(equal, matrix, sizeof(matrix));
	ckpt_add_tensor(state, model, "equal", &tensor);
	ckpt_add_int(state, NULL, "epoch", 7);
	ckpt_add_float(state, NULL, "rate", 0.5);
	ckpt_add_string(state, NULL, "name", "tiny");
	assert_ok(ckpt_save_start(client, "run", 3, state, NULL, NULL));
	ckpt_state_free(state);

	ckpt_checkpoint *checkpoint = open_latest(client);
	ckpt_client_close(client);
	return checkpoint;
}

static struct ckpt_node_info describe(ckpt_checkpoint *checkpoint, const char *key)
{
	const ckpt_node *node = NULL;
	assert_ok(ckpt_find(checkpoint, key, &node));
	struct ckpt_node_info info = { .size = sizeof(info) };
	ckpt_describe(checkpoint, node, &info);
	return info;
}

START_TEST(scalars_come_back_and_a_wrong_kind_or_key_is_named)
{
	ckpt_checkpoint *checkpoint = small_checkpoint();
	int64_t epoch = 0;
	double rate = 0;
	const char *name = "";
	assert_ok(ckpt_read_int(checkpoint, "epoch", &epoch));
	assert_ok(ckpt_read_float(checkpoint, "rate", &rate));
	assert_ok(ckpt_read_string(checkpoint, "name", &name));
	ck_assert(epoch == 7 && rate == 0.5 && strcmp(name, "tiny") == 0);
	ck_assert_int_eq(ckpt_checkpoint_info(checkpoint)->step, 3);
	assert_fails(ckpt_read_int(checkpoint, "rate", &epoch), CKPT_INVALID, "\"rate\" of run@3");
	assert_fails(ckpt_read_int(checkpoint, "nope", &epoch), CKPT_NOT_FOUND, "\"nope\"");
	ckpt_close(checkpoint);
}

START_TEST(tied_tensors_are_told_from_equal_ones)
{
	ckpt_checkpoint *checkpoint = small_checkpoint();
	struct ckpt_node_info weight = describe(checkpoint, "model.weight");
	ck_assert_int_ne(weight.tie, 0);
	ck_assert_int_eq(describe(checkpoint, "model.head").tie, weight.tie);
	ck_assert_int_eq(describe(checkpoint, "model.equal").tie, 0);
	ck_assert_uint_eq(weight.nan_count, 1);
	ck_assert_uint_eq(describe(checkpoint, NULL).child_count, 4);
	ckpt_close(checkpoint);
}

START_TEST(a_box_is_restored_into_a_strided_array)
{
	ckpt_checkpoint *checkpoint = small_checkpoint();
	float got[3] = { 0 };
	struct ckpt_tensor array = floats(&got[2], (int64_t[]){ 2, 1 });
	array.start = (int64_t[]){ 0, 2 };
	array.strides = (int64_t[]){ -8, 4 };
	assert_ok(ckpt_read_tensor(checkpoint, "model.weight", &array));
	ck_assert(got[0] == 6 && got[1] == 0 && got[2] == 3);
	ckpt_close(checkpoint);
}

START_TEST(a_mismatch_is_named_before_anything_is_written)
{
	ckpt_checkpoint *checkpoint = small_checkpoint();
	const ckpt_node *nodes[2];
	assert_ok(ckpt_find(checkpoint, "model.weight", &nodes[0]));
	assert_ok(ckpt_find(checkpoint, "model.equal", &nodes[1]));
	float got[6] = { 0 };
	struct ckpt_tensor arrays[] = { floats(got, matrix_shape),
					floats(got, (int64_t[]){ 3, 2 }) };
	assert_fails(ckpt_read_many(checkpoint, nodes, arrays, 2), CKPT_INVALID,
		     "\"model.equal\": its shape is [2, 3], but the array's is [3, 2]");
	arrays[1].shape = matrix_shape;
	arrays[1].start = (int64_t[]){ -1, 0 };
	assert_fails(ckpt_read_many(checkpoint, nodes, arrays, 2), CKPT_INVALID, "dimension 0");
	arrays[1].dtype = "int32";
	assert_fails(ckpt_read_many(checkpoint, nodes, arrays, 2), CKPT_INVALID, "int32");
	ck_assert(got[0] == 0);
	ckpt_close(checkpoint);
}

static struct ckpt_tensor bytes_over(void *data, const int64_t *size)
{
	return (struct ckpt_tensor){ sizeof(struct ckpt_tensor), "uint8", .dims = 1, .shape = size,
				     .data = data };
}

static uint8_t *tripwire;
static volatile sig_atomic_t tripped;

static void tripwire_kill_daemon(int signal_number)
{
	(void)signal_number;
	daemon_end(SIGKILL);
	mprotect(tripwire, getpagesize(), PROT_READ | PROT_WRITE);
	tripped = true;
}

/* The daemon is killed when the copy reaches a protected page, with most of the tensor to come. */
START_TEST(a_read_goes_on_after_the_daemon_is_killed_in_the_middle)
{
	ckpt_client *client =
		client_with((struct ckpt_client_options){ .inline_frames = _i, .copy_threads = 1 });
	struct sample sample = sample_new(3 * WINDOW_BYTES_MIN + 17);
	sample_save(client, "run", 1, &sample);
	ckpt_checkpoint *checkpoint = open_latest(client);

	uint8_t *got =
		mmap(NULL, sample.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	tripwire = got + 3 * MIB;
	mprotect(tripwire, getpagesize(), PROT_NONE);
	sigaction(
		SIGSEGV,
		&(struct sigaction){ .sa_handler = tripwire_kill_daemon, .sa_flags = SA_RESETHAND },
		NULL);
	struct ckpt_tensor array = bytes_over(got, &sample.size);
	assert_ok(ckpt_read_tensor(checkpoint, "data", &array));
	ck_assert(tripped && daemon_pid() > 0);
	ck_assert(memcmp(got, sample.bytes, sample.size) == 0);

	munmap(got, sample.size);
	ckpt_close(checkpoint);
	sample_free(&sample);
	ckpt_client_close(client);
}

START_TEST(another_checkpoint_under_the_same_id_is_never_read)
{
	ckpt_checkpoint *checkpoint = small_checkpoint();
	store_reset(NULL);
	if (_i)
		ckpt_close(small_checkpoint());
	float got[6];
	struct ckpt_tensor array = floats(got, matrix_shape);
	for (int again = 0; again < 2; again++)
		assert_fails(ckpt_read_tensor(checkpoint, "model.weight", &array), -ESTALE,
			     "while the daemon restarted");
	ckpt_close(checkpoint);
}

START_TEST(a_checkpoint_removed_while_open_is_not_taken_for_a_fresh_run)
{
	ckpt_client *client = client_new();
	ckpt_checkpoint *checkpoint = small_checkpoint();
	assert_ok(ckpt_remove(client, "run", NULL, true));
	assert_ok(client_call(client, json_pack("{s:s}", "op", "gc"), DEADLINE_NEVER, NULL,
			      api_error()));
	float got[6];
	struct ckpt_tensor array = floats(got, matrix_shape);
	assert_fails(ckpt_read_tensor(checkpoint, "model.weight", &array), -ESTALE, "removed");
	ckpt_close(checkpoint);
	ckpt_client_close(client);
}

START_TEST(a_child_cannot_read_its_parents_checkpoint_nor_disturb_it)
{
	ckpt_checkpoint *checkpoint = small_checkpoint();
	float got[6];
	struct ckpt_tensor array = floats(got, matrix_shape);
	assert_ok(ckpt_read_tensor(checkpoint, "model.weight", &array));
	pid_t child = fork();
	if (child == 0) {
		int rc = ckpt_read_tensor(checkpoint, "model.weight", &array);
		ckpt_close(checkpoint);
		_exit(rc != CKPT_INVALID);
	}
	assert_child_succeeds(child);
	memset(got, 0, sizeof(got));
	assert_ok(ckpt_read_tensor(checkpoint, "model.weight", &array));
	ck_assert_mem_eq(got, matrix, sizeof(got));
	ckpt_close(checkpoint);
}

static int row_fill(void *row, uint64_t offset, uint8_t *out, uint64_t size, struct error *err)
{
	(void)err;
	memcpy(out, (uint8_t *)row + offset, size);
	return 0;
}

/* Each of two ranks has one row of the matrix. */
static void row_save(ckpt_client *client, json_t *description, int rank)
{
	struct blob blob = { "float32", 4, sizeof(matrix[0]), "w", 0 };
	struct layout layout = { .blob_count = 1, .blobs = &blob };
	layout.root = node_new_tensor(&layout.arena, "float32", 4, 2, (uint64_t[]){ 1, 3 }, 1);
	tensor_lay_out(layout.root->tensor, 0, 0);
	layout.root->tensor->shape[0] = 2;
	layout.root->tensor->pieces[0].start[0] = rank;
	assert_ok(layout_place(&layout, api_error()));

	json_object_set_new(description, "rank", json_integer(rank));
	json_object_set_new(description, "ranks", json_integer(2));
	json_object_set_new(description, "id", json_integer(1));
	struct save_input input = { &layout, row_fill, .context = matrix[rank], .one_shot = true };
	ckpt_save *save = NULL;
	assert_ok(save_start(client, description, &input, DEADLINE_NEVER, &save, api_error()));
	ckpt_save_free(save);
	layout_free(&layout);
}

START_TEST(a_missing_part_is_named_and_all_parts_join)
{
	ckpt_client *client = client_new();
	json_t *description = NULL;
	assert_ok(save_describe("run", 5, NULL, &description, api_error()));
	row_save(client, description, 1);
	ckpt_checkpoint *checkpoint;
	assert_fails(ckpt_open(client, "run", "id:1", NULL, &checkpoint), -ENODATA, "rank 0");

	row_save(client, description, 0);
	checkpoint = open_latest(client);
	float got[6];
	struct ckpt_tensor array = floats(got, matrix_shape);
	assert_ok(ckpt_read_tensor(checkpoint, NULL, &array));
	ck_assert_mem_eq(got, matrix, sizeof(got));
	ckpt_close(checkpoint);
	json_decref(description);
	ckpt_client_close(client);
}

Suite *test_suite(void)
{
	Suite *suite = suite_create("restore");
	TCase *tests = store_case(suite, "restore");
	tcase_add_test(tests, scalars_come_back_and_a_wrong_kind_or_key_is_named);
	tcase_add_test(tests, tied_tensors_are_told_from_equal_ones);
	tcase_add_test(tests, a_box_is_restored_into_a_strided_array);
	tcase_add_test(tests, a_mismatch_is_named_before_anything_is_written);
	tcase_add_loop_test(tests, a_read_goes_on_after_the_daemon_is_killed_in_the_middle, 0, 2);
	tcase_add_loop_test(tests, another_checkpoint_under_the_same_id_is_never_read, 0, 2);
	tcase_add_test(tests, a_checkpoint_removed_while_open_is_not_taken_for_a_fresh_run);
	tcase_add_test(tests, a_child_cannot_read_its_parents_checkpoint_nor_disturb_it);
	tcase_add_test(tests, a_missing_part_is_named_and_all_parts_join);
	return suite;
}
