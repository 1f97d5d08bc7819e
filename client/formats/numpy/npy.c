/* Reads npy: a magic string, a version, a header that is a Python dict literal, then the
 * elements. */
#include "client/formats/numpy/npy.h"
#include "client/formats/numpy/numpy_dtype.h"
#include "client/formats/pickle/pickle_tree.h"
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

/* Parses a shape and moves `*text` past it. With too many sizes it fails, and `dims` is then above
 * TENSOR_DIMS_MAX. */
static bool parse_shape(const char **text, struct shape *shape)
{
	if (**text != '(')
		return false;
	++*text;
	for (shape->dims = 0;; shape->dims++) {
		char *end;

		*text += strspn(*text, " ,L");
		if (**text < '0' || **text > '9')
			return **text && *(*text)++ == ')' && shape->dims <= TENSOR_DIMS_MAX;

		uint64_t size = strtoumax(*text, &end, 10);
		if (shape->dims < TENSOR_DIMS_MAX)
			shape->sizes[shape->dims] = size;
		*text = end;
	}
}

/* Moves past a quoted string, and gives its first letter; NULL if there is none. */
static const char *skip_string(const char **text)
{
	const char *start = *text, *at = start + 1;

	if (*start != '\'' && *start != '"')
		return NULL;
	for (; *at && *at != *start; at++)
		at += *at == '\\' && at[1];
	*text = at + (*at != '\0');
	return *at ? start + 1 : NULL;
}

/* Moves past the letter, if it comes next, and past the commas and spaces around it. */
static bool skip_letter(const char **text, char letter)
{
	*text += strspn(*text, " ,");
	if (**text != letter)
		return false;
	*text += 1 + strspn(*text + 1, " ,");
	return true;
}

/* A field's name may be a pair, with a title. */
static bool skip_name(const char **text)
{
	if (!skip_letter(text, '('))
		return skip_string(text);
	if (!skip_string(text))
		return false;
	*text += strspn(*text, " ,");
	return skip_string(text) && skip_letter(text, ')');
}

/* The element size of a type such as '<f4', or of a list of fields such as [('a', '<f4', (2,)),
 * ('b', [...])], which lists its padding too. Above RECORD_BYTES_MAX if the text is neither. */
static uint64_t measure_type(const char **text, unsigned depth, bool *has_objects)
{
	uint64_t total = 0;

	if (!skip_letter(text, '[')) {
		const char *type = skip_string(text);

		if (!type || !*type || !type[1])
			return UINT64_MAX;
		*has_objects |= type[1] == 'O';
		total = strtoumax(type + 2, NULL, 10);
		return type[1] == 'U' && total <= RECORD_BYTES_MAX ? 4 * total : total;
	}
	while (total <= RECORD_BYTES_MAX && !skip_letter(text, ']')) {
		struct shape shape = { 0 };

		if (depth == NESTING_MAX || !skip_letter(text, '(') || !skip_name(text))
			return UINT64_MAX;

		uint64_t size = measure_type(text, depth + 1, has_objects);
		*text += strspn(*text, " ,");
		if (size > RECORD_BYTES_MAX || (**text == '(' && !parse_shape(text, &shape)) ||
		    !skip_letter(text, ')'))
			return UINT64_MAX;
		size = shape_bytes(&shape, (uint32_t)size);
		total = size > RECORD_BYTES_MAX ? size : total + size;
	}
	return total;
}

/* Records of named fields are opaque elements. 1 for a fixed size. */
static int parse_element(struct scan *scan, const char *descr, uint64_t size,
			 struct element *element)
{
	char text[48] = "";

	if (*descr == '[' && size <= RECORD_BYTES_MAX)
		(void)snprintf(text, sizeof(text), "V%ju", (uintmax_t)size);
	else if (*descr == '\'' || *descr == '"')
		(void)snprintf(text, sizeof(text), "%.*s", (int)strcspn(descr + 1, "'\""),
			       descr + 1);
	return numpy_dtype_parse(scan, text, element);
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
			      uint64_t data_bytes, uint64_t *used)
{
	const char *descr = header_value(header, "descr"), *after_descr = descr;
	const char *shape = header_value(header, "shape");
	struct array array = { .type = "numpy.ndarray",
			       .column_major = *header_value(header, "fortran_order") == 'T' };

	bool has_shape = parse_shape(&shape, &array.shape), has_objects = false;
	if (scan_check_dims(scan, array.shape.dims) < 0)
		return NULL;
	if (!*descr || !has_shape)
		return scan_refuse(scan, FAULT_DAMAGED, "the header lacks a valid descr or shape");

	uint64_t element_size = measure_type(&after_descr, 0, &has_objects);
	if (has_objects)
		return pickle_tree_read(scan, &data, NULL, used);

	int rc = parse_element(scan, descr, element_size, &array.element);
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
	*used = bytes;
	return scan_array(scan, &array, &data, NULL);
}

struct node *npy_read(struct scan *scan, const struct storage *from, uint64_t size_bytes,
		      uint64_t *used)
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
		node = read_data(scan, header, storage_after(from, data_at), size_bytes - data_at,
				 used);
	free(header);
	if (node)
		*used += data_at;
	return node;
}

static struct node *read_npy(struct scan *scan, const struct storage *from, uint64_t *size)
{
	return npy_read(scan, from, from->stored_bytes, size);
}

const struct reader npy_reader = { "npy", "NumPy npy", .recognize = recognize,
				   .read_value = read_npy };
