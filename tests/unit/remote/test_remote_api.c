/* The C API's calls for remotes, on a folder and with a real daemon. */
#include "client/lib/save/save.h"
#include "client/remote/hold.h"
#include "tests/unit/lib/fixture.h"

#include <ftw.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define UUID "00000000-0000-4000-8000-000000000001"
#define SHARD_BYTES ((int64_t)(3 * MIB))

static char remote[64];
static const struct ckpt_open_options with_remote = { sizeof(with_remote), .remote = remote };
static const struct ckpt_open_options from_remote = { sizeof(from_remote), .remote = remote,
						      .remote_only = true };

static void remote_make(void)
{
	snprintf(remote, sizeof(remote), "/tmp/ckpt-remote-XXXXXX");
	ck_assert(mkdtemp(remote));
}

static int entry_remove(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
	(void)status, (void)kind, (void)walk;
	return remove(path);
}

static void remote_remove(void)
{
	nftw(remote, entry_remove, 8, FTW_DEPTH | FTW_PHYS);
}

static struct ckpt_remote_options only_rank(uint32_t rank)
{
	return (struct ckpt_remote_options){ sizeof(struct ckpt_remote_options), .one_rank = true,
					     .rank = rank, .uuid = UUID };
}

static int shard_fill(void *shard, uint64_t offset, uint8_t *out, uint64_t size, struct error *err)
{
	(void)err;
	memcpy(out, (const uint8_t *)shard + offset, size);
	return 0;
}

/* One half of "data", as a rank of two saves it. */
static void shard_save(ckpt_client *client, const struct sample *sample, int rank)
{
	struct layout layout = { .blob_count = 1 };
	layout.blobs = &(struct blob){ "uint8", 1, SHARD_BYTES, "data", 0 };
	uint64_t whole = 2 * SHARD_BYTES, half = SHARD_BYTES, start = rank * half;
	struct node *data = node_new_tensor(&layout.arena, "uint8", 1, 1, &whole, 1);
	data->tensor->pieces[0] = (struct piece){ 0, 0, &start, &half, &(int64_t){ 1 } };
	layout.root = node_new(&layout.arena, NODE_DICT);
	node_append(layout.root, node_new_string(&layout.arena, "data"), data);
	ck_assert_int_eq(layout_place(&layout, api_error()), 0);
	json_t *description = json_pack("{s:s,s:s,s:i,s:i,s:i,s:i}", "run", "run", "uuid", UUID,
					"id", 1, "step", 5, "rank", rank, "ranks", 2);
	struct save_input input = { .layout = &layout,
				    .fill = shard_fill,
				    .context = sample->bytes + start,
				    .one_shot = true };
	assert_ok(save_start(client, description, &input, DEADLINE_NEVER, NULL, api_error()));
	json_decref(description);
	layout_free(&layout);
}

static int box_read(ckpt_checkpoint *checkpoint, const struct sample *sample, int64_t start,
		    int64_t size)
{
	uint8_t *got = malloc(size);
	struct ckpt_tensor array = { sizeof(array),  "uint8",	  .dims = 1,
				     .shape = &size, .data = got, .start = &start };
	int rc = ckpt_read_tensor(checkpoint, "data", &array);
	ck_assert(rc < 0 || memcmp(got, sample->bytes + start, size) == 0);
	free(got);
	return rc;
}

static size_t remote_count(void)
{
	ckpt_list *list = NULL;
	assert_ok(ckpt_remote_list(remote, "run", NULL, &list));
	size_t count = ckpt_list_count(list);
	ckpt_list_close(list);
	return count;
}

