/* The loop's own events: new connections, signals, jobs that return, and time. */
#include "daemon/server/server.h"

#include "daemon/log.h"
#include "daemon/upkeep/compact.h"

#include <signal.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <unistd.h>

#define CONNECTIONS_MAX 4096

/* After this, a stopping daemon gives up even the saves that are still arriving. */
#define DRAIN_MS_MAX 600000

static const struct timeval tick_interval = { 1, 0 }, drain_interval = { 0, 10000 };

void server_return(struct connection *connection)
{
	struct server *server = connection->server;
	pthread_mutex_lock(&server->returned_lock);
	SLIST_INSERT_HEAD(&server->returned, connection, returned_link);
	eventfd_write(server->wake_fd, 1);
	pthread_mutex_unlock(&server->returned_lock);
}

static void on_return(evutil_socket_t fd, short what, void *context)
{
	(void)what;
	struct server *server = context;
	eventfd_t count;
	eventfd_read(fd, &count);
	pthread_mutex_lock(&server->returned_lock);
	struct connection *connection = SLIST_FIRST(&server->returned);
	SLIST_INIT(&server->returned);
	pthread_mutex_unlock(&server->returned_lock);

	server->busy_ms = clock_monotonic_ms();
	for (struct connection *next; connection; connection = next) {
		next = SLIST_NEXT(connection, returned_link);
		connection_resume(connection);
	}
}

static void set_accepting(struct server *server, bool accepting)
{
	for (size_t i = 0; i < server->listeners->count; i++) {
		if (accepting)
			event_add(server->accepts[i], NULL);
		else
			event_del(server->accepts[i]);
	}
}

