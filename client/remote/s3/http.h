/* HTTP requests for the S3 backend. Many threads may share one `struct http`, each with one request
 * at a time, and connections are kept for later requests. Nothing here signs or tries again. */
#pragma once

#include "client/remote/remote.h"
#include "proto/buffer.h"

struct http;

/* TLS trusts the authorities in the file `ca_bundle`, or with NULL those of the machine. */
int http_open(const char *ca_bundle, struct http **http, struct error *err);
void http_close(struct http *http);

/* A stretch of an upload's bytes. */
struct http_body {
	const struct upload *upload; /* NULL: there is no body */
	uint32_t thread;
	uint64_t offset, size_bytes;
};

struct http_request {
	const char *method, *url;
	const char *headers; /* "name:value" lines */
	struct http_body body;
	struct download *download; /* takes a successful reply's body; may be NULL */
	long patience_s;	   /* how long to wait while no byte moves */
	struct deadline deadline;
	bool is_direct; /* never through a proxy */
};

enum http_fault {
	HTTP_ANSWERED,
	HTTP_NO_CONNECTION,
	HTTP_UNTRUSTED,
	HTTP_SILENT, /* for all of the request's patience */
	HTTP_BROKEN_OFF,
};

struct http_reply {
	enum http_fault fault;
	char cause[256]; /* of a fault */
	long status;
	struct buffer body; /* unless it went to the download */
	char etag[256], bucket_region[64], server[16];
};

/* Fails only for the deadline, memory, or the body's source. Clears the reply first; the caller
 * frees its body. */
int http_perform(struct http *http, const struct http_request *request, struct http_reply *reply,
		 struct error *err);

/* The rest is http_reply.c, which only http_perform calls. `download` is the request's. */
void http_reply_clear(struct http_reply *reply, struct download *download);

/* Takes one line, which may be the status line. */
void http_reply_take_header(struct http_reply *reply, const char *bytes, size_t size);

/* Gives how much it took; less than `size` ends the transfer. */
size_t http_reply_take_body(struct http_reply *reply, struct download *download, const char *bytes,
			    size_t size);
