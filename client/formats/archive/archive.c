/* Lists the members of zip and gzip files, and gives the members of any archive their names. */
#include "client/formats/archive/archive.h"
#include "client/formats/zip.h"

#include <stdlib.h>

#define TAR_MAGIC_AT 257

static int list_zip(struct scan *scan, uint32_t file, struct buffer *members)
{
	struct storage whole = scan_whole_file(scan, file);
	size_t checksums_size = scan->checksums.size;
	struct zip zip;

	int rc = zip_open(&zip, scan, &whole);
	for (size_t i = 0; rc == 0 && i < zip.count; i++) {
		const struct zip_member *entry = &zip.members[i];
		struct member member = { .size_bytes = entry->size_bytes, .crc = entry->crc };

		if (name_ends_with(entry->name, "/"))
			continue;
		rc = zip_locate(&zip, entry, &member.place);
		if (rc == 0 && !storage_is_plain(&member.place)) {
			if (scan->files->raw_only)
				continue;
			rc = scan_inflate(scan, member.size_bytes);
		}
		if (rc == 0 && !(member.name = scan_printf(scan, "%s", entry->name)))
			rc = scan_failure(scan);
		buffer_put(members, &member, sizeof(member));
	}
	/* archive_open lists the CRCs anew, as those of the members' own files. */
	scan->checksums.size = checksums_size;
	if (rc == 0)
		rc = zip_check_end(&zip);
	zip_close(&zip);
	return rc;
}

/* Only a pass over the stream tells its size, since the trailer has just the low 32 bits. That pass
 * also checks the CRC. */
static int list_gzip(struct scan *scan, uint32_t file, struct buffer *members)
{
	struct member member = {
		.name = "", .place = storage_encoded(scan_whole_file(scan, file), STORAGE_GZIP)
	};

	if (scan->files->raw_only)
		return 0;

	int rc = scan_measure(scan, &member.place, scan_inflation_room(scan) + 1,
			      &member.size_bytes);
	buffer_put(members, &member, sizeof(member));
	return rc < 0 ? rc : scan_inflate(scan, member.size_bytes);
}

const struct archive_format *archive_recognize(const struct probe *probe)
{
	static const struct archive_format tar = { "tar", false, tar_list },
					   zip = { "zip", false, list_zip },
					   gzip = { "gzip", true, list_gzip };

	if (memcmp(probe->head + TAR_MAGIC_AT, "ustar", strlen("ustar")) == 0)
		return &tar;
	if (probe_starts_with(probe, "PK\3\4"))
		return &zip;

	/* joblib compresses to zlib's own wrapper, whose two bytes are too weak a sign alone. */
	bool is_zlib = probe->head[0] == 0x78 && (0x7800 + probe->head[1]) % 31 == 0 &&
		       (name_promises_checkpoint(probe->name) || name_ends_with(probe->name, ".z"));
	return is_zlib || probe_starts_with(probe, "\x1f\x8b\x08") ? &gzip : NULL;
}

static int compare_members(const void *left, const void *right)
{
	const struct member *a = left, *b = right;
	int order = strcmp(a->name, b->name);

	return order ? order : (a->position > b->position) - (a->position < b->position);
}

/* Sorts the members and gives their number. Of several with one name the last stays, as it does
 * when the archive is unpacked. The attributes that macOS adds to a zip are left out. */
static size_t sort_members(struct member *members, size_t count)
{
	size_t kept = 0;

	for (size_t i = 0; i < count; i++) {
		while (members[i].name[0] == '/' || strncmp(members[i].name, "./", 2) == 0)
			members[i].name++;
		members[i].position = (uint32_t)i;
	}
	qsort(members, count, sizeof(*members), compare_members);
	for (size_t i = 0; i < count; i++)
		if ((i + 1 == count || strcmp(members[i].name, members[i + 1].name) != 0) &&
		    strncmp(members[i].name, "__MACOSX/", strlen("__MACOSX/")) != 0)
			members[kept++] = members[i];
	return kept;
}

int archive_open(struct scan *scan, const struct archive_format *format, uint32_t file,
		 const char *prefix, uint32_t *first, uint32_t *end)
{
	struct buffer list = { 0 };

	int rc = format->list(scan, file, &list);
	if (rc == 0 && list.failed)
		rc = error_memory(scan->err);

	struct member *members = BUFFER_ITEMS(&list, struct member);
	size_t count = BUFFER_COUNT(&list, struct member), top_size = 0;
	count = rc == 0 && count > 0 ? sort_members(members, count) : 0;
	if (count > 0 && strchr(members->name, '/')) {
		top_size = strcspn(members->name, "/") + 1;
		if (strncmp(members->name, members[count - 1].name, top_size) != 0)
			top_size = 0;
	}
	for (size_t i = 0; rc == 0 && i < count; i++) {
		const char *path = members[i].name + top_size;

		if (strlen(prefix) + strlen(path) > FILE_NAME_BYTES_MAX)
			rc = scan_fail(scan, FAULT_TOO_LARGE,
				       "a member's name is longer than %d bytes",
				       FILE_NAME_BYTES_MAX);
		else if (scan_expect(scan, 0) < 0 ||
			 !(members[i].name = scan_printf(scan, "%s%s", prefix, path)))
			rc = scan_failure(scan);
	}
	if (rc == 0)
		rc = members_add(scan, members, count, first);
	for (uint32_t i = 0; rc == 0 && i < count; i++)
		if (members[i].crc)
			rc = scan_checksum(scan,
					   (struct checksum){ members[i].name,
							      scan_whole_file(scan, *first + i),
							      .crc = members[i].crc });
	*end = scan->files->count;
	buffer_free(&list);
	return rc;
}
