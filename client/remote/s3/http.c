/* HTTP through libcurl. Each connection has a multi handle of its own, which lets a wait end at a
 * deadline or an interrupt. Redirects are never followed, so a signed request goes only to the host
 * that it was meant for. */
#include "client/remote/s3/http.h"

#include <curl/curl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#define TRANSFER_BUFFER_BYTES (512L << 10)
#define CONNECT_PATIENCE_S 10L
#define POLL_MS 1000

static CURLcode start_result;

static void curl_start(void)
{
	start_result = curl_global_init(CURL_GLOBAL_DEFAULT);
}

struct handle {
	struct handle *next;
	CURLM *multi;
	CURL *easy;
};

struct http {
	char *ca_file, *ca_folders; /* the authorities to trust; either may be NULL */
	pthread_mutex_t mutex;
	struct handle *idle;
};

/* Finds the machine's authorities at run time, since the paths that libcurl was built with are
 * another machine's if it came in a wheel. As in OpenSSL, SSL_CERT_FILE stands in for the system's
 * file and SSL_CERT_DIR for its folder. False if memory has run out. */
static bool authorities_find(struct http *http, const char *ca_bundle)
{
	const char *files[] = {
		secure_getenv("SSL_CERT_FILE"),
		"/etc/ssl/certs/ca-certificates.crt", /* Debian, Ubuntu, Alpine, Arch */
		"/etc/pki/tls/certs/ca-bundle.crt",   /* Red Hat, Amazon Linux */
		"/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", /* newer Fedora */
		"/etc/ssl/ca-bundle.pem",			     /* SUSE */
		"/etc/ssl/cert.pem",				     /* older Alpine */
	};
	const char *file = ca_bundle, *folders = secure_getenv("SSL_CERT_DIR");
	for (size_t i = 0; !file && i < sizeof(files) / sizeof(*files); i++)
		if (files[i] && access(files[i], R_OK) == 0)
			file = files[i];
	if (!ca_bundle)
		http->ca_folders = strdup(folders && *folders ? folders : "/etc/ssl/certs");
	http->ca_file = file ? strdup(file) : NULL;
	return (ca_bundle || http->ca_folders) && (!file || http->ca_file);
}

int http_open(const char *ca_bundle, struct http **http, struct error *err)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, curl_start);
	if (start_result != CURLE_OK)
		return error_set(err, -EIO, "cannot start libcurl: %s",
				 curl_easy_strerror(start_result));
	struct http *made = malloc(sizeof(*made));
	if (!made)
		return error_memory(err);
	*made = (struct http){ .mutex = PTHREAD_MUTEX_INITIALIZER };
	if (!authorities_find(made, ca_bundle)) {
		http_close(made);
		return error_memory(err);
	}
	*http = made;
	return 0;
}

/* Some builds of libcurl write TLS records in a way that raises SIGPIPE, which must not reach a
 * program that has not asked for it. */
static sigset_t pipe_signal_hold(void)
{
	sigset_t held, before;
	sigemptyset(&held);
	sigaddset(&held, SIGPIPE);
	pthread_sigmask(SIG_BLOCK, &held, &before);
	return before;
}

static void pipe_signal_drop(const sigset_t *before)
{
	sigset_t held;
	sigemptyset(&held);
	sigaddset(&held, SIGPIPE);
	if (!sigismember(before, SIGPIPE))
		sigtimedwait(&held, NULL, &(struct timespec){ 0 });
	pthread_sigmask(SIG_SETMASK, before, NULL);
}

static void handle_free(struct handle *handle)
{
	curl_easy_cleanup(handle->easy);
	curl_multi_cleanup(handle->multi);
	free(handle);
}

void http_close(struct http *http)
{
	if (!http)
		return;
	sigset_t before = pipe_signal_hold();
	for (struct handle *handle; (handle = http->idle); handle_free(handle))
		http->idle = handle->next;
	pipe_signal_drop(&before);
	free(http->ca_file);
	free(http->ca_folders);
	free(http);
}

static struct handle *handle_take(struct http *http)
{
	pthread_mutex_lock(&http->mutex);
	struct handle *handle = http->idle;
	if (handle)
		http->idle = handle->next;
	pthread_mutex_unlock(&http->mutex);
	if (handle || !(handle = malloc(sizeof(*handle))))
		return handle;
	*handle = (struct handle){ NULL, curl_multi_init(), curl_easy_init() };
	if (handle->multi && handle->easy)
		return handle;
	handle_free(handle);
	return NULL;
}

