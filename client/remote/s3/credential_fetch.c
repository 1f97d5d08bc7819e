/* Asks a source for its keys. A token file is read for each request, since its platform replaces
 * it. No message shows a successful reply, a program's output or its arguments. */
#include "client/remote/s3/s3.h"
#include "client/remote/s3/xml.h"
#include "client/remote/sha256.h"
#include "proto/field.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>

#define SERVICE_PATIENCE_S 10
#define ROLES_PATH "/latest/meta-data/iam/security-credentials/"

static void secret_hide(const char *secret, struct buffer *text)
{
	size_t length = strlen(secret);
	for (uint8_t *at = text->data;
	     length && at &&
	     (at = memmem(at, text->size - (size_t)(at - text->data), secret, length));
	     at += length)
		memset(at, '*', length);
}

void keys_hide(const json_t *keys, struct buffer *text)
{
	secret_hide(field_text(keys, "secret"), text);
	secret_hide(field_text(keys, "token"), text);
	secret_hide(field_text(keys, "id"), text);
}

static bool fits_a_header(const char *text, bool allows_spaces)
{
	while ((*text > ' ' && *text <= '~') || (*text == ' ' && allows_spaces))
		text++;
	return !*text;
}

static const char *trimmed(struct buffer *text)
{
	while (text->size > 0 && isspace(text->data[text->size - 1]))
		text->size--;
	return buffer_text(text) + strspn(buffer_text(text), " \t\r\n");
}

/* Another program's words, made fit for one line of a message. */
static const char *one_line(struct buffer *text)
{
	for (size_t i = 0; i < text->size; i++)
		if (text->data[i] < ' ' || text->data[i] > '~')
			text->data[i] = ' ';
	return trimmed(text);
}

/* RFC 3339, as in 2030-01-02T03:04:05.678+01:00. A time without a zone is in UTC. */
static bool time_parse(const char *text, double *time_s)
{
	struct tm parts = { 0 };
	const char *at = strptime(text, "%Y-%m-%d", &parts);
	if (!at || !*at || !(at = strptime(at + 1, "%H:%M:%S", &parts)))
		return false;
	if (*at == '.')
		at += 1 + strspn(at + 1, "0123456789");
	if (*at && strcmp(at, "UTC") != 0 && (!(at = strptime(at, "%z", &parts)) || *at))
		return false;
	long offset_s = parts.tm_gmtoff;
	*time_s = (double)(timegm(&parts) - offset_s);
	return true;
}

/* A text that is "" is missing. */
static int keys_new(const char *id, const char *secret, const char *token, const char *expiration,
		    json_t **keys, struct error *err)
{
	double expires_s = 0;
	if (!*id || !*secret)
		return error_set(err, ERROR_DENIED, "its answer has no %s",
				 *id ? "SecretAccessKey" : "AccessKeyId");
	if (!fits_a_header(id, false) || !fits_a_header(token, false) || strpbrk(id, "\"'"))
		return error_set(err, ERROR_DENIED,
				 "the access key id or the session token has a space, a quote or a "
				 "control character; give each bare, with no comment after it");
	if (*expiration && !time_parse(expiration, &expires_s))
		return error_set(err, ERROR_DENIED,
				 "its Expiration is no time like 2030-01-02T03:04:05Z");
	json_t *made = *expiration ? json_pack("{s:f}", "expires_s", expires_s) : json_object();
	if (!made)
		return error_memory(err);
	credential_field_set(made, "id", id);
	credential_field_set(made, "secret", secret);
	credential_field_set(made, "token", *token ? token : NULL);
	*keys = made;
	return 0;
}

/* A program and the metadata services answer alike, but for a program's version and token. */
static int keys_parse(struct buffer *text, bool is_program, json_t **keys, struct error *err)
{
	json_t *answer = json_loads(buffer_text(text), 0, NULL);
	int rc;
	if (!answer)
		rc = error_set(err, ERROR_DENIED, "its answer is not JSON");
	else if (is_program && field_number(answer, "Version") != 1)
		rc = error_set(err, ERROR_DENIED, "its answer lacks \"Version\": 1");
	else
		rc = keys_new(field_text(answer, "AccessKeyId"),
			      field_text(answer, "SecretAccessKey"),
			      field_text(answer, is_program ? "SessionToken" : "Token"),
			      field_text(answer, "Expiration"), keys, err);
	json_decref(answer);
	return rc;
}

