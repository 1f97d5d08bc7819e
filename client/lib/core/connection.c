/* Frames over a non-blocking socket, so that every wait has a deadline. Never raises SIGPIPE. */
#include "client/lib/core/connection.h"

#include "client/lib/core/process.h"
#include "proto/address.h"
#include "proto/field.h"
#include "proto/limits.h"
#include "proto/quantity.h"
#include "proto/release.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#define BACKLOG_RETRY_MS 5

struct connection {
	int fd;
	uint64_t generation;
	bool broken; /* closed, or somewhere inside a frame */
	bool has_older_daemon;
};

int descriptor_wait(int fd, short events, struct deadline deadline)
{
	for (;;) {
		struct pollfd wanted = { .fd = fd, .events = events };
		int ready = poll(&wanted, 1, deadline_left_ms(deadline));
		if (ready > 0)
			return 0;
		if (ready < 0 && errno != EINTR)
			return -errno;
		if (deadline_passed(deadline))
			return ERROR_TIMEOUT;
	}
}

static int transport_error(int code, struct error *err)
{
	if (code == ERROR_TIMEOUT)
		return error_set(err, code,
				 "timed out waiting for the daemon; `ckpt status` shows what it is "
				 "doing");
	if (code == -EPIPE || code == -ECONNRESET || code == -ENOTCONN)
		return error_set(err, ERROR_DISCONNECTED, "the daemon closed the connection");
	return error_errno(err, code, "talk to the daemon");
}

/* Waits after a send or receive that set `errno`. Gives 0 if the call should be repeated. */
static int await_retry(int fd, short events, struct deadline deadline)
{
	if (errno == EINTR)
		return 0;
	return errno == EAGAIN ? descriptor_wait(fd, events, deadline) : -errno;
}

static void message_advance(struct msghdr *message, size_t sent)
{
	message->msg_control = NULL;
	message->msg_controllen = 0;
	while (message->msg_iovlen && sent >= message->msg_iov->iov_len) {
		sent -= message->msg_iov->iov_len;
		message->msg_iov++;
		message->msg_iovlen--;
	}
	if (message->msg_iovlen) {
		message->msg_iov->iov_base = (char *)message->msg_iov->iov_base + sent;
		message->msg_iov->iov_len -= sent;
	}
}

static int send_frame(int fd, char *json, const struct request *request, struct deadline deadline)
{
	uint8_t header[FRAME_HEADER_BYTES];
	size_t json_bytes = strlen(json);
	frame_header_encode((struct frame_header){ json_bytes, request->body_bytes }, header);
	struct iovec parts[] = {
		{ header, sizeof(header) },
		{ json, json_bytes },
		{ (void *)request->body, request->body_bytes },
	};
	struct msghdr message = { .msg_iov = parts, .msg_iovlen = request->body_bytes ? 3 : 2 };

	_Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))] = { 0 };
	if (request->fd) {
		message.msg_control = control;
		message.msg_controllen = sizeof(control);
		struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
		rights->cmsg_level = SOL_SOCKET;
		rights->cmsg_type = SCM_RIGHTS;
		rights->cmsg_len = CMSG_LEN(sizeof(int));
		memcpy(CMSG_DATA(rights), request->fd, sizeof(int));
	}

	int rc = 0;
	while (rc == 0 && message.msg_iovlen) {
		ssize_t sent = sendmsg(fd, &message, MSG_NOSIGNAL);

		/* A sandbox may forbid passing a descriptor, so a failure is tried again without
		 * it. */
		if (sent >= 0)
			message_advance(&message, sent);
		else if (message.msg_control && errno != EINTR && errno != EAGAIN)
			message_advance(&message, 0);
		else
			rc = await_retry(fd, POLLOUT, deadline);
	}
	return rc;
}

