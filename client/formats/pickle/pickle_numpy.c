/* NumPy's arrays and scalars, and JAX's arrays, which wrap them. Their bytes stay in the file. */
#include "client/formats/numpy/numpy_dtype.h"
#include "client/formats/pickle/pickle_tree.h"
#include "proto/dtype.h"

#include <stdio.h>
#include <string.h>

#define UNIT_BYTES_MAX 4
#define DTYPE_HAS_OBJECTS 1 /* among the flags in a dtype's state */

/* What follows "numpy.core." or, from NumPy 2, "numpy._core."; else "". */
static const char *core_name(const char *name)
{
	static const char *const prefixes[] = { "numpy._core.", "numpy.core." };

	for (size_t i = 0; i < 2; i++)
		if (strncmp(name, prefixes[i], strlen(prefixes[i])) == 0)
			return name + strlen(prefixes[i]);
	return "";
}

/* The state of a datetime's dtype ends in (metadata, (unit, count, ...)). */
static int time_unit(struct unpickler *unpickler, const struct value *state, char *out, size_t size)
{
	const struct value *unit = value_item(value_item(state, 8), 1);
	char name[UNIT_BYTES_MAX + 1] = "";
	struct storage storage;
	uint64_t count;

	if (!pickle_bytes(unpickler, value_item(unit, 0), &storage) ||
	    storage.stored_bytes > UNIT_BYTES_MAX || !value_size(value_item(unit, 1), &count))
		return 0;

	int rc = scan_read(unpickler->scan, &storage, 0, name, storage.stored_bytes);
	if (count == 1)
		(void)snprintf(out, size, "[%s]", name);
	else
		(void)snprintf(out, size, "[%ju%s]", (uintmax_t)count, name);
	return rc;
}

/* numpy.dtype("f4" or an ml_dtypes class), with the byte order in its state. 1 if it is one. */
static int parse_dtype(struct unpickler *unpickler, const struct value *dtype,
		       struct element *element)
{
	const struct value *code = pickle_argument(dtype, 0);
	const char *class = strrchr(pickle_global(code), '.');
	char text[96], unit[32] = "";

	if (strcmp(pickle_callee(dtype), "numpy.dtype") != 0)
		return 0;

	int rc = time_unit(unpickler, dtype->call.state, unit, sizeof(unit));
	if (rc < 0)
		return rc;
	(void)snprintf(text, sizeof(text), "%.1s%.40s%s",
		       value_text(value_item(dtype->call.state, 1)),
		       class ? class + 1 : value_text(code), unit);
	return numpy_dtype_parse(unpickler->scan, text, element);
}

/* `owner` keeps the blob, so that an array met twice is tied to itself and to nothing else. */
static int build_array(struct unpickler *unpickler, struct value *owner, struct array *array,
		       const struct value *dtype, struct value *data, struct node **node)
{
	struct storage storage;
	uint8_t byte;

	int rc = parse_dtype(unpickler, dtype, &array->element);
	if (rc <= 0 || !pickle_bytes(unpickler, data, &storage))
		return rc < 0 ? rc : 0;

	/* Python has one object for each single byte, so unrelated arrays share it in the file. */
	if (shape_bytes(&array->shape, array->element.size) == 1) {
		rc = scan_read(unpickler->scan, &storage, 0, &byte, 1);
		if (rc < 0)
			return rc;
		storage = (struct storage){ STORAGE_MEMORY, storage.file, .stored_bytes = 1,
					    .memory = &byte };
	}
	return pickle_yield(unpickler, scan_array(unpickler->scan, array, &storage, &owner->blob),
			    node);
}

/* A 0-d array of objects, as numpy.save makes of a dict, is its item. */
static struct node *build_objects(struct unpickler *unpickler, struct value *shape,
				  struct value *items)
{
	struct scan *scan = unpickler->scan;

	if (!value_item(shape, 0) && items->count == 1)
		return pickle_tree(unpickler, items->items[0]);

	struct node *node = scan_node(scan, NODE_OBJECT, "numpy.ndarray");
	if (!node || scan_put(scan, node, "shape", pickle_tree(unpickler, shape)) < 0 ||
	    scan_put(scan, node, "dtype", scan_string(scan, "object")) < 0 ||
	    scan_put(scan, node, "items", pickle_tree(unpickler, items)) < 0)
		return NULL;
	return node;
}

/* The state is (version, shape, dtype, Fortran order, data). */
static int reconstruct(struct unpickler *unpickler, struct value *owner, const char *type,
		       const struct value *state, struct node **node)
{
	struct array array = { .type = type, .column_major = value_is_true(value_item(state, 3)) };
	struct value *data = value_item(state, 4);

	if (!value_shape(value_item(state, 1), &array.shape))
		return 0;
	if (value_is(data, VALUE_LIST))
		return pickle_yield(unpickler, build_objects(unpickler, value_item(state, 1), data),
				    node);
	return build_array(unpickler, owner, &array, value_item(state, 2), data, node);
}

