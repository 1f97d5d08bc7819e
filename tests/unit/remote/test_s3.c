/* S3's settings, sources of credentials, URLs, signatures and XML, and how long it waits for an
 * answer. */
#include "client/remote/s3/s3.h"

#include "client/remote/s3/xml.h"
#include "proto/limits.h"
#include "tests/unit/suite.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <unistd.h>

#define MAY_24_2013 1369353600

static struct s3_settings settings;
static struct buffer url, headers;
static struct error err;
static json_t *source; /* of credentials; no test here asks a service for them */

static void file_set(const char *variable, const char *text)
{
	int fd = memfd_create("settings", 0);
	ck_assert_int_eq(write(fd, text, strlen(text)), strlen(text));
	char path[32];
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	setenv(variable, path, 1);
}

static void setup(void)
{
	clearenv();
	setenv("AWS_EC2_METADATA_DISABLED", "true", 1);
	file_set("AWS_SHARED_CREDENTIALS_FILE",
		 "[default]\naws_access_key_id=key\r\n; note\nAWS_Secret_Access_Key = secret \n");
	file_set("AWS_CONFIG_FILE", "");
}

static void teardown(void)
{
	arena_free(&settings.arena);
	buffer_free(&url);
	buffer_free(&headers);
	json_decref(source);
	source = NULL;
}

static int load(const char *address)
{
	teardown();
	settings = (struct s3_settings){ 0 };
	int rc = s3_settings_load(&settings, address, &err);
	return rc < 0 ? rc : credential_source_find(settings.region, false, &source, &err);
}

static void sign(const char *address, const struct s3_target *target)
{
	ck_assert_msg(load(address) == 0, "%s", err.message);
	ck_assert_int_eq(s3_sign(&settings, source, target, MAY_24_2013, &url, &headers, &err), 0);
}

static void assert_signature(const char *expected)
{
	ck_assert_msg(strstr(buffer_text(&headers), expected), "%s", buffer_text(&headers));
}

/* The expected values were computed with botocore's S3SigV4Auth. */
START_TEST(signatures_agree_with_botocore)
{
	sign("bucket/a b+\xc3\xa9%", &(struct s3_target){ "GET", "run~1/x", .range = "bytes=0-9" });
	assert_signature("7352c8c499ca2ed0c5cff7bf8c11d1489967023afa404e65a4c230e1325378ee");
	sign("bucket",
	     &(struct s3_target){ "GET", .query = { { "prefix", "a b/" }, { "uploads", "" } } });
	assert_signature("b1fa9b2014a28ba5a9ba35ae8269e9e2e54176c6a0a46d705606cb1788803359");

	setenv("AWS_ENDPOINT_URL", "http://localhost:9000", 1);
	setenv("AWS_REGION", "eu-north-1", 1);
	setenv("AWS_ACCESS_KEY_ID", "key", 1);
	setenv("AWS_SECRET_ACCESS_KEY", "secret", 1);
	setenv("AWS_SESSION_TOKEN", "to/ken=", 1);
	struct s3_target part = {
		.method = "PUT",
		.key = "x",
		.query = { { "partNumber", "2" }, { "uploadId", "a/b+c=" } },
		.exclusive = true,
		.content_md5 = "1B2M2Y8AsgTpgAmY7PhCfg==",
		.payload_sha256 = "UNSIGNED-PAYLOAD",
	};
	sign("bucket", &part);
	assert_signature("76db882deafabc7d62f4d5b2b5f636a1e818b28384c1be647a9f71e60a4b9eea");
}

/* The expected value was computed in Python, by Google's description of V4 signatures. */
START_TEST(google_is_given_its_own_condition)
{
	setenv("AWS_ENDPOINT_URL", "https://storage.googleapis.com", 1);
	sign("bucket", &(struct s3_target){ "PUT", "x", .exclusive = true });
	assert_signature("x-goog-if-generation-match:0\nauthorization:GOOG4-HMAC-SHA256 ");
	assert_signature("54c45d969671bb4b0a2741db1dcfd3777242c38074b8aa2a70c518c94ff7df17");
	ck_assert(!strstr(buffer_text(&headers), "x-amz-"));
	sign("bucket", &(struct s3_target){ .method = "PUT", .key = "x" });
	ck_assert(!strstr(buffer_text(&headers), "x-goog-"));
}