static int process_fetch(const struct credential_fetch *fetch, const json_t *source, json_t **keys,
			 struct error *err)
{
	const json_t *command = json_object_get(source, "command");
	struct buffer output = { 0 }, complaints = { 0 };
	int rc = credential_process_run(command, fetch->deadline, &output, &complaints, err);
	const char *said = one_line(&complaints);
	if (rc > 0)
		rc = error_set(err, ERROR_DENIED, "%s exited with status %d%s%s",
			       json_string_value(json_array_get(command, 0)), rc, *said ? ": " : "",
			       said + MAX(strlen(said), 300) - 300);
	else if (rc == 0)
		rc = keys_parse(&output, true, keys, err);
	buffer_free(&output);
	buffer_free(&complaints);
	return rc;
}

/* Gives the source's token, which may be "". It lives in `room`. */
static int token_read(const json_t *source, struct buffer *room, const char **token,
		      struct error *err)
{
	const char *path = field_text(source, "token_file");
	FILE *in = *path ? fopen(path, "re") : NULL;
	for (int byte; in && room->size <= CREDENTIAL_BYTES_MAX && (byte = getc(in)) != EOF;)
		buffer_u8(room, (uint8_t)byte);
	int rc = *path && (!in || ferror(in))
			 ? error_set(err, ERROR_DENIED, "cannot read %s: %s", path, strerror(errno))
			 : 0;
	if (in)
		fclose(in);
	*token = in ? trimmed(room) : field_text(source, "token");
	if (rc == 0 && (room->size > CREDENTIAL_BYTES_MAX || !fits_a_header(*token, true)))
		return error_set(err, ERROR_DENIED, "%s is not one line with a token",
				 *path ? path : "AWS_CONTAINER_AUTHORIZATION_TOKEN");
	return rc;
}

/* A request to a service that gives credentials. */
struct inquiry {
	struct http_request request;
	long timeout_s;		 /* of each try */
	int cold_attempts;	 /* if not 0, the tries for a service that does not answer */
	const char *token;	 /* in the request; it is never shown */
	const json_t *keys;	 /* likewise, or NULL */
	struct http_reply reply; /* the caller frees its body */
};

static bool may_pass(struct http_reply *reply)
{
	const char *body = buffer_text(&reply->body);
	if (reply->fault != HTTP_ANSWERED)
		return reply->fault != HTTP_UNTRUSTED;
	return reply->status >= 500 || reply->status == 429 || strstr(body, "<Code>Throttling") ||
	       strstr(body, "<Code>IDPCommunicationError");
}

/* Succeeds only for a reply of 200. */
static int inquire(const struct credential_fetch *fetch, struct inquiry *inquiry, struct error *err)
{
	struct http_request *request = &inquiry->request;
	struct http_reply *reply = &inquiry->reply;
	for (int attempts = 1;; attempts++) {
		request->deadline.at_ms =
			MIN(fetch->deadline.at_ms, deadline_in(inquiry->timeout_s * 1000).at_ms);
		int rc = http_perform(fetch->http, request, reply, err);
		if (rc == ERROR_TIMEOUT && !deadline_passed(fetch->deadline)) {
			reply->fault = HTTP_SILENT;
			snprintf(reply->cause, sizeof(reply->cause), "no answer in %ld s",
				 inquiry->timeout_s);
		} else if (rc < 0 || (reply->fault == HTTP_ANSWERED && reply->status == 200)) {
			return rc;
		}
		bool is_cold = inquiry->cold_attempts > 0 && reply->status == 0;
		if (!may_pass(reply) ||
		    attempts >= (is_cold ? inquiry->cold_attempts : fetch->attempts))
			break;
		s3_back_off(attempts, fetch->deadline);
	}

	/* The path of a container's URL is as good as a secret, and it may have a password. */
	const char *host = strstr(request->url, "//") + 2;
	const char *at = memrchr(host, '@', strcspn(host, "/?"));
	host = at ? at + 1 : host;
	int length = (int)strcspn(host, "/?");
	if (reply->fault != HTTP_ANSWERED)
		return error_set(err, ERROR_UNREACHABLE, "cannot reach %.*s (%s)", length, host,
				 reply->cause);
	int code = may_pass(reply) ? ERROR_UNREACHABLE : ERROR_DENIED;
	secret_hide(inquiry->token, &reply->body);
	keys_hide(inquiry->keys, &reply->body);
	struct buffer name = { 0 }, message = { 0 };
	struct cursor body = cursor_over(reply->body.data, reply->body.size);
	xml_text(body, "Code", &name);
	xml_text(body, "Message", &message);
	const char *said = one_line(name.size ? &message : &reply->body);
	error_format(err, code, "%.*s answers HTTP %ld%s%.60s%s%.300s", length, host, reply->status,
		     name.size ? " " : "", one_line(&name), *said ? ": " : "", said);
	buffer_free(&name);
	buffer_free(&message);
	return code;
}

