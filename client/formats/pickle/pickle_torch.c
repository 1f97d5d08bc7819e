/* PyTorch's tensors: a storage is a blob, and each tensor a view of one. */
#include "client/formats/torch/torch.h"
#include "proto/dtype.h"

#include <stdio.h>
#include <string.h>

#define REBUILD "torch._utils._rebuild_"

/* A storage that has been found. */
struct located {
	struct torch_storage_id id;
	uint32_t blob;
	struct node *device;
};

static int use_record(struct scan *scan, const struct torch_records *records,
		      const struct element *viewed_as, uint32_t *blob, struct located *storage)
{
	struct torch_record *record = torch_records_find(records, storage->id.key);

	if (!record)
		return scan_fail(scan, FAULT_INCONSISTENT,
				 "a tensor's storage \"%.100s\" is not in the file",
				 storage->id.key);
	if (record->size_bytes < storage->id.size_bytes)
		return scan_fail(scan, FAULT_INCONSISTENT,
				 "storage \"%.100s\" has %ju bytes, but its tensors expect %ju",
				 record->key, (uintmax_t)record->size_bytes,
				 (uintmax_t)storage->id.size_bytes);
	if (viewed_as)
		storage->id.element = *viewed_as;
	storage->id.element.big_endian = records->big_endian;
	blob = blob ? blob : &record->blob;
	if (!*blob) {
		int rc = scan_blob(scan, storage->id.element, record->size_bytes, &record->storage,
				   blob);
		if (rc < 0)
			return rc;
		++*blob;
	}
	storage->blob = *blob - 1;
	storage->device = scan_string(scan, value_text(storage->id.device));
	return storage->device ? 1 : scan_failure(scan);
}

/* pickle.dump of a tensor holds its storage as a whole legacy file, in bytes. */
static int locate_embedded(struct unpickler *unpickler, struct value *call,
			   const struct element *viewed_as, struct located *storage)
{
	struct scan *scan = unpickler->scan;
	struct storage span;
	struct buffer backing = { 0 };
	struct value_pool pool;
	struct pickle pickle;
	struct torch_records records;
	uint64_t size;

	if (!pickle_bytes(unpickler, pickle_argument(call, 0), &span))
		return 0;

	int rc = 0;
	if (!storage_is_plain(&span)) {
		rc = scan_load(scan, &span, &backing);
		span = storage_in_memory(span.file, &backing);
	}
	value_pool_open(&pool, scan, &span);
	if (rc == 0)
		rc = torch_legacy_parse(&pool, &pickle, &records, &size);
	if (rc == 0 && torch_storage_id(pickle.root, &storage->id))
		rc = use_record(scan, &records, viewed_as, &call->blob, storage);

	if (pickle_bytes_pass(unpickler, pickle_argument(call, 0),
			      pool.arena.total_bytes + pool.opcode_count + backing.size))
		unpickler->pool->tree_credit += backing.size;
	storage->id.key = "0";
	value_pool_close(&pool);
	buffer_free(&backing);
	return rc;
}

/* 1 if the value is a storage. An untyped one takes the type of the tensor that views it. */
static int locate(struct unpickler *unpickler, struct value *value, const struct element *viewed_as,
		  struct located *storage)
{
	if (strcmp(pickle_callee(value), "torch.storage._load_from_bytes") == 0)
		return locate_embedded(unpickler, value, viewed_as, storage);
	if (!torch_storage_id(value, &storage->id))
		return 0;
	return use_record(unpickler->scan, &unpickler->records, viewed_as, NULL, storage);
}

struct node *torch_view(struct scan *scan, struct element element, uint32_t blob, uint64_t offset,
			const struct shape *shape, const uint64_t *strides,
			const char *storage_name)
{
	struct node *node = scan_tensor(scan, "torch.Tensor", element, shape, 1);

	if (!node)
		return NULL;

	struct piece *piece = node->tensor->pieces;
	uint64_t from, to;

	tensor_lay_out(node->tensor, blob, 0);
	if (tensor_elements(node->tensor) == 0)
		return node;

	bool overflow = __builtin_mul_overflow(offset, element.size, &piece->offset);
	for (uint32_t d = 0; d < shape->dims; d++)
		if (shape->sizes[d] > 1)
			overflow |= __builtin_mul_overflow(strides[d], element.size,
							   &piece->strides[d]);
	if (overflow || !piece_span(node->tensor, piece, &from, &to) ||
	    to > scan_blob_at(scan, blob)->size_bytes)
		return scan_refuse(scan, FAULT_INCONSISTENT,
				   "a tensor reaches outside its storage \"%.100s\"", storage_name);
	return node;
}

