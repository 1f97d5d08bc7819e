/* Options, finding and starting the daemon, deadlines and fork. */
#include "tests/unit/lib/fixture.h"

#include "proto/address.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static int list_once(ckpt_client *client)
{
	ckpt_list *list = NULL;
	int rc = ckpt_list_open(client, "run", &list);
	ckpt_list_close(list);
	return rc;
}

START_TEST(options_of_older_and_newer_callers_work)
{
	struct {
		struct ckpt_client_options known;
		int64_t future;
	} options = { { .size = offsetof(struct ckpt_client_options, staging_bytes),
			.store = "/s",
			.timeout_ms = 99 },
		      0 };
	ckpt_client *client;
	assert_ok(ckpt_client_open(&options.known, &client));
	ck_assert_str_eq(client_options(client)->store, "/s");
	ck_assert_int_eq(client_options(client)->timeout_ms, 0);
	ckpt_client_close(client);

	options.known.size = sizeof(options);
	assert_ok(ckpt_client_open(&options.known, &client));
	ck_assert_int_eq(client_options(client)->timeout_ms, 99);
	ckpt_client_close(client);

	options.future = 1;
	assert_fails(ckpt_client_open(&options.known, &client), CKPT_UNSUPPORTED, "upgrade");
	options.known.size = 0;
	assert_fails(ckpt_client_open(&options.known, &client), CKPT_INVALID, "sizeof");
}
END_TEST

static void assert_resolves(struct ckpt_client_options given, const char *socket,
			    const char *folder)
{
	ckpt_client *client = client_with(given);
	ck_assert_pstr_eq(client_options(client)->socket, socket);
	ck_assert_pstr_eq(client_options(client)->store, folder);
	ckpt_client_close(client);
}

START_TEST(options_come_before_the_environment_and_that_before_defaults)
{
	struct ckpt_client_options none = { 0 };
	ck_assert_int_eq(chdir("/usr"), 0);
	setenv("CKPT_SOCKET", "a", 1);
	setenv("CKPT_STORE", "/b", 1);
	assert_resolves((struct ckpt_client_options){ .store = "c" }, NULL, "/usr/c");
	assert_resolves(none, "/usr/a", NULL);
	setenv("CKPT_SOCKET", "", 1);
	assert_resolves(none, NULL, "/b");

	bool system = access(SYSTEM_SOCKET_PATH, F_OK) == 0 || errno == EACCES;
	const char *socket = system ? SYSTEM_SOCKET_PATH : NULL;
	unsetenv("CKPT_STORE");
	setenv("HOME", "/home", 1);
	setenv("XDG_DATA_HOME", "/data", 1);
	assert_resolves(none, socket, system ? NULL : "/data/ckptd");
	unsetenv("XDG_DATA_HOME");
	assert_resolves(none, socket, system ? NULL : "/home/.local/share/ckptd");
}
END_TEST

START_TEST(environment_sets_staging_and_inline_frames)
{
	setenv("CKPT_STAGING", "64MiB", 1);
	setenv("CKPT_INLINE", "1", 1);
	ckpt_client *client = client_new();
	ck_assert_uint_eq(client_options(client)->staging_bytes, 64 * MIB);
	ck_assert(client_options(client)->inline_frames);
	ckpt_client_close(client);

	setenv("CKPT_STAGING", "plenty", 1);
	assert_fails(ckpt_client_open(NULL, &client), CKPT_INVALID, "CKPT_STAGING");
}
END_TEST

START_TEST(given_socket_never_starts_a_daemon)
{
	char path[1024];
	snprintf(path, sizeof(path), "%s/socket", store);
	ckpt_client *client = client_with((struct ckpt_client_options){ .socket = path });
	assert_fails(list_once(client), -ECONNREFUSED, path);
	ck_assert_int_ne(access(store, F_OK), 0);
	ckpt_client_close(client);
}
END_TEST

START_TEST(daemon_that_cannot_start_is_explained)
{
	ckpt_client *client =
		client_with((struct ckpt_client_options){ .daemon_program = "./none" });
	assert_fails(list_once(client), -ENOENT, "install ckptd");
	ckpt_client_close(client);

	client = client_with((struct ckpt_client_options){ .daemon_program = "false" });
	assert_fails(list_once(client), -EIO, "status 1");
	ckpt_client_close(client);

	store_reset("no_such_setting = 1\n");
	client = client_new();
	assert_fails(list_once(client), -EIO, "no_such_setting");
	ckpt_client_close(client);
}
END_TEST

