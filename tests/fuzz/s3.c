/* The replies of S3 and of what gives credentials, and AWS's credentials and config files. This
 * file stands in for http.c and credential_process.c, which are then not linked, so nothing here
 * can reach a network or run a program.
 *
 * An input's first piece is a letter for what to do. Each further piece is one reply: a digit for
 * its fault, then lines of headers up to an empty one, then the body. A program's output is a piece
 * too. After 'f', the two files come before the replies, and after 'c' a container's URL does.
 * After 'e', each piece is a message, in which the server also repeats the secret. */
#include "client/remote/s3/s3.h"
#include "client/remote/s3/xml.h"
#include "proto/limits.h"
#include "tests/fuzz/scratch.h"
#include "tests/fuzz/target.h"
#include "tests/fuzz/wire.h"

#include <string.h>
#include <unistd.h>

#define SECRET "s3cr3t-of-the-test"
#define REPLY(status, body)                                                                        \
	PIECE_MARK "0HTTP/1.1 " status                                                             \
		   " OK\r\nETag: \"a&\"\r\nx-amz-bucket-region: eu-west-1\r\n\r\n" body
#define FAILURE(status, code)                                                                      \
	REPLY(status, "<Error><Code>" code "</Code><Message>a &amp; &#x62; " SECRET                \
		      "</Message><Region>us-west-2</Region></Error>")

#define KEYS_JSON                                                                                  \
	"{\"Version\": 1, \"AccessKeyId\": \"a\", \"SecretAccessKey\": \"b\", \"Token\": \"c\", "  \
	"\"SessionToken\": \"c\", \"Expiration\": \"2030-01-02T03:04:05.6+01:00\"}"
#define KEYS_XML                                                                                   \
	"<Credentials><AccessKeyId>a</AccessKeyId><SecretAccessKey>b</SecretAccessKey>"            \
	"<SessionToken>c</SessionToken><Expiration>2030-01-02T03:04:05Z</Expiration></"            \
	"Credentials>"

static const char credentials[] = "[default]\naws_access_key_id = AKIA0\n"
				  "aws_secret_access_key = " SECRET "\naws_session_token = t0k3n\n";

static struct cursor replies;
static bool echoes_secret;

int http_open(const char *ca_bundle, struct http **http, struct error *err)
{
	(void)ca_bundle, (void)err;
	*http = NULL;
	return 0;
}

void http_close(struct http *http)
{
	(void)http;
}

/* Whatever a reply or a file said, it must not have added a header or broken the URL. */
static void check_request(const struct http_request *request)
{
	for (const char *letter = request->url; *letter; letter++)
		REQUIRE_THAT(*letter > ' ' && *letter < 0x7f, "%s", request->url);
	REQUIRE(!strchr(request->headers, '\r') && !strstr(request->headers, "\n\n"));
}

static void give_echo(struct cursor piece, struct http_reply *reply)
{
	char *text = strndup((const char *)piece.at, piece.left);

	reply->status = 400;
	buffer_printf(&reply->body, "<Error><Code>Other</Code><Message>");
	xml_escape(&reply->body, text);
	buffer_printf(&reply->body, SECRET "</Message></Error>");
	free(text);
}

/* The body comes in two parts, as it may from a socket. */
static void give_reply(struct cursor piece, struct download *download, struct http_reply *reply)
{
	reply->fault = (uint8_t)(cursor_u8(&piece) - '0') % (HTTP_BROKEN_OFF + 1);
	for (struct cursor line; piece.left > 0 && (line = wire_take_line(&piece)).left > 2;)
		http_reply_take_header(reply, (const char *)line.at, line.left);
	for (size_t size = (piece.left + 1) / 2; size > 0; size = piece.left)
		if (http_reply_take_body(reply, download, (const char *)cursor_take(&piece, size),
					 size) < size)
			reply->fault = HTTP_BROKEN_OFF;
	REQUIRE(!download || download->size_bytes <= download->most_bytes);
	REQUIRE(!strpbrk(reply->etag, "\r\n") && !strpbrk(reply->bucket_region, "\r\n"));
}

int http_perform(struct http *http, const struct http_request *request, struct http_reply *reply,
		 struct error *err)
{
	(void)http;
	check_request(request);
	http_reply_clear(reply, request->download);
	if (replies.left == 0)
		return error_set(err, ERROR_TIMEOUT, "timed out");

	/* The abort of an upload has a deadline of its own, and would sleep between its tries. */
	if (!deadline_passed(request->deadline))
		reply->status = 204;
	else if (echoes_secret)
		give_echo(piece_next(&replies), reply);
	else
		give_reply(piece_next(&replies), request->download, reply);
	return 0;
}