static struct node *build_view(struct scan *scan, const struct located *storage, uint64_t offset,
			       const struct shape *shape, const uint64_t *strides)
{
	struct node *node =
		torch_view(scan, storage->id.element, storage->blob,
			   offset + storage->id.view_offset, shape, strides, storage->id.key);

	return scan_note(scan, node, "device", storage->device) < 0 ? NULL : node;
}

static int note_if(struct scan *scan, struct node *node, const char *name, const struct value *flag)
{
	return value_is_true(flag) ? scan_flag(scan, node, name) : 0;
}

/* Only an IEEE float is negated by its sign bit alone. */
static int take_signs(struct scan *scan, struct tensor *tensor, const struct value *bits)
{
	const struct dtype *dtype = dtype_find(tensor->dtype);

	tensor->negated = value_is_true(value_field(bits, "neg"));
	tensor->conjugated = value_is_true(value_field(bits, "conj"));
	if (tensor->negated && (!dtype || dtype->nan != NAN_IEEE))
		return scan_fail(scan, FAULT_UNSUPPORTED,
				 "a tensor of %s is a negated view; save it after resolve_neg()",
				 tensor->dtype);
	return 0;
}

/* (storage, offset, shape, strides), then requires_grad, hooks, in v3 the dtype, and lazy bits. */
static int rebuild_tensor(struct unpickler *unpickler, const struct value *call, bool with_dtype,
			  struct node **node)
{
	struct scan *scan = unpickler->scan;
	const struct value *bits = pickle_argument(call, with_dtype ? 7 : 6);
	struct shape shape, strides;
	struct element element;
	struct located storage = { .id.element = ELEMENT_BYTE };
	uint64_t offset;

	if (scan_check_dims(scan, value_dims(pickle_argument(call, 2))) < 0)
		return scan_failure(scan);
	if (!value_size(pickle_argument(call, 1), &offset) ||
	    !value_shape(pickle_argument(call, 2), &shape) ||
	    !value_shape(pickle_argument(call, 3), &strides) || strides.dims != shape.dims)
		return scan_fail(scan, FAULT_DAMAGED, "a tensor has a bad offset, shape or stride");
	if (with_dtype && !torch_dtype(pickle_argument(call, 6), &element))
		return 0;

	int rc =
		locate(unpickler, pickle_argument(call, 0), with_dtype ? &element : NULL, &storage);
	if (rc <= 0)
		return rc;
	rc = pickle_yield(unpickler, build_view(scan, &storage, offset, &shape, strides.sizes),
			  node);
	if (rc == 0)
		rc = note_if(scan, *node, "requires_grad", pickle_argument(call, 4));
	return rc < 0 ? rc : take_signs(scan, (*node)->tensor, bits);
}

static int rebuild_storage(struct unpickler *unpickler, struct value *value, struct node **node)
{
	struct located storage = { .id.element = ELEMENT_BYTE };

	int rc = locate(unpickler, value, NULL, &storage);
	if (rc <= 0)
		return rc;

	struct shape shape = { 1, { storage.id.size_bytes / storage.id.element.size } };
	const uint64_t stride = 1;

	storage.id.view_offset = 0;
	rc = pickle_yield(unpickler, build_view(unpickler->scan, &storage, 0, &shape, &stride),
			  node);
	if (rc == 0)
		(*node)->type = "torch.Storage";
	return rc;
}

/* The tensor that a call wraps, as `type`. */
static int unwrap(struct unpickler *unpickler, struct value *inner, const char *type,
		  struct node **node)
{
	int rc = inner ? pickle_yield(unpickler, pickle_tree(unpickler, inner), node) : 0;

	if (rc == 0 && *node && (*node)->kind == NODE_TENSOR)
		(*node)->type = type;
	return rc;
}

static int rebuild_parameter(struct unpickler *unpickler, const struct value *call,
			     struct node **node)
{
	int rc = unwrap(unpickler, pickle_argument(call, 0), "torch.nn.Parameter", node);

