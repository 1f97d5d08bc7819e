/* Names, stamps and documents. */
#include "client/remote/objects.h"

#include "client/remote/sha256.h"
#include "proto/limits.h"
#include "proto/name.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define FORMAT_VERSION 1
#define FORMAT_FEATURES FEATURE_SHARING /* the required-feature bits that this build knows */
#define MAGIC_BYTES 8

/* ASan marks all of an allocation, which would leave the fuzzer a hundred inputs a second. */
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
#define DOCUMENT_BYTES_MAX (16 * KIB)
#else
#define DOCUMENT_BYTES_MAX (16 * MIB)
#endif

#define PLAIN_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."
#define PLAIN_NAME_BYTES_MAX 100
#define HINT_BYTES 40
#define ID_FORMAT "%010" PRId64 "."

int remote_run_init(struct remote_run *run, struct remote *remote, const char *name,
		    struct error *err)
{
	name = name ? name : "";
	int rc = run_name_check(name, err);
	if (rc < 0)
		return rc;
	*run = (struct remote_run){ .remote = remote, .name = name };
	size_t length = strlen(name);
	if (length > 0 && length <= PLAIN_NAME_BYTES_MAX &&
	    strspn(name, PLAIN_CHARACTERS) == length && name[0] != '.' && name[length - 1] != '.') {
		memcpy(run->folder, name, length);
		return 0;
	}
	size_t at = 0;
	for (; at < length && at < HINT_BYTES; at++)
		run->folder[at] =
			(char)(name[at] != '.' && strchr(PLAIN_CHARACTERS, name[at]) ? name[at]
										     : '_');
	snprintf(run->folder + at, sizeof(run->folder) - at, "~%.32s",
		 sha256_hex(sha256_of(name, length)).text);
	return 0;
}

bool remote_run_in_folder(struct remote_run *run, struct remote *remote, const char *folder)
{
	size_t length = strlen(folder);
	if (length == 0 || length > PLAIN_NAME_BYTES_MAX || folder[0] == '.' ||
	    strspn(folder, PLAIN_CHARACTERS "~") != length)
		return false;
	*run = (struct remote_run){ .remote = remote };
	memcpy(run->folder, folder, length);
	return true;
}

struct object_key object_key(const struct remote_run *run, const char *section, const char *name)
{
	struct object_key key;
	snprintf(key.text, sizeof(key.text), "%s/%s/%s", run->folder, section, name);
	return key;
}

struct object_key commit_object_key(const struct remote_run *run, int64_t id)
{
	struct object_key name;
	snprintf(name.text, sizeof(name.text), ID_FORMAT "commit", id);
	return object_key(run, SECTION_OF_COMMITS, name.text);
}

int section_list(const struct remote_run *run, enum listing_of kind, const char *section,
		 int64_t id, json_t **entries, struct error *err)
{
	char prefix[32] = "";
	if (id)
		snprintf(prefix, sizeof(prefix), ID_FORMAT, id);
	return remote_list(run->remote, kind, object_key(run, section, "").text, prefix, entries,
			   err);
}

int64_t object_name_id(const char *name, const char *suffix)
{
	int64_t id = strtoll(name, NULL, 10);
	char prefix[32];
	size_t length = strlen(name),
	       digits = (size_t)snprintf(prefix, sizeof(prefix), ID_FORMAT, id);
	if (id <= 0 || strncmp(name, prefix, digits) != 0 || length > PLAIN_NAME_BYTES_MAX ||
	    strspn(name, PLAIN_CHARACTERS) != length)
		return 0;
	return !suffix || strcmp(strrchr(name, '.'), suffix) == 0 ? id : 0;
}

struct object_key part_name_text(const struct part_name *name)
{
	struct object_key key;
	snprintf(key.text, sizeof(key.text), ID_FORMAT "%s.%" PRIu32 ".%016" PRIx64 ".part",
		 name->id, name->uuid, name->rank, name->serial);
	return key;
}

