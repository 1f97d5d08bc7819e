/* The index by itself. Work is counted in steps of SQLite's machine, which no load can change. */
#include "daemon/index/database.h"
#include "tests/unit/suite.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FEW 50
#define MANY 500
#define OK(call) ck_assert_msg((call) == 0, "%s", err.message)

static struct error err;
static struct index *subject;
static uint64_t last_number, steps;

static int count_step(void *context)
{
	(void)context;
	steps++;
	return 0;
}

static int fill_nothing(void *context, struct error *failure)
{
	(void)context, (void)failure;
	return 0;
}

/* With no folder to be in, it is kept in memory. */
static void open_index(void)
{
	OK(index_open(-1, fill_nothing, NULL, &subject, &err));
	sqlite3_progress_handler(subject->db, 1, count_step, NULL);
}

static void close_index(void)
{
	index_close(subject);
}

static struct digest chunk_of(uint64_t run)
{
	return digest_of(&run, sizeof(run));
}

static void add_pack(uint64_t run, uint32_t body_bytes)
{
	struct record record = { .body_bytes = body_bytes, .digest = chunk_of(run) };
	struct pack_contents pack = { .number = ++last_number, .whole = true };
	buffer_put(&pack.records, &record, sizeof(record));
	OK(index_pack_add(subject, &pack, (struct fs_status){ 0 },
			  (enum adoption[]){ ADOPT_ALWAYS }, &err));
	buffer_free(&pack.records);
}

static void count_references(uint64_t run)
{
	struct buffer list = { 0 };
	struct digest chunk = chunk_of(run);
	OK(index_manifests_unsettled(subject, &list, &err));
	ck_assert_uint_eq(BUFFER_COUNT(&list, struct indexed_manifest), 1);
	OK(index_manifest_count(subject, BUFFER_ITEMS(&list, struct indexed_manifest),
				&(struct manifest){ .chunk_count = 1 }, &chunk, 1, &err));
	buffer_free(&list);
}

/* Of one checkpoint of one chunk. Its manifest has its number. */
static uint64_t add_run(void)
{
	struct run run = { .number = ++last_number };
	struct commit commit;
	snprintf(run.name, sizeof(run.name), "%llu", (unsigned long long)run.number);
	add_pack(run.number, 1000);
	OK(index_run_put(subject, &run, 1, &err));
	OK(commit_init(&commit, run.number, 1, &err));
	OK(commit_add_part(&commit, (struct commit_part){ .manifest = run.number }, &err));
	json_object_set_new(commit.tags, "tag", json_integer(1));
	OK(index_checkpoint_put(subject, &commit, 1, &err));
	commit_free(&commit);
	count_references(run.number);
	return run.number;
}

static void add_runs(int count)
{
	while (count-- > 0)
		add_run();
}

static int64_t stored_bytes(uint64_t run)
{
	struct run_totals totals;
	OK(index_run_totals(subject, run, &totals, &err));
	return totals.stored_bytes;
}

static bool never_pinned(uid_t uid, const struct digest *digest, void *context)
{
	(void)uid, (void)digest, (void)context;
	return false;
}

static void look_up(uint64_t run)
{
	struct commit commit;
	struct buffer items = { 0 };
	OK(index_checkpoint_get(subject, run, 1, &commit, &err));
	OK(index_retention_items(subject, &(struct run){ .number = run }, true, &items, &err));
	commit_free(&commit);
	retention_items_free(&items);
}

static struct sweep new_sweep(void)
{
	return (struct sweep){ .is_pinned = never_pinned, .generation = index_generation(subject) };
}

static void finish_sweep(struct sweep *sweep)
{
	while (!sweep->done)
		OK(index_sweep(subject, sweep, &err));
}

