/* What one connection holds, and the requests that act on it. A session is used by one job at a
 * time; the event loop only sets caller.gone. */
#pragma once

#include "daemon/read/restore.h"
#include "daemon/save/save.h"

struct session {
	struct service *service;
	uid_t peer_uid; /* for the event loop, since a request may change the caller's */
	struct caller caller;
	bool greeted;
	uint64_t requests; /* that have been answered */
	struct window *window;
	struct save *save;
	bool save_unheard;  /* a stopping daemon stays until the client has heard how it ended */
	uint64_t fed_bytes; /* of that save */
	struct reader *reader;
};

/* One request and its reply. */
struct exchange {
	struct buffer text; /* the request's JSON */
	struct buffer body;
	int fd;		    /* that came with it, or -1 */
	size_t connections; /* that the daemon has */

	json_t *request;
	json_t *reply;
	struct buffer reply_body;

	struct buffer frame; /* the reply's header and JSON */
	bool closes;	     /* the connection, once the reply is sent */
	bool stops;	     /* the daemon; the reply is sent when it has */
};

void exchange_reset(struct exchange *exchange);

/* Sets the frame to an error. */
void exchange_fail(struct exchange *exchange, const struct error *err);

/* Learns who the peer is. */
int session_open(struct session *session, struct service *service, int socket_fd,
		 struct error *err);

/* These may wait. */
void session_serve(struct session *session, struct exchange *exchange);
void session_close(struct session *session);

/* ---- For the handlers of requests ---- */

struct handler {
	const char *op;
	int (*serve)(struct session *session, struct exchange *exchange, struct error *err);
};

/* Each ends with a zeroed entry. */
extern const struct handler transfer_handlers[], record_handlers[], run_handlers[],
	mirror_handlers[];

/* json_unpack of the request, with an error that names the field. */
int exchange_unpack(struct exchange *exchange, struct error *err, const char *format, ...);

/* The request's `run` and `owner`. */
int session_name_run(struct session *session, struct exchange *exchange, uid_t *uid,
		     const char **name, struct error *err);

/* Whose runs a request without `run` covers: its `owner`'s, or all that the caller sees. */
int session_name_scope(struct session *session, struct exchange *exchange, uid_t *scope,
		       struct error *err);

/* The request's `rank`, of the open checkpoint. */
int session_name_rank(struct session *session, struct exchange *exchange, uint32_t *rank,
		      struct error *err);

/* The window is about to serve something else. */
int session_end_transfers(struct session *session, struct error *err);
