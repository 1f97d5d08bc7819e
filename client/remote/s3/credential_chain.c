/* Picks the source of credentials, in the order of the AWS CLI and boto3. The first source that is
 * set up counts, even if it then fails, so that a job never runs as someone else by accident.
 *
 * Each `*_find` fills in `source` if its kind is set up, and otherwise leaves it empty. */
#include "client/remote/s3/aws_profile.h"
#include "client/remote/s3/credential_source.h"
#include "client/remote/s3/s3_sign.h"
#include "proto/quantity.h"

#include <arpa/inet.h>
#include <string.h>

#define SOURCE_PROFILES_MAX 8

struct chain {
	struct aws_profile profile; /* turns to each source_profile in turn */
	const char *region, *sts_url;
};

static bool is_found(const json_t *source)
{
	return json_object_size(source) > 0;
}

static void source_name(json_t *source, const char *kind, const char *origin,
			const struct aws_profile *profile)
{
	struct buffer text = { 0 };
	buffer_printf(&text, "%s", origin);
	if (profile)
		buffer_printf(&text, " of profile \"%s\"", profile->name);
	credential_field_set(source, "kind", kind);
	credential_field_set(source, "origin", buffer_text(&text));
	buffer_free(&text);
}

/* The key id, the secret and the token all come from one place, and are never mixed. */
static int keys_find(const char *origin, const char *id, const char *secret, const char *token,
		     json_t *source, struct error *err)
{
	if (!id && !secret)
		return 0;
	if (!id || !secret)
		return error_set(err, ERROR_DENIED, "the S3 credentials in %s lack the %s", origin,
				 id ? "secret access key" : "access key id");
	source_name(source, "keys", origin, NULL);
	credential_field_set(source, "id", id);
	credential_field_set(source, "secret", secret);
	credential_field_set(source, "token", token);
	return 0;
}

static int file_keys_find(const struct aws_file *file, json_t *source, struct error *err)
{
	return keys_find(file->path, aws_file_setting(file, "aws_access_key_id"),
			 aws_file_setting(file, "aws_secret_access_key"),
			 aws_file_setting(file, "aws_session_token"), source, err);
}

/* Splits a command line as a shell would, but expands nothing. NULL if a quote stays open. */
static json_t *words_split(const char *line)
{
	json_t *words = json_array();
	struct buffer word = { 0 };
	char quote = 0;
	while (*(line += strspn(line, " \t"))) {
		for (word.size = 0; *line && (quote || !strchr(" \t", *line)); line++) {
			if (quote ? *line == quote : *line == '"' || *line == '\'')
				quote = (char)(quote ? 0 : *line);
			else if (*line == '\\' && line[1] &&
				 (!quote || (quote == '"' && strchr("\\\"", line[1]))))
				buffer_u8(&word, (uint8_t) * ++line);
			else
				buffer_u8(&word, (uint8_t)*line);
		}
		json_array_append_new(words, json_string_nocheck(buffer_text(&word)));
	}
	buffer_free(&word);
	if (!quote)
		return words;
	json_decref(words);
	return NULL;
}

static int process_find(const struct aws_profile *profile, json_t *source, struct error *err)
{
	const char *line = aws_setting(profile, NULL, "credential_process");
	if (!line)
		return 0;
	source_name(source, "process", "the credential_process", profile);
	if (json_object_set_new(source, "command", words_split(line)) < 0)
		return error_set(err, ERROR_INVALID,
				 "the credential_process of profile \"%s\" leaves a quote open",
				 profile->name);
	return 0;
}

/* A person has signed in with the AWS CLI, which keeps that session and knows how to extend it. */
static void sign_in_find(const struct aws_profile *profile, const char *key, const char *origin,
			 json_t *source)
{
	if (is_found(source) || !aws_setting(profile, NULL, key))
		return;
	json_t *command =
		words_split("aws configure export-credentials --format process --profile");
	json_array_append_new(command, json_string_nocheck(profile->name));
	source_name(source, "process", origin, profile);
	json_object_set_new(source, "command", command);
}

static bool is_url(const char *url)
{
	for (const char *at = url; *at; at++)
		if (*at <= ' ' || *at > '~')
			return false;
	return strncmp(url, "http://", 7) == 0 || strncmp(url, "https://", 8) == 0;
}

/* Whether an http:// URL names this machine, or the agent that ECS or EKS runs on it. */
static bool is_local(const char *url)
{
	const char *start = url + strlen("http://");
	size_t length = *start == '[' ? strcspn(start, "]") : strcspn(start, ":/");
	length += start[length] == ']';
	const char *rest = start + length + strspn(start + length, ":0123456789");
	char host[64], word[68];
	snprintf(host, sizeof(host), "%.*s", (int)length, start);
	snprintf(word, sizeof(word), " %s ", host);
	uint8_t address[4];
	return (!*rest || *rest == '/') &&
	       (strstr(" localhost [::1] 169.254.170.2 169.254.170.23 [fd00:ec2::23] ", word) ||
		(inet_pton(AF_INET, host, address) == 1 && address[0] == 127));
}