static uint64_t steps_of_a_life(void)
{
	steps = 0;
	uint64_t run = add_run();
	look_up(run);
	int64_t whole_bytes = stored_bytes(run);
	add_pack(run, 400);
	ck_assert_int_eq(stored_bytes(run), whole_bytes - 600);

	OK(index_checkpoint_remove(subject, run, 1, &err));
	count_references(run);
	OK(index_manifest_remove(subject, run, &err));
	ck_assert_int_eq(stored_bytes(run), 0);
	struct sweep sweep = new_sweep();
	finish_sweep(&sweep);
	OK(index_pack_remove(subject, last_number, &err));
	OK(index_run_remove(subject, run, &err));
	return steps;
}

START_TEST(saving_moving_and_freeing_a_chunk_cost_the_same_in_a_large_index)
{
	add_runs(FEW);
	uint64_t among_few = steps_of_a_life();
	add_runs(MANY);
	ck_assert_uint_lt(steps_of_a_life(), among_few + FEW);
}
END_TEST

static uint64_t steps_of_first_news(int new_runs)
{
	struct buffer news = { 0 };
	add_runs(new_runs);
	steps = 0;
	OK(index_runs_with_news(subject, &news, &err));
	ck_assert_uint_ge(BUFFER_COUNT(&news, struct run_news), new_runs);
	buffer_free(&news);
	return steps;
}

START_TEST(looking_over_new_runs_costs_the_same_for_each)
{
	uint64_t each_of_few = steps_of_first_news(FEW) / FEW;
	ck_assert_uint_lt(steps_of_first_news(MANY) / MANY, 2 * each_of_few);
}
END_TEST

static int interrupt(void *context)
{
	(void)context;
	return 1;
}

static int fill_past_a_failure(void *context, struct error *failure)
{
	(void)context;
	struct index_batch batch = { .large = true };
	index_batch_begin(subject, &batch);
	struct digest chunk = chunk_of(add_run());
	sqlite3_progress_handler(subject->db, 1, interrupt, NULL);
	ck_assert_int_eq(index_chunk_get(subject, 0, &chunk, &(struct indexed_chunk){ 0 }, failure),
			 ERROR_INDEX);
	if (subject->db)
		sqlite3_progress_handler(subject->db, 0, NULL, NULL);
	return index_batch_end(subject, &batch, 0, failure);
}

START_TEST(a_rebuild_that_lost_its_batch_fails_even_if_no_one_noticed)
{
	subject->fill = fill_past_a_failure;
	ck_assert_int_eq(index_rebuild(subject, "a test", &err), ERROR_INDEX);
	subject->fill = fill_nothing;
	ck_assert_int_gt(stored_bytes(add_run()), 0);
}
END_TEST

START_TEST(undoing_one_call_never_takes_the_rest_of_a_batch_unnoticed)
{
	struct index_batch batch = { 0 };
	index_batch_begin(subject, &batch);
	if (_i == 1)
		add_pack(1, 1000);
	uint64_t generation = index_generation(subject);
	struct txn txn = TXN(subject, &err);
	while (txn_attempt(&txn)) {
		txn_run(&txn, "UPDATE seal SET value = 1", NULL);
		txn_refuse(&txn, -ENOMEM, "a test");
	}
	ck_assert_int_eq(index_batch_end(subject, &batch, txn.rc, &err), -ENOMEM);
	ck_assert_int_eq(index_generation(subject) != generation, _i == 1);
}
END_TEST

static void *no_memory(size_t size)
{
	(void)size;
	return NULL;
}

START_TEST(a_checkpoint_that_memory_does_not_suffice_for_leaves_its_batch_as_it_was)
{
	struct index_batch batch = { 0 };
	struct commit commit;
	index_batch_begin(subject, &batch);
	uint64_t run = add_run();
	OK(commit_init(&commit, run, 1, &err));
	json_set_alloc_funcs(no_memory, free);
	int rc = index_checkpoint_put(subject, &commit, 1, &err);
	json_set_alloc_funcs(malloc, free);
	ck_assert_int_eq(index_batch_end(subject, &batch, rc, &err), -ENOMEM);
	look_up(run);
	commit_free(&commit);
}
END_TEST

