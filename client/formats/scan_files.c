/* Finds files by name and reads bounded ranges of them, for the readers. */
#include "client/formats/scan.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MEASURE_STEP_BYTES (16 * KIB)

const char *scan_name(const struct scan *scan, uint32_t file)
{
	return scan->files->files[file].name;
}

struct storage scan_whole_file(const struct scan *scan, uint32_t file)
{
	return (struct storage){ .file = file,
				 .stored_bytes = scan->files->files[file].size_bytes };
}

const char *name_base(const char *name)
{
	const char *slash = strrchr(name, '/');

	return slash ? slash + 1 : name;
}

bool name_ends_with(const char *name, const char *suffix)
{
	size_t size = strlen(name), suffix_size = strlen(suffix);

	return size >= suffix_size && strcmp(name + size - suffix_size, suffix) == 0;
}

const char *scan_folder_of(struct scan *scan, uint32_t file)
{
	const char *name = scan_name(scan, file);

	return scan_printf(scan, "%.*s", (int)(name_base(name) - name), name);
}

const char *scan_folder_name(struct scan *scan, const char *folder)
{
	return scan_printf(scan, "%.*s", *folder ? (int)strlen(folder) - 1 : 0, folder);
}

/* The first file whose name, cut to `size` bytes, is not before `name`; or, if `past`, is after. */
static uint32_t bisect(const struct scan *scan, const char *name, size_t size, bool past)
{
	uint32_t low = scan->first, high = scan->end;

	while (low < high) {
		uint32_t middle = low + (high - low) / 2;
		int order = strncmp(scan_name(scan, middle), name, size);

		if (order < 0 || (past && order == 0))
			low = middle + 1;
		else
			high = middle;
	}
	return low;
}

uint32_t scan_find(const struct scan *scan, const char *folder, const char *name)
{
	char path[FILE_NAME_BYTES_MAX + 1];

	if ((size_t)snprintf(path, sizeof(path), "%s%s", folder, name) >= sizeof(path))
		return NO_FILE;

	uint32_t file = bisect(scan, path, sizeof(path), false);
	if (file == scan->end || strcmp(scan_name(scan, file), path) != 0)
		return NO_FILE;
	return scan->files->files[file].kind == FILE_REGULAR ? file : NO_FILE;
}

void scan_folder_range(const struct scan *scan, const char *folder, uint32_t *first, uint32_t *end)
{
	*first = bisect(scan, folder, strlen(folder), false);
	*end = bisect(scan, folder, strlen(folder), true);
}

static int compare_name(const void *name, const void *document)
{
	return strcmp(name, ((const struct document *)document)->name);
}

struct document *scan_document(const struct scan *scan, const char *name)
{
	size_t count = BUFFER_COUNT(&scan->documents, struct document);

	return count ? bsearch(name, scan->documents.data, count, sizeof(struct document),
			       compare_name)
		     : NULL;
}

int scan_decode(struct scan *scan, struct decoder *decoder, uint64_t offset, void *out, size_t size,
		size_t *got)
{
	if (!decoder || !out)
		return error_memory(scan->err);

	int rc = decoder_read(decoder, offset, out, size, got, scan->err);
	if (rc < 0 && decoder_met_damage(decoder))
		scan->fault = decoder_met_early_end(decoder) ? FAULT_TRUNCATED : FAULT_DAMAGED;
	return rc;
}

int scan_read(struct scan *scan, const struct storage *from, uint64_t offset, void *out,
	      size_t size)
{
	size_t got = 0;

	if (size == 0)
		return 0;
	if (storage_is_plain(from)) {
		if (range_fits(offset, size, from->stored_bytes))
			return storage_fetch(scan->files, from, offset, out, size, scan->err);
	} else {
		struct decoder *decoder = decoder_new(scan->files, from);
		int rc = scan_decode(scan, decoder, offset, out, size, &got);

		decoder_free(decoder);
		if (rc < 0 || got == size)
			return rc;
	}
	return scan_fail(scan, FAULT_TRUNCATED, "the data ends early, at byte %ju",
			 (uintmax_t)(from->offset + from->stored_bytes));
}

int scan_measure(struct scan *scan, const struct storage *from, uint64_t most, uint64_t *size)
{
	struct decoder *decoder = decoder_new(scan->files, from);
	uint8_t block[MEASURE_STEP_BYTES];
	size_t got = 1;
	int rc = 0;

	for (*size = 0; rc == 0 && got > 0 && *size < most; *size += got)
		rc = scan_decode(scan, decoder, *size, block,
				 most - *size < sizeof(block) ? most - *size : sizeof(block), &got);
	decoder_free(decoder);
	return rc;
}

static int refuse_size(struct scan *scan, const struct storage *from)
{
	return scan_fail(scan, FAULT_TOO_LARGE, "the metadata at byte %ju is larger than %ju MiB",
			 (uintmax_t)from->offset, (uintmax_t)(METADATA_BYTES_MAX / MIB));
}

int scan_size(struct scan *scan, const struct storage *from, uint64_t *size)
{
	int rc = scan_measure(scan, from, METADATA_BYTES_MAX + 1, size);

	return rc == 0 && *size > METADATA_BYTES_MAX ? refuse_size(scan, from) : rc;
}

/* Measures compressed data before it is loaded. Its reader may need twice that much memory. */
static int bound_size(struct scan *scan, const struct storage *from, uint64_t *size)
{
	uint64_t most = scan_room(scan) / 2 + 1;

	*size = from->stored_bytes;
	if (*size > METADATA_BYTES_MAX)
		return refuse_size(scan, from);
	if (from->encoding != STORAGE_DEFLATE && from->encoding != STORAGE_ZSTD)
		return 0;

	int rc = most > METADATA_BYTES_MAX ? scan_size(scan, from, size)
					   : scan_measure(scan, from, most, size);
	return rc < 0 ? rc : scan_afford(scan, 2 * *size);
}

int scan_load(struct scan *scan, const struct storage *from, struct buffer *out)
{
	size_t start = out->size, got = 0;
	uint64_t size;

	int rc = bound_size(scan, from, &size);
	if (rc < 0)
		return rc;

	/* One byte more, so that text can be given its NUL in place. */
	struct decoder *decoder = decoder_new(scan->files, from);
	rc = scan_decode(scan, decoder, 0, buffer_extend(out, size + 1), size, &got);
	decoder_free(decoder);
	out->size = start + got;
	return rc;
}