static void on_accept(evutil_socket_t listener_fd, short what, void *context)
{
	(void)what;
	struct server *server = context;
	int fd = accept4(listener_fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
	if (fd >= 0) {
		connection_open(server, fd);
	} else if (errno != EAGAIN && errno != ECONNABORTED) {
		/* It would fail again at once, so it rests until the next tick. */
		log_write(LOG_WARNING, "accept: %m");
		set_accepting(server, false);
	}
}

static void on_drain(evutil_socket_t fd, short what, void *context)
{
	(void)fd, (void)what;
	struct server *server = context;
	struct connection *connection;
	LIST_FOREACH(connection, &server->connections, link)
		connection_drain(connection);
	if (server->connection_count == 0 && server->service->saves_open == 0)
		event_base_loopbreak(server->base);
	else
		event_base_once(server->base, -1, EV_TIMEOUT, on_drain, server, &drain_interval);
}

void server_drain(struct server *server)
{
	if (server->draining)
		return;
	server->draining = true;
	server->drain_deadline = deadline_in(DRAIN_MS_MAX);
	server->service->self.gone = true;
	service_manager_notify("STOPPING=1");
	set_accepting(server, false);
	listeners_close(server->listeners);
	on_drain(-1, 0, server);
}

static void on_signal(evutil_socket_t fd, short what, void *context)
{
	(void)what;
	struct server *server = context;
	struct signalfd_siginfo signal;
	if (read(fd, &signal, sizeof(signal)) != sizeof(signal))
		return;
	log_write(LOG_INFO, "%s: finishing %u saves, then stopping",
		  strsignal((int)signal.ssi_signo), server->service->saves_open);
	server_drain(server);
}

/* After an upgrade. systemd keeps the socket, and starts the new program for the next client. */
static bool is_replaced(const struct server *server)
{
	char program[PATH_MAX] = "";
	bool is_socket_inherited = !server->listeners->all[0].path;
	return is_socket_inherited &&
	       readlink("/proc/self/exe", program, sizeof(program) - 1) > 0 &&
	       strstr(program, " (deleted)");
}

static void on_tick(evutil_socket_t fd, short what, void *context)
{
	(void)fd, (void)what;
	struct server *server = context;
	struct service *service = server->service;
	if (server->draining)
		return;
	set_accepting(server, true);

	int64_t now_ms = clock_monotonic_ms();
	if (server->connection_count + service->saves_open + service->upkeep_wanted > 0)
		server->busy_ms = now_ms;
	int64_t idle_ms = (int64_t)service->config->idle_exit_s * 1000;
	bool idle = idle_ms > 0 && now_ms - server->busy_ms >= idle_ms;
	if (!store_exists(&service->store) || is_replaced(server) ||
	    (!compact_poll(service, idle) && idle))
		server_drain(server);
}

/* A connection may need a descriptor for its socket, a manifest and a few packs. */
static size_t choose_connections_max(void)
{
	struct rlimit limit = { 1024, 1024 };
	getrlimit(RLIMIT_NOFILE, &limit);
	limit.rlim_cur = limit.rlim_max;
	if (setrlimit(RLIMIT_NOFILE, &limit) < 0)
		getrlimit(RLIMIT_NOFILE, &limit);
	return MIN(CONNECTIONS_MAX, limit.rlim_cur / 4);
}

static int dispatch(struct server *server, int signal_fd, struct error *err)
{
	struct event_base *base = server->base;
	struct event *events[] = {
		event_new(base, server->wake_fd, EV_READ | EV_PERSIST, on_return, server),
		event_new(base, signal_fd, EV_READ | EV_PERSIST, on_signal, server),
		event_new(base, -1, EV_PERSIST, on_tick, server),
	};
	bool ready = events[0] && events[1] && events[2] && event_add(events[0], NULL) == 0 &&
		     event_add(events[1], NULL) == 0 && event_add(events[2], &tick_interval) == 0;
	size_t listener_count = server->listeners->count;
	for (size_t i = 0; ready && i < listener_count; i++)
		ready = (server->accepts[i] = event_new(base, server->listeners->all[i].fd,
							EV_READ | EV_PERSIST, on_accept, server));
	if (ready) {
		set_accepting(server, true);
		ready = event_base_dispatch(base) == 0;
	}

	for (size_t i = 0; i < listener_count && server->accepts[i]; i++)
		event_free(server->accepts[i]);
	for (size_t i = 0; i < 3; i++)
		if (events[i])
			event_free(events[i]);
	return ready ? 0 : error_set(err, -EIO, "the event loop failed");
}

int server_run(struct service *service, struct listeners *listeners, const sigset_t *stop_signals,
	       struct buffer *stoppers, struct error *err)
{
	struct server server = {
		.service = service,
		.base = event_base_new(),
		.listeners = listeners,
		.connections_max = choose_connections_max(),
		.busy_ms = clock_monotonic_ms(),
		.returned_lock = PTHREAD_MUTEX_INITIALIZER,
		.wake_fd = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC),
	};
	int signal_fd = signalfd(-1, stop_signals, SFD_NONBLOCK | SFD_CLOEXEC);
	int rc = server.base && server.wake_fd >= 0 && signal_fd >= 0
			 ? dispatch(&server, signal_fd, err)
			 : error_errno(err, -errno, "start the event loop");
	if (server.base)
		event_base_free(server.base);
	fs_close(signal_fd);
	fs_close(server.wake_fd);
	*stoppers = server.stoppers;
	return rc;
}

void server_answer_stoppers(struct buffer *stoppers)
{
	uint8_t frame[FRAME_HEADER_BYTES + 2] = { [FRAME_HEADER_BYTES] = '{', '}' };
	frame_header_encode((struct frame_header){ 2, 0 }, frame);
	for (size_t i = 0; i < BUFFER_COUNT(stoppers, int); i++) {
		send(BUFFER_ITEMS(stoppers, int)[i], frame, sizeof(frame), MSG_NOSIGNAL);
		close(BUFFER_ITEMS(stoppers, int)[i]);
	}
	buffer_free(stoppers);
}