START_TEST(ranks_push_their_parts_and_one_commits)
{
	ckpt_client *client = client_new();
	struct sample sample = sample_new(2 * SHARD_BYTES);
	struct ckpt_remote_options first = only_rank(0), second = only_rank(1), wrong = first;
	wrong.uuid = "another";
	ckpt_list *list;
	ckpt_checkpoint *checkpoint = NULL;
	shard_save(client, &sample, 1);
	assert_fails(ckpt_open(client, "run", "id:1", &with_remote, &checkpoint), CKPT_PART_MISSING,
		     "rank 0");
	assert_fails(ckpt_push_parts(client, "run", "id:1", remote, &first), CKPT_PART_MISSING,
		     "rank 0");
	assert_fails(ckpt_push_parts(client, "run", "id:1", remote, &wrong), CKPT_CONFLICT, UUID);
	assert_ok(ckpt_push_parts(client, "run", "id:1", remote, &second));
	assert_fails(ckpt_push_commit(client, "run", "id:1", remote, NULL), CKPT_PART_MISSING,
		     "rank 0");
	assert_fails(ckpt_remote_list(remote, "run", NULL, &list), CKPT_NOT_FOUND, "no run");

	store_reset(NULL);
	shard_save(client, &sample, 0);
	assert_ok(ckpt_open(client, "run", "id:1", &with_remote, &checkpoint));
	assert_ok(box_read(checkpoint, &sample, SHARD_BYTES - 1000, 300000));
	ckpt_close(checkpoint);
	assert_ok(ckpt_push_parts(client, "run", "id:1", remote, &first));
	assert_ok(ckpt_push_commit(client, "run", "id:1", remote, NULL));
	ck_assert_uint_eq(remote_count(), 1);

	store_reset(NULL);
	int64_t id = 0;
	assert_ok(ckpt_pull(client, "run", NULL, remote, &second, &id));
	ck_assert_int_eq(id, 1);
	assert_ok(ckpt_open(client, "run", NULL, &with_remote, &checkpoint));
	assert_ok(box_read(checkpoint, &sample, 0, sample.size));
	ckpt_close(checkpoint);
	assert_ok(ckpt_pull(client, "run", NULL, remote, NULL, NULL));
	assert_stored(client, "run", NULL, &sample);
	sample_free(&sample);
	ckpt_client_close(client);
}

START_TEST(any_range_is_read_from_a_remote_while_the_daemon_dies)
{
	ckpt_client *client = client_with((struct ckpt_client_options){ .inline_frames = _i });
	struct sample sample = sample_new(30 * MIB + 1);
	sample_save(client, "run", 1, &sample);
	assert_ok(ckpt_push(client, "run", NULL, remote, NULL));
	store_reset(NULL);

	ckpt_checkpoint *checkpoint = NULL;
	assert_ok(ckpt_open(client, "run", NULL, &from_remote, &checkpoint));
	ckpt_client_close(client);
	assert_ok(box_read(checkpoint, &sample, 0, sample.size));
	daemon_end(SIGKILL);
	for (int i = 0; i < 8; i++) {
		int64_t start = (int64_t)test_random_below(sample.size);
		assert_ok(box_read(checkpoint, &sample, start,
				   1 + (int64_t)test_random_below(sample.size - start)));
	}
	ckpt_close(checkpoint);
	sample_free(&sample);
}

/* It and its record are together larger than a window. */
START_TEST(the_largest_chunk_travels)
{
	ckpt_client *client = client_new();
	struct sample sample = sample_new(2 * CHUNK_BYTES_MAX), got = sample_new(sample.size);
	struct ckpt_tensor wide = { sizeof(wide),
				    "wide",
				    CHUNK_ELEMENT_BYTES_MAX,
				    1,
				    &(int64_t){ 2 * CHUNK_ELEMENTS },
				    .data = sample.bytes };
	ckpt_state *state = ckpt_state_new();
	ckpt_add_tensor(state, NULL, "wide", &wide);
	assert_ok(ckpt_save_start(client, "run", 1, state, NULL, NULL));
	assert_ok(ckpt_push(client, "run", NULL, remote, NULL));

	ckpt_checkpoint *checkpoint = NULL;
	wide.data = got.bytes;
	assert_ok(ckpt_open(client, "run", NULL, &from_remote, &checkpoint));
	assert_ok(ckpt_read_tensor(checkpoint, "wide", &wide));
	ck_assert(memcmp(got.bytes, sample.bytes, sample.size) == 0);
	ckpt_close(checkpoint);
	ckpt_state_free(state);
	sample_free(&sample);
	sample_free(&got);
	ckpt_client_close(client);
}