START_TEST(a_sweep_takes_nothing_from_an_index_that_was_rebuilt_since_its_checks)
{
	struct digest chunk = chunk_of(1);
	struct indexed_chunk found;
	struct sweep sweep = new_sweep();
	OK(index_rebuild(subject, "a test", &err));
	add_pack(1, 1000);
	OK(index_sweep(subject, &sweep, &err));
	ck_assert(!sweep.done);
	OK(index_chunk_get(subject, 0, &chunk, &found, &err));

	sweep.generation = index_generation(subject);
	OK(index_sweep(subject, &sweep, &err));
	ck_assert_int_eq(index_chunk_get(subject, 0, &chunk, &found, &err), ERROR_NOT_FOUND);
}
END_TEST

static int64_t keys_kept(void)
{
	int64_t count = 0;
	struct txn txn = TXN(subject, &err);
	while (txn_attempt(&txn))
		count = txn_integer(
			&txn, "SELECT count(*) + (SELECT count(*) FROM dead_key) FROM chunk_key",
			NULL);
	OK(txn.rc);
	return count;
}

static int look_up_chunk(uint64_t run)
{
	struct digest chunk = chunk_of(run);
	subject->last_found_row = 0;
	return index_chunk_get(subject, 0, &chunk, &(struct indexed_chunk){ 0 }, &err);
}

/* The first run to come takes the removed row. It has the same chunk, or else another. */
START_TEST(a_chunk_that_is_saved_in_the_middle_of_a_sweep_keeps_its_key)
{
	uint64_t removed = last_number + 2 + (uint64_t)_i;
	add_pack(removed, 1000);
	struct sweep sweep = new_sweep();
	while (!sweep.progress.rows_done)
		OK(index_sweep(subject, &sweep, &err));
	ck_assert_int_eq(look_up_chunk(removed), ERROR_NOT_FOUND);

	uint64_t saved = add_run();
	ck_assert_int_eq(saved == removed, _i == 0);
	finish_sweep(&sweep);
	OK(look_up_chunk(saved));
	ck_assert_int_eq(keys_kept(), 1);
}
END_TEST

START_TEST(a_sweep_leaves_no_key_behind_even_after_one_that_was_cut_short)
{
	uint64_t kept = add_run();
	for (uint64_t run = 1; run <= 5000; run++)
		add_pack(kept + run, 1000);
	struct sweep first = new_sweep(), second = new_sweep();
	OK(index_sweep(subject, &first, &err));
	finish_sweep(&second);
	ck_assert_int_eq(keys_kept(), 1);
	OK(look_up_chunk(kept));
}
END_TEST

/* An unused chunk, on a disk that has room for its index but not for deleting from the table. */
static int fill_to_the_quota(void *table, struct error *failure)
{
	(void)failure;
	char sql[128];
	snprintf(sql, sizeof(sql),
		 "CREATE TRIGGER quota AFTER DELETE ON %s BEGIN SELECT RAISE(FAIL, 'quota'); END",
		 (const char *)table);
	if (!subject->in_memory)
		ck_assert_int_eq(sqlite3_exec(subject->db, sql, NULL, NULL, NULL), SQLITE_OK);
	add_pack(1, 1000);
	return 0;
}

START_TEST(a_sweep_ends_with_its_work_done_even_if_the_disk_never_takes_it)
{
	char folder[] = "/tmp/ckptd-index-XXXXXX";
	ck_assert_ptr_nonnull(mkdtemp(folder));
	subject->store_fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	subject->fill = fill_to_the_quota;
	subject->context = _i ? "chunk_key" : "chunk";
	OK(index_rebuild(subject, "a test", &err));
	ck_assert(!index_is_in_memory(subject));

	struct sweep sweep = new_sweep();
	for (int calls = 0; !sweep.done && calls < 10; calls++) {
		sweep.generation = index_generation(subject);
		OK(index_sweep(subject, &sweep, &err));
	}
	ck_assert(sweep.done);
	ck_assert_int_eq(look_up_chunk(1), ERROR_NOT_FOUND);
	close(subject->store_fd);
	ck_assert_int_eq(rmdir(folder), 0);
}
END_TEST

