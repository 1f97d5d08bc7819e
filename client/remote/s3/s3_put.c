/* Uploads an object, in parallel parts if it is large. A part's bytes are read twice, to hash
 * them and to send them, and never copied whole, so memory does not grow with the size of a part.
 */
#include "client/remote/s3/s3.h"
#include "client/remote/s3/xml.h"
#include "client/remote/sha256.h"
#include "client/remote/workers.h"
#include "proto/limits.h"
#include "proto/thread.h"

#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>

#define PARTS_MAX 10000

/* This is above S3's minimum of 5 MiB, and small enough that the source can keep a part in memory
 * between hashing and sending. */
#define PART_BYTES_MIN (6 * MIB)

/* Above this the signature covers the body through its MD5, and it is hashed only once. */
#define SIGNED_BYTES_MAX MIB

#define ABORT_PATIENCE_MS 3000

uint64_t s3_part_bytes(uint64_t object_bytes)
{
	return MAX(PART_BYTES_MIN, roundup(howmany(object_bytes, PARTS_MAX), MIB));
}

/* NULL where this OpenSSL lacks the algorithm, as some lack MD5. */
static EVP_MD_CTX *hash_new(const EVP_MD *algorithm)
{
	EVP_MD_CTX *hash = EVP_MD_CTX_new();
	if (hash && EVP_DigestInit_ex(hash, algorithm, NULL))
		return hash;
	EVP_MD_CTX_free(hash);
	return NULL;
}

/* Content-MD5 is what every server checks; some accept any x-amz-content-sha256. */
static int body_hash(struct s3_call *call, struct error *err)
{
	const struct http_body *body = &call->body;
	EVP_MD_CTX *md5 = hash_new(EVP_md5());
	EVP_MD_CTX *sha =
		!md5 || body->size_bytes <= SIGNED_BYTES_MAX ? hash_new(EVP_sha256()) : NULL;
	int rc = md5 || sha ? 0 : error_memory(err);
	struct span span = { 0 };
	for (uint64_t done = 0; rc == 0 && done < body->size_bytes; done += span.size) {
		rc = body->upload->view(body->upload->context, body->thread, body->offset + done,
					body->size_bytes - done, &span, err);
		if (rc == 0 && md5)
			EVP_DigestUpdate(md5, span.bytes, span.size);
		if (rc == 0 && sha)
			EVP_DigestUpdate(sha, span.bytes, span.size);
	}
	struct sha256 digest;
	unsigned size;
	if (md5 && EVP_DigestFinal_ex(md5, digest.bytes, &size))
		EVP_EncodeBlock((uint8_t *)call->target.content_md5, digest.bytes, (int)size);
	bool is_signed = sha && EVP_DigestFinal_ex(sha, digest.bytes, &size);
	snprintf(call->target.payload_sha256, sizeof(call->target.payload_sha256), "%s",
		 is_signed ? sha256_hex(digest).text : "UNSIGNED-PAYLOAD");
	EVP_MD_CTX_free(md5);
	EVP_MD_CTX_free(sha);
	return rc;
}

static int body_send(struct s3 *s3, struct s3_call *call, struct error *err)
{
	const struct upload *upload = call->body.upload;
	int rc = body_hash(call, err);
	if (rc == 0)
		rc = s3_call(s3, call, err);
	if (rc == ERROR_UNSUPPORTED && call->target.exclusive) {
		s3->unconditional = true;
		call->target.exclusive = false;
		rc = s3_call(s3, call, err);
	}
	buffer_free(&call->reply.body);
	if (rc == 0 && upload->sent)
		upload->sent(upload->context, call->body.size_bytes);
	return rc;
}

struct multipart {
	struct s3 *s3;
	const char *key;
	const struct upload *upload;
	struct buffer id_room;
	const char *id;
	uint64_t part_bytes;
	size_t count;
	char **etags;
};

static int multipart_create(struct multipart *multipart, struct error *err)
{
	struct s3_call call = {
		.target = { "POST", multipart->key, { { "uploads", "" } } },
		.result = "InitiateMultipartUploadResult",
	};
	int rc = s3_call(multipart->s3, &call, err);
	if (rc == 0 && !*(multipart->id = xml_text(call.contents, "UploadId", &multipart->id_room)))
		rc = error_set(err, -EPROTO, "%s gave no upload id", multipart->s3->remote.address);
	buffer_free(&call.reply.body);
	return rc;
}