static int receive(int fd, void *out, size_t size, struct deadline deadline, struct error *err)
{
	int rc = 0;
	for (size_t at = 0; rc == 0 && at < size;) {
		ssize_t got = recv(fd, (char *)out + at, size - at, 0);
		if (got > 0)
			at += got;
		else
			rc = got == 0 ? -ECONNRESET : await_retry(fd, POLLIN, deadline);
	}
	return rc < 0 ? transport_error(rc, err) : 0;
}

static int receive_into(int fd, struct buffer *buffer, size_t size, struct deadline deadline,
			struct error *err)
{
	if (size == 0)
		return 0;
	void *out = buffer_extend(buffer, size);
	return out ? receive(fd, out, size, deadline, err) : error_memory(err);
}

static int receive_frame(int fd, struct deadline deadline, json_t **reply, struct buffer *body,
			 struct error *err)
{
	uint8_t bytes[FRAME_HEADER_BYTES];
	struct frame_header header;
	int rc = receive(fd, bytes, sizeof(bytes), deadline, err);
	if (rc < 0)
		return rc;
	if (frame_header_decode(bytes, REPLY_JSON_BYTES_MAX, &header, err) < 0)
		return error_prefix(err, "the socket's other end does not speak like ckptd");

	struct buffer text = { 0 }, unwanted = { 0 };
	rc = receive_into(fd, &text, header.json_bytes, deadline, err);
	if (rc == 0)
		rc = receive_into(fd, body ? body : &unwanted, header.body_bytes, deadline, err);
	if (rc == 0) {
		*reply = json_loadb((const char *)text.data, text.size, JSON_ALLOW_NUL, NULL);
		if (!json_is_object(*reply))
			rc = error_set(err, -EPROTO, "the daemon's reply is not a JSON object");
	}
	buffer_free(&text);
	buffer_free(&unwanted);
	return rc;
}

static int request_check(const struct connection *connection, const char *json, size_t body_bytes,
			 struct error *err)
{
	if (connection->generation != process_generation())
		return error_set(err, ERROR_INVALID,
				 "this was opened before a fork; open it again in the child");
	if (connection->broken)
		return error_set(err, ERROR_DISCONNECTED, "the connection to the daemon was lost");
	if (!json)
		return error_set(err, ERROR_INVALID,
				 "cannot make the request: a name is missing or is not UTF-8");
	if (strlen(json) > REQUEST_JSON_BYTES_MAX)
		return error_set(
			err, ERROR_INVALID,
			"the request's names, metrics and metadata take %zu bytes, and the limit "
			"is 1 MiB; put large values in the state",
			strlen(json));
	if (body_bytes > FRAME_BODY_BYTES_MAX)
		return error_set(err, ERROR_INVALID,
				 "a request of %s is above the limit of 256 MiB",
				 size_text(body_bytes).text);
	return 0;
}

int connection_call(struct connection *connection, struct request request, struct deadline deadline,
		    json_t **reply, struct buffer *body, struct error *err)
{
	char *json = request.json ? json_dumps(request.json, JSON_COMPACT) : NULL;
	json_decref(request.json);

	json_t *answer = NULL;
	int rc = request_check(connection, json, request.body_bytes, err);
	if (rc < 0)
		goto out;

	/* Until a whole reply has come, a failure leaves the socket in the middle of a frame. */
	connection->broken = true;
	int sent = send_frame(connection->fd, json, &request, deadline);

	/* A daemon that turns a client away says why before it hangs up, so read on after EPIPE. */
	rc = sent < 0 && sent != -EPIPE
		     ? transport_error(sent, err)
		     : receive_frame(connection->fd, deadline, &answer, body, err);
	if (rc < 0)
		goto out;

	rc = frame_error_decode(answer, err);
	connection->broken = sent < 0 || rc == ERROR_DISCONNECTED || rc == ERROR_TIMEOUT;
	if (rc == 0 && reply)
		*reply = json_incref(answer);
out:
	json_decref(answer);
	free(json);
	return rc;
}