int credential_process_run(const json_t *command, struct deadline deadline, struct buffer *output,
			   struct buffer *complaints, struct error *err)
{
	struct cursor piece = piece_next(&replies);
	int status = cursor_u8(&piece) == '1';

	(void)command, (void)deadline, (void)err;
	buffer_put(status ? complaints : output, piece.at, piece.left);
	return status;
}

static void use_only_scratch_files(void)
{
	static bool done;

	if (done)
		return;
	done = true;
	scratch_path(""); /* which needs TMPDIR */
	clearenv();
	setenv("AWS_SHARED_CREDENTIALS_FILE", scratch_path("credentials"), 1);
	setenv("AWS_CONFIG_FILE", scratch_path("config"), 1);
	setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", "http://127.0.0.1:1", 1);
}

/* A multipart upload then ends after its first reply, before megabytes are hashed. */
static int fail_to_view(void *context, uint32_t thread, uint64_t offset, uint64_t most,
			struct span *span, struct error *err)
{
	(void)context, (void)thread, (void)offset, (void)most, (void)span;
	return error_set(err, -EIO, "the source failed");
}

static int view_zeros(void *context, uint32_t thread, uint64_t offset, uint64_t most,
		      struct span *span, struct error *err)
{
	static const uint8_t zeros[64 * KIB];

	(void)context, (void)thread, (void)offset, (void)err;
	*span = (struct span){ zeros, most < sizeof(zeros) ? most : sizeof(zeros) };
	return 0;
}

static int list(struct remote *remote, enum listing_of kind, struct error *err)
{
	json_t *entries, *value;
	const char *name;

	int rc = remote_list(remote, kind, "gpt/", "", &entries, err);
	if (rc < 0)
		return rc;
	json_object_foreach(entries, name, value)
		REQUIRE(!strchr(kind == LIST_UNFINISHED ? json_string_value(value) : name, '/'));
	json_decref(entries);
	return 0;
}

static int call(struct remote *remote, uint8_t letter, struct error *err)
{
	uint8_t bytes[8] = { 0 };
	struct upload small = upload_of_buffer(&(struct buffer){ .data = bytes, .size = 8 });
	struct upload large = { .size_bytes = 7 * MIB, .view = fail_to_view };

	small.exclusive = true;
	switch (letter) {
	case 'l':
		return list(remote, LIST_OBJECTS, err);
	case 'd':
		return list(remote, LIST_FOLDERS, err);
	case 'u':
		return list(remote, LIST_UNFINISHED, err);
	case 'p':
		return remote->ops->put(remote, "gpt/a", &small, err);
	case 'm':
		return remote->ops->put(remote, "gpt/a", &large, err);
	case 'w':
		large.view = view_zeros;
		return remote->ops->put(remote, "gpt/a", &large, err);
	case 'r':
		return remote->ops->remove(remote, "gpt/a", err);
	default:
		return remote->ops->get(remote, "gpt/a", &(struct download){ 0, 8, bytes, 0 }, err);
	}
}

static void check_escaping(struct cursor piece)
{
	char *text = strndup((const char *)piece.at, piece.left);
	struct buffer xml = { 0 }, back = { 0 };

	buffer_printf(&xml, "<a>");
	xml_escape(&xml, text);
	buffer_printf(&xml, "</a>");
	REQUIRE(strcmp(xml_text(cursor_over(xml.data, xml.size), "a", &back), text) == 0);
	buffer_free(&xml);
	buffer_free(&back);
	free(text);
}

static void write_files(struct cursor first, struct cursor second)
{
	use_only_scratch_files();
	scratch_write("credentials", first.at, first.left);
	scratch_write("config", second.at, second.left);
}

static void keys_forget(void)
{
	struct credentials *fixed;
	struct error err;
	json_t *keys;

	setenv("AWS_ACCESS_KEY_ID", "a", 1);
	setenv("AWS_SECRET_ACCESS_KEY", "b", 1);
	if (credentials_open(&(struct s3_settings){ .region = "r" }, NULL, &fixed, &err) == 0) {
		REQUIRE(credentials_get(fixed, DEADLINE_NEVER, &keys, &err) == 0);
		json_decref(keys);
		credentials_close(fixed);
	}
	unsetenv("AWS_ACCESS_KEY_ID");
	unsetenv("AWS_SECRET_ACCESS_KEY");
}