static int part_send(void *context, uint32_t thread, size_t index, struct error *err)
{
	struct multipart *multipart = context;
	uint64_t offset = index * multipart->part_bytes;
	char number[24];
	snprintf(number, sizeof(number), "%zu", index + 1);
	struct s3_call call = {
		.target = { "PUT",
			    multipart->key,
			    { { "partNumber", number }, { "uploadId", multipart->id } } },
		.body = { multipart->upload, thread, offset,
			  MIN(multipart->part_bytes, multipart->upload->size_bytes - offset) },
	};
	int rc = body_send(multipart->s3, &call, err);
	if (rc == 0 && !call.reply.etag[0])
		return error_set(err, -EPROTO, "%s gave a part no ETag",
				 multipart->s3->remote.address);
	if (rc == 0 && !(multipart->etags[index] = strdup(call.reply.etag)))
		return error_memory(err);
	return rc;
}

static int multipart_complete(struct multipart *multipart, struct error *err)
{
	struct buffer text = { 0 };
	buffer_printf(
		&text,
		"<CompleteMultipartUpload xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">");
	for (size_t i = 0; i < multipart->count; i++) {
		buffer_printf(&text, "<Part><ETag>");
		xml_escape(&text, multipart->etags[i]);
		buffer_printf(&text, "</ETag><PartNumber>%zu</PartNumber></Part>", i + 1);
	}
	buffer_printf(&text, "</CompleteMultipartUpload>");

	struct upload upload = upload_of_buffer(&text);
	struct s3_call call = {
		.target = { "POST",
			    multipart->key,
			    { { "uploadId", multipart->id } },
			    .exclusive =
				    multipart->upload->exclusive && !multipart->s3->unconditional },
		.body = { &upload, 0, 0, text.size },
		.result = "CompleteMultipartUploadResult",
		.slow = true,
	};
	int rc = text.failed ? error_memory(err) : body_send(multipart->s3, &call, err);
	buffer_free(&text);
	return rc;
}

static int upload_abort(struct s3 *s3, const char *key, const char *id, struct deadline deadline,
			struct error *err)
{
	struct s3_call call = { .target = { "DELETE", key, { { "uploadId", id } } },
				.deadline = deadline };
	int rc = s3_call(s3, &call, err);
	buffer_free(&call.reply.body);
	return rc == -ESTALE || rc == -ENOENT ? 0 : rc;
}

int s3_abandon(struct remote *remote, const char *key, const char *upload_id, struct error *err)
{
	return upload_abort((struct s3 *)remote, key, upload_id, remote->deadline, err);
}

/* Runs on a thread of its own, so that the caller's interrupt does not cut it short. If the abort
 * fails, a later prune removes the unfinished upload. */
static void *multipart_abort(void *context)
{
	struct multipart *multipart = context;
	struct error ignored;
	upload_abort(multipart->s3, multipart->key, multipart->id, deadline_in(ABORT_PATIENCE_MS),
		     &ignored);
	return NULL;
}

int s3_put(struct remote *remote, const char *key, const struct upload *upload, struct error *err)
{
	struct s3 *s3 = (struct s3 *)remote;
	struct multipart multipart = { s3, key, upload,
				       .part_bytes = s3_part_bytes(upload->size_bytes) };
	multipart.count = howmany(upload->size_bytes, multipart.part_bytes);
	if (multipart.count <= 1) {
		struct s3_call call = {
			.target = { "PUT", key,
				    .exclusive = upload->exclusive && !s3->unconditional },
			.body = { upload, 0, 0, upload->size_bytes },
		};
		return body_send(s3, &call, err);
	}
	multipart.etags = calloc(multipart.count, sizeof(char *));
	if (!multipart.etags)
		return error_memory(err);
	int rc = multipart_create(&multipart, err);
	if (rc < 0)
		goto out;
	rc = workers_run(REMOTE_THREADS, multipart.count, part_send, &multipart, remote->deadline,
			 err);
	if (rc == 0)
		rc = multipart_complete(&multipart, err);
	pthread_t thread;
	if (rc < 0 && thread_start(&thread, multipart_abort, &multipart) == 0)
		pthread_join(thread, NULL);
out:
	for (size_t i = 0; i < multipart.count; i++)
		free(multipart.etags[i]);
	free(multipart.etags);
	buffer_free(&multipart.id_room);
	return rc;
}
