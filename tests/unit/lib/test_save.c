/* Saves through every kind of window, and through a daemon that stalls or dies at a chosen byte. */
#include "tests/unit/lib/fixture.h"

#include "client/lib/save/save.h"

#include <math.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>

#define RING_SAMPLE_BYTES (WINDOW_BYTES_MIN + 3 * MIB + 17)

static const struct ckpt_client_options modes[] = {
	{ 0 },
	{ .inline_frames = true },
	{ .staging_bytes = WINDOW_BYTES_MIN },
	{ .staging_bytes = WINDOW_BYTES_MIN + 12345, .inline_frames = true },
};
enum {
	WHOLE,
	WHOLE_INLINE,
	RING,
	RING_INLINE,
	MODE_COUNT
};

/* A save of a sample, with something that happens once on the way. */
struct scene {
	const struct sample *sample;
	void (*while_copying)(void); /* at the last fill */
	void (*once_staged)(void);   /* before anyone watches the save */
	int fills_from_zero;
};

static void play(void (**event)(void))
{
	if (*event)
		(*event)();
	*event = NULL;
}

static int scene_fill(void *context, uint64_t offset, uint8_t *out, uint64_t size,
		      struct error *err)
{
	(void)err;
	struct scene *scene = context;
	memcpy(out, scene->sample->bytes + offset, size);
	scene->fills_from_zero += offset == 0;
	if (offset + size == (uint64_t)scene->sample->size)
		play(&scene->while_copying);
	return 0;
}

static void scene_report(void *context, uint64_t done_bytes, uint64_t total_bytes)
{
	if (done_bytes == total_bytes)
		play(&((struct scene *)context)->once_staged);
}

static ckpt_save *scene_save(ckpt_client *client, struct scene *scene, bool one_shot)
{
	struct blob blob = { "uint8", 1, scene->sample->size, "data", 0 };
	struct layout layout = { .blob_count = 1, .blobs = &blob };
	struct node *tensor = node_new_tensor(&layout.arena, "uint8", 1, 1, &blob.size_bytes, 1);
	tensor_lay_out(tensor->tensor, 0, 0);
	layout.root = node_new(&layout.arena, NODE_DICT);
	node_append(layout.root, node_new_string(&layout.arena, "data"), tensor);
	assert_ok(layout_place(&layout, api_error()));

	struct save_input input = { .layout = &layout,
				    .fill = scene_fill,
				    .context = scene,
				    .one_shot = one_shot,
				    .progress = { scene_report, scene } };
	json_t *description;
	ckpt_save *save;
	assert_ok(save_describe("run", 7, NULL, &description, api_error()));
	assert_ok(save_start(client, description, &input, DEADLINE_NEVER, &save, api_error()));
	json_decref(description);
	layout_free(&layout);
	return save;
}

static void kill_daemon(void)
{
	daemon_end(SIGKILL);
}

/* With the store emptied, it does not matter how far the daemon got. */
static void lose_everything(void)
{
	store_reset(NULL);
}

static void lose_everything_and_shrink_staging(void)
{
	store_reset("staging = 8MiB\n");
}

static void kill_daemon_once_durable(void)
{
	ckpt_client *client = client_new();
	ck_assert_uint_eq(checkpoint_count(client, "run"), 1);
	ckpt_client_close(client);
	kill_daemon();
}

/* Frees all three. */
static void assert_saved_once(ckpt_client *client, ckpt_save *save, struct sample *sample)
{
	assert_ok(ckpt_save_wait(save, CKPT_FOREVER));
	ckpt_list *list;
	assert_ok(ckpt_list_open(client, "run", &list));
	ck_assert_uint_eq(ckpt_list_count(list), 1);
	ck_assert_int_eq(ckpt_list_get(list, 0)->id, ckpt_save_id(save));
	assert_stored(client, "run", "7", sample);
	ckpt_list_close(list);
	ckpt_save_free(save);
	ckpt_client_close(client);
	sample_free(sample);
}