/* A full backlog gives EAGAIN, and no event tells when there is room, so this polls. */
static int connect_address(int fd, const struct address *address, struct deadline deadline)
{
	const struct sockaddr *to = (const struct sockaddr *)&address->sockaddr;
	while (connect(fd, to, sizeof(address->sockaddr)) < 0) {
		if (errno != EAGAIN && errno != EINTR)
			return -errno;
		if (deadline_passed(deadline))
			return ERROR_TIMEOUT;
		poll(NULL, 0, BACKLOG_RETRY_MS);
	}
	return 0;
}

static int connect_path(int fd, const char *path, struct deadline deadline, struct error *err)
{
	struct address address;
	int rc = address_open(&address, path, err);
	if (rc == 0) {
		rc = connect_address(fd, &address, deadline);
		address_close(&address);
	}
	if (rc == -ENOENT || rc == -ENOTDIR || rc == -ECONNREFUSED)
		return error_set(err, -ECONNREFUSED, "no daemon listens on %s", path);
	if (rc == -EACCES)
		return error_set(err, ERROR_DENIED,
				 "no permission to connect to %s; ask its owner for access, or set "
				 "CKPT_STORE to a folder of your own",
				 path);
	if (rc == ERROR_TIMEOUT)
		return transport_error(rc, err);
	return rc < 0 ? error_errno(err, rc, "connect to %s", path) : 0;
}

static int shake_hands(struct connection *connection, struct deadline deadline, struct error *err)
{
	json_t *hello =
		json_pack("{s:s, s:i, s:i, s:s}", "op", "hello", "version", PROTOCOL_VERSION,
			  "features", PROTOCOL_FEATURES, "release", PACKAGE_VERSION);
	json_t *reply;
	int rc = connection_call(connection, (struct request){ .json = hello }, deadline, &reply,
				 NULL, err);
	if (rc < 0)
		return rc;
	if (json_integer_value(json_object_get(reply, "version")) != PROTOCOL_VERSION ||
	    json_integer_value(json_object_get(reply, "features")) & ~PROTOCOL_FEATURES)
		rc = error_set(err, ERROR_UNSUPPORTED,
			       "the daemon needs a protocol that libckpt " PACKAGE_VERSION
			       " lacks; install one release of both");
	connection->has_older_daemon =
		release_is_older(field_text(reply, "daemon"), PACKAGE_VERSION);
	json_decref(reply);
	return rc;
}

int connection_open(const char *path, struct deadline deadline, struct connection **connection,
		    struct error *err)
{
	struct connection *made = calloc(1, sizeof(*made));
	if (!made)
		return error_memory(err);
	made->generation = process_generation();
	process_lock();
	made->fd = process_keep(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
	process_unlock();

	int rc = made->fd < 0 ? error_errno(err, made->fd, "make a socket")
			      : connect_path(made->fd, path, deadline, err);
	if (rc == 0)
		rc = shake_hands(made, deadline, err);
	if (rc < 0) {
		connection_close(made);
		return rc;
	}
	*connection = made;
	return 0;
}

bool connection_has_older_daemon(const struct connection *connection)
{
	return connection->has_older_daemon;
}

bool connection_is_usable(const struct connection *connection)
{
	if (!connection || connection->broken || connection->generation != process_generation())
		return false;

	/* A daemon never speaks first, so a readable socket means that it has hung up. */
	struct pollfd idle = { .fd = connection->fd, .events = POLLIN };
	return poll(&idle, 1, 0) <= 0;
}

void connection_interrupt(struct connection *connection)
{
	if (connection && connection->fd >= 0 && connection->generation == process_generation())
		shutdown(connection->fd, SHUT_RDWR);
}

void connection_close(struct connection *connection)
{
	if (!connection)
		return;

	/* A child that was just forked may still have the descriptor, so close alone would not
	 * end the connection. */
	connection_interrupt(connection);
	if (connection->generation == process_generation())
		process_close(connection->fd);
	free(connection);
}