bool part_name_parse(const char *text, struct part_name *name)
{
	*name = (struct part_name){ .id = object_name_id(text, ".part") };
	if (!name->id)
		return false;
	const char *uuid = strchr(text, '.') + 1;
	if (strspn(uuid, "0123456789abcdefABCDEF-") != UUID_TEXT_BYTES - 1)
		return false;
	memcpy(name->uuid, uuid, UUID_TEXT_BYTES - 1);
	char *end;
	name->rank = (uint32_t)strtoul(uuid + UUID_TEXT_BYTES, &end, 10);
	name->serial = *end ? strtoull(end + 1, NULL, 16) : 0;
	return strcmp(part_name_text(name).text, text) == 0;
}

struct object_key notice_name(int64_t id, uint64_t nonce)
{
	struct object_key key;
	snprintf(key.text, sizeof(key.text), ID_FORMAT "%016" PRIx64 ".sweep", id, nonce);
	return key;
}

void remote_stamp_put(struct buffer *out, const char *magic, uint32_t features)
{
	buffer_put(out, magic, MAGIC_BYTES);
	buffer_u32(out, FORMAT_VERSION);
	buffer_u32(out, features);
}

int remote_stamp_check(struct cursor *in, const char *magic, uint32_t *features, struct error *err)
{
	const uint8_t *own = cursor_take(in, MAGIC_BYTES);
	uint32_t version = cursor_u32(in);
	*features = cursor_u32(in);
	if (in->overrun || memcmp(own, magic, MAGIC_BYTES) != 0)
		return error_set(err, ERROR_DAMAGED, "it does not begin with %s", magic);
	if (version != FORMAT_VERSION || *features & ~FORMAT_FEATURES)
		return error_set(err, ERROR_UNSUPPORTED,
				 "it has format %" PRIu32 " with features %#" PRIx32
				 ", which ckptd " PACKAGE_VERSION " does not know; upgrade",
				 version, *features);
	return 0;
}

int document_write(struct remote *remote, const char *key, const char *magic, const json_t *json,
		   unsigned flags, struct error *err)
{
	char *text = json_dumps(json, JSON_COMPACT);
	if (!text)
		return error_memory(err);
	struct buffer out = { 0 };
	remote_stamp_put(&out, magic, flags & DOCUMENT_SHARES ? FEATURE_SHARING : 0);
	buffer_put(&out, text, strlen(text));
	free(text);
	struct sha256 digest = sha256_of(out.data, out.size);
	buffer_put(&out, &digest, sizeof(digest));

	struct upload upload = upload_of_buffer(&out);
	upload.exclusive = flags & DOCUMENT_EXCLUSIVE;
	int rc = out.failed ? error_memory(err) : 0;
	if (rc == 0 && out.size > DOCUMENT_BYTES_MAX)
		rc = error_set(err, -E2BIG, "%s would be above the limit of 16 MiB", key);
	if (rc == 0)
		rc = remote->ops->put(remote, key, &upload, err);
	buffer_free(&out);
	return rc;
}

/* The checksum comes first, so that a flipped bit is not taken for a newer version. */
static int document_decode(const uint8_t *bytes, size_t size, const char *magic, json_t **json,
			   struct error *err)
{
	if (size < SHA256_BYTES ||
	    !sha256_matches(bytes, size - SHA256_BYTES, bytes + size - SHA256_BYTES))
		return error_set(err, ERROR_DAMAGED, "it fails its checksum");
	struct cursor in = cursor_over(bytes, size - SHA256_BYTES);
	uint32_t features;
	int rc = remote_stamp_check(&in, magic, &features, err);
	if (rc < 0)
		return rc;
	*json = json_loadb((const char *)in.at, in.left, 0, NULL);
	return *json ? 0 : error_set(err, ERROR_DAMAGED, "it holds no JSON");
}

int document_read(struct remote *remote, const char *key, const char *magic, json_t **json,
		  struct error *err)
{
	/* Only the pages that are filled become resident. */
	struct download download = { 0, DOCUMENT_BYTES_MAX, malloc(DOCUMENT_BYTES_MAX), 0 };
	int rc = download.out ? ERROR_DAMAGED : error_memory(err);
	for (int tries = 0; rc == ERROR_DAMAGED && tries < FETCH_TRIES; tries++) {
		rc = remote->ops->get(remote, key, &download, err);
		if (rc == 0 &&
		    (rc = document_decode(download.out, download.size_bytes, magic, json, err)) < 0)
			error_format_prefix(err, "cannot read %s in %s", key, remote->address);
	}
	free(download.out);
	return rc;
}
