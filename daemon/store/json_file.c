/* The file holds two copies, each a stamp, a u32 length, the JSON and a checksum. */
#include "daemon/store/json_file.h"

#include "daemon/store/stamp.h"
#include "proto/limits.h"

#include <stdlib.h>
#include <string.h>

#define JSON_FILE_BYTES_MAX (64 * MIB)

static const char *const magics[SECTIONS] = {
	[SECTION_COMMITS] = "CKPTCMIT",
	[SECTION_RUNS] = "CKPT_RUN",
	[SECTION_DAMAGE] = "CKPTDMGE",
};

static void encode_copy(struct buffer *out, const char *magic, const char *text)
{
	size_t from = out->size;
	stamp_put(out, magic);
	buffer_u32(out, (uint32_t)strlen(text));
	buffer_put(out, text, strlen(text));
	checksum_put(out, from);
}

int json_file_write(struct store *store, struct store_key key, json_t *object, struct error *err)
{
	struct buffer bytes = { 0 };
	struct draft draft = { .fd = -1 };
	char *text = json_dumps(object, JSON_COMPACT);
	for (int copy = 0; text && copy < 2; copy++)
		encode_copy(&bytes, magics[key.section], text);

	int rc = !text || bytes.failed ? error_memory(err) : draft_open(store, &draft, err);
	if (rc < 0)
		goto out;
	rc = bytes.size > JSON_FILE_BYTES_MAX ? -EFBIG
					      : fs_write(draft.fd, bytes.data, bytes.size, 0);
	if (rc < 0) {
		error_format_errno(err, rc, "write");
		rc = store_blame(store, key, err);
		goto out;
	}
	rc = draft_publish(store, &draft, key, err);
	if (rc == 0)
		rc = store_sync(store, key.section, err);
out:
	draft_discard(store, &draft);
	buffer_free(&bytes);
	free(text);
	json_decref(object);
	return rc;
}

static int decode_copy(const uint8_t *bytes, size_t size, const char *magic, json_t **object,
		       struct error *err)
{
	struct cursor in = cursor_over(bytes, size);
	int rc = stamp_check(&in, magic, err);
	if (rc < 0)
		return rc;
	uint32_t text_bytes = cursor_u32(&in);
	const uint8_t *text = cursor_take(&in, (size_t)text_bytes + 8);
	if (!text || !checksum_holds(bytes, size - in.left))
		return error_set(err, ERROR_DAMAGED, "its checksum is wrong");
	*object = json_loadb((const char *)text, text_bytes, 0, NULL);
	return *object ? 0 : error_set(err, ERROR_DAMAGED, "it holds no JSON");
}

static int read_whole(int fd, struct buffer *bytes, struct error *err)
{
	struct fs_status status;
	int rc = fs_stat(fd, "", &status);
	if (rc < 0)
		return error_errno(err, rc, "stat");
	if (status.size_bytes > JSON_FILE_BYTES_MAX)
		return error_set(err, ERROR_DAMAGED, "it is too large");
	if (!buffer_extend(bytes, status.size_bytes))
		return error_memory(err);
	ssize_t size = fs_read(fd, bytes->data, bytes->size, 0);
	if (size < 0)
		return error_errno(err, (int)size, "read");
	bytes->size = (size_t)size;
	return 0;
}

int json_file_read(struct store *store, struct store_key key, json_t **object, struct error *err)
{
	int fd = store_open_file(store, key, err);
	if (fd < 0)
		return fd;
	struct buffer bytes = { 0 };
	int rc = read_whole(fd, &bytes, err);
	if (rc == 0)
		rc = decode_copy(bytes.data, bytes.size, magics[key.section], object, err);
	if (rc == ERROR_DAMAGED && bytes.size > 0) {
		size_t half = bytes.size / 2;
		rc = decode_copy(bytes.data + half, half, magics[key.section], object, err);
	}
	buffer_free(&bytes);
	fs_close(fd);
	return rc < 0 ? store_blame(store, key, err) : 0;
}