#define VIRTUAL "s3 =\n  addressing_style = virtual\n"

static const struct {
	const char *address, *config, *url;
} places[] = {
	{ "bucket", "", "https://bucket.s3.us-east-1.amazonaws.com/k" },
	{ "bucket//a//b/", "region = cn-north-1",
	  "https://bucket.s3.cn-north-1.amazonaws.com.cn/a/b/k" },
	{ "my.bucket", VIRTUAL, "https://s3.us-east-1.amazonaws.com/my.bucket/k" },
	{ "Old_Bucket", "", "https://s3.us-east-1.amazonaws.com/Old_Bucket/k" },
	{ "bucket", "s3 =\n\taddressing_style = path\nregion = eu-west-1",
	  "https://s3.eu-west-1.amazonaws.com/bucket/k" },
	{ "bucket", "endpoint_url = https://s3.example:443/base/",
	  "https://s3.example/base/bucket/k" },
	{ "bucket", VIRTUAL "endpoint_url = http://s3.example:81",
	  "http://bucket.s3.example:81/k" },
	{ "bucket", VIRTUAL "endpoint_url = http://127.0.0.1:81", "http://127.0.0.1:81/bucket/k" },
	{ "bucket", "services = own\n[services own]\ns3 =\n endpoint_url = http://[::1]:81",
	  "http://[::1]:81/bucket/k" },
	{ "bucket", "[profile other]\nregion = elsewhere",
	  "https://bucket.s3.us-east-1.amazonaws.com/k" },
};

START_TEST(a_bucket_is_addressed_as_its_name_and_the_settings_allow)
{
	char config[256];
	snprintf(config, sizeof(config), "[default]\n%s\n", places[_i].config);
	file_set("AWS_CONFIG_FILE", config);
	sign(places[_i].address, &(struct s3_target){ .method = "GET", .key = "k" });
	ck_assert_str_eq(buffer_text(&url), places[_i].url);
}

static const struct {
	const char *address, *variable, *value, *words;
} mistakes[] = {
	{ "", "UNUSED", "", "bucket's name" },
	{ "bucket/a/../b", "UNUSED", "", "prefix" },
	{ "bucket", "AWS_ENDPOINT_URL", "localhost:9000", "must look like" },
	{ "bucket", "AWS_REGION", "a/b", "no AWS region" },
	{ "bucket", "AWS_PROFILE", "lab", "no AWS profile \"lab\"" },
	{ "bucket", "AWS_ACCESS_KEY_ID", "alone", "lack the secret" },
	{ "runs--usw2-az1--x-s3", "UNUSED", "", "S3 Express" },
	{ "bucket", "AWS_MAX_ATTEMPTS", "0", "from 1 to" },
};

START_TEST(a_bad_setting_is_named)
{
	setenv(mistakes[_i].variable, mistakes[_i].value, 1);
	ck_assert_int_lt(load(mistakes[_i].address), 0);
	ck_assert_msg(strstr(err.message, mistakes[_i].words), "%s", err.message);
}

#define KEYS "aws_access_key_id = a\naws_secret_access_key = b\n"
#define FULL_URI "AWS_CONTAINER_CREDENTIALS_FULL_URI="
#define INSTANCE "AWS_EC2_METADATA_DISABLED=false "
#define WEB_IDENTITY "AWS_WEB_IDENTITY_TOKEN_FILE=/t AWS_ROLE_ARN=web "