static void handle_return(struct http *http, struct handle *handle)
{
	curl_easy_reset(handle->easy);
	pthread_mutex_lock(&http->mutex);
	handle->next = http->idle;
	http->idle = handle;
	pthread_mutex_unlock(&http->mutex);
}

struct transfer {
	const struct http_request *request;
	struct http_reply *reply;
	uint64_t sent_bytes;
	struct span span; /* bytes of the body that are at hand and not yet sent */
	int rc;		  /* the failure, if the body could not be produced */
	struct error *err;
	char cause[CURL_ERROR_SIZE];
};

static size_t body_read(char *out, size_t size, size_t count, void *context)
{
	struct transfer *transfer = context;
	const struct http_body *body = &transfer->request->body;
	uint64_t left = body->size_bytes - transfer->sent_bytes;
	if (left == 0)
		return 0;
	if (transfer->span.size == 0)
		transfer->rc = body->upload->view(body->upload->context, body->thread,
						  body->offset + transfer->sent_bytes, left,
						  &transfer->span, transfer->err);
	if (transfer->rc < 0)
		return CURL_READFUNC_ABORT;
	size_t taken = MIN(size * count, transfer->span.size);
	memcpy(out, transfer->span.bytes, taken);
	transfer->span = (struct span){ transfer->span.bytes + taken, transfer->span.size - taken };
	transfer->sent_bytes += taken;
	return taken;
}

/* libcurl starts again by itself when a kept connection turns out to be dead. */
static int body_seek(void *context, curl_off_t offset, int origin)
{
	struct transfer *transfer = context;
	transfer->sent_bytes = (uint64_t)offset;
	transfer->span.size = 0;
	return origin == SEEK_SET ? CURL_SEEKFUNC_OK : CURL_SEEKFUNC_FAIL;
}

static size_t reply_write(char *bytes, size_t size, size_t count, void *context)
{
	struct transfer *transfer = context;
	return http_reply_take_body(transfer->reply, transfer->request->download, bytes,
				    size * count);
}

static size_t header_write(char *bytes, size_t size, size_t count, void *context)
{
	http_reply_take_header(context, bytes, size * count);
	return size * count;
}

/* An empty "Expect" saves a round trip before each body. */
static struct curl_slist *headers_list(const char *headers)
{
	char *copy = strdup(headers), *rest = copy;
	struct curl_slist *list = copy ? curl_slist_append(NULL, "Expect:") : NULL;
	for (const char *line; list && (line = strsep(&rest, "\n")) && *line;)
		if (!curl_slist_append(list, line)) {
			curl_slist_free_all(list);
			list = NULL;
		}
	free(copy);
	return list;
}

static bool options_set(const struct http *http, CURL *easy, struct transfer *transfer,
			struct curl_slist *headers)
{
	const struct http_request *request = transfer->request;
	curl_easy_setopt(easy, CURLOPT_HTTPHEADER, headers);
	curl_easy_setopt(easy, CURLOPT_USERAGENT, "ckptd/" PACKAGE_VERSION);
	curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
	curl_easy_setopt(easy, CURLOPT_PATH_AS_IS, 1L);
	curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
	curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT, CONNECT_PATIENCE_S);
	curl_easy_setopt(easy, CURLOPT_LOW_SPEED_LIMIT, 1L);
	curl_easy_setopt(easy, CURLOPT_LOW_SPEED_TIME, request->patience_s);
	curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, transfer->cause);
	curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, header_write);
	curl_easy_setopt(easy, CURLOPT_HEADERDATA, transfer->reply);
	curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, reply_write);
	curl_easy_setopt(easy, CURLOPT_WRITEDATA, transfer);
	if (request->is_direct)
		curl_easy_setopt(easy, CURLOPT_PROXY, "");
	if (request->download)
		curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, TRANSFER_BUFFER_BYTES);
	if (request->method[0] == 'P') {
		curl_easy_setopt(easy, CURLOPT_UPLOAD, 1L);
#if CURL_AT_LEAST_VERSION(7, 62, 0)
		curl_easy_setopt(easy, CURLOPT_UPLOAD_BUFFERSIZE, TRANSFER_BUFFER_BYTES);
#endif
		curl_easy_setopt(easy, CURLOPT_INFILESIZE_LARGE,
				 (curl_off_t)request->body.size_bytes);
		curl_easy_setopt(easy, CURLOPT_READFUNCTION, body_read);
		curl_easy_setopt(easy, CURLOPT_READDATA, transfer);
		curl_easy_setopt(easy, CURLOPT_SEEKFUNCTION, body_seek);
		curl_easy_setopt(easy, CURLOPT_SEEKDATA, transfer);
	}
	curl_easy_setopt(easy, CURLOPT_CAPATH, http->ca_folders);
	curl_easy_setopt(easy, CURLOPT_PROXY_CAPATH, http->ca_folders);
	curl_easy_setopt(easy, CURLOPT_PROXY_CAINFO, http->ca_file);
	return headers && curl_easy_setopt(easy, CURLOPT_URL, request->url) == CURLE_OK &&
	       curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, request->method) == CURLE_OK &&
	       curl_easy_setopt(easy, CURLOPT_CAINFO, http->ca_file) == CURLE_OK;
}

