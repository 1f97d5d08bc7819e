/* One connection's frames. Plain events and recvmsg, since a bufferevent would drop passed
 * descriptors. Memory grows only as a frame's bytes arrive, whatever its header promises. */
#include "daemon/log.h"
#include "daemon/server/server.h"

#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/socket.h>
#include <unistd.h>

/* One connection moves no more than this before the others have had their turn. */
#define TURN_BYTES (4 * MIB)

#define USER_FRAME_BYTES_MAX (2 * GIB)

/* A stopping daemon waits this long for a save to grow by this much, or for a reply to be read. */
#define DRAIN_PATIENCE_MS 10000
#define DRAIN_PROGRESS_BYTES MIB

static void on_event(evutil_socket_t fd, short what, void *context);

static void watch(struct connection *connection, short what)
{
	event_del(connection->event);
	if (!what)
		return;
	event_assign(connection->event, connection->server->base, connection->fd,
		     (short)(what | EV_PERSIST), on_event, connection);
	event_add(connection->event, NULL);
}

static void run_job(void *context)
{
	struct connection *connection = context;
	if (connection->state == CONNECTION_CLOSING)
		session_close(&connection->session);
	else
		session_serve(&connection->session, &connection->exchange);
	server_return(connection);
}

static void connection_hang_up(struct connection *connection)
{
	connection->hung_up = true;
	connection->session.caller.gone = true;
	watch(connection, 0);
	if (connection->state == CONNECTION_SERVING || connection->state == CONNECTION_CLOSING)
		return;
	connection->state = CONNECTION_CLOSING;
	thread_cache_run(connection->server->service->threads, &connection->job);
}

void connection_drain(struct connection *connection)
{
	bool overdue = clock_monotonic_ms() - connection->active_ms >= DRAIN_PATIENCE_MS ||
		       deadline_passed(connection->server->drain_deadline);
	connection->session.caller.gone = true;
	if (connection->state == CONNECTION_READING
		    ? overdue || !connection->session.save_unheard
		    : connection->state == CONNECTION_WRITING && overdue)
		connection_hang_up(connection);
}

/* Once the daemon is stopping, mere talk does not count. */
static void note_activity(struct connection *connection)
{
	const struct session *session = &connection->session;
	if (connection->server->draining && session->save_unheard &&
	    session->fed_bytes < connection->active_bytes + DRAIN_PROGRESS_BYTES)
		return;
	connection->active_ms = clock_monotonic_ms();
	connection->active_bytes = session->fed_bytes;
}

static void write_reply(struct connection *connection)
{
	const struct exchange *exchange = &connection->exchange;
	const struct buffer *frame = &exchange->frame, *body = &exchange->reply_body;
	size_t sent = connection->moved_bytes;
	const uint8_t *from = sent < frame->size ? frame->data + sent : NULL;
	struct iovec runs[2] = { { (void *)from, frame->size - sent }, { body->data, body->size } };
	if (!from && body->size > 0)
		runs[1] = (struct iovec){ body->data + (sent - frame->size),
					  body->size - (sent - frame->size) };

	struct msghdr message = { .msg_iov = runs + !from, .msg_iovlen = from ? 2 : 1 };
	ssize_t size = sendmsg(connection->fd, &message, MSG_NOSIGNAL | MSG_DONTWAIT);
	connection->moved_bytes += size < 0 ? 0 : (size_t)size;
	bool done = connection->moved_bytes == frame->size + body->size;
	if ((size < 0 && errno != EAGAIN) || (done && exchange->closes)) {
		connection_hang_up(connection);
	} else if (done) {
		exchange_reset(&connection->exchange);
		connection->state = CONNECTION_READING;
		connection->moved_bytes = 0;
		connection->header = (struct frame_header){ 0 };
		watch(connection, EV_READ);
		if (connection->server->draining)
			connection_drain(connection);
	} else {
		watch(connection, EV_WRITE);
	}
}

static void begin_reply(struct connection *connection)
{
	connection->state = CONNECTION_WRITING;
	connection->moved_bytes = 0;
	write_reply(connection);
}

static void refuse(struct connection *connection, const struct error *err)
{
	log_write(LOG_INFO, "closing the connection of process %d: %s",
		  connection->session.caller.pid, err->message);
	exchange_fail(&connection->exchange, err);
	connection->exchange.closes = true;
	begin_reply(connection);
}