/* Order "K" gives the shape as it lies in memory, and the transposition to apply to that. */
static int transpose(struct scan *scan, struct tensor *tensor, const struct value *axes)
{
	struct shape order;
	uint64_t sizes[TENSOR_DIMS_MAX], seen = 0;
	int64_t strides[TENSOR_DIMS_MAX];

	bool valid = value_shape(axes, &order) && order.dims == tensor->dims;
	for (uint32_t d = 0; valid && d < order.dims; d++) {
		uint64_t axis = order.sizes[d];

		valid = axis < order.dims && !(seen >> axis & 1);
		if (!valid)
			break;
		seen |= (uint64_t)1 << axis;
		sizes[d] = tensor->shape[axis];
		strides[d] = tensor->pieces->strides[axis];
	}
	if (!valid)
		return scan_fail(scan, FAULT_DAMAGED, "an array has a bad order of axes");
	for (uint32_t d = 0; d < order.dims; d++) {
		tensor->shape[d] = tensor->pieces->shape[d] = sizes[d];
		tensor->pieces->strides[d] = strides[d];
	}
	return 0;
}

/* Protocol 5: (data, dtype, shape, order), and for order "K" the axes. */
static int from_buffer(struct unpickler *unpickler, struct value *call, struct node **node)
{
	const struct value *order = pickle_argument(call, 3);
	struct array array = { .type = "numpy.ndarray", .column_major = value_equals(order, "F") };

	if (!value_shape(pickle_argument(call, 2), &array.shape))
		return 0;

	int rc = build_array(unpickler, call, &array, pickle_argument(call, 1),
			     pickle_argument(call, 0), node);
	if (rc < 0 || !*node || !value_equals(order, "K") ||
	    !value_is_sequence(pickle_argument(call, 4)))
		return rc;
	return transpose(unpickler->scan, (*node)->tensor, pickle_argument(call, 4));
}

/* (NumPy's function, its arguments, the array's state, {"weak_type": ...}) */
static int reconstruct_jax(struct unpickler *unpickler, struct value *call, struct node **node)
{
	int rc = reconstruct(unpickler, call, "jax.Array", pickle_argument(call, 2), node);

	if (rc == 0 && *node && value_is_true(value_field(pickle_argument(call, 3), "weak_type")))
		rc = scan_flag(unpickler->scan, *node, "weak_type");
	return rc;
}

static int build_dtype(struct unpickler *unpickler, const struct value *value, struct node **node)
{
	struct element element;

	int rc = parse_dtype(unpickler, value, &element);
	if (rc <= 0)
		return rc;
	rc = pickle_yield(unpickler, scan_string(unpickler->scan, element.dtype), node);
	if (rc == 0)
		(*node)->type = "numpy.dtype";
	return rc;
}

struct value *pickle_joblib_elements(struct value_pool *pool, struct stream *in,
				     const struct value *wrapper)
{
	struct scan *scan = pool->scan;
	const struct value *dtype = pickle_attribute(wrapper, "dtype");
	struct value *list = value_new(pool, VALUE_LIST);
	struct element element;
	struct shape shape;
	struct pickle objects;
	uint64_t flags, padding = 0;

	if (!list)
		return NULL;
	if (value_is(dtype, VALUE_CALL) && value_size(value_item(dtype->call.state, 7), &flags) &&
	    (flags & DTYPE_HAS_OBJECTS)) {
		if (scan_descend(scan) < 0)
			return NULL;

		int rc = pickle_run(pool, in, &objects);
		scan_ascend(scan);
		return rc < 0 || value_push(pool, list, objects.root) < 0 ? NULL : list;
	}

	int rc = parse_dtype(&(struct unpickler){ .scan = scan, .pool = pool }, dtype, &element);
	if (rc < 0)
		return NULL;
	if (rc == 0 || !value_shape(pickle_attribute(wrapper, "shape"), &shape))
		return scan_refuse(scan, FAULT_UNSUPPORTED,
				   "joblib's array at byte %ju has no known dtype and shape",
				   stream_place(in));
	if (value_is(pickle_attribute(wrapper, "numpy_array_alignment_bytes"), VALUE_INT) &&
	    (stream_little(in, 1, &padding) < 0 || stream_skip(in, padding, NULL) < 0))
		return NULL;

	uint64_t size = shape_bytes(&shape, element.size);
	return value_push(pool, list, value_read_text(pool, VALUE_BYTES, in, size)) < 0 ? NULL
											: list;
}

