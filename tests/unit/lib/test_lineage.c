/* The lineage that a C client keeps by itself, against a real daemon. */
#include "tests/unit/lib/fixture.h"

#include <inttypes.h>
#include <stddef.h>
#include <stdio.h>

static int save(ckpt_client *client, int64_t step, const struct ckpt_save_options *options)
{
	struct sample sample = sample_new(16);
	int rc = ckpt_save_start(client, "run", step, sample.state, options, NULL);
	sample_free(&sample);
	return rc < 0 ? rc : ckpt_client_wait(client, CKPT_FOREVER);
}

/* Gives a new client, after another has saved steps 1 to 3. */
static ckpt_client *client_after_training(void)
{
	ckpt_client *client = client_new();
	for (int64_t step = 1; step <= 3; step++)
		assert_ok(save(client, step, NULL));
	ckpt_client_close(client);
	return client_new();
}

static void load(ckpt_client *client, const char *which, bool reads)
{
	ckpt_checkpoint *checkpoint = NULL;
	uint8_t bytes[16];
	struct ckpt_tensor tensor = { sizeof(tensor), "uint8", .dims = 1,
				      .shape = (const int64_t[]){ 16 }, .data = bytes };
	assert_ok(ckpt_open(client, "run", which, NULL, &checkpoint));
	if (reads)
		assert_ok(ckpt_read_tensor(checkpoint, "data", &tensor));
	ckpt_close(checkpoint);
}

/* `expected` has the steps, oldest first, with an x after those that are abandoned. */
static void assert_line(ckpt_client *client, const char *expected)
{
	char text[256] = "";
	ckpt_list *list = NULL;
	assert_ok(ckpt_list_open(client, "run", &list));
	for (size_t i = 0, size = 0; i < ckpt_list_count(list); i++) {
		const struct ckpt_info *info = ckpt_list_get(list, i);
		size += snprintf(text + size, sizeof(text) - size, "%s%" PRId64 "%s", i ? " " : "",
				 info->step, info->abandoned ? "x" : "");
	}
	ckpt_list_close(list);
	ck_assert_str_eq(text, expected);
}

START_TEST(a_forgotten_resume_is_refused)
{
	ckpt_client *client = client_after_training();
	assert_fails(save(client, 0, NULL), CKPT_CONFLICT, "is at step 3");

	/* To open a checkpoint for its description restores nothing. */
	load(client, "1", false);
	assert_fails(save(client, 2, NULL), CKPT_CONFLICT, "without having restored");
	assert_ok(save(client, 4, NULL));
	assert_line(client, "1 2 3 4");
	ckpt_client_close(client);
}
END_TEST

START_TEST(a_save_after_reading_an_old_step_is_a_rollback)
{
	ckpt_client *client = client_after_training();
	load(client, "1", true);
	assert_ok(save(client, 2, NULL));
	assert_line(client, "1 2x 3x 2");

	/* A trainer that goes on from where it was has only looked. */
	load(client, "3", true);
	assert_ok(save(client, 4, NULL));
	assert_line(client, "1 2x 3x 2 4");
	ckpt_client_close(client);
}
END_TEST

START_TEST(a_restart_happens_once_though_every_save_asks)
{
	ckpt_client *client = client_after_training();
	struct ckpt_save_options options = { sizeof(options), .restart = true };
	assert_ok(save(client, 0, &options));
	assert_ok(save(client, 1, &options));
	assert_line(client, "1x 2x 3x 0 1");
	ckpt_client_close(client);
}
END_TEST

/* What lies behind a caller's shorter struct must be neither read nor written. */
START_TEST(structs_that_end_before_the_lineage_fields_are_understood)
{
	ckpt_client *client = client_after_training();
	struct ckpt_proposal proposal = { offsetof(struct ckpt_proposal, store), .store = 7 };
	assert_ok(ckpt_propose(client, "run", CKPT_FOREVER, &proposal));
	ck_assert_int_eq(proposal.id, 4);
	ck_assert_uint_eq(proposal.store, 7);

	struct ckpt_save_options options = { offsetof(struct ckpt_save_options, restart),
					     .restart = true };
	assert_fails(save(client, 0, &options), CKPT_CONFLICT, "is at step 3");
	assert_ok(save(client, 4, &options));
	assert_line(client, "1 2 3 4");
	ckpt_client_close(client);
}
END_TEST

START_TEST(malformed_cuts_of_a_restored_checkpoint_are_not_stored)
{
	ckpt_client *client = client_after_training();
	struct ckpt_save_options options = { .size = sizeof(options) };
	assert_ok(ckpt_lineage_new("run", NULL, &options.lineage));
	assert_ok(ckpt_lineage_note(options.lineage, CKPT_RESUMED,
				    "{\"id\":3,\"step\":3,\"lineage\":{\"cuts\":[\"x\"]}}"));
	assert_fails(save(client, 4, &options), CKPT_INVALID, "cuts of three integers");
	assert_line(client, "1 2 3");
	ckpt_lineage_free(options.lineage);
	ckpt_client_close(client);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("lineage");
	TCase *all = store_case(suite, "all");
	tcase_add_test(all, a_forgotten_resume_is_refused);
	tcase_add_test(all, a_save_after_reading_an_old_step_is_a_rollback);
	tcase_add_test(all, a_restart_happens_once_though_every_save_asks);
	tcase_add_test(all, structs_that_end_before_the_lineage_fields_are_understood);
	tcase_add_test(all, malformed_cuts_of_a_restored_checkpoint_are_not_stored);
	return suite;
}
