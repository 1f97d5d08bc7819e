/* Makes and clears the tests' store, and controls its daemon. */
#include "tests/unit/lib/fixture.h"

#include "proto/address.h"

#include <dirent.h>
#include <fcntl.h>
#include <ftw.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#define PATH_BYTES 1024

static char folder[PATH_BYTES / 4];
char store[PATH_BYTES / 2];

static const char *in_store(const char *name)
{
	static char path[PATH_BYTES];
	snprintf(path, sizeof(path), "%s/%s", store, name);
	return path;
}

static bool file_has(const char *path, const char *words)
{
	FILE *file = fopen(path, "re");
	bool found = false;
	for (char line[1024]; file && !found && fgets(line, sizeof(line), file);)
		found = strstr(line, words);
	if (file)
		fclose(file);
	return found;
}

pid_t daemon_pid(void)
{
	int lock = open(in_store("lock"), O_RDONLY | O_CLOEXEC);
	if (lock < 0)
		return 0;
	bool held = flock(lock, LOCK_SH | LOCK_NB) < 0;
	close(lock);
	char text[32] = "";
	return held && readlink(in_store("pid"), text, sizeof(text) - 1) > 0 ? atoi(text) : 0;
}

void daemon_end(int signal_number)
{
	pid_t pid = daemon_pid();
	struct pollfd end = { pid ? (int)syscall(SYS_pidfd_open, pid, 0) : -1, POLLIN, 0 };
	if (end.fd < 0)
		return;
	kill(pid, signal_number);
	kill(pid, SIGCONT);
	while (poll(&end, 1, -1) < 0)
		continue;
	close(end.fd);
}

void daemon_pause(void)
{
	pid_t pid = daemon_pid();
	ck_assert_int_gt(pid, 0);
	kill(pid, SIGSTOP);
	char path[64];
	snprintf(path, sizeof(path), "/proc/%d/status", pid);
	while (!file_has(path, "T (stopped)"))
		poll(NULL, 0, 1);
}

void daemon_resume(void)
{
	pid_t pid = daemon_pid();
	ck_assert_int_gt(pid, 0);
	kill(pid, SIGCONT);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *walk)
{
	(void)status, (void)kind, (void)walk;
	return remove(path);
}

static void store_remove(void)
{
	daemon_end(SIGKILL);
	nftw(store, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}

void store_reset(const char *configuration)
{
	store_remove();
	ck_assert_int_eq(mkdir(store, 0700), 0);
	if (!configuration)
		return;
	FILE *file = fopen(in_store("ckptd.conf"), "we");
	ck_assert_ptr_nonnull(file);
	fputs(configuration, file);
	fclose(file);
}

static void folder_make(void)
{
	const char *temporary = getenv("TMPDIR");
	snprintf(folder, sizeof(folder), "%s/libckpt-XXXXXX", temporary ? temporary : "/tmp");
	ck_assert_ptr_nonnull(mkdtemp(folder));
	snprintf(store, sizeof(store), "%s/store-%0120d", folder, 0);
	unsetenv("CKPT_SOCKET");
	unsetenv("CKPT_STAGING");
	unsetenv("CKPT_INLINE");
	setenv("CKPT_STORE", store, 1);
}

/* A test that fails skips its own teardown. */
static void folder_remove(void)
{
	store_remove();
	rmdir(folder);
}

static void daemon_stop(void)
{
	daemon_end(SIGTERM);
	ck_assert(!file_has(in_store(STORE_LOG_NAME), "Sanitizer"));
	ck_assert(!file_has(in_store(STORE_LOG_NAME), "runtime error"));
}

TCase *store_case(Suite *suite, const char *name)
{
	TCase *tests = tcase_create(name);
	tcase_add_unchecked_fixture(tests, folder_make, folder_remove);
	tcase_add_checked_fixture(tests, store_remove, daemon_stop);
	suite_add_tcase(suite, tests);
	return tests;
}

ckpt_client *client_with(struct ckpt_client_options options)
{
	options.size = sizeof(options);
	if (!options.daemon_program)
		options.daemon_program = "./ckptd";
	ckpt_client *client = NULL;
	assert_ok(ckpt_client_open(&options, &client));
	return client;
}

ckpt_client *client_new(void)
{
	return client_with((struct ckpt_client_options){ 0 });
}

static struct ckpt_tensor tensor_over(uint8_t *bytes, const int64_t *size)
{
	return (struct ckpt_tensor){ .size = sizeof(struct ckpt_tensor),
				     .dtype = "uint8",
				     .dims = 1,
				     .shape = size,
				     .data = bytes };
}

struct sample sample_new(int64_t size)
{
	struct sample sample = { malloc(size + 1), size, ckpt_state_new() };
	test_random_fill(sample.bytes, size);
	struct ckpt_tensor tensor = tensor_over(sample.bytes, &size);
	ck_assert_ptr_nonnull(ckpt_add_tensor(sample.state, NULL, "data", &tensor));
	return sample;
}

void sample_free(struct sample *sample)
{
	ckpt_state_free(sample->state);
	free(sample->bytes);
}

void sample_save(ckpt_client *client, const char *run, int64_t step, const struct sample *sample)
{
	assert_ok(ckpt_save_start(client, run, step, sample->state, NULL, NULL));
	assert_ok(ckpt_client_wait(client, CKPT_FOREVER));
}

void assert_stored(ckpt_client *client, const char *run, const char *which,
		   const struct sample *sample)
{
	ckpt_checkpoint *checkpoint = NULL;
	uint8_t *bytes = malloc(sample->size + 1);
	struct ckpt_tensor tensor = tensor_over(bytes, &sample->size);
	assert_ok(ckpt_open(client, run, which, NULL, &checkpoint));
	assert_ok(ckpt_read_tensor(checkpoint, "data", &tensor));
	ck_assert(memcmp(bytes, sample->bytes, sample->size) == 0);
	ckpt_close(checkpoint);
	free(bytes);
}

size_t checkpoint_count(ckpt_client *client, const char *run)
{
	ckpt_list *list = NULL;
	int rc = ckpt_list_open(client, run, &list);
	ck_assert_msg(rc == 0 || rc == CKPT_NOT_FOUND, "%s", ckpt_last_error());
	size_t count = ckpt_list_count(list);
	ckpt_list_close(list);
	return count;
}

int descriptor_count(const char *words, ino_t *inode)
{
	DIR *descriptors = opendir("/proc/self/fd");
	int count = 0;
	for (struct dirent *entry; descriptors && (entry = readdir(descriptors));) {
		char link[PATH_BYTES] = "";
		struct stat status;
		if (readlinkat(dirfd(descriptors), entry->d_name, link, sizeof(link) - 1) < 0 ||
		    !strstr(link, words))
			continue;
		count++;
		if (inode && fstat(atoi(entry->d_name), &status) == 0)
			*inode = status.st_ino;
	}
	if (descriptors)
		closedir(descriptors);
	return count;
}

void assert_child_succeeds(pid_t child)
{
	int status = -1;
	ck_assert_int_eq(waitpid(child, &status, 0), child);
	ck_assert_int_eq(status, 0);
}
