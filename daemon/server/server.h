/* The event loop. It accepts connections and moves frames, and hands each request to a job, so
 * it never waits on a disk, a hash or SQL. Only its own thread touches anything here. */
#pragma once

#include "daemon/server/listener.h"
#include "daemon/server/session.h"
#include "proto/deadline.h"
#include "proto/frame.h"

#include <event2/event.h>
#include <signal.h>

struct connection {
	LIST_ENTRY(connection) link;
	SLIST_ENTRY(connection) returned_link;
	struct server *server;
	int fd;
	struct event *event;
	enum {
		CONNECTION_READING,
		CONNECTION_SERVING, /* a job has the session and the exchange */
		CONNECTION_WRITING,
		CONNECTION_CLOSING, /* a job is closing the session */
	} state;
	bool hung_up;

	/* When it last gave a stopping daemon a reason to wait, and how far its save had come. */
	int64_t active_ms;
	uint64_t active_bytes;

	uint8_t header_bytes[FRAME_HEADER_BYTES];
	struct frame_header header;
	size_t moved_bytes; /* of the frame being read or written */

	struct blocking_job job;
	struct session session;
	struct exchange exchange;
};

struct server {
	struct service *service;
	struct event_base *base;
	struct listeners *listeners;
	struct event *accepts[LISTENERS_MAX];
	LIST_HEAD(, connection) connections;
	size_t connection_count, connections_max;
	int64_t busy_ms; /* when there last was anything to do */
	bool draining;
	struct deadline drain_deadline;
	struct buffer stoppers; /* the sockets of those who asked it to stop */

	/* Jobs hand their connections back here, and wake the loop. */
	pthread_mutex_t returned_lock;
	SLIST_HEAD(, connection) returned;
	int wake_fd;
};

/* Serves until it is told to stop, or has been idle, and has drained. The caller has blocked
 * `stop_signals` in every thread. Afterwards it closes the service, and then answers `stoppers`. */
int server_run(struct service *service, struct listeners *listeners, const sigset_t *stop_signals,
	       struct buffer *stoppers, struct error *err);
void server_answer_stoppers(struct buffer *stoppers);

/* Stops accepting, lets open saves finish, and ends the loop. */
void server_drain(struct server *server);

/* Takes `fd`. */
void connection_open(struct server *server, int fd);

/* After a job has handed it back. */
void connection_resume(struct connection *connection);

/* While draining: hangs up unless a request, a reply or a save is worth waiting for. */
void connection_drain(struct connection *connection);

/* From a job's thread. */
void server_return(struct connection *connection);
