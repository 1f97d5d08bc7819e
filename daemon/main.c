/* ckptd: starts, recovers, serves, drains. */
#include "daemon/arguments.h"
#include "daemon/index/query.h"
#include "daemon/log.h"
#include "daemon/server/handover.h"
#include "daemon/server/server.h"

#include <fcntl.h>
#include <linux/mempolicy.h>
#include <malloc.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXIT_USAGE 2
#define LOG_BYTES_MAX ((off_t)1 << 20)

/* A daemon started by hand just after another was killed may find its lock not yet dropped. */
#define LOCK_PATIENCE_MS 1000

/* Tells whoever started the daemon how that went; once. */
static void announce(int *ready_fd, const char *word, const char *message)
{
	if (*ready_fd < 0)
		return;
	dprintf(*ready_fd, "%s%s\n", word, message);
	close(*ready_fd);
	*ready_fd = -1;
}

static void close_from(int first)
{
	if (close_range((unsigned)first, ~0U, 0) == 0)
		return;
	for (long fd = first, end = sysconf(_SC_OPEN_MAX); fd < end && fd < 1 << 20; fd++)
		close((int)fd);
}

/* A daemon that one rank starts serves every rank, so it gives up that rank's cores, NUMA node and
 * soft limits. The kernel keeps it within the job's cpuset and hard limits. */
static void drop_starter_bindings(void)
{
	cpu_set_t cpus;
	memset(&cpus, 0xff, sizeof(cpus));
	sched_setaffinity(0, sizeof(cpus), &cpus);
	syscall(SYS_set_mempolicy, MPOL_DEFAULT, NULL, 0);

	static const int resources[] = { RLIMIT_CPU, RLIMIT_FSIZE, RLIMIT_DATA, RLIMIT_AS };
	for (size_t i = 0; i < sizeof(resources) / sizeof(*resources); i++) {
		struct rlimit limit;
		if (getrlimit(resources[i], &limit) == 0)
			setrlimit(resources[i], &(struct rlimit){ limit.rlim_max, limit.rlim_max });
	}
}

/* A scheduler warns a job by signalling all its processes, and the trainer then needs the daemon
 * for a last save. A write that fails reports that by its errno. */
static void ignore_signals(void)
{
	static const int numbers[] = {
		SIGHUP, SIGUSR1, SIGUSR2, SIGALRM, SIGXCPU, SIGPIPE, SIGXFSZ
	};
	for (size_t i = 0; i < sizeof(numbers) / sizeof(*numbers); i++)
		signal(numbers[i], SIG_IGN);
	for (int number = SIGRTMIN; number <= SIGRTMAX; number++)
		signal(number, SIG_IGN);
}

/* Leaves the starter's session, and lets go of its pipes and devices. Returns in the child. */
static int detach(int *ready_fd, struct error *err)
{
	pid_t child = fork();
	if (child < 0)
		return error_errno(err, -errno, "fork");
	if (child > 0)
		_exit(EXIT_SUCCESS);
	setsid();

	int kept_fd = STDERR_FILENO + 1;
	if (*ready_fd >= 0)
		*ready_fd = dup2(*ready_fd, kept_fd);
	close_from(*ready_fd >= 0 ? kept_fd + 1 : kept_fd);
	int null_fd = open("/dev/null", O_RDWR);
	for (int fd = 0; null_fd >= 0 && fd <= STDERR_FILENO; fd++)
		dup2(null_fd, fd);
	if (null_fd > STDERR_FILENO)
		close(null_fd);
	return 0;
}

static void log_to_store(const struct store *store)
{
	struct stat file;
	if (fstatat(store->fd, STORE_LOG_NAME, &file, 0) == 0 && file.st_size > LOG_BYTES_MAX)
		renameat(store->fd, STORE_LOG_NAME, store->fd, STORE_LOG_NAME ".old");
	int fd =
		openat(store->fd, STORE_LOG_NAME, O_WRONLY | O_CREAT | O_APPEND | O_NOFOLLOW, 0600);
	if (fd < 0)
		return;
	dup2(fd, STDERR_FILENO);
	close(fd);
}