START_TEST(starting_leaves_no_zombie_and_survives_ignored_sigchld)
{
	signal(SIGCHLD, _i ? SIG_IGN : SIG_DFL);
	ckpt_client *client = client_new();
	ck_assert_int_eq(list_once(client), CKPT_NOT_FOUND);
	ck_assert_int_eq(waitpid(-1, NULL, WNOHANG), -1);
	ckpt_client_close(client);
}
END_TEST

START_TEST(clients_that_start_at_once_share_one_daemon)
{
	enum {
		CLIENTS = 6
	};
	pid_t children[CLIENTS];
	int pids[2];
	ck_assert_int_eq(pipe2(pids, O_CLOEXEC), 0);
	for (int i = 0; i < CLIENTS; i++) {
		if ((children[i] = fork()) > 0)
			continue;
		json_t *status = NULL;
		client_call(client_new(), json_pack("{s:s}", "op", "status"), DEADLINE_NEVER,
			    &status, api_error());
		pid_t pid = json_integer_value(json_object_get(status, "pid"));
		_exit(write(pids[1], &pid, sizeof(pid)) < 0);
	}
	for (int i = 0; i < CLIENTS; i++) {
		pid_t pid = 0;
		assert_child_succeeds(children[i]);
		ck_assert_int_eq(read(pids[0], &pid, sizeof(pid)), sizeof(pid));
		ck_assert(pid > 0 && pid == daemon_pid());
	}
}
END_TEST

START_TEST(client_outlives_its_daemon)
{
	struct sample sample = sample_new(1000);
	ckpt_client *client = client_new();
	for (int step = 1; step <= 3; step++) {
		sample_save(client, "run", step, &sample);
		ck_assert_uint_eq(checkpoint_count(client, "run"), step);
		daemon_end(step == 1 ? SIGTERM : SIGKILL);
	}
	client_forbid_start(client);
	assert_fails(list_once(client), -ECONNREFUSED, "no daemon");
	ckpt_client_close(client);
	sample_free(&sample);
}
END_TEST

START_TEST(stopped_daemon_gives_timeouts)
{
	struct sample sample = sample_new(1000);
	ckpt_client *connected = client_new();
	ckpt_client *fresh = client_with((struct ckpt_client_options){ .timeout_ms = 30 });
	sample_save(connected, "run", 1, &sample);
	daemon_pause();
	struct ckpt_save_options brief = { .size = sizeof(brief), .timeout_ms = 30 };
	assert_fails(ckpt_save_start(connected, "run", 2, sample.state, &brief, NULL), CKPT_TIMEOUT,
		     "timed out");
	assert_fails(list_once(fresh), CKPT_TIMEOUT, "timed out");
	assert_fails(ckpt_warm(fresh, sample.state), CKPT_TIMEOUT, "timed out");

	daemon_resume();
	sample_save(connected, "run", 3, &sample);
	ck_assert_uint_eq(checkpoint_count(connected, "run"), 2);
	ckpt_client_close(connected);
	ckpt_client_close(fresh);
	sample_free(&sample);
}
END_TEST

/* The first try waits for a greeting, and the later ones for room in the backlog. */
START_TEST(full_backlog_gives_a_timeout)
{
	char path[1024];
	snprintf(path, sizeof(path), "%s/deaf", store);
	store_reset(NULL);
	struct address address;
	assert_ok(address_open(&address, path, api_error()));
	int listener = socket(AF_UNIX, SOCK_STREAM, 0);
	ck_assert_int_eq(bind(listener, (void *)&address.sockaddr, sizeof(address.sockaddr)), 0);
	ck_assert_int_eq(listen(listener, 0), 0);

	ckpt_client *client =
		client_with((struct ckpt_client_options){ .socket = path, .timeout_ms = 20 });
	for (int i = 0; i < 3; i++)
		assert_fails(list_once(client), CKPT_TIMEOUT, "timed out");
	ckpt_client_close(client);
	address_close(&address);
	close(listener);
}
END_TEST