START_TEST(changes_after_the_call_are_not_saved)
{
	struct sample samples[] = { sample_new(RING_SAMPLE_BYTES), sample_new(RING_SAMPLE_BYTES) };
	struct sample live = sample_new(RING_SAMPLE_BYTES);
	ckpt_client *client = client_with(modes[_i]);
	for (int step = 0; step < 3; step++) {
		memcpy(live.bytes, samples[step % 2].bytes, live.size);
		assert_ok(ckpt_save_start(client, "run", CKPT_NEXT_STEP, live.state, NULL, NULL));
	}
	memset(live.bytes, 0, live.size);
	assert_ok(ckpt_client_wait(client, CKPT_FOREVER));

	ck_assert_int_le(descriptor_count("memfd:", NULL), modes[_i].inline_frames ? 0
							   : _i == RING		   ? 1
										   : 2);
	for (int step = 0; step < 3; step++)
		assert_stored(client, "run", (char[]){ '0' + step, '\0' }, &samples[step % 2]);
	ckpt_client_close(client);
	ck_assert_int_eq(descriptor_count("memfd:", NULL), 0);
	sample_free(&samples[0]);
	sample_free(&samples[1]);
	sample_free(&live);
}
END_TEST

START_TEST(warmed_window_serves_states_of_about_its_size)
{
	static const int64_t sizes[] = { MIB, MIB + 5000, 0, 100, 3 * MIB };
	ckpt_client *client = client_new();
	ino_t warmed = 0, used = 0;
	for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++) {
		struct sample sample = sample_new(sizes[i]);
		if (i == 0) {
			assert_ok(ckpt_warm(client, sample.state));
			ck_assert_int_eq(descriptor_count("memfd:", &warmed), 1);
		}
		sample_save(client, "run", CKPT_NEXT_STEP, &sample);
		ck_assert_int_eq(descriptor_count("memfd:", &used), 1);
		ck_assert((used == warmed) == (sizes[i] < 2 * (int64_t)MIB));
		assert_stored(client, "run", "latest", &sample);
		sample_free(&sample);
	}
	ckpt_client_close(client);
}
END_TEST

START_TEST(state_beyond_the_daemons_budget_goes_through_a_ring)
{
	store_reset("staging = 8MiB\n");
	struct sample sample = sample_new(RING_SAMPLE_BYTES);
	ckpt_client *client = client_new();
	for (int step = 0; step < 3; step++)
		assert_ok(ckpt_save_start(client, "run", step, sample.state, NULL, NULL));
	assert_ok(ckpt_client_wait(client, CKPT_FOREVER));
	ck_assert_int_eq(descriptor_count("memfd:", NULL), 1);
	assert_stored(client, "run", "2", &sample);
	ckpt_client_close(client);
	sample_free(&sample);
}
END_TEST

START_TEST(limit_on_file_sizes_does_not_kill_the_trainer)
{
	struct sample sample = sample_new(2 * MIB);
	ckpt_client *client = client_new();
	ck_assert_uint_eq(checkpoint_count(client, "run"), 0);
	ck_assert_int_eq(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ MIB, MIB }), 0);
	ckpt_save *save;
	assert_ok(ckpt_save_start(client, "run", 7, sample.state, NULL, &save));
	assert_saved_once(client, save, &sample);
}
END_TEST

START_TEST(metrics_tags_and_policy_are_stored)
{
	struct sample sample = sample_new(10);
	ckpt_client *client = client_new();
	struct ckpt_save_options options = {
		.size = sizeof(options),
		.metrics = &(struct ckpt_metric){ "loss", INFINITY },
		.metric_count = 1,
		.meta = &(struct ckpt_pair){ "data", "pile" },
		.meta_count = 1,
		.policy = &(struct ckpt_pair){ "keep-last", "2" },
		.policy_count = 1,
	};
	for (int step = 1; step <= 4; step++)
		assert_ok(ckpt_save_start(client, "run", step, sample.state, &options, NULL));
	assert_ok(ckpt_tag(client, "run", NULL, "final"));

	ckpt_list *list;
	assert_ok(ckpt_list_open(client, "run", &list));
	ck_assert_uint_eq(ckpt_list_count(list), 2);
	ck_assert_ptr_null(ckpt_list_get(list, 2));
	const struct ckpt_info *info = ckpt_list_get(list, 1);
	ck_assert(info->step == 4 && info->complete && info->logical_bytes == 10);
	ck_assert(info->metric_count == 1 && info->metrics[0].value == INFINITY);
	ck_assert(info->tag_count == 1 && strcmp(info->tags[0], "final") == 0);
	ck_assert_ptr_nonnull(strstr(info->json, "\"data\":\"pile\""));
	ckpt_list_close(list);

	ck_assert_int_eq(ckpt_remove(client, "run", "4", false), CKPT_BUSY);
	assert_ok(ckpt_untag(client, "run", "4", "final"));
	assert_ok(ckpt_remove(client, "run", "4", false));
	ck_assert_uint_eq(checkpoint_count(client, "run"), 1);

	assert_fails(ckpt_save_start(client, "a@b", 1, sample.state, NULL, NULL), CKPT_INVALID,
		     "@");
	assert_fails(ckpt_save_start(client, "run", -2, sample.state, NULL, NULL), CKPT_INVALID,
		     "negative");
	options.meta = &(struct ckpt_pair){ "data", "\xff" };
	assert_fails(ckpt_save_start(client, "run", 5, sample.state, &options, NULL), CKPT_INVALID,
		     "UTF-8");
	ckpt_client_close(client);
	sample_free(&sample);
}
END_TEST

