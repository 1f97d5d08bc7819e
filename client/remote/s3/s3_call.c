/* One S3 request: what its reply means, and when to send it again. */
#include "client/remote/s3/s3.h"
#include "client/remote/s3/xml.h"
#include "proto/field.h"
#include "proto/limits.h"

#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define BACKOFF_FIRST_MS 200
#define BACKOFF_MOST_MS 20000
#define SLOW_PATIENCE_S 900

/* A try that meets silence takes far longer than one that is refused, so there are fewer of them,
 * and fewer still while the endpoint has never answered. */
#define SILENCES 3
#define COLD_SILENCES 2

/* The codes for keys that have expired, which some servers have then forgotten altogether, and all
 * the codes that fault the keys and not the request. */
#define KEYS_EXPIRED " ExpiredToken TokenRefreshRequired InvalidAccessKeyId "
#define KEYS_WRONG "SignatureDoesNotMatch InvalidToken InvalidTokenId InvalidSecurity Unauthorized "
#define KEYS_REJECTED KEYS_EXPIRED KEYS_WRONG

/* A source may give new keys without end, and all for another service. */
#define REJECTIONS 3

struct verdict {
	char code[64]; /* S3's, such as "SlowDown"; "" if the reply has none */
	char region[64];
	char detail[512]; /* for the user */
	char origin[512]; /* of the keys that signed the request */
};

static bool is_among(const char *code, const char *words)
{
	char word[80];
	snprintf(word, sizeof(word), " %s ", code);
	return *code && strstr(words, word);
}

static void verdict_read(const json_t *keys, const struct http_reply *reply,
			 struct verdict *verdict)
{
	struct cursor in = cursor_over(reply->body.data, reply->body.size), error = { 0 };
	if (!xml_next(&in, "Error", &error))
		error = (struct cursor){ 0 };
	struct buffer text = { 0 };
	snprintf(verdict->code, sizeof(verdict->code), "%s", xml_text(error, "Code", &text));
	snprintf(verdict->region, sizeof(verdict->region), "%s",
		 reply->bucket_region[0] ? reply->bucket_region : xml_text(error, "Region", &text));
	xml_text(error, "Message", &text);
	keys_hide(keys, &text);
	snprintf(verdict->origin, sizeof(verdict->origin), "%s", field_text(keys, "origin"));
	if (reply->fault != HTTP_ANSWERED && !verdict->code[0])
		snprintf(verdict->detail, sizeof(verdict->detail), "%s", reply->cause);
	else
		snprintf(verdict->detail, sizeof(verdict->detail), "HTTP %ld %s%s%.300s",
			 reply->status, verdict->code[0] ? verdict->code : "without an S3 reply",
			 text.size ? ": " : "", buffer_text(&text));
	buffer_free(&text);
}

/* S3 sends its 200 before it has finished, so a success is known only by its whole result. */
static bool has_succeeded(struct s3_call *call, const struct verdict *verdict)
{
	const struct http_reply *reply = &call->reply;
	struct cursor in = cursor_over(reply->body.data, reply->body.size);
	if (reply->fault != HTTP_ANSWERED)
		return false;
	if (call->download)
		return reply->status == 206 || reply->status == 416 ||
		       (reply->status == 200 && call->download->offset == 0);
	return reply->status / 100 == 2 && !verdict->code[0] &&
	       (!call->result || xml_next(&in, call->result, &call->contents));
}

static bool is_transient(const struct http_reply *reply, const struct verdict *verdict)
{
	if (!verdict->code[0] && (reply->fault != HTTP_ANSWERED || reply->status / 100 == 2))
		return reply->fault != HTTP_UNTRUSTED;
	return (reply->status >= 500 && reply->status != 501 && reply->status != 507) ||
	       reply->status == 408 || reply->status == 429 ||
	       is_among(verdict->code, " InternalError ServiceUnavailable SlowDown RequestTimeout "
				       "BadDigest IncompleteBody XAmzContentSHA256Mismatch "
				       "OperationAborted ConditionalRequestConflict "
				       "ThrottlingException KMS.ThrottlingException ");
}

/* Follows a redirect to another region. True if this thread or another has changed the region since
 * the request was signed, so that a new try may succeed. */