START_TEST(child_has_nothing_of_its_parents_but_can_use_the_client)
{
	int sockets_before = descriptor_count("socket:", NULL);
	struct sample sample = sample_new(4 * MIB);
	ckpt_client *client = client_new();
	ckpt_save *save;
	ck_assert_uint_eq(checkpoint_count(client, "run"), 0);
	sample_save(client, "run", 1, &sample);
	assert_ok(ckpt_save_start(client, "run", 2, sample.state, NULL, &save));

	/* A sanitizer's allocator may stay locked in a child if another thread was inside it. */
	assert_ok(ckpt_save_wait(save, CKPT_FOREVER));
	assert_ok(ckpt_client_wait(client, CKPT_FOREVER));
	pid_t child = fork();
	if (child == 0) {
		ck_assert_int_eq(descriptor_count("socket:", NULL), sockets_before);
		ck_assert_int_eq(descriptor_count("memfd:", NULL), 0);
		assert_fails(ckpt_save_wait(save, 0), CKPT_INVALID, "fork");
		assert_fails(ckpt_save_start(client, "run", 3, sample.state, NULL, NULL), CKPT_BUSY,
			     "run");
		sample_save(client, "child", 1, &sample);
		ckpt_save_free(save);
		ckpt_client_close(client);
		_exit(0);
	}
	assert_child_succeeds(child);
	sample_save(client, "run", 3, &sample);
	assert_stored(client, "run", "3", &sample);
	assert_stored(client, "child", "1", &sample);
	ckpt_save_free(save);
	ckpt_client_close(client);
	sample_free(&sample);
}
END_TEST

START_TEST(killed_trainer_leaves_its_save_and_its_orphan_does_not_hold_the_run)
{
	struct sample sample = sample_new(12 * MIB);
	int alive[2];
	ck_assert_int_eq(pipe2(alive, O_CLOEXEC), 0);
	pid_t trainer = fork();
	if (trainer == 0) {
		close(alive[1]);
		assert_ok(ckpt_save_start(client_new(), "run", 1, sample.state, NULL, NULL));
		char byte;
		if (fork() == 0)
			_exit(read(alive[0], &byte, 1) < 0);
		raise(SIGKILL);
	}
	ck_assert_int_eq(waitpid(trainer, NULL, 0), trainer);

	ckpt_client *client = client_new();
	assert_stored(client, "run", "1", &sample);
	int rc;
	do /* until the orphan has been scheduled, and has run its fork handler */
		rc = ckpt_save_start(client, "run", 2, sample.state, NULL, NULL);
	while (rc == CKPT_BUSY);
	assert_ok(rc);
	assert_ok(ckpt_client_wait(client, CKPT_FOREVER));
	close(alive[1]);
	ckpt_client_close(client);
	sample_free(&sample);
}
END_TEST

Suite *test_suite(void)
{
	Suite *suite = suite_create("client");
	TCase *tests = store_case(suite, "client");
	tcase_add_test(tests, options_of_older_and_newer_callers_work);
	tcase_add_test(tests, options_come_before_the_environment_and_that_before_defaults);
	tcase_add_test(tests, environment_sets_staging_and_inline_frames);
	tcase_add_test(tests, given_socket_never_starts_a_daemon);
	tcase_add_loop_test(tests, starting_leaves_no_zombie_and_survives_ignored_sigchld, 0, 2);
	tcase_add_test(tests, clients_that_start_at_once_share_one_daemon);
	tcase_add_test(tests, client_outlives_its_daemon);
	tcase_add_test(tests, stopped_daemon_gives_timeouts);
	tcase_add_test(tests, full_backlog_gives_a_timeout);
	tcase_add_test(tests, killed_trainer_leaves_its_save_and_its_orphan_does_not_hold_the_run);

	/* qemu hides why a spawn failed, and crashes if a forked child starts a thread. */
	tests = store_case(suite, "processes");
	tcase_set_tags(tests, "native");
	tcase_add_test(tests, daemon_that_cannot_start_is_explained);
	tcase_add_test(tests, child_has_nothing_of_its_parents_but_can_use_the_client);
	return suite;
}
