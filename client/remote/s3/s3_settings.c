/* A variable wins over the credentials file, and that over the config file. No message here shows
 * a value that could hold a secret. */
#include "client/remote/s3/s3_settings.h"

#include "proto/buffer.h"
#include "proto/field.h"
#include "proto/quantity.h"

#include <ctype.h>
#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LOWER_AND_DIGITS "abcdefghijklmnopqrstuvwxyz0123456789"
#define LETTERS_AND_DIGITS LOWER_AND_DIGITS "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define PREFIX_BYTES_MAX 768 /* leaves room in S3's 1024 for the rest of a key */
#define ATTEMPTS_DEFAULT 8
#define ATTEMPTS_MAX 1000

/* The shared files, each as {SECTION: {KEY: VALUE}}; a nested key is "s3.addressing_style". */
struct profile {
	const char *name;
	char credentials_path[PATH_MAX], config_path[PATH_MAX];
	json_t *credentials_file, *config_file;
	const json_t *credentials, *config; /* the profile's sections, or NULL */
};

static const char *variable(const char *name)
{
	const char *value = getenv(name);
	return value && *value ? value : NULL;
}

static const char *either(const char *first, const char *second)
{
	return first && *first ? first : second && *second ? second : NULL;
}

static char *trim(char *text)
{
	text += strspn(text, " \t");
	for (size_t length = strlen(text); length && isspace((unsigned char)text[length - 1]);)
		text[--length] = '\0';
	return text;
}

struct parser {
	json_t *file, *section;
	char parent[64]; /* the last key without a value, whose indented lines follow */
	size_t parent_indent;
};

static void section_begin(struct parser *parser, char *header)
{
	header[strcspn(header, "]")] = '\0';
	char name[256], *kind = trim(header), *rest = kind + strcspn(kind, " \t");
	int kind_length = (int)(rest - kind);
	rest = trim(rest);
	if (*rest == '"' || *rest == '\'')
		rest[strcspn(rest + 1, "\"'") + 1] = '\0', rest++;
	snprintf(name, sizeof(name), "%.*s%s%s", kind_length, kind, *rest ? " " : "", rest);
	if (!json_object_get(parser->file, name))
		json_object_set_new_nocheck(parser->file, name, json_object());
	parser->section = json_object_get(parser->file, name);
	parser->parent[0] = '\0';
}

static void line_parse(struct parser *parser, char *line)
{
	size_t indent = strspn(line, " \t");
	line = trim(line);
	if (*line == '[')
		section_begin(parser, line + 1);
	char *equals = strchr(line, '=');
	if (strchr("[#;", *line) || !equals)
		return;
	*equals = '\0';
	char key[128], *value = trim(equals + 1);
	bool nested = parser->parent[0] && indent > parser->parent_indent;
	snprintf(key, sizeof(key), "%s%s%s", nested ? parser->parent : "", nested ? "." : "",
		 trim(line));
	for (char *at = key; *at; at++)
		*at = (char)tolower((unsigned char)*at);
	json_object_set_new_nocheck(parser->section, key, json_string_nocheck(value));
	if (!nested) {
		snprintf(parser->parent, sizeof(parser->parent), "%s", *value ? "" : key);
		parser->parent_indent = indent;
	}
}

static void path_expand(char path[PATH_MAX], const char *given)
{
	struct passwd entry, *found = NULL;
	char room[4096];
	const char *home = variable("HOME");
	bool in_home = strncmp(given, "~/", 2) == 0;
	if (in_home && !home && getpwuid_r(geteuid(), &entry, room, sizeof(room), &found) == 0 &&
	    found)
		home = entry.pw_dir;
	snprintf(path, PATH_MAX, "%s%s", in_home && home ? home : "", given + (in_home && home));
}