START_TEST(a_sweep_starts_over_on_an_index_that_was_rebuilt_between_two_calls)
{
	struct sweep sweep = new_sweep();
	while (!sweep.progress.rows_done)
		OK(index_sweep(subject, &sweep, &err));
	OK(index_rebuild(subject, "a test", &err));
	add_pack(1, 1000);
	sweep.generation = index_generation(subject);
	finish_sweep(&sweep);
	ck_assert_int_eq(look_up_chunk(1), ERROR_NOT_FOUND);
}
END_TEST

static struct digest crowded_chunk(uint64_t number, bool collides)
{
	struct digest digest = chunk_of(number);
	if (collides)
		memset(&digest, 0xff, sizeof(uint32_t));
	return digest;
}

static void assert_each_is_found(uint64_t count, bool collide)
{
	for (uint64_t number = count; number-- > 0;) {
		struct digest chunk = crowded_chunk(number, collide);
		struct indexed_chunk found;
		OK(index_chunk_get(subject, 0, &chunk, &found, &err));
		ck_assert_uint_eq(found.offset, number);
	}
}

/* Keys that are all the same fill the table long before it has grown to its limit. */
START_TEST(chunks_are_found_while_their_keys_are_held_and_afterwards)
{
	const uint64_t count = _i ? 1100 : 5000;
	struct pack_contents pack = { .number = 1, .whole = true };
	for (uint64_t number = 0; number < count; number++) {
		struct record record = { .offset = number, .digest = crowded_chunk(number, _i) };
		buffer_put(&pack.records, &record, sizeof(record));
	}
	index_keys_hold(subject);
	OK(index_pack_add(subject, &pack, (struct fs_status){ 0 }, NULL, &err));
	ck_assert_int_eq(keys_kept() > 0, _i);
	assert_each_is_found(count, _i);
	OK(index_keys_release(subject, 0, &err));
	ck_assert_int_eq(keys_kept(), count);
	assert_each_is_found(count, _i);
	buffer_free(&pack.records);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("index");
	TCase *all = tcase_create("all");
	tcase_add_checked_fixture(all, open_index, close_index);
	tcase_add_test(all, saving_moving_and_freeing_a_chunk_cost_the_same_in_a_large_index);
	tcase_add_test(all, looking_over_new_runs_costs_the_same_for_each);
	tcase_add_test(all, a_rebuild_that_lost_its_batch_fails_even_if_no_one_noticed);
	tcase_add_test(all,
		       a_checkpoint_that_memory_does_not_suffice_for_leaves_its_batch_as_it_was);
	tcase_add_test(all, a_sweep_takes_nothing_from_an_index_that_was_rebuilt_since_its_checks);
	tcase_add_loop_test(all, a_chunk_that_is_saved_in_the_middle_of_a_sweep_keeps_its_key, 0,
			    2);
	tcase_add_test(all, a_sweep_leaves_no_key_behind_even_after_one_that_was_cut_short);
	tcase_add_loop_test(all, a_sweep_ends_with_its_work_done_even_if_the_disk_never_takes_it, 0,
			    2);
	tcase_add_test(all, a_sweep_starts_over_on_an_index_that_was_rebuilt_between_two_calls);
	tcase_add_loop_test(all, undoing_one_call_never_takes_the_rest_of_a_batch_unnoticed, 0, 2);
	tcase_add_loop_test(all, chunks_are_found_while_their_keys_are_held_and_afterwards, 0, 2);
	suite_add_tcase(suite, all);
	return suite;
}