/* Keeps the first descriptor that comes with a frame. Those that do not fit are closed for us. */
static ssize_t receive(struct connection *connection, void *bytes, size_t size)
{
	union {
		struct cmsghdr header;
		char room[CMSG_SPACE(sizeof(int))];
	} control;
	struct iovec run = { bytes, size };
	struct msghdr message = { .msg_iov = &run,
				  .msg_iovlen = 1,
				  .msg_control = &control,
				  .msg_controllen = CMSG_LEN(sizeof(int)) };
	ssize_t got = recvmsg(connection->fd, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
	const struct cmsghdr *passed = got < 0 ? NULL : CMSG_FIRSTHDR(&message);
	if (passed && passed->cmsg_type == SCM_RIGHTS &&
	    passed->cmsg_len == CMSG_LEN(sizeof(int))) {
		int fd;
		memcpy(&fd, CMSG_DATA(passed), sizeof(fd));
		if (connection->exchange.fd < 0)
			connection->exchange.fd = fd;
		else
			close(fd);
	}
	return got;
}

static int check_header(struct connection *connection, struct error *err)
{
	int rc = frame_header_decode(connection->header_bytes, REQUEST_JSON_BYTES_MAX,
				     &connection->header, err);
	if (rc < 0 || connection->header.body_bytes < MIB)
		return rc;
	uint64_t total = 0;
	const struct connection *other;
	LIST_FOREACH(other, &connection->server->connections, link)
		if (other->session.peer_uid == connection->session.peer_uid)
			total += other->header.body_bytes;
	if (total > USER_FRAME_BYTES_MAX)
		return error_set(err, ERROR_BUSY,
				 "one user's frames in flight are limited to 2 GiB");
	return 0;
}

/* Reads some of the header, the JSON or the body, whichever is next. */
static ssize_t read_some(struct connection *connection)
{
	size_t got = connection->moved_bytes;
	if (got < FRAME_HEADER_BYTES)
		return receive(connection, connection->header_bytes + got,
			       FRAME_HEADER_BYTES - got);

	struct exchange *exchange = &connection->exchange;
	bool in_text = exchange->text.size < connection->header.json_bytes;
	struct buffer *buffer = in_text ? &exchange->text : &exchange->body;
	size_t whole = in_text ? connection->header.json_bytes : connection->header.body_bytes;
	size_t room = MIN(whole - buffer->size, MIB);
	void *to = buffer_extend(buffer, room);
	if (!to)
		return 0;
	ssize_t size = receive(connection, to, room);
	buffer->size -= room - (size < 0 ? 0 : (size_t)size);
	return size;
}

static void read_request(struct connection *connection)
{
	for (size_t until = connection->moved_bytes + TURN_BYTES;
	     connection->moved_bytes < until;) {
		ssize_t size = read_some(connection);
		if (size <= 0) {
			if (size == 0 || errno != EAGAIN)
				connection_hang_up(connection);
			return;
		}
		connection->moved_bytes += (size_t)size;

		struct error err;
		if (connection->moved_bytes == FRAME_HEADER_BYTES &&
		    check_header(connection, &err) < 0) {
			refuse(connection, &err);
			return;
		}
		if (connection->moved_bytes == (size_t)FRAME_HEADER_BYTES +
						       connection->header.json_bytes +
						       connection->header.body_bytes) {
			connection->state = CONNECTION_SERVING;
			connection->exchange.connections = connection->server->connection_count;
			thread_cache_run(connection->server->service->threads, &connection->job);
			return;
		}
	}
}

/* While a request is served, the socket is watched only for the peer's end. */
static void notice_hang_up(struct connection *connection)
{
	char byte;
	ssize_t size = recv(connection->fd, &byte, 1, MSG_PEEK | MSG_DONTWAIT);
	if (size > 0)
		watch(connection, 0);
	else if (size == 0 || errno != EAGAIN)
		connection_hang_up(connection);
}

static void on_event(evutil_socket_t fd, short what, void *context)
{
	(void)fd, (void)what;
	struct connection *connection = context;
	if (!connection->server->draining)
		connection->active_ms = clock_monotonic_ms();
	if (connection->state == CONNECTION_READING)
		read_request(connection);
	else if (connection->state == CONNECTION_WRITING)
		write_reply(connection);
	else
		notice_hang_up(connection);
}

static void connection_free(struct connection *connection)
{
	LIST_REMOVE(connection, link);
	connection->server->connection_count--;
	exchange_reset(&connection->exchange);
	event_free(connection->event);
	fs_close(connection->fd);
	free(connection);
}

void connection_resume(struct connection *connection)
{
	if (connection->state == CONNECTION_CLOSING) {
		connection_free(connection);
		return;
	}
	connection->state = CONNECTION_WRITING;
	note_activity(connection);
	if (connection->exchange.stops) {
		struct server *server = connection->server;
		connection_hang_up(connection);
		buffer_put(&server->stoppers, &connection->fd, sizeof(int));
		connection->fd = server->stoppers.failed ? connection->fd : -1;
		server_drain(server);
	} else if (connection->hung_up) {
		connection_hang_up(connection);
	} else {
		begin_reply(connection);
	}
}

/* No user may take more than half of what there is, and operators can always get in. */
static int check_room(const struct server *server, const struct caller *caller, struct error *err)
{
	size_t own = 0;
	const struct connection *other;
	LIST_FOREACH(other, &server->connections, link)
		own += other->session.peer_uid == caller->uid;
	if (own >= server->connections_max / 2 ||
	    (!caller->is_operator && server->connection_count >= server->connections_max))
		return error_set(err, ERROR_BUSY,
				 "too many connections: the limit is %zu for each user",
				 server->connections_max / 2);
	return 0;
}

void connection_open(struct server *server, int fd)
{
	struct error err;
	struct connection *connection = calloc(1, sizeof(*connection));
	if (!connection || session_open(&connection->session, server->service, fd, &err) < 0 ||
	    !(connection->event = event_new(server->base, fd, 0, on_event, connection))) {
		free(connection);
		close(fd);
		return;
	}
	connection->server = server;
	connection->fd = fd;
	connection->exchange.fd = -1;
	connection->job = (struct blocking_job){ .run = run_job, .context = connection };

	int rc = check_room(server, &connection->session.caller, &err);
	LIST_INSERT_HEAD(&server->connections, connection, link);
	server->connection_count++;
	if (rc < 0)
		refuse(connection, &err);
	else
		watch(connection, EV_READ);
}