START_TEST(a_checkpoint_pruned_while_open_is_stale_and_no_fresh_run)
{
	ckpt_client *client = client_new();
	struct sample sample = sample_new(1000);
	for (int step = 1; step <= 2; step++) {
		sample_save(client, "run", step, &sample);
		assert_ok(ckpt_push(client, "run", NULL, remote, NULL));
	}
	ckpt_checkpoint *checkpoint = NULL;
	assert_ok(ckpt_open(client, "run", "1", &from_remote, &checkpoint));
	assert_ok(ckpt_remote_prune(remote, "run", NULL, 0, NULL));
	ck_assert_uint_eq(remote_count(), 2);
	assert_ok(
		ckpt_remote_prune(remote, "run", &(struct ckpt_pair){ "keep-last", "1" }, 1, NULL));
	ck_assert_uint_eq(remote_count(), 1);
	assert_fails(box_read(checkpoint, &sample, 0, 1), -ESTALE, "prune");
	ckpt_close(checkpoint);
	assert_fails(ckpt_open(client, "run", "1", &from_remote, &checkpoint), CKPT_NOT_FOUND,
		     "it has 2");
	sample_free(&sample);
	ckpt_client_close(client);
}

static bool always(void)
{
	return true;
}

START_TEST(a_read_ends_at_an_interrupt_and_a_child_cannot_read)
{
	ckpt_client *client = client_new();
	struct sample sample = sample_new(1000);
	sample_save(client, "run", 1, &sample);
	assert_ok(ckpt_push(client, "run", NULL, remote, NULL));
	ckpt_checkpoint *checkpoint = NULL;
	assert_ok(ckpt_open(client, "run", NULL, &from_remote, &checkpoint));
	pid_t child = fork();
	if (child == 0) {
		int rc = box_read(checkpoint, &sample, 0, 1);
		ckpt_close(checkpoint);
		_exit(rc != CKPT_INVALID);
	}
	assert_child_succeeds(child);

	daemon_pause();
	ckpt_set_interrupt(always);
	assert_fails(box_read(checkpoint, &sample, 0, 1), CKPT_TIMEOUT, "timed out");
	ck_assert(ckpt_set_interrupt(NULL));
	daemon_resume();
	assert_ok(box_read(checkpoint, &sample, 0, sample.size));
	ckpt_close(checkpoint);
	sample_free(&sample);
	ckpt_client_close(client);
}

START_TEST(a_hold_is_renewed_before_it_expires_and_ends_with_its_reader)
{
	struct error err;
	struct hold *hold;
	struct remote *folder;
	struct remote_run run;
	ck_assert_int_eq(hold_open(remote, "run", 2, &hold, &err), 0);
	ck_assert_int_eq(remote_open(remote, DEADLINE_NEVER, &folder, &err), 0);
	ck_assert_int_eq(remote_run_init(&run, folder, "run", &err), 0);
	ck_assert_int_eq(hold_move(hold, 7, &err), 0);

	json_t *first, *now;
	ck_assert_int_eq(section_list(&run, LIST_OBJECTS, SECTION_OF_PARTS, 7, &first, &err), 0);
	for (bool is_renewed = false; !is_renewed; usleep(10000)) {
		ck_assert_int_eq(section_list(&run, LIST_OBJECTS, SECTION_OF_PARTS, 7, &now, &err),
				 0);
		json_t *held = holds_find(now);
		is_renewed = holds_include(held, 7) && json_object_size(now) == 1 &&
			     !json_equal(first, now);
		json_decref(held);
		json_decref(now);
	}
	hold_close(hold);
	ck_assert_int_eq(section_list(&run, LIST_OBJECTS, SECTION_OF_PARTS, 0, &now, &err), 0);
	ck_assert_int_eq(json_object_size(now), 0);
	json_decref(now);
	json_decref(first);
	remote_close(folder);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("remote");
	TCase *tests = store_case(suite, "folder");
	tcase_add_checked_fixture(tests, remote_make, remote_remove);
	tcase_add_test(tests, ranks_push_their_parts_and_one_commits);
	tcase_add_loop_test(tests, any_range_is_read_from_a_remote_while_the_daemon_dies, 0, 2);
	tcase_add_test(tests, the_largest_chunk_travels);
	tcase_add_test(tests, a_checkpoint_pruned_while_open_is_stale_and_no_fresh_run);
	tcase_add_test(tests, a_read_ends_at_an_interrupt_and_a_child_cannot_read);
	tcase_add_test(tests, a_hold_is_renewed_before_it_expires_and_ends_with_its_reader);
	suite_add_tcase(suite, tests);
	return suite;
}