/* libcurl has one code for a connection that is never made and for one that falls silent. */
static enum http_fault fault_of(CURLcode code, bool patience_spent)
{
	switch (code) {
	case CURLE_OPERATION_TIMEDOUT:
		return patience_spent ? HTTP_SILENT : HTTP_NO_CONNECTION;
	case CURLE_OK:
		return HTTP_ANSWERED;
	case CURLE_COULDNT_RESOLVE_HOST:
	case CURLE_COULDNT_RESOLVE_PROXY:
	case CURLE_COULDNT_CONNECT:
	case CURLE_SSL_CONNECT_ERROR:
	case CURLE_URL_MALFORMAT:
		return HTTP_NO_CONNECTION;
#if !CURL_AT_LEAST_VERSION(7, 62, 0)
	case CURLE_SSL_CACERT:
#endif
	case CURLE_PEER_FAILED_VERIFICATION:
	case CURLE_SSL_CACERT_BADFILE:
		return HTTP_UNTRUSTED;
	default:
		return HTTP_BROKEN_OFF;
	}
}

static int transfer_drive(struct handle *handle, struct transfer *transfer, struct error *err)
{
	const struct CURLMsg *done = NULL;
	int64_t patient_until_ms = clock_monotonic_ms() + transfer->request->patience_s * 1000;
	for (int running, left_ms; !done;) {
		if ((left_ms = deadline_left_ms(transfer->request->deadline)) == 0)
			return error_set(err, ERROR_TIMEOUT, "timed out");
		if (curl_multi_perform(handle->multi, &running) != CURLM_OK)
			return error_memory(err);
		done = curl_multi_info_read(handle->multi, &running);

		/* With no socket to watch, as while a name is resolved, curl_multi_wait would
		 * return at once. curl_multi_poll would not, but libcurl 7.61 lacks it. */
		if (!done)
			curl_multi_wait(handle->multi, &(struct curl_waitfd){ .fd = -1 }, 1,
					left_ms < 0 ? POLL_MS : MIN(left_ms, POLL_MS), NULL);
	}
	struct http_reply *reply = transfer->reply;
	reply->fault = fault_of(done->data.result, clock_monotonic_ms() >= patient_until_ms);
	snprintf(reply->cause, sizeof(reply->cause), "%s",
		 transfer->cause[0] ? transfer->cause : curl_easy_strerror(done->data.result));
	return transfer->rc;
}

int http_perform(struct http *http, const struct http_request *request, struct http_reply *reply,
		 struct error *err)
{
	http_reply_clear(reply, request->download);
	struct handle *handle = handle_take(http);
	if (!handle)
		return error_memory(err);

	struct transfer transfer = { .request = request, .reply = reply, .err = err };
	struct curl_slist *headers = headers_list(request->headers);
	sigset_t before = pipe_signal_hold();
	int rc = options_set(http, handle->easy, &transfer, headers) &&
				 curl_multi_add_handle(handle->multi, handle->easy) == CURLM_OK
			 ? transfer_drive(handle, &transfer, err)
			 : error_memory(err);
	curl_multi_remove_handle(handle->multi, handle->easy);
	pipe_signal_drop(&before);
	handle_return(http, handle);
	curl_slist_free_all(headers);
	return rc;
}