static int from_joblib(struct unpickler *unpickler, struct value *wrapper, struct node **node)
{
	struct value *elements = value_item(wrapper->call.entries, 0);
	struct array array = { .type = "numpy.ndarray",
			       .column_major =
				       value_equals(pickle_attribute(wrapper, "order"), "F") };

	if (value_is(elements, VALUE_CALL))
		return pickle_yield(unpickler, pickle_tree(unpickler, elements), node);
	if (!value_shape(pickle_attribute(wrapper, "shape"), &array.shape))
		return 0;
	return build_array(unpickler, wrapper, &array, pickle_attribute(wrapper, "dtype"), elements,
			   node);
}

int pickle_numpy(struct unpickler *unpickler, struct value *value, struct node **node)
{
	const char *callee = pickle_callee(value), *name = core_name(callee);
	struct array scalar = { .type = "numpy.generic" };

	if (strcmp(callee, "jax._src.array._reconstruct_array") == 0)
		return reconstruct_jax(unpickler, value, node);
	if (name_ends_with(callee, "joblib.numpy_pickle." JOBLIB_CLASS))
		return from_joblib(unpickler, value, node);
	if (!*name)
		return build_dtype(unpickler, value, node);

	int rc = scan_version(unpickler->scan, "numpy", strstr(callee, "._core.") ? ">=2" : "<2");
	if (rc < 0)
		return rc;
	if (strcmp(name, "multiarray._reconstruct") == 0)
		return reconstruct(unpickler, value, "numpy.ndarray", value->call.state, node);
	if (strcmp(name, "numeric._frombuffer") == 0)
		return from_buffer(unpickler, value, node);
	if (strcmp(name, "multiarray.scalar") == 0)
		return build_array(unpickler, value, &scalar, pickle_argument(value, 0),
				   pickle_argument(value, 1), node);
	return 0;
}

/* NumPy's strings are code points of four bytes each. */
static struct node *build_ucs4(struct scan *scan, const uint8_t *bytes, size_t size)
{
	uint8_t text[TEXT_BYTES_ALWAYS];
	size_t used = 0;

	for (struct cursor in = cursor_over(bytes, size); in.left >= 4;) {
		uint32_t point = cursor_u32(&in);
		int more = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);

		text[used++] = (uint8_t)((more ? 0xff80 >> more : 0) | point >> 6 * more);
		while (more-- > 0)
			text[used++] = (uint8_t)(0x80 | (point >> 6 * more & 0x3f));
	}
	return scan_text(scan, NODE_STRING, text, used);
}

static struct node *build_key(struct scan *scan, const struct tensor *tensor, const uint8_t *bytes)
{
	const struct dtype *dtype = dtype_find(tensor->dtype);
	size_t size = tensor->element_size;
	uint64_t bits = 0;

	if (*tensor->dtype == 'U')
		return build_ucs4(scan, bytes, size);
	if (!dtype || dtype->class == DTYPE_COMPLEX || size > sizeof(bits))
		return scan_text(scan, NODE_BYTES, bytes, size);
	memcpy(&bits, bytes, size);
	if (dtype->class == DTYPE_BOOL)
		return scan_integer(scan, NODE_BOOL, bits != 0);
	if (dtype->class == DTYPE_SIGNED)
		return scan_integer(scan, NODE_INT, bits_to_signed(bits, size));
	if (dtype->class != DTYPE_FLOAT)
		return scan_unsigned(scan, bits);
	return scan_float(scan, size > 2 ? bits_to_float(bits, size)
					 : dtype_narrow_value(dtype, (uint32_t)bits));
}

int pickle_numpy_key(struct scan *scan, struct node *key)
{
	node_foreach(item, key)
		if (pickle_numpy_key(scan, item) < 0)
			return scan_failure(scan);
	if (key->kind != NODE_TENSOR || !key->type || strcmp(key->type, "numpy.generic") != 0 ||
	    key->tensor->element_size > TEXT_BYTES_ALWAYS)
		return 0;

	uint32_t index = key->tensor->pieces->blob;
	struct blob *blob = &BUFFER_ITEMS(&scan->blobs, struct blob)[index];
	uint8_t bytes[TEXT_BYTES_ALWAYS];

	int rc = scan_read(scan, &BUFFER_ITEMS(&scan->storages, struct storage)[index], 0, bytes,
			   key->tensor->element_size);
	struct node *plain = rc == 0 ? build_key(scan, key->tensor, bytes) : NULL;
	if (!plain)
		return scan_failure(scan);
	blob->key = ""; /* Its bytes are in the tree now. */
	plain->key = key->key;
	plain->next = key->next;
	*key = *plain;
	return 0;
}
