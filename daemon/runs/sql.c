/* Starts the query's process, talks to it, and ends it. */
#include "daemon/runs/sql.h"

#include "daemon/index/query.h"
#include "proto/deadline.h"
#include "proto/frame.h"
#include "proto/limits.h"

#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define LOOK_UP_MS 100 /* how often it sees whether the caller is still there */
#define READ_BYTES (64 * KIB)

struct child {
	pid_t pid;
	int fd;
	const struct caller *caller;
	struct deadline deadline;
};

static int child_start(struct child *child, struct error *err)
{
	int ends[2];
	if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
		return error_errno(err, -errno, "SQL: make a socket");
	posix_spawn_file_actions_t actions;
	posix_spawn_file_actions_init(&actions);
	int rc = posix_spawn_file_actions_adddup2(&actions, ends[1], STDIN_FILENO);
	if (rc == 0)
		rc = posix_spawn(&child->pid, "/proc/self/exe", &actions, NULL,
				 (char *[]){ QUERY_PROGRAM_NAME, NULL }, environ);
	posix_spawn_file_actions_destroy(&actions);
	close(ends[1]);
	child->fd = ends[0];
	if (rc == 0)
		return 0;
	close(ends[0]);
	return error_errno(err, -rc, "SQL: start a process for the query");
}

static void child_end(const struct child *child)
{
	kill(child->pid, SIGKILL);
	waitpid(child->pid, NULL, 0);
	close(child->fd);
}

static int child_await(const struct child *child, short events, struct error *err)
{
	int rc;
	while ((rc = caller_check_present(child->caller, err)) == 0) {
		if (deadline_passed(child->deadline))
			return error_set(err, ERROR_INVALID,
					 "SQL: the query took more than its limit of 30 seconds");
		if (poll(&(struct pollfd){ child->fd, events, 0 }, 1, LOOK_UP_MS) > 0)
			break;
	}
	return rc;
}

/* If the process has stopped listening, its reply or the lack of one says why. */
static int child_send(const struct child *child, const struct buffer *request, struct error *err)
{
	int rc = 0;
	for (size_t at = 0; at < request->size && (rc = child_await(child, POLLOUT, err)) == 0;) {
		ssize_t size = send(child->fd, request->data + at, request->size - at,
				    MSG_DONTWAIT | MSG_NOSIGNAL);
		if (size < 0 && errno != EAGAIN)
			break;
		at += size < 0 ? 0 : (size_t)size;
	}
	shutdown(child->fd, SHUT_WR);
	return rc;
}

static int child_receive(const struct child *child, struct buffer *reply, struct error *err)
{
	int rc;
	while ((rc = child_await(child, POLLIN, err)) == 0) {
		char bytes[READ_BYTES];
		ssize_t size = recv(child->fd, bytes, sizeof(bytes), 0);
		if (size <= 0)
			break;
		buffer_put(reply, bytes, (size_t)size);
		if (reply->failed)
			return error_memory(err);
	}
	return rc;
}

static int decode_reply(const struct buffer *text, json_t **result, struct error *err)
{
	json_t *reply = json_loadb((const char *)text->data, text->size, 0, NULL);
	int rc = reply ? frame_error_decode(reply, err)
		       : error_set(err, -EIO, "SQL: the query's process ended without an answer");
	if (rc < 0)
		json_decref(reply);
	else
		*result = reply;
	return rc;
}

int sql_answer(struct snapshot *snapshot, const struct caller *caller, const char *sql,
	       json_t **result, struct error *err)
{
	struct child child = { .caller = caller, .deadline = deadline_in(QUERY_S_MAX * 1000L) };
	struct buffer text = { 0 };
	buffer_put(&text, sql, strlen(sql) + 1);
	int rc = snapshot_image(snapshot, &text, err);
	if (rc == 0 && (rc = child_start(&child, err)) == 0) {
		rc = child_send(&child, &text, err);
		buffer_free(&text);
		if (rc == 0)
			rc = child_receive(&child, &text, err);
		child_end(&child);
	}
	if (rc == 0)
		rc = decode_reply(&text, result, err);
	buffer_free(&text);
	return rc;
}
