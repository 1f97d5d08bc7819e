/* Reads a zip's central directory. Sizes come from there alone, because PyTorch and NumPy leave
 * those in the local headers unset. */
#include "client/formats/zip.h"

#include <sys/param.h>

#define LOCAL_MAGIC 0x04034b50
#define LOCAL_BYTES 30
#define LOCAL_NAME_SIZE_AT 26
#define ENTRY_MAGIC 0x02014b50
#define ENTRY_BYTES 46
#define END_BYTES 22
#define COMMENT_BYTES_MAX 65535
#define LOCATOR_MAGIC 0x07064b50
#define LOCATOR_BYTES 20
#define END64_MAGIC 0x06064b50
#define END64_BYTES 56
#define EXTRA_ZIP64 1
#define FLAG_ENCRYPTED 1
#define METHOD_STORED 0
#define METHOD_DEFLATE 8
#define MEMBERS_MAX (BLOBS_MAX + 64) /* PyTorch adds a few that are no arrays */

struct directory {
	uint64_t count, offset, size_bytes;
	uint64_t end_bytes;	 /* of the records that follow it */
	uint64_t trailing_bytes; /* after those, and the archive's comment */
};

bool zip_begins_with_member(const struct probe *probe, const char *suffix)
{
	struct cursor in = cursor_over(probe->head + LOCAL_NAME_SIZE_AT, 2);
	size_t size = cursor_u16(&in), suffix_size = strlen(suffix);

	return probe_starts_with(probe, "PK\3\4") && size >= suffix_size &&
	       LOCAL_BYTES + size <= probe->head_bytes &&
	       memcmp(probe->head + LOCAL_BYTES + size - suffix_size, suffix, suffix_size) == 0;
}

/* 1 if the end record lies in the last `size` bytes. */
static int search_end(struct zip *zip, uint64_t size, uint64_t *end)
{
	uint64_t total = zip->span.stored_bytes;
	struct buffer tail = { 0 };

	size = size < total ? size : total;
	struct storage range = storage_slice(&zip->span, total - size, size);
	int rc = scan_load(zip->scan, &range, &tail);
	for (size_t back = END_BYTES; rc == 0 && back <= size; back++) {
		if (memcmp(tail.data + size - back, "PK\5\6", 4) == 0) {
			*end = total - back;
			rc = 1;
		}
	}
	buffer_free(&tail);
	return rc;
}

static int read_end64(struct zip *zip, uint64_t end, struct directory *directory)
{
	uint8_t bytes[END64_BYTES];

	if (end < LOCATOR_BYTES)
		return 0;

	int rc = scan_read(zip->scan, &zip->span, end - LOCATOR_BYTES, bytes, LOCATOR_BYTES);
	struct cursor in = cursor_over(bytes, LOCATOR_BYTES);
	if (rc < 0 || cursor_u32(&in) != LOCATOR_MAGIC)
		return rc;
	cursor_take(&in, 4);

	/* The locator counts from the start of its own archive, which may follow another. */
	uint64_t stated = cursor_u64(&in);
	uint64_t at = end - MIN(end, LOCATOR_BYTES + END64_BYTES);
	rc = scan_read(zip->scan, &zip->span, at, bytes, END64_BYTES);
	if (rc == 0 && memcmp(bytes, "PK\6\6", 4) != 0)
		rc = scan_read(zip->scan, &zip->span, stated, bytes, END64_BYTES);
	if (rc < 0)
		return rc;

	in = cursor_over(bytes, END64_BYTES);
	if (cursor_u32(&in) != END64_MAGIC)
		return scan_fail(zip->scan, FAULT_DAMAGED,
				 "the zip64 end record is not where its locator says");
	uint64_t rest_bytes = cursor_u64(&in); /* of the record, after its first 12 */
	directory->end_bytes += MAX(12 + rest_bytes, END64_BYTES) + LOCATOR_BYTES;
	cursor_take(&in, 20);
	directory->count = cursor_u64(&in);
	directory->size_bytes = cursor_u64(&in);
	directory->offset = cursor_u64(&in);
	return 0;
}

static int refuse_cut(struct zip *zip)
{
	return scan_fail(zip->scan, FAULT_TRUNCATED,
			 "the archive ends at byte %ju without its zip directory, which is "
			 "written last",
			 (uintmax_t)(zip->span.offset + zip->span.stored_bytes));
}