	if (rc < 0 || !*node)
		return rc;
	return note_if(unpickler->scan, *node, "requires_grad", pickle_argument(call, 1));
}

/* (data, dtype, device, requires_grad): for devices without storages, such as XLA's. */
static int rebuild_on_device(struct unpickler *unpickler, const struct value *call,
			     struct node **node)
{
	int rc = unwrap(unpickler, pickle_argument(call, 0), "torch.Tensor", node);

	if (rc < 0 || !*node)
		return rc;
	return scan_note(unpickler->scan, *node, "device",
			 scan_string(unpickler->scan, value_text(pickle_argument(call, 2))));
}

/* (function, class, arguments, state). A wrapper such as DTensor has no elements of its own, and
 * its tensors are in its state. */
static int rebuild_subclass(struct unpickler *unpickler, const struct value *call,
			    struct node **node)
{
	struct value *class = pickle_argument(call, 1);
	struct value inner = { VALUE_CALL, .call = { .callable = pickle_argument(call, 0),
						     .arguments = pickle_argument(call, 2) } };

	if (!value_is(class, VALUE_GLOBAL) || !value_is(inner.call.arguments, VALUE_TUPLE))
		return 0;

	const char *type = value_keep(unpickler->pool, class);
	if (!type)
		return scan_failure(unpickler->scan);
	if (strcmp(pickle_callee(&inner), REBUILD "wrapper_subclass") != 0)
		return unwrap(unpickler, &inner, type, node);

	int rc = pickle_yield(unpickler, scan_node(unpickler->scan, NODE_OBJECT, type), node);
	return rc < 0 ? rc : pickle_add_state(unpickler, *node, pickle_argument(call, 3));
}

static int build_name(struct unpickler *unpickler, const char *type, const char *text,
		      struct node **node)
{
	int rc = pickle_yield(unpickler, scan_string(unpickler->scan, text), node);

	if (rc == 0)
		(*node)->type = type;
	return rc;
}

static int build_device(struct unpickler *unpickler, const struct value *call, struct node **node)
{
	const char *kind = value_text(pickle_argument(call, 0));
	char text[64];
	uint64_t index;

	if (!value_size(pickle_argument(call, 1), &index))
		return build_name(unpickler, "torch.device", kind, node);
	(void)snprintf(text, sizeof(text), "%.32s:%ju", kind, (uintmax_t)index);
	return build_name(unpickler, "torch.device", text, node);
}

static int rebuild(struct unpickler *unpickler, const struct value *call, const char *what,
		   struct node **node)
{
	if (strcmp(what, "tensor_v2") == 0 || strcmp(what, "tensor") == 0)
		return rebuild_tensor(unpickler, call, false, node);
	if (strcmp(what, "tensor_v3") == 0)
		return rebuild_tensor(unpickler, call, true, node);
	if (strcmp(what, "parameter") == 0 || strcmp(what, "parameter_with_state") == 0)
		return rebuild_parameter(unpickler, call, node);
	if (strcmp(what, "device_tensor_from_cpu_tensor") == 0 ||
	    strcmp(what, "device_tensor_from_numpy") == 0)
		return rebuild_on_device(unpickler, call, node);
	return 0;
}

int pickle_torch(struct unpickler *unpickler, struct value *value, struct node **node)
{
	const char *callee = pickle_callee(value), *name = pickle_global(value);
	struct element element;

	if (strncmp(callee, REBUILD, strlen(REBUILD)) == 0)
		return rebuild(unpickler, value, callee + strlen(REBUILD), node);
	if (strcmp(callee, "torch._tensor._rebuild_from_type_v2") == 0 ||
	    strcmp(callee, "torch._tensor._rebuild_from_type") == 0)
		return rebuild_subclass(unpickler, value, node);
	if (strcmp(callee, "torch.device") == 0)
		return build_device(unpickler, value, node);
	if (strcmp(callee, "torch.torch_version.TorchVersion") == 0)
		return build_name(unpickler, NULL, value_text(pickle_argument(value, 0)), node);
	if (torch_dtype(value, &element))
		return build_name(unpickler, "torch.dtype", element.dtype, node);
	if (strncmp(name, "torch.per_", strlen("torch.per_")) == 0)
		return build_name(unpickler, "torch.qscheme", name + strlen("torch."), node);
	return rebuild_storage(unpickler, value, node);
}
