/* One HTTP request at a time on each of many threads, over connections that are kept. libcurl is
 * loaded at first use: with its own libraries it would add 8 ms to the start of every command. */
#pragma once

#include "client/remote/remote.h"
#include "proto/buffer.h"

struct http;

/* `ca_bundle` may be NULL, and must outlive it. */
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
	long patience_s;	   /* with nothing moving */
	struct deadline deadline;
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
	char etag[256], bucket_region[64];
};

/* Fails only for the deadline, memory, or the body's source. Clears the reply first; the caller
 * frees its body. */
int http_perform(struct http *http, const struct http_request *request, struct http_reply *reply,
		 struct error *err);

/* For http_perform: http_reply.c. `download` is the request's. */
void http_reply_clear(struct http_reply *reply, struct download *download);

/* One line, which may be the status line. */
void http_reply_take_header(struct http_reply *reply, const char *bytes, size_t size);

/* Gives how much it took; less than `size` ends the transfer. */
size_t http_reply_take_body(struct http_reply *reply, struct download *download, const char *bytes,
			    size_t size);
