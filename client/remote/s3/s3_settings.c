/* No message here shows a value that could hold a secret. */
#include "client/remote/s3/s3_settings.h"

#include "client/remote/s3/aws_profile.h"
#include "proto/buffer.h"
#include "proto/quantity.h"

#include <ctype.h>
#include <string.h>

#define LOWER_AND_DIGITS "abcdefghijklmnopqrstuvwxyz0123456789"
#define LETTERS_AND_DIGITS LOWER_AND_DIGITS "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define PREFIX_BYTES_MAX 768 /* leaves room in S3's 1024 for the rest of a key */
#define ATTEMPTS_DEFAULT 8
#define ATTEMPTS_MAX 1000

/* An endpoint that has never answered is more likely wrong than down, so by default it gets fewer
 * tries. These still outlast a gap of three seconds. */
#define COLD_ATTEMPTS_DEFAULT 6

/* Keeps a copy of `text`, which may be NULL. */
static bool keep(struct s3_settings *settings, const char **field, const char *text)
{
	*field = text ? arena_string(&settings->arena, text) : NULL;
	return *field || !text;
}

static int address_parse(struct s3_settings *settings, const char *address, struct error *err)
{
	size_t length = strspn(address, LETTERS_AND_DIGITS ".-_");
	if (!isalnum((unsigned char)*address) || length > 255 ||
	    (address[length] && address[length] != '/'))
		return error_set(
			err, ERROR_INVALID,
			"s3:// must be followed by a bucket's name, of letters, digits, dots "
			"and hyphens; credentials and endpoints go in AWS_* variables");
	struct buffer prefix = { 0 };
	bool has_dots = false;
	for (const char *at = address + length; *(at += strspn(at, "/"));) {
		size_t size = strcspn(at, "/");
		has_dots |= size <= 2 && strspn(at, ".") == size;
		buffer_printf(&prefix, "%.*s/", (int)size, at);
		at += size;
	}
	settings->bucket = arena_copy(&settings->arena, address, length);
	bool kept = keep(settings, &settings->prefix, buffer_text(&prefix)) && !prefix.failed;
	buffer_free(&prefix);
	if (!kept || !settings->bucket)
		return error_memory(err);
	if (length > 6 && strcmp(settings->bucket + length - 6, "--x-s3") == 0)
		return error_set(
			err, ERROR_UNSUPPORTED,
			"%s is a directory bucket (S3 Express One Zone), which cannot be a "
			"remote; use a general purpose bucket",
			settings->bucket);
	if (has_dots || strlen(settings->prefix) > PREFIX_BYTES_MAX)
		return error_set(
			err, ERROR_INVALID,
			"an S3 prefix has at most %d bytes, and no \".\" or \"..\" in its path",
			PREFIX_BYTES_MAX);
	return 0;
}

int s3_endpoint_parse(struct s3_settings *settings, const char *url, struct error *err)
{
	settings->scheme = url && strncasecmp(url, "http://", 7) == 0 ? "http" : "https";
	settings->base = "";
	if (!url)
		return 0;
	size_t skip = strlen(settings->scheme) + 3;
	bool has_scheme = skip == 7 || strncasecmp(url, "https://", 8) == 0;
	const char *host = url + (has_scheme ? skip : 0);
	size_t length = strspn(host, LETTERS_AND_DIGITS ".-_:[]");
	const char *path = host + length;
	size_t path_length = strlen(path);
	if (!has_scheme || length == 0 || (*path && *path != '/') ||
	    strspn(path, LETTERS_AND_DIGITS ".-_~/") != path_length)
		return error_set(
			err, ERROR_INVALID,
			"the endpoint of %s (AWS_ENDPOINT_URL) must look like https://HOST or "
			"http://HOST:PORT, without a user or a password",
			settings->service);
	while (path_length && path[path_length - 1] == '/')
		path_length--;

	/* Proxies drop a default port from the Host header, which would break the signature. */
	const char *port = skip == 7 ? ":80" : ":443";
	if (length > strlen(port) && strncmp(path - strlen(port), port, strlen(port)) == 0)
		length -= strlen(port);
	settings->host = arena_copy(&settings->arena, host, length);
	settings->base = arena_copy(&settings->arena, path, path_length);
	return settings->host && settings->base ? 0 : error_memory(err);
}

/* A name with dots would not match a wildcard certificate, and an address has no subdomains. */
static int addressing_choose(struct s3_settings *settings, const char *style, struct error *err)
{
	style = style ? style : "auto";
	if (strcmp(style, "auto") != 0 && strcmp(style, "path") != 0 &&
	    strcmp(style, "virtual") != 0)
		return error_set(err, ERROR_INVALID,
				 "addressing_style is \"%s\", and must be auto, path or virtual",
				 style);
	const char *bucket = settings->bucket, *host = settings->host;
	size_t length = strlen(bucket);
	bool is_label = length >= 3 && length <= 63 && bucket[length - 1] != '-' &&
			strspn(bucket, LOWER_AND_DIGITS "-") == length;
	bool is_address = host && (*host == '[' || !host[strspn(host, "0123456789.:")]);
	settings->virtual_host =
		is_label && !is_address && (*style == 'v' || (*style == 'a' && !host));
	return 0;
}

static int place_load(struct s3_settings *settings, const struct aws_profile *profile,
		      struct error *err)
{
	const char *region = aws_variable("AWS_REGION");
	if (!region)
		region = aws_setting(profile, "AWS_DEFAULT_REGION", "region");
	if (!keep(settings, &settings->region, region ? region : "us-east-1") ||
	    !keep(settings, &settings->ca_bundle,
		  aws_setting(profile, "AWS_CA_BUNDLE", "ca_bundle")))
		return error_memory(err);
	if (!s3_region_is_valid(settings->region))
		return error_set(err, ERROR_INVALID, "\"%s\" is no AWS region", settings->region);

	const char *text = aws_setting(profile, "AWS_MAX_ATTEMPTS", "max_attempts");
	int64_t attempts = ATTEMPTS_DEFAULT;
	if (text &&
	    (count_parse(text, &attempts, err) < 0 || attempts < 1 || attempts > ATTEMPTS_MAX))
		return error_set(err, ERROR_INVALID, "AWS_MAX_ATTEMPTS must be from 1 to %d",
				 ATTEMPTS_MAX);
	settings->attempts = (int)attempts;
	settings->cold_attempts = text ? settings->attempts : COLD_ATTEMPTS_DEFAULT;
	int rc = s3_endpoint_parse(settings, aws_endpoint(profile, "s3", "AWS_ENDPOINT_URL_S3"),
				   err);
	return rc < 0 ? rc
		      : addressing_choose(settings,
					  aws_setting(profile, NULL, "s3.addressing_style"), err);
}

int s3_settings_load(struct s3_settings *settings, const char *bucket_and_prefix, struct error *err)
{
	settings->service = "s3";
	int rc = address_parse(settings, bucket_and_prefix, err);
	if (rc < 0)
		return rc;
	struct aws_profile profile;
	if ((rc = aws_profile_open(&profile, err)) == 0)
		rc = place_load(settings, &profile, err);
	aws_profile_close(&profile);
	return rc;
}

bool s3_region_is_valid(const char *region)
{
	size_t length = strlen(region);
	return length > 0 && length < 64 && strspn(region, LETTERS_AND_DIGITS "-_") == length;
}