/* A missing file counts as empty, but a file that cannot be read is an error. */
static int file_parse(const char *path, json_t **file, struct error *err)
{
	struct parser parser = { .file = *file = json_object() };
	FILE *in = fopen(path, "re");
	if (!in)
		return errno == ENOENT || errno == ENOTDIR
			       ? 0
			       : error_set(err, ERROR_DENIED, "cannot read %s: %s", path,
					   strerror(errno));
	char *line = NULL;
	size_t capacity = 0;
	while (getline(&line, &capacity, in) >= 0)
		line_parse(&parser, line);
	free(line);
	fclose(in);
	return 0;
}

static const json_t *config_section(const struct profile *profile, const char *kind,
				    const char *name)
{
	char header[256];
	snprintf(header, sizeof(header), "%s %s", kind, name);
	return json_object_get(profile->config_file, header);
}

static int profile_open(struct profile *profile, struct error *err)
{
	const char *named = either(variable("AWS_PROFILE"), variable("AWS_DEFAULT_PROFILE"));
	*profile = (struct profile){ .name = named ? named : "default" };
	path_expand(profile->credentials_path,
		    either(variable("AWS_SHARED_CREDENTIALS_FILE"), "~/.aws/credentials"));
	path_expand(profile->config_path, either(variable("AWS_CONFIG_FILE"), "~/.aws/config"));
	int rc;
	if ((rc = file_parse(profile->credentials_path, &profile->credentials_file, err)) < 0 ||
	    (rc = file_parse(profile->config_path, &profile->config_file, err)) < 0)
		return rc;
	bool is_default = strcmp(profile->name, "default") == 0;
	profile->credentials = json_object_get(profile->credentials_file, profile->name);
	profile->config = config_section(profile, "profile", profile->name);
	if (!profile->config && is_default)
		profile->config = json_object_get(profile->config_file, "default");
	if (!is_default && !profile->credentials && !profile->config)
		return error_set(err, ERROR_DENIED, "there is no AWS profile \"%s\" in %s or %s",
				 profile->name, profile->credentials_path, profile->config_path);
	return 0;
}

static void profile_close(struct profile *profile)
{
	json_decref(profile->credentials_file);
	json_decref(profile->config_file);
}

static const char *setting(const struct profile *profile, const char *name, const char *key)
{
	return either(name ? variable(name) : NULL, either(field_text(profile->credentials, key),
							   field_text(profile->config, key)));
}

/* Keeps a copy of `text`, which may be NULL. */
static bool keep(struct s3_settings *settings, const char **field, const char *text)
{
	*field = text ? arena_string(&settings->arena, text) : NULL;
	return *field || !text;
}

static bool fits_a_header(const char *text)
{
	while (text && isgraph((unsigned char)*text))
		text++;
	return !text || !*text;
}

/* The key id, the secret and the token all come from one source, and are never mixed. */
static int credentials_load(struct s3_settings *settings, const struct profile *profile,
			    struct error *err)
{
	struct s3_credentials found = { variable("AWS_ACCESS_KEY_ID"),
					variable("AWS_SECRET_ACCESS_KEY"),
					variable("AWS_SESSION_TOKEN"), "the environment" };
	const json_t *sections[] = { profile->credentials, profile->config };
	for (size_t i = 0; i < 2 && !found.key_id && !found.secret; i++)
		found = (struct s3_credentials){
			either(field_text(sections[i], "aws_access_key_id"), NULL),
			either(field_text(sections[i], "aws_secret_access_key"), NULL),
			either(field_text(sections[i], "aws_session_token"), NULL),
			i == 0 ? profile->credentials_path : profile->config_path,
		};
	if (!found.key_id && !found.secret)
		return error_set(
			err, ERROR_DENIED,
			"there are no S3 credentials: set AWS_ACCESS_KEY_ID and "
			"AWS_SECRET_ACCESS_KEY, or put keys in profile \"%s\" of %s; for a "
			"role or SSO, `aws configure export-credentials --format env` prints "
			"them",
			profile->name, profile->credentials_path);
	if (!found.key_id || !found.secret)
		return error_set(err, ERROR_DENIED, "the S3 credentials in %s lack the %s",
				 found.origin,
				 found.key_id ? "secret access key" : "access key id");
	if (!fits_a_header(found.key_id) || !fits_a_header(found.token))
		return error_set(err, ERROR_DENIED,
				 "the S3 credentials in %s have a space or a control character",
				 found.origin);
	struct s3_credentials own;
	if (!keep(settings, &own.key_id, found.key_id) ||
	    !keep(settings, &own.secret, found.secret) ||
	    !keep(settings, &own.token, found.token) || !keep(settings, &own.origin, found.origin))
		return error_memory(err);
	settings->credentials = own;
	return 0;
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
	if (has_dots || strlen(settings->prefix) > PREFIX_BYTES_MAX)
		return error_set(
			err, ERROR_INVALID,
			"an S3 prefix has at most %d bytes, and no \".\" or \"..\" in its path",
			PREFIX_BYTES_MAX);
	return 0;
}