static bool region_follow(struct s3 *s3, unsigned changes, const struct verdict *verdict)
{
	struct s3_settings *settings = &s3->settings;
	pthread_mutex_lock(&s3->mutex);
	if (s3->changes == changes &&
	    is_among(verdict->code,
		     " PermanentRedirect TemporaryRedirect AuthorizationHeaderMalformed "
		     "IllegalLocationConstraintException ") &&
	    s3_region_is_valid(verdict->region) && strcmp(verdict->region, settings->region) != 0) {
		const char *region = arena_string(&settings->arena, verdict->region);
		settings->region = region ? region : settings->region;
		s3->changes++;
	}
	bool mended = s3->changes != changes;
	pthread_mutex_unlock(&s3->mutex);
	return mended;
}

static int refusal_explain(const struct s3 *s3, const struct s3_call *call,
			   const struct verdict *verdict, const char *host, struct error *err)
{
	const char *code = verdict->code, *detail = verdict->detail, *address = s3->remote.address;
	const char *origin = verdict->origin, *method = call->target.method;
	const char *key = call->target.key ? call->target.key : "the listing";
	long status = call->reply.status;
	if (is_among(code, " NoSuchBucket "))
		return error_set(err, ERROR_NO_REMOTE,
				 "there is no bucket \"%s\" at %s; create it, or check its name",
				 s3->settings.bucket, host);
	if (is_among(code, " NoSuchKey ") && call->target.key)
		return error_set(err, -ENOENT, "there is no %s in %s", key, address);
	if (is_among(code, " NoSuchUpload "))
		return error_set(err, -ESTALE, "the upload of %s to %s was aborted", key, address);
	if (status == 412)
		return error_set(err, ERROR_CONFLICT, "%s in %s exists already", key, address);
	if (is_among(code, " RequestTimeTooSkewed "))
		return error_set(err, ERROR_DENIED,
				 "this machine's clock is too far from that of %s; set it right",
				 host);
	if (is_among(code, KEYS_REJECTED))
		return error_set(
			err, ERROR_DENIED,
			"%s rejects the credentials from %s (%s); check the access key, its "
			"secret and any session token",
			host, origin, detail);
	if (status / 100 == 4 && !is_transient(&call->reply, verdict) &&
	    (strncmp(code, "KMS.", 4) == 0 || strstr(detail, " kms:")))
		return error_set(
			err, ERROR_DENIED,
			"the credentials from %s cannot use the KMS key of %s (%s); the key "
			"must be enabled, and allow them kms:GenerateDataKey and kms:Decrypt",
			origin, address, detail);
	if (status == 401 || status == 403)
		return error_set(
			err, ERROR_DENIED,
			"the credentials from %s may not %s %s in %s (%s); check the bucket's "
			"policy",
			origin, method, key, address, detail);
	if (!*code && status != 501 && status != 507)
		return error_set(err, ERROR_UNREACHABLE,
				 "%s does not answer as S3 does (%s); check AWS_ENDPOINT_URL", host,
				 detail);
	return error_set(err,
			 status == 507	 ? ERROR_FULL
			 : status == 501 ? ERROR_UNSUPPORTED
					 : -EIO,
			 "%s of %s in %s failed: %s", method, key, address, detail);
}

static int failure_explain(struct s3 *s3, const struct s3_call *call, const struct verdict *verdict,
			   int attempts, struct error *err)
{
	struct buffer host = { 0 };
	pthread_mutex_lock(&s3->mutex);
	buffer_printf(&host, "%s://", s3->settings.scheme);
	s3_host_append(&s3->settings, &host);
	if (call->reply.fault == HTTP_UNTRUSTED)
		error_format(
			err, ERROR_UNREACHABLE,
			"the certificate of %s cannot be verified (%s); if it has an authority of "
			"its own, name that in AWS_CA_BUNDLE",
			buffer_text(&host), verdict->detail);
	else if (call->reply.fault == HTTP_NO_CONNECTION)
		error_format(err, ERROR_UNREACHABLE,
			     "cannot reach the S3 endpoint %s (%s); check AWS_ENDPOINT_URL and the "
			     "network",
			     buffer_text(&host), verdict->detail);
	else if (call->reply.fault == HTTP_SILENT)
		error_format(
			err, ERROR_UNREACHABLE,
			"the S3 endpoint %s stays silent: gave up on a %s for %s after %d tries; "
			"check AWS_ENDPOINT_URL and the network",
			buffer_text(&host), call->target.method, s3->remote.address, attempts);
	else if (is_transient(&call->reply, verdict))
		error_format(err, ERROR_UNREACHABLE,
			     "%s keeps failing: gave up on a %s for %s after %d tries (%s)",
			     buffer_text(&host), call->target.method, s3->remote.address, attempts,
			     verdict->detail);
	else
		refusal_explain(s3, call, verdict, buffer_text(&host), err);
	pthread_mutex_unlock(&s3->mutex);
	buffer_free(&host);
	return error_code(err);
}