struct writer {
	ckpt_client *client;
	char run[2];
	struct sample sample;
	int rc;
};

static void *write_steps(void *context)
{
	struct writer *writer = context;
	for (int step = 0; writer->rc == 0 && step < 4; step++)
		writer->rc = ckpt_save_start(writer->client, writer->run, step,
					     writer->sample.state, NULL, NULL);
	return NULL;
}

START_TEST(threads_share_a_client)
{
	ckpt_client *client = client_new();
	struct writer writers[4];
	pthread_t threads[4];
	for (int i = 0; i < 4; i++) {
		writers[i] =
			(struct writer){ client, { 'a' + i }, sample_new((1 + i) * 100 * KIB), 0 };
		ck_assert_int_eq(pthread_create(&threads[i], NULL, write_steps, &writers[i]), 0);
	}
	for (int i = 0; i < 4; i++) {
		pthread_join(threads[i], NULL);
		ck_assert_int_eq(writers[i].rc, 0);
		ck_assert_uint_eq(checkpoint_count(client, writers[i].run), 4);
		assert_stored(client, writers[i].run, "3", &writers[i].sample);
		sample_free(&writers[i].sample);
	}
	assert_ok(ckpt_client_wait(client, CKPT_FOREVER));
	ckpt_client_close(client);
}
END_TEST

START_TEST(wait_that_times_out_leaves_the_save_going)
{
	struct sample sample = sample_new(1000);
	ckpt_client *client = client_with(modes[RING]);
	ckpt_save *save =
		scene_save(client, &(struct scene){ &sample, .once_staged = daemon_pause }, false);
	assert_fails(ckpt_save_wait(save, 0), CKPT_TIMEOUT, "step 7 of run \"run\"");
	assert_fails(ckpt_client_wait(client, 20), CKPT_TIMEOUT, "goes on");

	struct sample large = sample_new(WINDOW_BYTES_MIN);
	struct ckpt_save_options brief = { .size = sizeof(brief), .timeout_ms = 20 };
	assert_fails(ckpt_save_start(client, "run", 8, large.state, &brief, NULL), CKPT_TIMEOUT,
		     "earlier save");
	sample_free(&large);
	daemon_resume();
	assert_saved_once(client, save, &sample);
}
END_TEST

START_TEST(close_does_not_wait_and_the_daemon_finishes)
{
	struct sample sample = sample_new(MIB);
	ckpt_client *client = client_with(modes[_i]);
	ckpt_save *save =
		scene_save(client, &(struct scene){ &sample, .once_staged = daemon_pause }, false);
	ckpt_client_close(client);
	assert_fails(ckpt_save_wait(save, CKPT_FOREVER), -ECANCELED, "closed");
	ckpt_save_free(save);

	daemon_resume();
	client = client_new();
	assert_stored(client, "run", "7", &sample);
	ckpt_client_close(client);
	sample_free(&sample);
}
END_TEST

START_TEST(death_during_the_call_starts_it_again)
{
	struct sample sample = sample_new(RING_SAMPLE_BYTES);
	ckpt_client *client = client_with(modes[_i]);
	struct scene scene = { &sample, .while_copying = kill_daemon };
	ckpt_save *save = scene_save(client, &scene, false);
	ck_assert_int_eq(scene.fills_from_zero, 2);
	assert_saved_once(client, save, &sample);
}
END_TEST

