/* No message here shows a value, since a value could be a secret. */
#include "client/remote/s3/aws_profile.h"

#include "proto/field.h"

#include <ctype.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

static const char *either(const char *first, const char *second)
{
	return first && *first ? first : second && *second ? second : NULL;
}

const char *aws_variable(const char *name)
{
	return either(secure_getenv(name), NULL);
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
	char *equals = strpbrk(line, "=:");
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
	const char *home = aws_variable("HOME");
	bool in_home = strncmp(given, "~/", 2) == 0;
	if (in_home && !home && getpwuid_r(geteuid(), &entry, room, sizeof(room), &found) == 0 &&
	    found)
		home = entry.pw_dir;
	snprintf(path, PATH_MAX, "%s%s", in_home && home ? home : "", given + (in_home && home));
}

static int file_read(struct aws_profile *profile, struct aws_file *file, const char *path,
		     struct error *err)
{
	path_expand(file->path, path);
	struct parser parser = { .file = file->sections = json_object() };
	FILE *in = fopen(file->path, "re");
	char *line = NULL;
	size_t capacity = 0;
	int rc = 0;
	for (ssize_t size; rc == 0 && in && (size = getline(&line, &capacity, in)) >= 0;) {
		if (memchr(line, '\0', (size_t)size))
			rc = error_set(err, ERROR_INVALID,
				       "%s is not text in UTF-8; save it as that", file->path);
		else
			line_parse(&parser,
				   line + (strncmp(line, BYTE_ORDER_MARK, 3) == 0 ? 3 : 0));
	}
	if (in ? ferror(in) : errno != ENOENT && errno != ENOTDIR)
		snprintf(profile->unreadable, sizeof(profile->unreadable),
			 " (cannot read %.400s: %s)", file->path, strerror(errno));
	free(line);
	if (in)
		fclose(in);
	return rc;
}

static const json_t *config_section(const struct aws_profile *profile, const char *kind,
				    const char *name)
{
	char header[256];
	snprintf(header, sizeof(header), "%s %s", kind, name);
	return json_object_get(profile->config.sections, header);
}

int aws_profile_select(struct aws_profile *profile, const char *name, struct error *err)
{
	bool is_default = strcmp(name, "default") == 0;
	profile->name = name;
	profile->credentials.own = json_object_get(profile->credentials.sections, name);
	profile->config.own = config_section(profile, "profile", name);
	if (!profile->config.own && is_default)
		profile->config.own = json_object_get(profile->config.sections, name);
	if (!is_default && !profile->credentials.own && !profile->config.own)
		return error_set(err, ERROR_DENIED, "there is no AWS profile \"%s\" in %s or %s%s",
				 name, profile->credentials.path, profile->config.path,
				 profile->unreadable);
	return 0;
}

int aws_profile_open(struct aws_profile *profile, struct error *err)
{
	*profile = (struct aws_profile){ 0 };
	int rc = file_read(profile, &profile->config,
			   either(aws_variable("AWS_CONFIG_FILE"), "~/.aws/config"), err);
	if (rc == 0)
		rc = file_read(
			profile, &profile->credentials,
			either(aws_variable("AWS_SHARED_CREDENTIALS_FILE"), "~/.aws/credentials"),
			err);
	const char *named =
		either(aws_variable("AWS_PROFILE"), aws_variable("AWS_DEFAULT_PROFILE"));
	return rc < 0 ? rc : aws_profile_select(profile, named ? named : "default", err);
}

void aws_profile_close(struct aws_profile *profile)
{
	json_decref(profile->credentials.sections);
	json_decref(profile->config.sections);
}

const char *aws_file_setting(const struct aws_file *file, const char *key)
{
	return either(field_text(file->own, key), NULL);
}

const char *aws_setting(const struct aws_profile *profile, const char *variable, const char *key)
{
	return either(variable ? aws_variable(variable) : NULL,
		      either(field_text(profile->credentials.own, key),
			     field_text(profile->config.own, key)));
}

const char *aws_endpoint(const struct aws_profile *profile, const char *service,
			 const char *variable)
{
	char key[64];
	snprintf(key, sizeof(key), "%s.endpoint_url", service);
	const json_t *services =
		config_section(profile, "services", field_text(profile->config.own, "services"));
	return either(either(aws_variable(variable), aws_variable("AWS_ENDPOINT_URL")),
		      either(field_text(services, key),
			     either(aws_setting(profile, NULL, key),
				    aws_setting(profile, NULL, "endpoint_url"))));
}
