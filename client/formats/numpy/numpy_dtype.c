/* Maps NumPy's types to those of proto/dtype.h. Any other keeps a name that numpy.dtype() takes. */
#include "client/formats/numpy/numpy_dtype.h"
#include "proto/dtype.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define ITEM_SIZE_MAX (1U << 20)
#define UCS4_BYTES 4

static const char *number_prefix(char kind)
{
	switch (kind) {
	case 'f':
		return "float";
	case 'i':
		return "int";
	case 'u':
		return "uint";
	case 'c':
		return "complex";
	case 'M':
		return "datetime";
	case 'm':
		return "timedelta";
	default:
		return NULL;
	}
}

static bool use_known(const char *name, struct element *element)
{
	const struct dtype *known = dtype_find(name);

	if (known) {
		element->dtype = known->name;
		element->size = known->size;
	}
	return known;
}

/* ml_dtypes gives a byte to each element of its types of up to 8 bits. */
static bool is_narrow_number(const char *name)
{
	static const char *const prefixes[] = { "float8_", "float6_", "float4_" };

	for (size_t i = 0; i < sizeof(prefixes) / sizeof(prefixes[0]); i++)
		if (strncmp(name, prefixes[i], strlen(prefixes[i])) == 0)
			return true;
	name += *name == 'u';
	return strcmp(name, "int4") == 0 || strcmp(name, "int2") == 0;
}

int numpy_dtype_parse(struct scan *scan, const char *text, struct element *element)
{
	char name[48], *unit;

	/* NumPy writes ml_dtypes' bfloat16 so, and its own opaque types without a byte order. */
	if (strcmp(text, "<V2") == 0)
		text = "bfloat16";
	element->big_endian = *text == '>';
	if (*text && strchr("<>|=", *text))
		text++;
	if (use_known(strcmp(text, "b1") == 0 ? "bool" : text, element))
		return 1;
	if (is_narrow_number(text)) {
		*element = (struct element){ scan_printf(scan, "%.32s", text), 1, false };
		return element->dtype ? 1 : scan_failure(scan);
	}
	if (!text[0] || text[1] < '1' || text[1] > '9')
		return 0;

	unsigned long size = strtoul(text + 1, &unit, 10);
	bool is_time = *text == 'M' || *text == 'm';
	if (size > ITEM_SIZE_MAX || (*unit && !is_time) || strlen(unit) > 16)
		return 0;
	if (number_prefix(*text))
		(void)snprintf(name, sizeof(name), "%s%lu%s", number_prefix(*text), 8 * size, unit);
	else if (strchr("SV", *text) || (*text == 'U' && !element->big_endian))
		(void)snprintf(name, sizeof(name), "%c%lu", *text, size);
	else
		return 0;
	if (use_known(name, element))
		return 1;

	element->size = (uint32_t)(*text == 'U' ? UCS4_BYTES * size : size);
	element->dtype = scan_printf(scan, "%s", name);
	return element->dtype ? 1 : scan_failure(scan);
}
