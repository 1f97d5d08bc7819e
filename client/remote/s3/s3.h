/* What the files of the S3 backend share. The rest of the client sees only remote.h. Many threads
 * may make calls on one `struct s3`. */
#pragma once

#include "client/remote/s3/credentials.h"
#include "client/remote/s3/http.h"
#include "client/remote/s3/s3_sign.h"
#include "proto/cursor.h"

#include <stdatomic.h>

/* How long a request may go with no byte moving. A request without a body is sent again sooner the
 * first time, since a kept connection may have died unseen. */
#define S3_FIRST_PATIENCE_S 15
#define S3_PATIENCE_S 60

struct s3 {
	struct remote remote;
	struct http *http;
	struct credentials *credentials;
	long first_patience_s, patience_s;
	atomic_bool answered;	   /* the endpoint has answered at least once */
	atomic_bool unconditional; /* the endpoint has refused If-None-Match */
	atomic_bool is_minio;

	pthread_mutex_t mutex; /* guards the settings' region, which can change */
	struct s3_settings settings;
	unsigned changes; /* how often the region has changed */
};

struct s3_call {
	struct s3_target target;
	struct http_body body;
	struct download *download;
	const char *result;	  /* the XML element that a success has, or NULL */
	bool slow;		  /* the server may think for minutes */
	struct deadline deadline; /* zero: the remote's */

	struct http_reply reply; /* the caller frees its body, whatever the call gives */
	struct cursor contents;	 /* of the result */
};

/* Signs and sends a request, and sends it again after a transient failure. A missing key is
 * -ENOENT, a missing upload -ESTALE, and a key that is taken ERROR_CONFLICT. */
int s3_call(struct s3 *s3, struct s3_call *call, struct error *err);

/* Sleeps before the next try, after so many have failed. */
void s3_back_off(int attempts, struct deadline deadline);

int s3_put(struct remote *remote, const char *key, const struct upload *upload, struct error *err);
int s3_abandon(struct remote *remote, const char *key, const char *upload_id, struct error *err);

/* The size of each but the last part of a multipart upload. */
uint64_t s3_part_bytes(uint64_t object_bytes);
