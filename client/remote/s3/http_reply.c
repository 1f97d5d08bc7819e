/* Parses a reply's headers and collects its body, as libcurl hands them over. It does no I/O, so
 * the fuzzer can drive it. */
#include "client/remote/s3/http.h"

#include "proto/limits.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define REPLY_BYTES_MAX (16 * MIB)

void http_reply_clear(struct http_reply *reply, struct download *download)
{
	buffer_free(&reply->body);
	*reply = (struct http_reply){ 0 };
	if (download)
		download->size_bytes = 0;
}

static void header_take(const char *line, const char *name, char *out, size_t capacity)
{
	if (strncasecmp(line, name, strlen(name)) != 0)
		return;
	const char *value = line + strlen(name);
	value += strspn(value, " \t");
	snprintf(out, capacity, "%.*s", (int)strcspn(value, " \t\r\n"), value);
}

void http_reply_take_header(struct http_reply *reply, const char *bytes, size_t size)
{
	char line[512] = "";
	memcpy(line, bytes, MIN(size, sizeof(line) - 1));
	if (strncmp(line, "HTTP/", 5) == 0)
		reply->status = strtol(line + strcspn(line, " "), NULL, 10);
	header_take(line, "etag:", reply->etag, sizeof(reply->etag));
	header_take(line, "server:", reply->server, sizeof(reply->server));
	header_take(line, "x-amz-bucket-region:", reply->bucket_region,
		    sizeof(reply->bucket_region));
}

size_t http_reply_take_body(struct http_reply *reply, struct download *download, const char *bytes,
			    size_t size)
{
	if (!download || reply->status / 100 != 2) {
		buffer_put(&reply->body, bytes, size);
		return reply->body.failed || reply->body.size > REPLY_BYTES_MAX ? 0 : size;
	}
	size = MIN(size, download->most_bytes - download->size_bytes);
	memcpy(download->out + download->size_bytes, bytes, size);
	download->size_bytes += size;
	return size;
}
