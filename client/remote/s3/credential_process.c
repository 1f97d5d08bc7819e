/* Runs the program that gives credentials. The caller may be a huge, threaded trainer, so nothing
 * here forks. The output goes to files in memory and not to pipes, which a background process of
 * the program, such as gpg-agent, would hold open. */
#include "client/remote/s3/credential_source.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

/* This is long enough for a person to touch a security key or type a code. */
#define PATIENCE_S 60
#define POLL_MS 5

/* The program gets default signals, although the calling thread may block or ignore them all. */
static int spawn(char *const *words, const int streams[2], pid_t *pid)
{
	sigset_t none, all;
	sigemptyset(&none);
	sigfillset(&all);
	posix_spawnattr_t attributes;
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setsigmask(&attributes, &none);
	posix_spawnattr_setsigdefault(&attributes, &all);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

	posix_spawn_file_actions_t actions;
	posix_spawn_file_actions_init(&actions);
	int rc = posix_spawn_file_actions_adddup2(&actions, streams[0], STDOUT_FILENO);
	if (rc == 0)
		rc = posix_spawn_file_actions_adddup2(&actions, streams[1], STDERR_FILENO);
	if (rc == 0)
		rc = posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY,
						      0);
	if (rc == 0)
		rc = posix_spawnp(pid, words[0], &actions, &attributes, words, environ);
	posix_spawn_file_actions_destroy(&actions);
	posix_spawnattr_destroy(&attributes);
	return -rc;
}

static bool has_overflowed(int fd)
{
	char byte;
	return pread(fd, &byte, 1, CREDENTIAL_BYTES_MAX) == 1;
}

/* Where SIGCHLD is ignored the status is lost, and counts as 0. The output then has to tell. */
static int end_await(const char *program, pid_t pid, const int streams[2], struct deadline deadline,
		     struct error *err)
{
	struct deadline patience = deadline_in(PATIENCE_S * 1000L);
	int status = 0, rc = 0;
	while (rc == 0 && waitpid(pid, &status, WNOHANG) == 0) {
		if (deadline_passed(deadline))
			rc = error_set(err, ERROR_TIMEOUT, "timed out");
		else if (deadline_passed(patience))
			rc = error_set(err, ERROR_UNREACHABLE, "%s did not end within %d s",
				       program, PATIENCE_S);
		else if (has_overflowed(streams[0]) || has_overflowed(streams[1]))
			rc = error_set(err, ERROR_DENIED, "%s prints more than %d KiB", program,
				       CREDENTIAL_BYTES_MAX >> 10);
		else
			poll(NULL, 0, POLL_MS);
	}
	if (rc == 0)
		return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
	kill(pid, SIGKILL);
	TEMP_FAILURE_RETRY(waitpid(pid, NULL, 0));
	return rc;
}

static void stream_close(int fd, struct buffer *text)
{
	if (fd < 0)
		return;
	void *room = buffer_extend(text, CREDENTIAL_BYTES_MAX);
	ssize_t got = room ? pread(fd, room, CREDENTIAL_BYTES_MAX, 0) : 0;
	if (room)
		text->size -= CREDENTIAL_BYTES_MAX - (got > 0 ? (size_t)got : 0);
	close(fd);
}

int credential_process_run(const json_t *command, struct deadline deadline, struct buffer *output,
			   struct buffer *complaints, struct error *err)
{
	size_t count = json_array_size(command);
	const char **words = count ? calloc(count + 1, sizeof(*words)) : NULL;
	if (!words)
		return error_memory(err);
	for (size_t i = 0; i < count; i++)
		words[i] = json_string_value(json_array_get(command, i));

	pid_t pid = 0;
	int streams[2] = { memfd_create("output", MFD_CLOEXEC),
			   memfd_create("complaints", MFD_CLOEXEC) };
	int rc = streams[0] < 0 || streams[1] < 0 ? -EMFILE : spawn((char **)words, streams, &pid);
	if (rc < 0)
		rc = error_set(err, ERROR_DENIED, "cannot run %s: %s", words[0],
			       rc == -ENOENT && !strchr(words[0], '/')
				       ? "it is not installed, or not on the PATH"
				       : strerror(-rc));
	else
		rc = end_await(words[0], pid, streams, deadline, err);
	stream_close(streams[0], output);
	stream_close(streams[1], complaints);
	free(words);
	return rc;
}