/* The files are the default profile's. `words` are in the source as JSON, or in the error. */
static const struct {
	const char *variables, *credentials, *config, *words;
} chains[] = {
	/* Each row takes away what won in the row above. */
	{ "AWS_ACCESS_KEY_ID=a AWS_SECRET_ACCESS_KEY=b " WEB_IDENTITY, KEYS,
	  "role_arn = r\nsource_profile = default", "the environment" },
	{ WEB_IDENTITY, "", "role_arn = r\nsource_profile = p\n[profile p]\n" KEYS, "the role r" },
	{ WEB_IDENTITY, KEYS, "sso_role_name = r", "the role web" },
	{ "", KEYS, "sso_role_name = r", "\"process\", \"--profile\", \"default\"]" },
	{ "", KEYS, "credential_process = p", "\"kind\": \"keys\"" },
	{ "", "", KEYS "credential_process = p", "\"command\": [\"p\"]" },
	{ FULL_URI "http://localhost", "", KEYS, "\"kind\": \"keys\"" },
	{ INSTANCE FULL_URI "http://localhost", "", "", "\"kind\": \"container\"" },
	{ INSTANCE, "", "", "\"http://169.254.169.254\"" },
	{ "", "", "", "there are no S3 credentials" },

	{ "", "", "credential_process: \"/a b/c\" 'd \\' e\\ f \"\" $g&h",
	  "[\"/a b/c\", \"d \\\\\", \"e f\", \"\", \"$g&h\"]" },
	{ "", "", "credential_process = \"a", "leaves a quote open" },
	{ "", "", "login_session = s", "login session" },
	{ "", KEYS, "role_arn = r\nsource_profile = default\nmfa_serial = m", "MFA session" },
	{ "", KEYS,
	  "role_arn = a:b\nsource_profile = default\nexternal_id = x y\nduration_seconds = 900",
	  "RoleArn=a%3Ab&RoleSessionName=ckptd&DurationSeconds=900&ExternalId=x%20y\"" },
	{ "", "", "role_arn = r\nsource_profile = default", "in a circle" },
	{ "", "", "role_arn = r\nsource_profile = p", "no AWS profile \"p\"" },
	{ "", "", "role_arn = r\ncredential_source = EcsContainer", "has no credentials" },
	{ "", "", "role_arn = r\ncredential_source = c\nsource_profile = p", "keep one" },
	{ INSTANCE, "", "role_arn = r", "but no source_profile" },
	{ "AWS_WEB_IDENTITY_TOKEN_FILE=/t", "", "", "has no role" },
	{ "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI=/v2/a", "", "", "\"http://169.254.170.2/v2/a\"" },
	{ "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI=.example/", "", "", "must be a path" },
	{ FULL_URI "http://[fd00:ec2::23]:80/v1", "", "", "\"kind\": \"container\"" },
	{ FULL_URI "https://agent.example/", "", "", "\"kind\": \"container\"" },
	{ FULL_URI "http://127.0.0.1.example/", "", "", "must be https://" },
	{ FULL_URI "http://localhost:1@agent.example/", "", "", "must be https://" },
	{ INSTANCE, "", "ec2_metadata_service_endpoint_mode = IPv6", "\"http://[fd00:ec2::254]\"" },
	{ INSTANCE "AWS_EC2_METADATA_SERVICE_ENDPOINT=http://[::1]:9/", "", "",
	  "\"http://[::1]:9\"" },
	{ "AWS_CONFIG_FILE=/", KEYS, "", "\"kind\": \"keys\"" },
	{ "AWS_CONFIG_FILE=/", "", "", "(cannot read /: Is a directory)" },
};

/* Choosing a source reaches nothing, so the addresses above are only compared. */
START_TEST(the_first_source_that_is_set_up_is_chosen)
{
	char text[512], variables[512], *rest = variables;
	snprintf(text, sizeof(text), "\xef\xbb\xbf[default]\n%s\n", chains[_i].credentials);
	file_set("AWS_SHARED_CREDENTIALS_FILE", text);
	snprintf(text, sizeof(text), "[default]\n%s\n", chains[_i].config);
	file_set("AWS_CONFIG_FILE", text);
	snprintf(variables, sizeof(variables), "%s", chains[_i].variables);
	for (char *value; (value = strsep(&rest, " ")) && *value;) {
		const char *name = strsep(&value, "=");
		setenv(name, value, 1);
	}
	char *found = load("bucket") == 0 ? json_dumps(source, 0) : strdup(err.message);
	ck_assert_msg(strstr(found, chains[_i].words), "%s", found);
	free(found);
}