static int find_directory(struct zip *zip, struct directory *directory)
{
	uint8_t bytes[END_BYTES];
	uint64_t end = 0;

	int rc = search_end(zip, END_BYTES, &end);
	if (rc == 0)
		rc = search_end(zip, END_BYTES + COMMENT_BYTES_MAX, &end);
	if (rc == 0)
		rc = refuse_cut(zip);
	if (rc > 0)
		rc = scan_read(zip->scan, &zip->span, end, bytes, sizeof(bytes));
	if (rc < 0)
		return rc;

	struct cursor in = cursor_over(bytes + 10, sizeof(bytes) - 10);
	directory->count = cursor_u16(&in);
	directory->size_bytes = cursor_u32(&in);
	directory->offset = cursor_u32(&in);

	uint64_t left = zip->span.stored_bytes - end;
	uint64_t comment_bytes = cursor_u16(&in);
	directory->end_bytes = MIN(left, END_BYTES + comment_bytes);
	directory->trailing_bytes = left - directory->end_bytes;
	return read_end64(zip, end, directory);
}

/* The zip64 field holds, in this order, only the values that overflowed. */
static bool widen(struct zip_member *member, struct cursor extras)
{
	uint64_t *fields[] = { &member->size_bytes, &member->stored_bytes, &member->header_offset };

	while (extras.left >= 4) {
		uint16_t id = cursor_u16(&extras), size = cursor_u16(&extras);
		const uint8_t *bytes = cursor_take(&extras, size);

		if (extras.overrun)
			break;
		if (id != EXTRA_ZIP64)
			continue;

		struct cursor in = cursor_over(bytes, size);
		for (size_t i = 0; i < 3; i++)
			if (*fields[i] == UINT32_MAX)
				*fields[i] = cursor_u64(&in);
		return !in.overrun;
	}
	return true;
}

static int read_entry(struct zip *zip, struct cursor *in, struct zip_member *member)
{
	uint32_t magic = cursor_u32(in);

	cursor_take(in, 4);
	member->flags = cursor_u16(in);
	member->method = cursor_u16(in);
	cursor_take(in, 4);
	member->crc = cursor_u32(in);
	member->stored_bytes = cursor_u32(in);
	member->size_bytes = cursor_u32(in);
	uint16_t name_size = cursor_u16(in);
	uint16_t extras_size = cursor_u16(in);
	uint16_t comment_size = cursor_u16(in);
	cursor_take(in, 8);
	member->header_offset = cursor_u32(in);
	const uint8_t *name = cursor_take(in, name_size);
	const uint8_t *extras = cursor_take(in, extras_size);
	cursor_take(in, comment_size);

	if (in->overrun || magic != ENTRY_MAGIC || !widen(member, cursor_over(extras, extras_size)))
		return scan_fail(zip->scan, FAULT_DAMAGED, "entry %zu of the zip directory is bad",
				 (size_t)(member - zip->members));
	member->name = arena_copy(&zip->arena, name, name_size);
	return member->name ? 0 : error_memory(zip->scan->err);
}

/* The archive that was found begins at `start`. Either another archive ends there, or this one is a
 * member of an archive that has lost its own end. */
static int blame_earlier_bytes(struct zip *zip, uint64_t start)
{
	uint8_t magic[4];

	if (scan_read(zip->scan, &zip->span, start - MIN(start, END_BYTES), magic, sizeof(magic)) <
	    0)
		return scan_failure(zip->scan);
	if (memcmp(magic, "PK\5\6", sizeof(magic)) != 0)
		return refuse_cut(zip);
	return scan_fail(
		zip->scan, FAULT_UNSUPPORTED,
		"its last archive leaves out %ju bytes, as when several were written end to end",
		(uintmax_t)start);
}