static void run(const uint8_t *bytes, size_t size)
{
	struct cursor own = cursor_over(credentials, strlen(credentials)), config = { 0 };
	struct remote *remote;
	struct error err;

	replies = cursor_over(bytes, size);

	struct cursor first = piece_next(&replies);
	uint8_t letter = cursor_u8(&first);
	echoes_secret = letter == 'e';
	if (first.left > 0)
		check_escaping(first);
	if (letter == 'f') {
		own = piece_next(&replies);
		config = piece_next(&replies);
	}
	write_files(letter == 'c' ? config : own, config);
	unsetenv("AWS_CONTAINER_CREDENTIALS_FULL_URI");
	if (letter == 'c') {
		struct cursor piece = piece_next(&replies);
		char *url = strndup(piece.left ? (const char *)piece.at : "", piece.left);

		setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", url, 1);
		free(url);
	}

	/* The process keeps its last keys. Fixed ones take their place, so that an input does the
	 * same whichever came before it. */
	if (letter == 'f' || letter == 'c')
		keys_forget();

	/* Past its deadline, a remote waits for no retry. */
	if (described(remote_open("s3://bucket/p", (struct deadline){ 1 }, &remote, &err), &err) <
	    0)
		return;
	if (described(call(remote, letter, &err), &err) < 0 && echoes_secret)
		REQUIRE_THAT(!strstr(err.message, SECRET), "%s", err.message);
	remote_close(remote);
}

static void seed(void)
{
	seed_literal("l<&\"'>" REPLY(
		"200", "<?xml version=\"1.0\"?><ListBucketResult xmlns=\"x\"><IsTruncated>true"
		       "</IsTruncated><NextContinuationToken>a+b</NextContinuationToken><Contents>"
		       "<Key>p/gpt/a&lt;</Key><Size>12</Size></Contents></ListBucketResult>")
			     REPLY("200", "<ListBucketResult/>"));
	seed_literal("d" REPLY("200", "<ListBucketResult><CommonPrefixes><Prefix>p/gpt/b/</Prefix>"
				      "</CommonPrefixes></ListBucketResult>"));
	seed_literal("u" REPLY(
		"200",
		"<ListMultipartUploadsResult><IsTruncated>true</IsTruncated><NextKeyMarker>k"
		"</NextKeyMarker><NextUploadIdMarker>1</NextUploadIdMarker><Upload><Key>"
		"p/gpt/a</Key><UploadId>1</UploadId></Upload></ListMultipartUploadsResult>"));
	seed_literal("m" REPLY("200", "<InitiateMultipartUploadResult><UploadId>1</UploadId>"
				      "</InitiateMultipartUploadResult>")
			     FAILURE("404", "NoSuchUpload"));
	seed_literal("w" REPLY("200", "<InitiateMultipartUploadResult><UploadId>1</UploadId>"
				      "</InitiateMultipartUploadResult>") REPLY("200", "")
			     REPLY("200", "") REPLY("200", "<CompleteMultipartUploadResult/>"));
	seed_literal("g" REPLY("206", "12345678"));
	seed_literal("e" PIECE_MARK "the request was: ");
	seed_literal("p" FAILURE("501", "NotImplemented") FAILURE("503", "SlowDown")
			     FAILURE("412", "PreconditionFailed"));
	seed_literal("g" FAILURE("301", "PermanentRedirect") FAILURE("404", "NoSuchKey"));
	seed_literal("r" FAILURE("400", "ExpiredToken"));
	seed_literal("r" FAILURE("404", "NoSuchBucket"));
	seed_literal("r" FAILURE("403", "RequestTimeTooSkewed"));
	seed_literal("f" PIECE_MARK "; a comment\n[default]\r\naws_access_key_id=a\n"
		     "aws_secret_access_key = b\naws_session_token = c\n" PIECE_MARK
		     "[profile \"default\"]\nregion = eu-west-1\nmax_attempts = 3\nservices = s\n"
		     "ca_bundle = ca.pem\ns3 =\n  addressing_style = virtual\n[services s]\ns3 =\n"
		     "  endpoint_url = http://s3.invalid:80/base/\n");
	seed_literal("f" PIECE_MARK PIECE_MARK "[default]\nrole_arn = a:b\nsource_profile = p\n"
		     "external_id = e\nduration_seconds = 900\n[profile p]\n"
		     "credential_process = \"a b\" 'c' d\\ e\n" PIECE_MARK
		     "0" KEYS_JSON REPLY("200", KEYS_XML) FAILURE("400", "ExpiredToken") PIECE_MARK
		     "1it failed\n");
	seed_literal("f" PIECE_MARK PIECE_MARK "[default]\nrole_arn = a\n"
		     "web_identity_token_file = /dev/null\n" FAILURE("400", "Throttling")
			     FAILURE("403", "AccessDenied"));
	seed_literal("f" PIECE_MARK PIECE_MARK
		     "[default]\nmetadata_service_timeout = 2\n" REPLY("200", "token")
			     REPLY("200", "role\n") REPLY("200", KEYS_JSON)
				     REPLY("206", "12345678"));
	seed_literal("c" PIECE_MARK "http://[::1]:80/a" REPLY("200", KEYS_JSON)
			     REPLY("206", "12345678"));
}

const struct target s3_target = { "s3", seed, run };
