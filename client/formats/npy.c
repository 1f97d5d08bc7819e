/* A magic string, a version, a header that is a Python dict literal, then the elements. */
#include "client/formats/npy.h"
#include "client/formats/numpy_dtype.h"
#include "client/formats/pickle_tree.h"
#include "client/formats/reader.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#define MAGIC "\x93NUMPY"
#define MAGIC_BYTES (sizeof(MAGIC) - 1)
#define PREAMBLE_BYTES 12 /* 10 in version 1, whose header is never shorter than the other 2 */
#define HEADER_BYTES_MAX MIB
#define RECORD_BYTES_MAX MIB

static enum match recognize(const struct probe *probe)
{
	return probe_starts_with(probe, MAGIC) ? MATCH_YES : MATCH_NO;
}

/* The text after a quoted key and its colon; else "". */
static const char *header_value(const char *header, const char *key)
{
	for (const char *at = header; (at = strstr(at, key)); at++) {
		const char *after = at + strlen(key);

		if (at == header || (at[-1] != '\'' && at[-1] != '"') || *after != at[-1])
			continue;
		after += 1 + strspn(after + 1, " ");
		if (*after == ':')
			return after + 1 + strspn(after + 1, " ");
	}
	return "";
}

static bool parse_shape(const char *text, struct shape *shape)
{
	if (*text++ != '(')
		return false;
	for (shape->dims = 0;; shape->dims++) {
		char *end;

		text += strspn(text, " ,L");
		if (*text < '0' || *text > '9' || shape->dims == TENSOR_DIMS_MAX)
			return *text == ')';
		shape->sizes[shape->dims] = strtoumax(text, &end, 10);
		text = end;
	}
}

/* Records of named fields are opaque elements, whose size the data gives. 1 for a fixed size. */
static int parse_element(struct scan *scan, const char *descr, uint64_t data_bytes,
			 struct array *array)
{
	uint64_t count = shape_bytes(&array->shape, 1);
	uint64_t size = count > 0 ? data_bytes / count : 1;
	char text[48] = "";

	if (*descr == '[' && count > 0 && data_bytes % count != 0)
		return scan_fail(scan, FAULT_TRUNCATED,
				 "the %ju bytes after its header are not %ju whole records",
				 (uintmax_t)data_bytes, (uintmax_t)count);
	if (*descr == '[' && size <= RECORD_BYTES_MAX)
		(void)snprintf(text, sizeof(text), "V%ju", (uintmax_t)size);
	else if (*descr == '\'' || *descr == '"')
		(void)snprintf(text, sizeof(text), "%.*s", (int)strcspn(descr + 1, "'\""),
			       descr + 1);
	return numpy_dtype_parse(scan, text, &array->element);
}

static struct storage storage_after(const struct storage *from, uint64_t offset)
{
	struct storage rest = *from;

	if (storage_is_plain(from))
		return storage_slice(from, offset, from->stored_bytes - offset);
	rest.skip_bytes += offset;
	return rest;
}

static struct node *read_data(struct scan *scan, const char *header, struct storage data,
			      uint64_t data_bytes)
{
	const char *descr = header_value(header, "descr");
	struct array array = { .type = "numpy.ndarray",
			       .column_major = *header_value(header, "fortran_order") == 'T' };

	if (!*descr || !parse_shape(header_value(header, "shape"), &array.shape))
		return scan_refuse(scan, FAULT_DAMAGED, "the header lacks a valid descr or shape");
	if (strncmp(descr + 1, "|O", 2) == 0)
		return pickle_tree_read(scan, &data, NULL);

	int rc = parse_element(scan, descr, data_bytes, &array);
	if (rc < 0)
		return NULL;
	if (rc == 0)
		return scan_refuse(scan, FAULT_UNSUPPORTED, "the dtype %.*s is not known",
				   (int)strcspn(descr, ","), descr);

	uint64_t bytes = shape_bytes(&array.shape, array.element.size);
	if (bytes > data_bytes && bytes != UINT64_MAX)
		return scan_refuse(scan, FAULT_TRUNCATED,
				   "the array needs %ju bytes, but only %ju follow its header",
				   (uintmax_t)bytes, (uintmax_t)data_bytes);
	if (storage_is_plain(&data) && bytes <= data_bytes)
		data = storage_slice(&data, 0, bytes);
	return scan_array(scan, &array, &data, NULL);
}

struct node *npy_read(struct scan *scan, const struct storage *from, uint64_t size_bytes)
{
	uint8_t preamble[PREAMBLE_BYTES];

	if (scan_read(scan, from, 0, preamble, sizeof(preamble)) < 0)
		return NULL;

	struct cursor in = cursor_over(preamble + MAGIC_BYTES, sizeof(preamble) - MAGIC_BYTES);
	uint8_t major = cursor_u8(&in), minor = cursor_u8(&in);
	uint64_t header_bytes = major == 1 ? cursor_u16(&in) : cursor_u32(&in);
	uint64_t header_at = sizeof(preamble) - in.left, data_at = header_at + header_bytes;
	if (memcmp(preamble, MAGIC, MAGIC_BYTES) != 0 || header_bytes > HEADER_BYTES_MAX)
		return scan_refuse(scan, FAULT_DAMAGED, "the npy header at byte %ju is bad",
				   (uintmax_t)from->offset);
	if (data_at > size_bytes)
		return scan_refuse(scan, FAULT_TRUNCATED, "the data ends inside the header");

	char *header = scan_check_memory(scan, calloc(1, header_bytes + 1));
	struct node *node = NULL;
	if (header && scan_read(scan, from, header_at, header, header_bytes) == 0 &&
	    scan_version(scan, "npy", scan_printf(scan, "%u.%u", major, minor)) == 0)
		node = read_data(scan, header, storage_after(from, data_at), size_bytes - data_at);
	free(header);
	return node;
}

static int read_npy(struct scan *scan, uint32_t file, struct document *document)
{
	struct storage whole = scan_whole_file(scan, file);

	document->root = npy_read(scan, &whole, whole.stored_bytes);
	return document->root ? 0 : scan_failure(scan);
}

const struct reader npy_reader = { "npy", "NumPy npy", .recognize = recognize, .read = read_npy };
