/* Lists a tar archive, as POSIX and GNU write it: blocks of 512 bytes, with a header in front of
 * each member and zeros at the end. A long name or a large size is in an entry of its own, ahead of
 * the member that it describes. Only regular files and hard links to them count. */
#include "client/formats/archive/archive.h"

#include <inttypes.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>

#define BLOCK_BYTES 512
#define EXTENSION_BYTES_MAX MIB
#define NO_SIZE UINT64_MAX

struct header {
	char name[100], mode[8], uid[8], gid[8], size[12], time[12], checksum[8], type, link[100];
	char magic[8], user[32], group[32], device[16], prefix[155], padding[12];
};

/* What earlier entries have said of the next member. */
struct overrides {
	const char *name, *link;
	uint64_t size_bytes;
};

/* Octal digits or, after a first byte of 0x80, a big-endian number. */
static uint64_t parse_number(const char *field, size_t size)
{
	char text[16];
	uint64_t number;

	if ((uint8_t)field[0] == 0x80) {
		memcpy(&number, field + size - sizeof(number), sizeof(number));
		return __builtin_bswap64(number);
	}
	(void)snprintf(text, sizeof(text), "%.*s", (int)size, field);
	return strtoumax(text, NULL, 8);
}

/* The sum of a block's bytes, which is 0 only for a block of zeros. */
static uint64_t sum_of(const void *bytes, size_t size)
{
	uint64_t sum = 0;

	for (size_t i = 0; i < size; i++)
		sum += ((const uint8_t *)bytes)[i];
	return sum;
}

/* A POSIX record is "LENGTH KEY=VALUE\n", where the length counts all of that. */
static int parse_records(struct scan *scan, char *text, size_t size, struct overrides *next)
{
	for (size_t length; size > 0; text += length, size -= length) {
		char *key;

		length = strtoumax(text, &key, 10);
		if (length > size || length <= (size_t)(key - text) + 1 || *key++ != ' ')
			return scan_fail(scan, FAULT_DAMAGED, "an extended header is bad");
		text[length - 1] = '\0';
		if (strncmp(key, "GNU.sparse.", strlen("GNU.sparse.")) == 0)
			return scan_fail(scan, FAULT_UNSUPPORTED, "it has a sparse member");
		if (strncmp(key, "size=", strlen("size=")) == 0)
			next->size_bytes = strtoumax(key + strlen("size="), NULL, 10);

		const char **field = strncmp(key, "path=", strlen("path=")) == 0 ? &next->name
				     : strncmp(key, "linkpath=", strlen("linkpath=")) == 0
					     ? &next->link
					     : NULL;
		if (field && !(*field = scan_printf(scan, "%s", strchr(key, '=') + 1)))
			return scan_failure(scan);
	}
	return 0;
}

static int read_extension(struct scan *scan, char type, const struct storage *data,
			  struct overrides *next)
{
	struct buffer text = { 0 };

	if (data->stored_bytes > EXTENSION_BYTES_MAX)
		return scan_fail(scan, FAULT_TOO_LARGE, "an extended header is larger than 1 MiB");

	int rc = scan_load(scan, data, &text);
	const char **field = type == 'L' ? &next->name : &next->link;
	if (rc == 0)
		text.data[text.size] = '\0';
	if (rc == 0 && type == 'x')
		rc = parse_records(scan, (char *)text.data, text.size, next);
	else if (rc == 0 && !(*field = scan_printf(scan, "%s", (char *)text.data)))
		rc = scan_failure(scan);
	buffer_free(&text);
	return rc;
}

static int add_member(struct scan *scan, const struct header *header, const struct overrides *next,
		      struct storage data, struct buffer *members)
{
	/* GNU's own format keeps other things where POSIX has the start of a long name. */
	bool has_prefix = header->prefix[0] && header->magic[5] == '\0';
	struct member member = { next->name, .place = data };

	if (!member.name)
		member.name = scan_printf(scan, "%.*s%s%.100s", has_prefix ? 155 : 0,
					  header->prefix, has_prefix ? "/" : "", header->name);
	if (!member.name || scan_expect(scan, 0) < 0)
		return scan_failure(scan);
	if (header->type == '1') {
		const char *link =
			next->link ? next->link : scan_printf(scan, "%.100s", header->link);
		const struct member *earlier = BUFFER_ITEMS(members, struct member);
		size_t count = BUFFER_COUNT(members, struct member);

		if (!link || scan_work(scan, count) < 0)
			return scan_failure(scan);
		while (count > 0 && strcmp(earlier[count - 1].name, link) != 0)
			count--;
		if (count == 0)
			return 0;
		member.place = earlier[count - 1].place;
	}
	member.size_bytes = member.place.stored_bytes;
	buffer_put(members, &member, sizeof(member));
	return 0;
}

/* Only zeros may follow the last member. */
static int check_end(struct scan *scan, const struct storage *whole, uint64_t at)
{
	uint8_t block[BLOCK_BYTES];

	for (size_t size; (size = MIN(whole->stored_bytes - at, sizeof(block))); at += size) {
		if (scan_read(scan, whole, at, block, size) < 0)
			return scan_failure(scan);
		if (sum_of(block, size) > 0)
			return scan_unread(scan, whole->file,
					   "the %ju bytes after the archive are not read",
					   (uintmax_t)(whole->stored_bytes - at));
	}
	return 0;
}

int tar_list(struct scan *scan, uint32_t file, struct buffer *members)
{
	struct storage whole = scan_whole_file(scan, file);
	struct overrides next = { .size_bytes = NO_SIZE };
	struct header header;

	for (uint64_t at = 0;;) {
		if (scan_read(scan, &whole, at, &header, sizeof(header)) < 0)
			return scan_failure(scan);

		uint64_t sum = sum_of(&header, sizeof(header));
		if (sum == 0)
			return check_end(scan, &whole, at);

		/* The checksum counts its own field as spaces. */
		sum += sizeof(header.checksum) * ' ' -
		       sum_of(header.checksum, sizeof(header.checksum));
		if (sum != parse_number(header.checksum, sizeof(header.checksum)))
			return scan_fail(scan, FAULT_DAMAGED,
					 "the header at byte %ju fails its checksum",
					 (uintmax_t)at);

		bool is_extension = header.type && strchr("xLK", header.type);
		uint64_t size = is_extension || next.size_bytes == NO_SIZE
					? parse_number(header.size, sizeof(header.size))
					: next.size_bytes;
		at += BLOCK_BYTES;
		if (!range_fits(at, size, whole.stored_bytes))
			return scan_fail(
				scan, FAULT_TRUNCATED,
				"member \"%.100s\" has %ju bytes, but only %ju follow its header",
				header.name, (uintmax_t)size, (uintmax_t)(whole.stored_bytes - at));

		struct storage data = storage_slice(&whole, at, size);
		int rc = 0;
		if (is_extension)
			rc = read_extension(scan, header.type, &data, &next);
		else if (header.type == 'S')
			rc = scan_fail(scan, FAULT_UNSUPPORTED, "it has a sparse member");
		else if (strchr("017", header.type)) /* This matches the oldest type, NUL, too. */
			rc = add_member(scan, &header, &next, data, members);
		if (rc < 0)
			return rc;
		if (!is_extension)
			next = (struct overrides){ .size_bytes = NO_SIZE };
		at += roundup(size, BLOCK_BYTES);
	}
}