int zip_open(struct zip *zip, struct scan *scan, const struct storage *span)
{
	struct directory directory;
	struct buffer entries = { 0 };

	*zip = (struct zip){ .scan = scan, .span = *span };
	int rc = find_directory(zip, &directory);
	if (rc < 0)
		return rc;
	if (!range_fits(directory.offset, directory.size_bytes, span->stored_bytes) ||
	    directory.count > directory.size_bytes / ENTRY_BYTES)
		return scan_fail(
			scan, FAULT_DAMAGED,
			"the zip directory, of %ju entries at byte %ju, does not fit the file",
			(uintmax_t)directory.count, (uintmax_t)directory.offset);
	if (directory.count > MEMBERS_MAX)
		return scan_fail(scan, FAULT_TOO_LARGE, "the archive has more than %u arrays",
				 BLOBS_MAX);

	/* Offsets count from an archive's start, so those of a second one point into the first. */
	uint64_t end = directory.offset + directory.size_bytes + directory.end_bytes;
	if (end < span->stored_bytes - directory.trailing_bytes)
		return blame_earlier_bytes(zip,
					   span->stored_bytes - directory.trailing_bytes - end);

	struct storage range = storage_slice(span, directory.offset, directory.size_bytes);
	rc = scan_load(scan, &range, &entries);
	if (rc == 0) {
		zip->members = arena_array(&zip->arena, directory.count + 1, sizeof(*zip->members));
		rc = zip->members ? 0 : error_memory(scan->err);
	}

	struct cursor in = cursor_over(entries.data, entries.size);
	while (rc == 0 && zip->count < directory.count)
		rc = read_entry(zip, &in, &zip->members[zip->count++]);
	if (rc == 0 && in.left > 0)
		rc = scan_fail(scan, FAULT_DAMAGED,
			       "the zip directory has more entries than the %zu that it states",
			       zip->count);
	zip->trailing_bytes = directory.trailing_bytes;
	buffer_free(&entries);
	return rc;
}

void zip_close(struct zip *zip)
{
	arena_free(&zip->arena);
}

int zip_locate(struct zip *zip, const struct zip_member *member, struct storage *data)
{
	uint8_t header[LOCAL_BYTES] = { 0 };
	bool deflated = member->method == METHOD_DEFLATE;

	if ((!deflated && member->method != METHOD_STORED) || (member->flags & FLAG_ENCRYPTED))
		return scan_fail(
			zip->scan, FAULT_UNSUPPORTED,
			"member \"%.200s\" is encrypted, or compressed by other than deflate",
			member->name);
	if (range_fits(member->header_offset, LOCAL_BYTES, zip->span.stored_bytes)) {
		int rc = scan_read(zip->scan, &zip->span, member->header_offset, header,
				   sizeof(header));
		if (rc < 0)
			return rc;
	}

	struct cursor in = cursor_over(header, sizeof(header));
	uint32_t magic = cursor_u32(&in);
	cursor_take(&in, LOCAL_NAME_SIZE_AT - 4);
	uint64_t offset = member->header_offset + LOCAL_BYTES + cursor_u16(&in);
	offset += cursor_u16(&in);
	if (magic != LOCAL_MAGIC ||
	    !range_fits(offset, member->stored_bytes, zip->span.stored_bytes) ||
	    (!deflated && member->stored_bytes != member->size_bytes))
		return scan_fail(
			zip->scan, FAULT_DAMAGED,
			"member \"%.200s\" is not at byte %ju, where the zip directory puts it",
			member->name, (uintmax_t)member->header_offset);
	zip->located_bytes += member->stored_bytes;
	if (zip->located_bytes > zip->span.stored_bytes)
		return scan_fail(zip->scan, FAULT_DAMAGED,
				 "the zip directory makes members overlap");

	*data = storage_encoded(storage_slice(&zip->span, offset, member->stored_bytes),
				deflated ? STORAGE_DEFLATE : STORAGE_RAW);

	/* PyTorch can be told to compute none, and then writes 0. */
	if (member->crc == 0 || data->memory)
		return 0;
	return scan_checksum(zip->scan,
			     (struct checksum){ member->name, *data, .crc = member->crc });
}

int zip_check_end(struct zip *zip)
{
	if (zip->trailing_bytes == 0)
		return 0;
	return scan_unread(zip->scan, zip->span.file,
			   "the %ju bytes after the archive are not read",
			   (uintmax_t)zip->trailing_bytes);
}

int zip_check_used(struct zip *zip, const struct zip_member *member, uint64_t used)
{
	if (used >= member->size_bytes)
		return 0;
	return scan_unread(zip->scan, zip->span.file,
			   "the last %ju bytes of member \"%.200s\" are not read",
			   (uintmax_t)(member->size_bytes - used), member->name);
}

int zip_add_bytes(struct zip *zip, const struct zip_member *member, const char *key,
		  struct node *root)
{
	struct storage data;

	/* An archive that was packed again by hand has entries for its folders. */
	if (member->size_bytes == 0 && name_ends_with(member->name, "/"))
		return 0;
	if (!node_has_keys(root))
		return zip_check_used(zip, member, 0);

	int rc = zip_locate(zip, member, &data);
	return rc < 0 ? rc
		      : scan_put(
				zip->scan, root, key,
				scan_stored_text(zip->scan, NODE_BYTES, &data, member->size_bytes));
}
