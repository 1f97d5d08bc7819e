/* Finds ckptd and spawns it. The caller may be huge and threaded, so nothing here forks. */
#include "client/lib/core/launch.h"

#include "client/lib/core/connection.h"
#include "client/lib/core/process.h"
#include "client/tensor/parallel.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#define READY_FD_TEXT "3"
#define REAP_PATIENCE_MS 1000

static const char daemon_name[] = "ckptd"; /* also an address in this library, for dladdr */

static bool is_program(const char *path)
{
	struct stat status;
	return stat(path, &status) == 0 && S_ISREG(status.st_mode) && access(path, X_OK) == 0;
}

static bool find_near(const char *file, const char *folder, const char *name, char found[PATH_MAX])
{
	char real[PATH_MAX];
	if (!realpath(file, real))
		return false;
	*strrchr(real, '/') = '\0';
	return snprintf(found, PATH_MAX, "%s/%s%s", real, folder, name) < PATH_MAX &&
	       is_program(found);
}

/* Gives the path of one of our programs, or else its bare name, which makes the spawn search PATH.
 */
static const char *find_program(const char *name, char found[PATH_MAX])
{
	if (find_near("/proc/self/exe", "", name, found))
		return found;

	/* A bundle, a prefix, and a build folder, where libtool keeps the library one level down.
	 */
	static const char *const folders[] = { "", "bin/", "../bin/", "../" };
	Dl_info library;
	if (dladdr(daemon_name, &library) && library.dli_fname && strchr(library.dli_fname, '/'))
		for (size_t i = 0; i < sizeof(folders) / sizeof(*folders); i++)
			if (find_near(library.dli_fname, folders[i], name, found))
				return found;

	snprintf(found, PATH_MAX, BINDIR "/%s", name);
	return is_program(found) ? found : name;
}

static int spawn(const char *program, const char *const *arguments, int ready_fd, pid_t *pid)
{
	/* A scheduler's warning to the job must wait until the daemon has come to ignore it. */
	sigset_t warnings, all;
	sigemptyset(&warnings);
	sigaddset(&warnings, SIGUSR1);
	sigaddset(&warnings, SIGUSR2);
	sigfillset(&all);
	posix_spawnattr_t attributes;
	posix_spawnattr_init(&attributes);
	posix_spawnattr_setsigmask(&attributes, &warnings);
	posix_spawnattr_setsigdefault(&attributes, &all);
	posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

	posix_spawn_file_actions_t actions;
	posix_spawn_file_actions_init(&actions);
	int rc = posix_spawn_file_actions_adddup2(&actions, ready_fd, LAUNCH_READY_FD);
	for (int fd = STDIN_FILENO; rc == 0 && fd <= STDERR_FILENO; fd++)
		rc = posix_spawn_file_actions_addopen(&actions, fd, "/dev/null", O_RDWR, 0);

	if (rc == 0)
		rc = posix_spawnp(pid, program, &actions, &attributes, (char **)arguments, environ);
	posix_spawn_file_actions_destroy(&actions);
	posix_spawnattr_destroy(&attributes);
	return -rc;
}

static void *reap_later(void *pid)
{
	waitpid((pid_t)(intptr_t)pid, NULL, 0);
	return NULL;
}

/* The program forks into the background, so the child `pid` ends at once. Gives its wait status, or
 * 0 if that went elsewhere, as it does where SIGCHLD is ignored. */
static int reap(pid_t pid, struct deadline deadline)
{
	struct deadline patience = deadline_in(REAP_PATIENCE_MS);
	int status = 0;
	while (waitpid(pid, &status, WNOHANG) == 0) {
		if (deadline_passed(deadline) || deadline_passed(patience)) {
			pthread_t reaper;
			// NOLINTNEXTLINE(performance-no-int-to-ptr): the pid is the thread's
			// argument
			if (thread_start(&reaper, reap_later, (void *)(intptr_t)pid) == 0)
				pthread_detach(reaper);
			break;
		}
		poll(NULL, 0, 1);
	}
	return status;
}

/* `line` is zeroed, and is left without its newline. */
static int read_line(int fd, char *line, size_t capacity, struct deadline deadline)
{
	for (size_t size = 0; size + 1 < capacity && !strchr(line, '\n');) {
		int rc = descriptor_wait(fd, POLLIN, deadline);
		if (rc < 0)
			return rc;
		ssize_t got = read(fd, line + size, capacity - 1 - size);
		if (got == 0)
			break;
		if (got > 0)
			size += got;
		else if (errno != EINTR)
			return -errno;
	}
	line[strcspn(line, "\n")] = '\0';
	return 0;
}

static int await_ready(const char *program, const char *purpose, pid_t pid, int fd,
		       struct deadline deadline, struct error *err)
{
	static const char failure[] = "error: ";
	char line[sizeof(err->message)] = "";
	int rc = read_line(fd, line, sizeof(line), deadline);
	int status = reap(pid, deadline);
	if (rc < 0)
		return error_errno(err, rc, "wait for %s to start %s", program, purpose);
	if (strcmp(line, "ready") == 0)
		return 0;
	if (strcmp(line, "locked") == 0)
		return error_set(err, ERROR_BUSY, "another process is there %s", purpose);
	if (strncmp(line, failure, strlen(failure)) == 0)
		return error_set(err, -EIO, "cannot start %s %s: %s", program, purpose,
				 line + strlen(failure));
	if (WIFEXITED(status) && WEXITSTATUS(status) != 0)
		return error_set(err, -EIO,
				 "%s exited with status %d; run it by hand %s to see why", program,
				 WEXITSTATUS(status), purpose);
	return error_set(err, -EIO, "%s ended before it was ready %s", program, purpose);
}

static int pipe_open(int ends[2])
{
	process_lock();
	int rc = pipe2(ends, O_CLOEXEC) < 0 ? -errno : 0;
	for (int i = 0; rc == 0 && i < 2; i++)
		ends[i] = process_keep(ends[i]);
	process_unlock();
	if (rc < 0 || (ends[0] >= 0 && ends[1] >= 0))
		return rc;
	process_close(ends[0]);
	process_close(ends[1]);
	return ends[0] < 0 ? ends[0] : ends[1];
}

int launch_program(const char *program, const char *const *arguments, const char *purpose,
		   struct deadline deadline, struct error *err)
{
	char found[PATH_MAX];
	if (!program)
		program = find_program(arguments[0], found);

	int ends[2];
	int rc = pipe_open(ends);
	if (rc < 0)
		return error_errno(err, rc, "make a pipe");
	pid_t pid = 0;
	rc = spawn(program, arguments, ends[1], &pid);
	process_close(ends[1]);
	if (rc == -ENOENT)
		rc = error_set(err, rc, "cannot find %s %s; install ckptd and put it on the PATH",
			       program, purpose);
	else if (rc < 0)
		rc = error_errno(err, rc, "run %s", program);
	else
		rc = await_ready(program, purpose, pid, ends[0], deadline, err);
	process_close(ends[0]);
	return rc;
}

int launch_daemon(const char *program, const char *store, struct deadline deadline,
		  struct error *err)
{
	char purpose[PATH_MAX + 16];
	snprintf(purpose, sizeof(purpose), "to serve %s", store);
	const char *arguments[] = {
		daemon_name, "--store", store, "--on-demand", "--ready-fd", READY_FD_TEXT, NULL,
	};
	return launch_program(program, arguments, purpose, deadline, err);
}