static int container_find(json_t *source, struct error *err)
{
	const char *relative = aws_variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
	const char *given =
		relative ? relative : aws_variable("AWS_CONTAINER_CREDENTIALS_FULL_URI");
	if (!given)
		return 0;
	struct buffer text = { 0 };
	buffer_printf(&text, "%s%s", relative ? "http://169.254.170.2" : "", given);
	const char *url = buffer_text(&text);
	bool is_safe = is_url(url) && (url[4] == 's' || is_local(url));
	source_name(source, "container", "the container's role", NULL);
	credential_field_set(source, "url", url);
	credential_field_set(source, "token_file",
			     aws_variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"));
	credential_field_set(source, "token", aws_variable("AWS_CONTAINER_AUTHORIZATION_TOKEN"));
	buffer_free(&text);
	if (is_safe)
		return 0;
	return error_set(err, ERROR_INVALID, "AWS_CONTAINER_CREDENTIALS_%s",
			 relative ? "RELATIVE_URI must be a path"
				  : "FULL_URI must be https://, or http:// to loopback or to the "
				    "agent of ECS or EKS");
}

static bool is_true(const char *text)
{
	return text && strcasecmp(text, "true") == 0;
}

static int count_set(const struct aws_profile *profile, const char *variable, const char *key,
		     json_t *source, const char *field, struct error *err)
{
	const char *text = aws_setting(profile, variable, key);
	int64_t count = 1;
	if (text && (count_parse(text, &count, err) < 0 || count < 1 || count > 1000))
		return error_set(err, ERROR_INVALID, "%s must be from 1 to 1000", variable);
	json_object_set_new(source, field, json_integer(count));
	return 0;
}

static int instance_find(const struct aws_profile *profile, json_t *source, struct error *err)
{
	if (is_true(aws_variable("AWS_EC2_METADATA_DISABLED")))
		return 0;
	const char *url = aws_setting(profile, "AWS_EC2_METADATA_SERVICE_ENDPOINT",
				      "ec2_metadata_service_endpoint");
	const char *mode = aws_setting(profile, "AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE",
				       "ec2_metadata_service_endpoint_mode");
	if (!url)
		url = mode && strcasecmp(mode, "IPv6") == 0 ? "http://[fd00:ec2::254]"
							    : "http://169.254.169.254";
	if (!is_url(url))
		return error_set(err, ERROR_INVALID,
				 "AWS_EC2_METADATA_SERVICE_ENDPOINT must look like http://HOST");
	source_name(source, "instance", "the instance's role", NULL);
	json_object_set_new(source, "url",
			    json_stringn(url, strlen(url) - (url[strlen(url) - 1] == '/')));
	json_object_set_new(
		source, "needs_token",
		json_boolean(is_true(aws_setting(profile, "AWS_EC2_METADATA_V1_DISABLED",
						 "ec2_metadata_v1_disabled"))));
	int rc = count_set(profile, "AWS_METADATA_SERVICE_TIMEOUT", "metadata_service_timeout",
			   source, "timeout_s", err);
	return rc < 0 ? rc
		      : count_set(profile, "AWS_METADATA_SERVICE_NUM_ATTEMPTS",
				  "metadata_service_num_attempts", source, "attempts", err);
}

static void role_describe(const struct chain *chain, const char *action, const char *arn,
			  const char *session, json_t *source)
{
	const struct s3_query fields[] = {
		{ "RoleArn", arn },
		{ "RoleSessionName", session ? session : "ckptd" },
		{ "DurationSeconds", aws_setting(&chain->profile, NULL, "duration_seconds") },
		{ "ExternalId", aws_setting(&chain->profile, NULL, "external_id") },
	};
	struct buffer text = { 0 };
	buffer_printf(&text, "the role %s", arn);
	source_name(source, "role", buffer_text(&text), NULL);

	/* As in boto3, the last two fields do not apply to a web identity. */
	size_t count = strcmp(action, "AssumeRole") == 0 ? 4 : 2;
	text.size = 0;
	buffer_printf(&text, "Action=%s&Version=2011-06-15", action);
	for (size_t i = 0; i < count; i++) {
		if (!fields[i].value)
			continue;
		buffer_printf(&text, "&%s=", fields[i].name);
		s3_value_append(&text, fields[i].value);
	}
	credential_field_set(source, "form", buffer_text(&text));
	credential_field_set(source, "url", chain->sts_url);
	credential_field_set(source, "region", chain->region);
	buffer_free(&text);
}

/* Variables apply to the profile that the user has chosen, and not to a source_profile. */
static int web_identity_find(const struct chain *chain, bool is_chosen, json_t *source,
			     struct error *err)
{
	const struct aws_profile *profile = &chain->profile;
	const char *file = aws_setting(profile, is_chosen ? "AWS_WEB_IDENTITY_TOKEN_FILE" : NULL,
				       "web_identity_token_file");
	const char *arn = aws_setting(profile, is_chosen ? "AWS_ROLE_ARN" : NULL, "role_arn");
	if (!file)
		return 0;
	if (!arn)
		return error_set(err, ERROR_DENIED,
				 "the web identity in %s has no role; set AWS_ROLE_ARN, or "
				 "role_arn in profile \"%s\"",
				 file, profile->name);
	role_describe(chain, "AssumeRoleWithWebIdentity", arn,
		      aws_setting(profile, is_chosen ? "AWS_ROLE_SESSION_NAME" : NULL,
				  "role_session_name"),
		      source);
	credential_field_set(source, "token_file", file);
	return 0;
}

static int profile_find(struct chain *chain, int depth, json_t *source, struct error *err);

/* A role that is assumed with other credentials. Leaves the chain at the last source_profile. */
static int role_find(struct chain *chain, int depth, json_t *source, struct error *err)
{
	struct aws_profile *profile = &chain->profile;
	const char *name = profile->name, *arn = aws_setting(profile, NULL, "role_arn");
	const char *parent = aws_setting(profile, NULL, "source_profile");
	const char *named = aws_setting(profile, NULL, "credential_source");

	/* Keys in a source_profile end the chain, so that a profile can be its own source. */
	if (!arn || (!parent && !named) ||
	    (depth > 0 && aws_setting(profile, NULL, "aws_access_key_id")))
		return 0;
	sign_in_find(profile, "mfa_serial", "the AWS CLI's MFA session", source);
	if (is_found(source))
		return 0;
	if (parent && named)
		return error_set(
			err, ERROR_INVALID,
			"profile \"%s\" has both source_profile and credential_source; keep one",
			name);
	if (depth == SOURCE_PROFILES_MAX)
		return error_set(err, ERROR_INVALID,
				 "the source_profile of profile \"%s\" leads round in a circle",
				 name);
	role_describe(chain, "AssumeRole", arn, aws_setting(profile, NULL, "role_session_name"),
		      source);
	json_t *inner = json_object();
	int rc = json_object_set_new(source, "source", inner) < 0 ? error_memory(err) : 0;
	if (rc == 0 && parent && (rc = aws_profile_select(profile, parent, err)) == 0)
		rc = profile_find(chain, depth + 1, inner, err);
	else if (rc == 0 && strcasecmp(named, "EcsContainer") == 0)
		rc = container_find(inner, err);
	else if (rc == 0 && strcasecmp(named, "Ec2InstanceMetadata") == 0)
		rc = instance_find(profile, inner, err);
	if (rc == 0 && !is_found(inner))
		return error_set(err, ERROR_DENIED,
				 "the %s \"%s\" of profile \"%s\" has no credentials",
				 parent ? "source_profile" : "credential_source",
				 parent ? parent : named, name);
	return rc;
}

static int profile_find(struct chain *chain, int depth, json_t *source, struct error *err)
{
	const struct aws_profile *profile = &chain->profile;
	int rc = role_find(chain, depth, source, err);
	if (rc == 0 && !is_found(source))
		rc = web_identity_find(chain, depth == 0, source, err);
	sign_in_find(profile, "sso_role_name", "the AWS CLI's SSO session", source);
	if (rc == 0 && !is_found(source))
		rc = file_keys_find(&profile->credentials, source, err);
	sign_in_find(profile, "login_session", "the AWS CLI's login session", source);
	if (rc == 0 && !is_found(source))
		rc = process_find(profile, source, err);
	if (rc == 0 && !is_found(source))
		rc = file_keys_find(&profile->config, source, err);
	if (rc == 0 && !is_found(source) && aws_setting(profile, NULL, "role_arn"))
		return error_set(err, ERROR_DENIED,
				 "profile \"%s\" has a role_arn, but no source_profile, "
				 "credential_source or web_identity_token_file",
				 profile->name);
	return rc;
}

int credential_source_find(const char *region, bool skips_environment_keys, json_t **source,
			   struct error *err)
{
	struct chain chain = { .region = region };
	const struct aws_profile *profile = &chain.profile;
	json_t *found = json_object();
	int rc = found ? aws_profile_open(&chain.profile, err) : error_memory(err);
	chain.sts_url = aws_endpoint(profile, "sts", "AWS_ENDPOINT_URL_STS");
	if (rc == 0 && !skips_environment_keys)
		rc = keys_find("the environment", aws_variable("AWS_ACCESS_KEY_ID"),
			       aws_variable("AWS_SECRET_ACCESS_KEY"),
			       aws_variable("AWS_SESSION_TOKEN"), found, err);
	if (rc == 0 && !is_found(found))
		rc = profile_find(&chain, 0, found, err);
	if (rc == 0 && !is_found(found))
		rc = container_find(found, err);
	if (rc == 0 && !is_found(found)) {
		struct error absent;
		error_format(&absent, ERROR_DENIED,
			     "there are no S3 credentials: set AWS_ACCESS_KEY_ID and "
			     "AWS_SECRET_ACCESS_KEY, or set up profile \"%s\" in %s%s",
			     profile->name, profile->credentials.path, profile->unreadable);
		if ((rc = instance_find(profile, found, err)) == 0 && !is_found(found))
			rc = error_set(err, ERROR_DENIED, "%s", absent.message);
		credential_field_set(found, "absent", absent.message);
	}
	aws_profile_close(&chain.profile);
	if (rc < 0)
		json_decref(found);
	else
		*source = found;
	return rc;
}