START_TEST(staged_save_is_resent_without_the_caller)
{
	struct sample sample = sample_new(RING_SAMPLE_BYTES);
	ckpt_client *client = client_with(modes[_i % 2]);
	struct scene scene = { &sample,
			       .once_staged = _i < 2 ? lose_everything
						     : lose_everything_and_shrink_staging };
	assert_saved_once(client, scene_save(client, &scene, false), &sample);
	ck_assert_int_eq(scene.fills_from_zero, 1);
}
END_TEST

START_TEST(durable_ring_save_survives_a_lost_reply)
{
	struct sample sample = sample_new(RING_SAMPLE_BYTES);
	ckpt_client *client = client_with(modes[RING]);
	struct scene scene = { &sample, .once_staged = kill_daemon_once_durable };
	assert_saved_once(client, scene_save(client, &scene, false), &sample);
}
END_TEST

START_TEST(lost_ring_save_is_reported_once_to_whoever_asks_first)
{
	static const char words[] = "step 7 of run \"run\" was not saved";
	struct sample sample = sample_new(RING_SAMPLE_BYTES);
	ckpt_client *client = client_with(modes[RING]);
	ckpt_save *save = scene_save(
		client, &(struct scene){ &sample, .once_staged = lose_everything }, false);
	if (_i == 0)
		assert_fails(ckpt_save_wait(save, CKPT_FOREVER), -EIO, words);
	else if (_i == 1)
		assert_fails(ckpt_client_wait(client, CKPT_FOREVER), -EIO, words);
	else
		assert_fails(ckpt_save_start(client, "run", 8, sample.state, NULL, NULL), -EIO,
			     words);
	ck_assert_uint_eq(checkpoint_count(client, "run"), 0);
	assert_ok(ckpt_client_wait(client, 0));
	assert_fails(ckpt_save_wait(save, 0), -EIO, "cannot be sent again");
	ckpt_save_free(save);

	assert_ok(ckpt_save_start(client, "run", 7, sample.state, NULL, &save));
	assert_saved_once(client, save, &sample);
}
END_TEST

START_TEST(one_shot_is_refilled_until_durable)
{
	struct sample sample = sample_new(RING_SAMPLE_BYTES);
	ckpt_client *client = client_with(modes[RING]);
	ckpt_save *save = scene_save(
		client, &(struct scene){ &sample, .once_staged = lose_everything }, true);
	ck_assert_ptr_nonnull(json_object_get(save_result(save), "checkpoint"));
	ck_assert_int_eq(descriptor_count("memfd:", NULL), 0);
	assert_saved_once(client, save, &sample);
}
END_TEST

START_TEST(one_shot_may_join_a_run_that_this_process_holds)
{
	struct sample sample = sample_new(1000);
	ckpt_client *client = client_new();
	sample_save(client, "run", 1, &sample);
	ckpt_save_free(scene_save(client, &(struct scene){ .sample = &sample }, true));
	ck_assert_uint_eq(checkpoint_count(client, "run"), 2);
	ckpt_client_close(client);
	sample_free(&sample);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("save");
	TCase *tests = store_case(suite, "save");
	tcase_add_loop_test(tests, changes_after_the_call_are_not_saved, 0, MODE_COUNT);
	tcase_add_test(tests, warmed_window_serves_states_of_about_its_size);
	tcase_add_test(tests, state_beyond_the_daemons_budget_goes_through_a_ring);
	tcase_add_test(tests, limit_on_file_sizes_does_not_kill_the_trainer);
	tcase_add_test(tests, metrics_tags_and_policy_are_stored);
	tcase_add_test(tests, threads_share_a_client);
	tcase_add_test(tests, wait_that_times_out_leaves_the_save_going);
	tcase_add_loop_test(tests, close_does_not_wait_and_the_daemon_finishes, WHOLE, RING);
	tcase_add_loop_test(tests, death_during_the_call_starts_it_again, 0, MODE_COUNT);
	tcase_add_loop_test(tests, staged_save_is_resent_without_the_caller, 0, 4);
	tcase_add_test(tests, durable_ring_save_survives_a_lost_reply);
	tcase_add_loop_test(tests, lost_ring_save_is_reported_once_to_whoever_asks_first, 0, 3);
	tcase_add_test(tests, one_shot_is_refilled_until_durable);
	tcase_add_test(tests, one_shot_may_join_a_run_that_this_process_holds);
	return suite;
}