static int role_fetch(const struct credential_fetch *fetch, const json_t *source, json_t **keys,
		      struct error *err)
{
	struct s3_settings sts = { .service = "sts", .region = field_text(source, "region") };
	struct buffer form = { 0 }, token = { 0 }, url = { 0 }, headers = { 0 }, fields[4] = { 0 };
	struct inquiry inquiry = { .timeout_s = SERVICE_PATIENCE_S };
	json_t *signer = NULL;
	int rc = s3_endpoint_parse(&sts, json_string_value(json_object_get(source, "url")), err);
	if (rc < 0 || (rc = token_read(source, &token, &inquiry.token, err)) < 0)
		goto out;
	buffer_printf(&form, "%s", field_text(source, "form"));
	if (field_present(source, "token_file")) {
		buffer_printf(&form, "&WebIdentityToken=");
		s3_value_append(&form, inquiry.token);
	} else if ((rc = credential_fetch(fetch, json_object_get(source, "source"), &signer, err)) <
		   0) {
		goto out;
	}

	struct s3_target target = { "POST", .content_type = "application/x-www-form-urlencoded" };
	memcpy(target.payload_sha256, sha256_hex(sha256_of(form.data, form.size)).text,
	       sizeof(target.payload_sha256));
	if ((rc = s3_sign(&sts, signer, &target, time(NULL), &url, &headers, err)) < 0)
		goto out;
	struct upload upload = upload_of_buffer(&form);
	inquiry.keys = signer;
	inquiry.request = (struct http_request){ "POST", buffer_text(&url), buffer_text(&headers),
						 .body = { &upload, 0, 0, form.size } };
	if ((rc = inquire(fetch, &inquiry, err)) < 0)
		goto out;
	struct cursor in = cursor_over(inquiry.reply.body.data, inquiry.reply.body.size);
	rc = keys_new(xml_text(in, "AccessKeyId", &fields[0]),
		      xml_text(in, "SecretAccessKey", &fields[1]),
		      xml_text(in, "SessionToken", &fields[2]),
		      xml_text(in, "Expiration", &fields[3]), keys, err);
out:
	for (size_t i = 0; i < 4; i++)
		buffer_free(&fields[i]);
	buffer_free(&inquiry.reply.body);
	buffer_free(&form);
	buffer_free(&token);
	buffer_free(&url);
	buffer_free(&headers);
	json_decref(signer);
	arena_free(&sts.arena);
	return rc;
}

/* Plain HTTP is for this machine's own agent, which a proxy would not reach and must not overhear.
 */
static int container_fetch(const struct credential_fetch *fetch, const json_t *source,
			   json_t **keys, struct error *err)
{
	const char *url = field_text(source, "url");
	struct buffer token = { 0 }, headers = { 0 };
	struct inquiry inquiry = { .timeout_s = SERVICE_PATIENCE_S };
	int rc = token_read(source, &token, &inquiry.token, err);
	if (*inquiry.token)
		buffer_printf(&headers, "authorization:%s\n", inquiry.token);
	inquiry.request = (struct http_request){ "GET", url, buffer_text(&headers),
						 .is_direct = strncmp(url, "http:", 5) == 0 };
	if (rc == 0 && (rc = inquire(fetch, &inquiry, err)) == 0)
		rc = keys_parse(&inquiry.reply.body, false, keys, err);
	buffer_free(&inquiry.reply.body);
	buffer_free(&token);
	buffer_free(&headers);
	return rc;
}