static int start_listening(struct listeners *listeners, const struct service *service,
			   bool on_demand, struct error *err)
{
	struct buffer path = { 0 };
	buffer_printf(&path, "%s/" STORE_SOCKET_NAME, service->store.path);
	int rc = listeners_add(listeners, buffer_text(&path),
			       on_demand ? ON_DEMAND_SOCKET_MODE : 0666, err);
	buffer_free(&path);
	if (rc == 0 && service->config->socket)
		rc = listeners_add(listeners, service->config->socket, 0666, err);
	return rc;
}

static int serve(struct arguments *arguments, const struct config *config, struct error *err)
{
	/* Before any thread starts, so that all inherit it. */
	sigset_t stop_signals;
	sigemptyset(&stop_signals);
	sigaddset(&stop_signals, SIGTERM);
	sigaddset(&stop_signals, SIGINT);
	sigaddset(&stop_signals, SIGQUIT);
	sigprocmask(SIG_SETMASK, &stop_signals, NULL);

	struct listeners listeners = { 0 };
	struct buffer stoppers = { 0 };
	struct service service;
	int rc = listeners_inherit(&listeners, err);
	if (rc < 0)
		return rc;

	/* An older client may start its own daemon again in the instant that the store is free. */
	do
		rc = service_open(&service, config, arguments->on_demand ? 0 : LOCK_PATIENCE_MS,
				  err);
	while (rc == ERROR_BUSY && arguments->on_demand && handover_request(config->store));
	if (rc < 0)
		return rc;
	if (arguments->on_demand)
		log_to_store(&service.store);

	/* Clients may queue up during recovery, but hear nothing until it is over. */
	if ((rc = start_listening(&listeners, &service, arguments->on_demand, err)) == 0 &&
	    (rc = service_start(&service, err)) == 0) {
		if (arguments->on_demand && !config->socket)
			(void)!chdir("/");
		log_write(LOG_INFO, "ckptd %s is serving %s", PACKAGE_VERSION, service.store.path);
		service_manager_notify("READY=1");
		announce(&arguments->ready_fd, "ready", "");
		rc = server_run(&service, &listeners, &stop_signals, &stoppers, err);
	}
	listeners_close(&listeners);
	service_close(&service);
	server_answer_stoppers(&stoppers);
	return rc;
}

static int run(struct arguments *arguments, const struct config *config, struct error *err)
{
	if (arguments->action == ACTION_HELP)
		fputs(arguments_help, stdout);
	if (arguments->action == ACTION_VERSION)
		puts("ckptd " PACKAGE_VERSION);
	if (arguments->action != ACTION_SERVE)
		return 0;

	ignore_signals();
	signal(SIGTERM, SIG_DFL);
	signal(SIGCHLD, SIG_DFL);
	umask(0077);

	/* Large buffers go straight back to the system, and threads share a few heaps, so that the
	 * daemon's memory stays flat over months. */
	mallopt(M_MMAP_THRESHOLD, 1 << 20);
	mallopt(M_ARENA_MAX, 4);

	if (arguments->on_demand) {
		unsetenv("NOTIFY_SOCKET");
		if (detach(&arguments->ready_fd, err) < 0)
			return error_code(err);
	}
	log_open(arguments->on_demand ? LOG_NOTICE : LOG_INFO);
	return serve(arguments, config, err);
}

int main(int argc, char **argv)
{
	if (argc == 1 && strcmp(argv[0], QUERY_PROGRAM_NAME) == 0) {
		signal(SIGALRM, SIG_DFL); /* A query ends itself by an alarm. */
		return query_main();
	}

	/* This comes first, because the default number of workers follows the cores. */
	for (int i = 1; i < argc; i++)
		if (strcmp(argv[i], "--on-demand") == 0)
			drop_starter_bindings();

	struct config config;
	struct arguments arguments;
	struct error err;
	config_init(&config);
	int status = EXIT_SUCCESS;
	if (arguments_parse(argc, argv, &arguments, &config, &err) < 0) {
		status = EXIT_USAGE;
		fprintf(stderr, "ckptd: %s\n", err.message);
	} else if (run(&arguments, &config, &err) < 0) {
		status = err.code == ERROR_BUSY ? EXIT_STORE_LOCKED : EXIT_FAILURE;
		log_write(LOG_ERR, "%s", err.message);
	}
	if (status == EXIT_STORE_LOCKED)
		announce(&arguments.ready_fd, "locked", "");
	else if (status != EXIT_SUCCESS)
		announce(&arguments.ready_fd, "error: ", err.message);
	config_free(&config);
	return status;
}
