/* Signs requests with AWS Signature Version 4. libcurl can sign too, but the versions that
 * distributions ship get paths and queries wrong. */
#include "client/remote/s3/s3_sign.h"

#include "client/remote/sha256.h"
#include "proto/field.h"

#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <stdio.h>
#include <string.h>

#define UNRESERVED "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._~"

static void encode(struct buffer *out, const char *text, bool keep_slashes)
{
	for (; *text; text++)
		if (strchr(UNRESERVED, *text) || (keep_slashes && *text == '/'))
			buffer_u8(out, (uint8_t)*text);
		else
			buffer_printf(out, "%%%02X", (unsigned char)*text);
}

void s3_value_append(struct buffer *out, const char *text)
{
	encode(out, text, false);
}

void s3_host_append(const struct s3_settings *settings, struct buffer *out)
{
	if (settings->virtual_host)
		buffer_printf(out, "%s.", settings->bucket);
	if (settings->host)
		buffer_printf(out, "%s", settings->host);
	else
		buffer_printf(out, "%s.%s.amazonaws.com%s", settings->service, settings->region,
			      strncmp(settings->region, "cn-", 3) == 0 ? ".cn" : "");
}

/* S3, unlike other services, signs the path as it is sent. */
static void path_append(const struct s3_settings *settings, const char *key, struct buffer *out)
{
	buffer_printf(out, "%s/%s%s", settings->base,
		      settings->virtual_host || !settings->bucket ? "" : settings->bucket,
		      key && !settings->virtual_host ? "/" : "");
	if (key) {
		encode(out, settings->prefix, true);
		encode(out, key, true);
	}
}

static void query_append(const struct s3_target *target, const char *lead, struct buffer *out)
{
	for (const struct s3_query *pair = target->query; pair < target->query + S3_QUERY_MAX;
	     pair++) {
		if (!pair->value)
			continue;
		buffer_printf(out, "%s%s=", lead, pair->name);
		encode(out, pair->value, false);
		lead = "&";
	}
}

/* Google Cloud Storage ignores If-None-Match on a write. It has a condition of its own, but not for
 * a multipart upload, and takes it only on a request that is signed under Google's names. */
static bool needs_google_condition(const struct s3_settings *settings,
				   const struct s3_target *target)
{
	const char *domain = settings->host ? strstr(settings->host, ".googleapis.com") : NULL;
	return target->exclusive && strcmp(target->method, "PUT") == 0 && domain &&
	       strcmp(domain, ".googleapis.com") == 0;
}

struct signing {
	const struct s3_settings *settings;
	const json_t *keys;
	const struct s3_target *target;
	bool is_google;
	const char *version; /* "AWS4" or "GOOG4" */
	char stamp[sizeof("20130524T000000Z")];
	struct sha256_hex payload;
	struct buffer host, names, scope, text;
};

static void headers_append(struct signing *signing, struct buffer *out)
{
	const struct s3_target *target = signing->target;
	bool is_google = signing->is_google;
	const struct s3_query sorted[] = {
		{ "content-md5", target->content_md5 },
		{ "content-type", target->content_type },
		{ "host", buffer_text(&signing->host) },
		{ "if-none-match", target->exclusive && !is_google ? "*" : NULL },
		{ "range", target->range },
		{ is_google ? "x-goog-content-sha256" : "x-amz-content-sha256",
		  signing->payload.text },
		{ is_google ? "x-goog-date" : "x-amz-date", signing->stamp },
		{ "x-amz-security-token", is_google ? NULL : field_text(signing->keys, "token") },
		{ "x-goog-if-generation-match", is_google ? "0" : NULL },
	};
	for (size_t i = 0; i < sizeof(sorted) / sizeof(*sorted); i++) {
		if (!sorted[i].value || !*sorted[i].value)
			continue;
		buffer_printf(out, "%s:%s\n", sorted[i].name, sorted[i].value);
		buffer_printf(&signing->names, "%s%s", signing->names.size ? ";" : "",
			      sorted[i].name);
	}
}

static struct sha256 hmac(const void *key, size_t key_bytes, const char *text, size_t size)
{
	struct sha256 out = { 0 };
	HMAC(EVP_sha256(), key, (int)key_bytes, (const uint8_t *)text, size, out.bytes, NULL);
	return out;
}

/* The key is derived from the secret by each of the scope's four components in turn. */
static struct sha256_hex signature_of(struct signing *signing, struct buffer *headers)
{
	struct buffer *text = &signing->text;
	buffer_printf(text, "%s\n", signing->target->method);
	path_append(signing->settings, signing->target->key, text);
	buffer_u8(text, '\n');
	query_append(signing->target, "", text);
	buffer_printf(text, "\n%s\n%s\n%s", buffer_text(headers), buffer_text(&signing->names),
		      signing->payload.text);
	struct sha256_hex request = sha256_hex(sha256_of(text->data, text->size));

	text->size = 0;
	buffer_printf(text, "%s%s", signing->version, field_text(signing->keys, "secret"));
	struct sha256 key = hmac(buffer_text(text), text->size, signing->stamp, 8);
	OPENSSL_cleanse(text->data, text->size);
	for (const char *at = buffer_text(&signing->scope); (at = strchr(at, '/')); at++)
		key = hmac(&key, sizeof(key), at + 1, strcspn(at + 1, "/"));

	text->size = 0;
	buffer_printf(text, "%s-HMAC-SHA256\n%s\n%s\n%s", signing->version, signing->stamp,
		      buffer_text(&signing->scope), request.text);
	return sha256_hex(hmac(&key, sizeof(key), buffer_text(text), text->size));
}

int s3_sign(const struct s3_settings *settings, const json_t *keys, const struct s3_target *target,
	    time_t now, struct buffer *url, struct buffer *headers, struct error *err)
{
	bool is_google = needs_google_condition(settings, target);
	struct signing signing = { settings,
				   keys,
				   target,
				   is_google,
				   is_google ? "GOOG4" : "AWS4",
				   .payload = sha256_hex(sha256_of("", 0)) };
	struct tm parts;
	strftime(signing.stamp, sizeof(signing.stamp), "%Y%m%dT%H%M%SZ", gmtime_r(&now, &parts));
	if (target->payload_sha256[0])
		memcpy(signing.payload.text, target->payload_sha256, sizeof(signing.payload.text));
	s3_host_append(settings, &signing.host);
	if (is_google)
		buffer_printf(&signing.scope, "%.8s/auto/storage/goog4_request", signing.stamp);
	else
		buffer_printf(&signing.scope, "%.8s/%s/%s/aws4_request", signing.stamp,
			      settings->region, settings->service);

	buffer_printf(url, "%s://%s", settings->scheme, buffer_text(&signing.host));
	path_append(settings, target->key, url);
	query_append(target, "?", url);
	headers_append(&signing, headers);
	struct sha256_hex signature = signature_of(&signing, headers);
	if (keys)
		buffer_printf(headers,
			      "authorization:%s-HMAC-SHA256 Credential=%s/%s, SignedHeaders=%s, "
			      "Signature=%s\n",
			      signing.version, field_text(keys, "id"), buffer_text(&signing.scope),
			      buffer_text(&signing.names), signature.text);

	bool failed = url->failed || headers->failed;
	struct buffer *own[] = { &signing.host, &signing.names, &signing.scope, &signing.text };
	for (size_t i = 0; i < sizeof(own) / sizeof(struct buffer *); i++) {
		failed |= own[i]->failed;
		buffer_free(own[i]);
	}
	return failed ? error_memory(err) : 0;
}