/* A body may still be draining out of the socket while libcurl sees nothing move. */
static long patience_of(const struct s3 *s3, const struct s3_call *call, int silences)
{
	if (call->slow)
		return SLOW_PATIENCE_S;
	return silences == 0 && !call->body.upload ? s3->first_patience_s : s3->patience_s;
}

static bool has_tries_left(const struct s3 *s3, const struct s3_call *call, int attempts,
			   int silences)
{
	if (attempts >= s3->settings.attempts || (call->slow && silences > 0))
		return false;
	return s3->answered ? silences < SILENCES
			    : attempts < s3->settings.cold_attempts && silences < COLD_SILENCES;
}

static int call_send(struct s3 *s3, struct s3_call *call, const json_t *keys, long patience_s,
		     unsigned *changes, struct error *err)
{
	struct buffer url = { 0 }, headers = { 0 };
	pthread_mutex_lock(&s3->mutex);
	*changes = s3->changes;
	int rc = s3_sign(&s3->settings, keys, &call->target, time(NULL), &url, &headers, err);
	pthread_mutex_unlock(&s3->mutex);
	struct http_request request = {
		.method = call->target.method,
		.url = buffer_text(&url),
		.headers = buffer_text(&headers),
		.body = call->body,
		.download = call->download,
		.patience_s = patience_s,
		.deadline = call->deadline,
	};
	if (rc == 0)
		rc = http_perform(s3->http, &request, &call->reply, err);
	if (call->reply.status)
		s3->answered = true;
	if (strncmp(call->reply.server, "MinIO", 5) == 0)
		s3->is_minio = true;
	buffer_free(&url);
	buffer_free(&headers);
	return rc;
}

/* Sleeps for between half and all of a doubling delay. The time is random so that ranks that
 * failed together do not all try again together. */
void s3_back_off(int attempts, struct deadline deadline)
{
	uint64_t most_ms =
		MIN((uint64_t)BACKOFF_FIRST_MS << MIN(attempts - 1, 16), BACKOFF_MOST_MS);
	uint64_t nonce = 0;
	struct error ignored;
	remote_nonce(&nonce, &ignored);
	struct deadline until = deadline_in((int64_t)(most_ms - nonce % (most_ms / 2)));
	until.at_ms = MIN(until.at_ms, deadline.at_ms);
	for (int left_ms; (left_ms = deadline_left_ms(until)) > 0;)
		poll(NULL, 0, left_ms);
}

int s3_call(struct s3 *s3, struct s3_call *call, struct error *err)
{
	if (call->deadline.at_ms == 0)
		call->deadline = s3->remote.deadline;
	json_t *keys = NULL;
	int rc = 0;
	for (int attempts = 1, silences = 0, rejections = 0;; attempts++) {
		unsigned changes;
		json_decref(keys);
		keys = NULL;
		if ((rc = credentials_get(s3->credentials, call->deadline, &keys, err)) < 0 ||
		    (rc = call_send(s3, call, keys, patience_of(s3, call, silences), &changes,
				    err)) < 0)
			break;
		struct verdict verdict;
		verdict_read(keys, &call->reply, &verdict);
		if (has_succeeded(call, &verdict))
			break;
		silences += call->reply.fault == HTTP_SILENT;

		/* A new region or new keys are worth a try even after the last. */
		struct error trouble = { 0 };
		if (is_among(verdict.code, KEYS_REJECTED) && rejections++ < REJECTIONS &&
		    credentials_replace(s3->credentials, keys, is_among(verdict.code, KEYS_EXPIRED),
					call->deadline, &trouble))
			continue;
		if (attempts <= s3->settings.attempts && region_follow(s3, changes, &verdict))
			continue;
		if (has_tries_left(s3, call, attempts, silences) &&
		    is_transient(&call->reply, &verdict)) {
			s3_back_off(attempts, call->deadline);
			continue;
		}
		rc = failure_explain(s3, call, &verdict, attempts, err);
		if (trouble.code < 0) {
			*err = trouble;
			rc = error_prefix(err,
					  "%s rejects the credentials from %s (%s), and no others "
					  "are to be had",
					  s3->remote.address, verdict.origin, verdict.code);
		}
		break;
	}
	json_decref(keys);
	return rc == ERROR_TIMEOUT ? remote_timeout(&s3->remote, err) : rc;
}
