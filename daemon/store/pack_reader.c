/* Reads a pack's table of contents and its records. Every byte is untrusted. */
#include "daemon/store/pack.h"

#include <inttypes.h>
#include <string.h>

/* Smaller records are read through the page cache, whose read-ahead suits them. */
#define DIRECT_BYTES_MIN (64 * KIB)

#define HEADER_BYTES_MAX (RECORD_HEADER_BYTES + DIGEST_BYTES)
#define SCAN_BYTES (256 * KIB)

struct marker {
	uid_t uid;
	uint64_t table_bytes;
};

static int read_marker(int fd, uint64_t offset, struct marker *marker, struct error *err)
{
	uint8_t bytes[PACK_MARKER_BYTES];
	ssize_t size = fs_read(fd, bytes, sizeof(bytes), offset);
	struct cursor in = cursor_over(bytes, size < 0 ? 0 : (size_t)size);
	int rc = stamp_check(&in, PACK_MAGIC, err);
	if (rc < 0)
		return rc;
	struct marker read;
	read.uid = (uid_t)cursor_u64(&in);
	read.table_bytes = cursor_u64(&in);
	if (size != sizeof(bytes) || !checksum_holds(bytes, sizeof(bytes)))
		return error_set(err, ERROR_DAMAGED, "its header is damaged");
	*marker = read;
	return 0;
}

/* True if the table accounts for every byte before it. */
static bool read_table(int fd, uint64_t file_bytes, uint64_t table_bytes, struct buffer *records)
{
	if (table_bytes > (uint64_t)PACK_RECORDS_MAX * HEADER_BYTES_MAX ||
	    table_bytes + 2 * PACK_MARKER_BYTES > file_bytes)
		return false;
	uint64_t table_offset = file_bytes - PACK_MARKER_BYTES - table_bytes;
	struct buffer table = { 0 };
	records->failed = !buffer_extend(&table, table_bytes);
	bool sound = !table.failed &&
		     fs_read(fd, table.data, table.size, table_offset) == (ssize_t)table.size;

	struct record record = { .offset = PACK_MARKER_BYTES };
	for (struct cursor in = cursor_over(table.data, table.size); sound && in.left > 0;) {
		sound = record_decode(&in, &record);
		buffer_put(records, &record, sizeof(record));
		record.offset += record_bytes(&record);
	}
	buffer_free(&table);
	return sound && record.offset == table_offset;
}

/* The next sound header at or after record->offset whose body the file holds. */
static bool find_record(int fd, uint64_t file_bytes, uint8_t *scratch, struct record *record)
{
	for (size_t want = HEADER_BYTES_MAX; record->offset < file_bytes; want = SCAN_BYTES) {
		ssize_t size = fs_read(fd, scratch, want, record->offset);
		size_t starts = want - HEADER_BYTES_MAX + 1;
		for (size_t at = 0; at < starts && (ssize_t)at < size; at++) {
			struct cursor in = cursor_over(scratch + at, (size_t)size - at);
			if (record_decode(&in, record) &&
			    record->offset + at + record_bytes(record) <= file_bytes) {
				record->offset += at;
				return true;
			}
		}
		record->offset += starts;
	}
	return false;
}

/* Salvages records by walking from header to header, searching past any that is damaged. It may
 * mistake an entry of the table of contents for a record, which then fails its checks when read. */
static void scan_records(int fd, uint64_t file_bytes, struct buffer *records)
{
	struct buffer scratch = { 0 };
	records->size = 0;
	records->failed |= !buffer_extend(&scratch, SCAN_BYTES);
	struct record record = { .offset = PACK_MARKER_BYTES };
	while (!records->failed && find_record(fd, file_bytes, scratch.data, &record)) {
		const struct record *first = BUFFER_ITEMS(records, struct record);
		if (records->size > 0 && memcmp(&first->digest, &record.digest, DIGEST_BYTES) == 0)
			break; /* the table begins */
		buffer_put(records, &record, sizeof(record));
		record.offset += record_bytes(&record);
	}
	buffer_free(&scratch);
}

static int read_contents(int fd, struct pack_contents *contents, struct error *err)
{
	struct fs_status status;
	int rc = fs_stat(fd, "", &status);
	if (rc < 0)
		return error_errno(err, rc, "stat");

	struct marker marker;
	uint64_t size = status.size_bytes;
	rc = read_marker(fd, size < PACK_MARKER_BYTES ? 0 : size - PACK_MARKER_BYTES, &marker, err);
	contents->whole = rc == 0 && read_table(fd, size, marker.table_bytes, &contents->records);
	if (rc == ERROR_DAMAGED)
		rc = read_marker(fd, 0, &marker, err);
	if (rc < 0)
		return rc;
	contents->uid = marker.uid;
	if (!contents->whole)
		scan_records(fd, size, &contents->records);
	return contents->records.failed ? error_memory(err) : 0;
}

int pack_read_contents(struct store *store, uint64_t number, struct pack_contents *contents,
		       struct error *err)
{
	struct store_key key = STORE_KEY(SECTION_PACKS, number);
	*contents = (struct pack_contents){ .number = number };
	int fd = store_open_file(store, key, err);
	if (fd < 0)
		return fd;
	int rc = read_contents(fd, contents, err);
	fs_close(fd);
	if (rc == 0)
		return 0;
	buffer_free(&contents->records);
	return store_blame(store, key, err);
}

void pack_reader_rest(struct pack_reader *reader)
{
	if (reader->number)
		fs_close(reader->fd);
	reader->number = 0;
}

static int open_pack(struct pack_reader *reader, uint64_t number, bool direct, struct error *err)
{
	if (reader->number != number) {
		pack_reader_rest(reader);
		reader->fd = store_open_file(reader->store, STORE_KEY(SECTION_PACKS, number), err);
		if (reader->fd < 0)
			return reader->fd;
		reader->number = number;
		reader->direct = false;
	}
	if (reader->direct != direct)
		fs_set_direct(reader->fd, direct);
	reader->direct = direct;
	return 0;
}

int pack_read_record(struct pack_reader *reader, uint64_t number, uint64_t offset, size_t size,
		     struct record *record, const uint8_t **body, struct error *err)
{
	bool direct = size >= DIRECT_BYTES_MIN;
	int rc = open_pack(reader, number, direct, err);
	if (rc < 0)
		return rc;

	size_t skip = direct ? offset % FS_BLOCK_BYTES : 0;
	size_t span = direct ? fs_round_up(skip + size) : size;
	ssize_t got = size > RECORD_BYTES_MAX
			      ? 0
			      : fs_read(reader->fd, reader->block, span, offset - skip);
	struct cursor in = cursor_over(reader->block + skip, size);
	if (got < 0)
		rc = error_errno(err, (int)got, "read byte %" PRIu64, offset);
	else if ((size_t)got < skip + size)
		rc = error_set(err, ERROR_DAMAGED, "the file ends before byte %" PRIu64,
			       offset + size);
	else if (!record_decode(&in, record) || record_bytes(record) != size)
		rc = error_set(err, ERROR_DAMAGED, "the header at byte %" PRIu64 " is wrong",
			       offset);
	if (rc < 0)
		return store_blame(reader->store, STORE_KEY(SECTION_PACKS, number), err);
	record->offset = offset;
	*body = in.at;
	return 0;
}
