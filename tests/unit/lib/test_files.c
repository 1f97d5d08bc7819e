/* Puts and gets through a real daemon, with something that happens on the way. */
#include "client/files/source_files.h"
#include "tests/unit/lib/fixture.h"

#include "client/files/get.h"
#include "client/files/put.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#define TENSOR_BYTES (3 * MIB)

static ckpt_client *client;

static void file_write(const char *name, const char *text)
{
	FILE *file = fopen(name, "we");
	ck_assert_ptr_nonnull(file);
	fputs(text, file);
	fclose(file);
}

/* Works in a folder that goes with the store, and that has in/a and in/b. */
static void folder_enter(void)
{
	store_reset(NULL);
	client = client_new();
	ck_assert(chdir(store) == 0 && mkdir("work", 0700) == 0 && chdir("work") == 0 &&
		  mkdir("in", 0700) == 0);
	file_write("in/a", "first");
	file_write("in/b", "second");
}

static void client_close(void)
{
	ckpt_client_close(client);
}

static void rewrite_keeping_size_and_time(void)
{
	struct stat before;
	ck_assert_int_eq(stat("in/a", &before), 0);
	file_write("in/a", "FIRST");
	utimensat(AT_FDCWD, "in/a", (struct timespec[]){ before.st_atim, before.st_mtim }, 0);
}

static void replace(void)
{
	file_write("c", "first");
	ck_assert_int_eq(rename("c", "in/a"), 0);
}

static void appear(void)
{
	file_write("in/c", "");
}

static void vanish(void)
{
	ck_assert_int_eq(unlink("in/b"), 0);
}

static void become_fifo(void)
{
	ck_assert(unlink("in/a") == 0 && mkfifo("in/a", 0600) == 0);
}

static void event_play(void *context, const char *message)
{
	(void)message;
	(*(void (**)(void))context)();
}

static struct {
	void (*event)(void);
	const char *words;
} changes[] = {
	{ rewrite_keeping_size_and_time, "in/a changed" },
	{ replace, "in/a changed" },
	{ appear, "in/c appeared" },
	{ vanish, "in/b vanished" },
	{ become_fifo, "in/a" },
};

/* The warning about the broken file comes between the listing and the sending. */
START_TEST(a_change_during_put_is_named_and_stores_nothing)
{
	file_write("in/broken.safetensors", "no");
	struct put_hooks hooks = { .warn = event_play, .context = &changes[_i].event };
	json_t *result;
	ck_assert_int_lt(put_path(client, "run", 1, "in", NULL, &hooks, &result, api_error()), 0);
	ck_assert_msg(strstr(ckpt_last_error(), changes[_i].words), "%s", ckpt_last_error());
	ck_assert_uint_eq(checkpoint_count(client, "run"), 0);
}

static struct source *source_of_run(void)
{
	struct source *source = NULL;
	assert_ok(source_open_stored(client, &(struct source_ref){ .run = "run" }, DEADLINE_NEVER,
				     &source, api_error()));
	return source;
}

static void take_a_name(void *context, uint64_t done_bytes, uint64_t total_bytes)
{
	(void)context;
	ck_assert_int_eq(access("out/a", F_OK), -1);
	if (done_bytes == total_bytes)
		file_write("out/b", "theirs");
}

START_TEST(a_name_that_is_taken_during_get_is_kept_and_the_rest_undone)
{
	assert_ok(ckpt_put(client, "run", 1, "in", NULL, NULL));
	struct source *source = source_of_run();
	assert_fails(get_folder(source, "out", NULL, (struct progress){ take_a_name, NULL }, NULL,
				api_error()),
		     -EEXIST, "out/b already exists");
	struct stat status;
	ck_assert(stat("out/b", &status) == 0 && status.st_size == 6);
	ck_assert(unlink("out/b") == 0 && rmdir("out") == 0);
	source_close(source);
}

/* Two tensors of zeros, the second with a NaN. */
static void safetensors_write(const char *name)
{
	char header[256];
	uint64_t size = snprintf(
		header, sizeof(header),
		"{\"a\":{\"dtype\":\"U8\",\"shape\":[%d],\"data_offsets\":[0,%d]},"
		"\"b\":{\"dtype\":\"F32\",\"shape\":[1],\"data_offsets\":[%d,%d]}}",
		(int)TENSOR_BYTES, (int)TENSOR_BYTES, (int)TENSOR_BYTES, (int)TENSOR_BYTES + 4);
	FILE *file = fopen(name, "we");
	ck_assert_ptr_nonnull(file);
	fwrite(&size, sizeof(size), 1, file);
	fputs(header, file);
	fseek(file, TENSOR_BYTES, SEEK_CUR);
	fwrite(&(uint32_t){ 0x7fc00000 }, 4, 1, file);
	fclose(file);
}

START_TEST(stored_files_give_their_trees_and_facts_without_their_tensors)
{
	safetensors_write("in/model.safetensors");
	assert_ok(ckpt_put(client, "run", 1, "in", NULL, NULL));
	struct source *source = source_of_run();
	struct node *root = NULL;
	const struct blob_facts *facts = NULL;
	assert_ok(source_root(source, &root, api_error()));
	assert_ok(source_blob_facts(source, &facts, api_error()));
	const struct blob_facts *a = &facts[node_child(root, "a")->tensor->pieces->blob];
	const struct blob_facts *b = &facts[node_child(root, "b")->tensor->pieces->blob];
	ck_assert(a->known && a->nan_count == 0 && a->stored_bytes < TENSOR_BYTES / 10);
	ck_assert(b->known && b->nan_count == 1);
	ck_assert_uint_lt(source_bytes_read(source), TENSOR_BYTES / 10);
	source_close(source);
}

START_TEST(a_tree_that_a_broken_file_left_short_is_not_passed_off_as_whole)
{
	safetensors_write("in/one.safetensors");
	safetensors_write("in/two.safetensors");
	ck_assert_int_eq(truncate("in/two.safetensors", 20), 0);
	assert_ok(ckpt_put(client, "run", 1, "in", NULL, NULL));
	ckpt_checkpoint *checkpoint = NULL;
	const ckpt_node *node;
	assert_ok(ckpt_open(client, "run", NULL, NULL, &checkpoint));
	assert_fails(ckpt_find(checkpoint, NULL, &node), CKPT_DAMAGED, "two.safetensors");
	assert_ok(ckpt_find(checkpoint, "b", &node));
	assert_ok(ckpt_get(checkpoint, "out", NULL));
	ck_assert_int_eq(access("out/two.safetensors", R_OK), 0);
	ckpt_close(checkpoint);
}

Suite *test_suite(void)
{
	Suite *suite = suite_create("files");
	TCase *tests = store_case(suite, "files");
	tcase_add_checked_fixture(tests, folder_enter, client_close);
	tcase_add_loop_test(tests, a_change_during_put_is_named_and_stores_nothing, 0,
			    sizeof(changes) / sizeof(*changes));
	tcase_add_test(tests, a_name_that_is_taken_during_get_is_kept_and_the_rest_undone);
	tcase_add_test(tests, stored_files_give_their_trees_and_facts_without_their_tensors);
	tcase_add_test(tests, a_tree_that_a_broken_file_left_short_is_not_passed_off_as_whole);
	return suite;
}