/* Asks EC2's metadata service for a token, then the name of the role, then its keys. Most machines
 * have no such service, so silence gets only the tries that the source allows. */
static int instance_fetch(const struct credential_fetch *fetch, const json_t *source, json_t **keys,
			  struct error *err)
{
	struct buffer url = { 0 }, token = { 0 }, headers = { 0 };
	buffer_printf(&url, "%s/latest/api/token", field_text(source, "url"));
	struct inquiry inquiry = {
		.request = { "PUT", buffer_text(&url), "x-aws-ec2-metadata-token-ttl-seconds:300\n",
			     .is_direct = true },
		.timeout_s = field_integer(source, "timeout_s"),
		.cold_attempts = (int)field_integer(source, "attempts"),
		.token = "",
	};
	struct http_reply *reply = &inquiry.reply;
	int rc = url.failed ? error_memory(err) : inquire(fetch, &inquiry, err);
	if (rc == 0) {
		buffer_printf(&token, "%s", one_line(&reply->body));
		buffer_printf(&headers, "x-aws-ec2-metadata-token:%s\n",
			      inquiry.token = buffer_text(&token));
	} else if (!field_flag(source, "needs_token") &&
		   (rc == ERROR_DENIED ||
		    (rc == ERROR_UNREACHABLE && reply->fault == HTTP_SILENT))) {
		/* The older protocol has no token. It also gets through to a container that the
		 * token's reply, with its limit of one hop, does not reach. */
		rc = 0;
	}

	url.size = 0;
	buffer_printf(&url, "%s" ROLES_PATH, field_text(source, "url"));
	inquiry.request = (struct http_request){ "GET", buffer_text(&url), buffer_text(&headers),
						 .is_direct = true };
	if (rc == 0 && (rc = url.failed ? error_memory(err) : inquire(fetch, &inquiry, err)) == 0) {
		const char *role = one_line(&reply->body);
		buffer_put(&url, role, strcspn(role, " "));
		inquiry.request.url = buffer_text(&url);
		inquiry.cold_attempts = 0;
		rc = url.failed ? error_memory(err) : inquire(fetch, &inquiry, err);
	}
	if (rc == 0)
		rc = keys_parse(&reply->body, false, keys, err);

	/* The chain has come to its end, on what may be no instance at all. */
	if (rc == ERROR_UNREACHABLE && reply->status == 0 && field_present(source, "absent"))
		rc = err->code = ERROR_DENIED;
	buffer_free(&reply->body);
	buffer_free(&url);
	buffer_free(&token);
	buffer_free(&headers);
	return rc;
}

int credential_fetch(const struct credential_fetch *fetch, const json_t *source, json_t **keys,
		     struct error *err)
{
	const char *kind = field_text(source, "kind"), *origin = field_text(source, "origin");
	int rc;
	if (strcmp(kind, "process") == 0)
		rc = process_fetch(fetch, source, keys, err);
	else if (strcmp(kind, "role") == 0)
		rc = role_fetch(fetch, source, keys, err);
	else if (strcmp(kind, "container") == 0)
		rc = container_fetch(fetch, source, keys, err);
	else if (strcmp(kind, "instance") == 0)
		rc = instance_fetch(fetch, source, keys, err);
	else
		rc = keys_new(field_text(source, "id"), field_text(source, "secret"),
			      field_text(source, "token"), "", keys, err);
	if (rc == 0)
		credential_field_set(*keys, "origin", origin);
	else if (rc == ERROR_DENIED && field_present(source, "absent"))
		error_format_prefix(err, "%s. Nor does an instance's role give any",
				    field_text(source, "absent"));
	else
		error_format_prefix(err, "cannot get S3 credentials from %s", origin);
	return rc;
}
