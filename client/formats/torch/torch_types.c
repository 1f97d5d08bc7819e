/* How PyTorch's pickles name element types and storages. */
#include "client/formats/torch/torch.h"
#include "proto/dtype.h"

#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

static const struct {
	const char *class;
	struct element element;
} storage_classes[] = {
	{ "FloatStorage", { "float32", 4, false } },
	{ "BFloat16Storage", { "bfloat16", 2, false } },
	{ "HalfStorage", { "float16", 2, false } },
	{ "DoubleStorage", { "float64", 8, false } },
	{ "LongStorage", { "int64", 8, false } },
	{ "IntStorage", { "int32", 4, false } },
	{ "ShortStorage", { "int16", 2, false } },
	{ "CharStorage", { "int8", 1, false } },
	{ "ByteStorage", { "uint8", 1, false } },
	{ "UntypedStorage", { "uint8", 1, false } },
	{ "BoolStorage", { "bool", 1, false } },
	{ "ComplexFloatStorage", { "complex64", 8, false } },
	{ "ComplexDoubleStorage", { "complex128", 16, false } },
	{ "QInt8Storage", { "int8", 1, false } },
	{ "QUInt8Storage", { "uint8", 1, false } },
	{ "QInt32Storage", { "int32", 4, false } },
	{ "QUInt4x2Storage", { "uint8", 1, false } },
	{ "QUInt2x4Storage", { "uint8", 1, false } },
};

/* PyTorch's dtypes that NumPy and ml_dtypes lack. */
static const struct element own_dtypes[] = {
	{ "float4_e2m1fn_x2", 1, false },
	{ "bits8", 1, false },
	{ "bits16", 2, false },
	{ "bits1x8", 1, false },
	{ "bits2x4", 1, false },
	{ "bits4x2", 1, false },
	{ "qint8", 1, false },
	{ "quint8", 1, false },
	{ "qint32", 4, false },
};

/* What follows "torch." in a global's name, or NULL. */
static const char *torch_name(const struct value *value)
{
	const char *name = pickle_global(value);

	return strncmp(name, "torch.", strlen("torch.")) == 0 ? name + strlen("torch.") : NULL;
}

bool torch_dtype(const struct value *value, struct element *element)
{
	const char *name = torch_name(value);
	const struct dtype *known = name ? dtype_find(name) : NULL;

	if (known) {
		*element = (struct element){ known->name, known->size, false };
		return true;
	}
	for (size_t i = 0; name && i < COUNT(own_dtypes); i++) {
		if (strcmp(name, own_dtypes[i].dtype) == 0) {
			*element = own_dtypes[i];
			return true;
		}
	}
	return false;
}

static bool storage_element(const struct value *class, struct element *element)
{
	const char *name = torch_name(class) ? strrchr(pickle_global(class), '.') + 1 : NULL;

	for (size_t i = 0; name && i < COUNT(storage_classes); i++) {
		if (strcmp(name, storage_classes[i].class) == 0) {
			*element = storage_classes[i].element;
			return true;
		}
	}
	return false;
}

/* ("storage", class, key, device, element count), and in legacy files a view or None. */
bool torch_storage_id(const struct value *value, struct torch_storage_id *id)
{
	const struct value *fields =
		value_is(value, VALUE_PERSISTENT) ? value->call.arguments : NULL;
	uint64_t count;

	*id = (struct torch_storage_id){ .key = value_text(value_item(fields, 2)),
					 .device = value_item(fields, 3) };
	(void)value_size(value_item(value_item(fields, 5), 1), &id->view_offset);
	return value_equals(value_item(fields, 0), "storage") && *id->key &&
	       storage_element(value_item(fields, 1), &id->element) &&
	       value_size(value_item(fields, 4), &count) &&
	       !__builtin_mul_overflow(count, id->element.size, &id->size_bytes);
}

static int compare_records(const void *left, const void *right)
{
	return strcmp(((const struct torch_record *)left)->key,
		      ((const struct torch_record *)right)->key);
}

void torch_records_sort(struct torch_records *records)
{
	if (records->count > 1)
		qsort(records->items, records->count, sizeof(*records->items), compare_records);
}

struct torch_record *torch_records_find(const struct torch_records *records, const char *key)
{
	struct torch_record wanted = { .key = key };

	return records->count ? bsearch(&wanted, records->items, records->count, sizeof(wanted),
					compare_records)
			      : NULL;
}