START_TEST(any_part_fits_the_limits_of_a_multipart_upload)
{
	for (uint64_t size = 1; size < 2 * PART_BYTES_MAX; size += 1 + test_random_below(size)) {
		uint64_t part_bytes = s3_part_bytes(size);
		ck_assert(part_bytes >= 5 * MIB && part_bytes <= 5 * GIB);
		ck_assert_uint_le(howmany(size, part_bytes), 10000);
	}
}

START_TEST(xml_gives_only_whole_elements)
{
	const char *text =
		"<KeyCount>1</KeyCount><Empty/><Key a=\"b\">&lt;&#34;&#x41;&amp;lt;&no;</Key>";
	struct cursor contents, whole = cursor_over(text, strlen(text));
	ck_assert_str_eq(xml_text(whole, "Key", &url), "<\"A&lt;&no;");
	ck_assert_str_eq(xml_text(whole, "Empty", &url), "");
	for (size_t size = 0; size < strlen(text); size++) {
		struct cursor cut = cursor_over(text, size);
		ck_assert(!xml_next(&cut, "Key", &contents));
	}
}

START_TEST(a_silent_endpoint_is_given_up_after_two_tries)
{
	struct sockaddr_in address = { .sin_family = AF_INET,
				       .sin_addr.s_addr = htonl(INADDR_LOOPBACK) };
	socklen_t size = sizeof(address);
	int listener = socket(AF_INET, SOCK_STREAM, 0);
	ck_assert(bind(listener, (struct sockaddr *)&address, size) == 0 &&
		  listen(listener, 8) == 0 &&
		  getsockname(listener, (struct sockaddr *)&address, &size) == 0);
	buffer_printf(&url, "http://127.0.0.1:%d", ntohs(address.sin_port));
	setenv("AWS_ENDPOINT_URL", buffer_text(&url), 1);

	struct remote *remote;
	json_t *entries;
	ck_assert_int_eq(remote_open("s3://bucket", DEADLINE_NEVER, &remote, &err), 0);
	((struct s3 *)remote)->first_patience_s = ((struct s3 *)remote)->patience_s = 1;
	ck_assert_int_eq(remote_list(remote, LIST_FOLDERS, "", "", &entries, &err),
			 ERROR_UNREACHABLE);
	ck_assert_msg(strstr(err.message, "stays silent") && strstr(err.message, "after 2 tries"),
		      "%s", err.message);
	remote_close(remote);
	close(listener);
}

Suite *test_suite(void)
{
	Suite *suite = suite_create("s3");
	TCase *tests = tcase_create("s3");
	tcase_add_checked_fixture(tests, setup, teardown);
	tcase_add_test(tests, signatures_agree_with_botocore);
	tcase_add_loop_test(tests, a_bucket_is_addressed_as_its_name_and_the_settings_allow, 0,
			    sizeof(places) / sizeof(*places));
	tcase_add_loop_test(tests, a_bad_setting_is_named, 0, sizeof(mistakes) / sizeof(*mistakes));
	tcase_add_test(tests, google_is_given_its_own_condition);
	tcase_add_loop_test(tests, the_first_source_that_is_set_up_is_chosen, 0,
			    sizeof(chains) / sizeof(*chains));
	tcase_add_test(tests, any_part_fits_the_limits_of_a_multipart_upload);
	tcase_add_test(tests, xml_gives_only_whole_elements);
	tcase_add_test(tests, a_silent_endpoint_is_given_up_after_two_tries);
	suite_add_tcase(suite, tests);
	return suite;
}