static int endpoint_parse(struct s3_settings *settings, const char *url, struct error *err)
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
			"the S3 endpoint (AWS_ENDPOINT_URL) must look like https://HOST or "
			"http://HOST:PORT, without a user or a password");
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

static int place_load(struct s3_settings *settings, const struct profile *profile,
		      struct error *err)
{
	const json_t *services =
		config_section(profile, "services", field_text(profile->config, "services"));
	const char *url =
		either(either(variable("AWS_ENDPOINT_URL_S3"), variable("AWS_ENDPOINT_URL")),
		       either(field_text(services, "s3.endpoint_url"),
			      either(setting(profile, NULL, "s3.endpoint_url"),
				     setting(profile, NULL, "endpoint_url"))));
	const char *region =
		either(variable("AWS_REGION"), setting(profile, "AWS_DEFAULT_REGION", "region"));
	if (!keep(settings, &settings->region, region ? region : "us-east-1") ||
	    !keep(settings, &settings->ca_bundle, setting(profile, "AWS_CA_BUNDLE", "ca_bundle")))
		return error_memory(err);
	if (!s3_region_is_valid(settings->region))
		return error_set(err, ERROR_INVALID, "\"%s\" is no AWS region", settings->region);

	const char *text = setting(profile, "AWS_MAX_ATTEMPTS", "max_attempts");
	int64_t attempts = ATTEMPTS_DEFAULT;
	if (text &&
	    (count_parse(text, &attempts, err) < 0 || attempts < 1 || attempts > ATTEMPTS_MAX))
		return error_set(err, ERROR_INVALID, "AWS_MAX_ATTEMPTS must be from 1 to %d",
				 ATTEMPTS_MAX);
	settings->attempts = (int)attempts;
	int rc = endpoint_parse(settings, url, err);
	return rc < 0 ? rc
		      : addressing_choose(settings, setting(profile, NULL, "s3.addressing_style"),
					  err);
}

int s3_settings_load(struct s3_settings *settings, const char *bucket_and_prefix, struct error *err)
{
	struct profile profile;
	int rc = address_parse(settings, bucket_and_prefix, err);
	if (rc < 0)
		return rc;
	if ((rc = profile_open(&profile, err)) == 0 &&
	    (rc = place_load(settings, &profile, err)) == 0)
		rc = credentials_load(settings, &profile, err);
	profile_close(&profile);
	return rc;
}

bool s3_settings_renew(struct s3_settings *settings)
{
	const char *before = settings->credentials.key_id, *token = settings->credentials.token;
	struct profile profile;
	struct error ignored;
	if (profile_open(&profile, &ignored) == 0)
		credentials_load(settings, &profile, &ignored);
	profile_close(&profile);
	const struct s3_credentials *now = &settings->credentials;
	return strcmp(before, now->key_id) != 0 ||
	       strcmp(token ? token : "", now->token ? now->token : "") != 0;
}

bool s3_region_is_valid(const char *region)
{
	size_t length = strlen(region);
	return length > 0 && length < 64 && strspn(region, LETTERS_AND_DIGITS "-_") == length;
}
