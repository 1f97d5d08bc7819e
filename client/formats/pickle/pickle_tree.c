/* Builds nodes for Python's own types, and for instances of classes that no reader knows. */
#include "client/formats/pickle/pickle_tree.h"
#include "client/formats/pickle/pickle_survey.h"

#include <string.h>

static bool is_one_of(const char *name, const char *const *names)
{
	for (; *names; names++)
		if (strcmp(name, *names) == 0)
			return true;
	return false;
}

#define IS_ONE_OF(name, ...) is_one_of(name, (const char *const[]){ __VA_ARGS__, NULL })

static int add_entry(struct unpickler *unpickler, struct node *parent, struct value *key,
		     struct value *value)
{
	struct node *key_node = pickle_tree(unpickler, key);

	if (key_node && pickle_numpy_key(unpickler->scan, key_node) < 0)
		return scan_failure(unpickler->scan);
	return value_add_entry(unpickler->scan, parent, key_node,
			       key_node ? pickle_tree(unpickler, value) : NULL);
}

/* Adds a container's items. Under a parent with keys, a sequence's go by position. */
static int add_items(struct unpickler *unpickler, struct node *parent, const struct value *items)
{
	struct scan *scan = unpickler->scan;
	int rc = 0;

	if (value_is(items, VALUE_DICT)) {
		for (uint32_t i = 0; rc == 0 && i < items->count; i += 2)
			rc = add_entry(unpickler, parent, items->items[i], items->items[i + 1]);
		return rc;
	}
	for (uint32_t i = 0; rc == 0 && items && i < items->count; i++) {
		struct node *child = pickle_tree(unpickler, items->items[i]);
		struct node *key = child && node_has_keys(parent)
					   ? scan_integer(scan, NODE_INT, parent->child_count)
					   : NULL;

		rc = scan_append(scan, parent, key, child);
	}
	return rc;
}

static struct node *build_container(struct unpickler *unpickler, enum node_kind kind,
				    const char *type, const struct value *items)
{
	struct node *node = scan_node(unpickler->scan, kind, type);

	return node && add_items(unpickler, node, items) == 0 ? node : NULL;
}

static void move_children(struct node *from, struct node *to)
{
	for (struct node *child = from->children.first, *next; child; child = next) {
		next = child->next;
		node_append(to, child->key, child);
	}
}

/* Moves a torch.nn.Module's parameters, buffers and submodules up among its fields, so that its
 * keys are those of its state_dict. Its empty tables of hooks are left out. */
static int flatten_module(struct scan *scan, struct node *module)
{
	struct node *fields = module->children.first;

	module->children.first = module->children.last = NULL;
	module->child_count = 0;
	for (struct node *field = fields, *next; field; field = next) {
		const char *name = field->key->kind == NODE_STRING ? field->key->text.bytes : "";

		next = field->next;
		if (field->kind == NODE_DICT &&
		    IS_ONE_OF(name, "_parameters", "_buffers", "_modules"))
			move_children(field, module);
		else if (*name != '_' || (field->kind != NODE_NONE &&
					  (!node_has_children(field) || field->child_count > 0 ||
					   field->kind == NODE_CODE)))
			node_append(module, field->key, field);
	}
	return scan_flag(scan, module, "module");
}

/* The entries of a dict or of an instance of a subclass of dict; else NULL. */
static struct value *entries_of(struct value *value)
{
	if (value_is(value, VALUE_CALL))
		value = value->call.entries;
	return value_is(value, VALUE_DICT) ? value : NULL;
}

int pickle_add_state(struct unpickler *unpickler, struct node *object, struct value *state)
{
	struct value *fields = value_item(state, 0), *slots = value_item(state, 1);
	int rc;

	if (!state || state->kind == VALUE_NONE)
		return 0;
	if (entries_of(state)) {
		rc = add_items(unpickler, object, entries_of(state));
	} else if (state->count == 2 && value_is(slots, VALUE_DICT) &&
		   (value_is(fields, VALUE_DICT) || value_is(fields, VALUE_NONE))) {
		rc = add_items(unpickler, object, fields);
		if (rc == 0)
			rc = add_items(unpickler, object, slots);
	} else {
		rc = scan_put(unpickler->scan, object, "state", pickle_tree(unpickler, state));
	}
	if (rc == 0 && node_child(object, "_parameters") && node_child(object, "_modules"))
		rc = flatten_module(unpickler->scan, object);
	return rc;
}

/* A callable that is itself the result of a call has no name. */
static const char *class_name(struct unpickler *unpickler, const struct value *call)
{
	struct value *class = call->call.callable;

	if (IS_ONE_OF(pickle_global(class), "copyreg._reconstructor", "copyreg.__newobj__") &&
	    value_is(pickle_argument(call, 0), VALUE_GLOBAL))
		class = pickle_argument(call, 0);
	return class->kind == VALUE_GLOBAL ? value_keep(unpickler->pool, class) : "builtins.object";
}

static struct node *build_object(struct unpickler *unpickler, struct value *call, const char *type)
{
	struct scan *scan = unpickler->scan;
	struct value *callable = call->call.callable;
	struct node *node = scan_node(scan, NODE_OBJECT, type);
	int rc = node ? 0 : scan_failure(scan);

	if (rc == 0 && strcmp(pickle_global(callable), "copyreg._reconstructor") != 0)
		rc = add_items(unpickler, node, call->call.arguments);
	else if (rc == 0 && pickle_argument(call, 2) &&
		 pickle_argument(call, 2)->kind != VALUE_NONE)
		rc = scan_put(scan, node, "base", pickle_tree(unpickler, pickle_argument(call, 2)));
	if (rc == 0 && callable->kind != VALUE_GLOBAL)
		rc = scan_put(scan, node, "callable", pickle_tree(unpickler, callable));
	if (rc == 0)
		rc = add_items(unpickler, node, call->call.entries);
	if (rc == 0)
		rc = pickle_add_state(unpickler, node, call->call.state);
	return rc == 0 ? node : NULL;
}

static struct node *build_bound_method(struct unpickler *unpickler, const struct value *call)
{
	struct scan *scan = unpickler->scan;
	struct value *self = pickle_argument(call, 0);
	struct node *owner = pickle_tree(unpickler, self);

	if (!owner)
		return NULL;

	const char *class = owner->type ? owner->type : pickle_callee(self);
	const char *name = scan_printf(scan, "%s.%s", *class ? class : "builtins.object",
				       value_text(pickle_argument(call, 1)));
	struct node *method = name ? scan_node(scan, NODE_CODE, name) : NULL;
	if (scan_flag(scan, method, "bound") < 0)
		return NULL;
	if (node_has_keys(owner))
		move_children(owner, method);
	else if (owner->kind != NODE_CYCLE && scan_put(scan, method, "__self__", owner) < 0)
		return NULL;
	return method;
}

/* Python 2 gives an OrderedDict its entries as a list of pairs. */
static int add_pairs(struct unpickler *unpickler, struct node *dict, const struct value *pairs)
{
	int rc = 0;

	for (uint32_t i = 0; rc == 0 && i < pairs->count; i++) {
		const struct value *pair = pairs->items[i];

		rc = value_item(pair, 1)
			     ? add_entry(unpickler, dict, pair->items[0], pair->items[1])
			     : scan_fail(unpickler->scan, FAULT_DAMAGED, "a dict has a bad entry");
	}
	return rc;
}

static struct node *build_dict_subclass(struct unpickler *unpickler, struct value *call,
					const char *type)
{
	struct scan *scan = unpickler->scan;
	struct value *first = pickle_argument(call, 0);
	struct value *metadata = pickle_attribute(call, "_metadata");
	struct node *node = scan_node(scan, NODE_DICT, type);
	int rc = node ? 0 : scan_failure(scan);

	if (rc == 0 && value_is(first, VALUE_DICT))
		rc = add_items(unpickler, node, first);
	else if (rc == 0 && value_is(first, VALUE_LIST))
		rc = add_pairs(unpickler, node, first);
	else if (rc == 0 && value_is(first, VALUE_GLOBAL))
		rc = scan_note(scan, node, "default_factory",
			       scan_string(scan, pickle_global(first)));
	if (rc == 0)
		rc = add_items(unpickler, node, call->call.entries);
	if (rc == 0 && metadata)
		rc = scan_note(scan, node, "_metadata", pickle_tree(unpickler, metadata));
	return rc == 0 ? node : NULL;
}

/* What is inside a bytearray; and, since protocol 2 has no bytes, the text that encodes to them. */
static struct value *unwrap_bytes(struct value *value, bool *as_text)
{
	if (strcmp(pickle_callee(value), "builtins.bytearray") == 0 && pickle_argument(value, 0))
		value = pickle_argument(value, 0);
	*as_text = strcmp(pickle_callee(value), "_codecs.encode") == 0 &&
		   value_equals(pickle_argument(value, 1), "latin1");
	return *as_text ? pickle_argument(value, 0) : value;
}

bool pickle_bytes(const struct unpickler *unpickler, struct value *value, struct storage *storage)
{
	bool as_text;

	value = unwrap_bytes(value, &as_text);
	if (!as_text && IS_ONE_OF(pickle_callee(value), "builtins.bytes", "builtins.bytearray") &&
	    !pickle_argument(value, 0)) {
		*storage = storage_slice(&unpickler->pool->span, 0, 0);
		return true;
	}
	if (!value_is(value, VALUE_BYTES) &&
	    (!value_is(value, VALUE_STRING) || value->unicode != as_text))
		return false;
	*storage = storage_encoded(value_storage(unpickler->pool, value),
				   as_text ? STORAGE_LATIN1_IN_UTF8 : STORAGE_RAW);
	return true;
}

bool pickle_bytes_pass(struct unpickler *unpickler, struct value *value, uint64_t cost)
{
	bool as_text;
	struct value *text = unwrap_bytes(value, &as_text);
	bool first = !text->passed_over;

	text->passed_over = true;
	unpickler->pool->tree_debit += first ? 0 : cost;
	return first;
}

static struct node *build_bytes(struct unpickler *unpickler, struct value *call,
				const struct storage *storage)
{
	struct scan *scan = unpickler->scan;
	uint64_t size = storage->stored_bytes;

	if (call->blob)
		return scan_text_tensor(scan, NODE_BYTES, storage,
					scan_blob_at(scan, call->blob - 1)->size_bytes,
					&call->blob);

	/* Only a pass over Latin-1 text tells how many bytes it stands for. */
	if (!storage_is_plain(storage)) {
		pickle_bytes_pass(unpickler, call, size);
		if (scan_measure(scan, storage, UINT64_MAX, &size) < 0)
			return NULL;
	}

	struct node *node = scan_stored_text(scan, NODE_BYTES, storage, size);
	if (node && node->kind == NODE_TENSOR)
		call->blob = node->tensor->pieces->blob + 1;
	return node;
}

static struct node *build_complex(struct scan *scan, const struct value *call)
{
	struct node *node = scan_node(scan, NODE_COMPLEX, NULL);

	if (node) {
		node->number.real = pickle_argument(call, 0)->real;
		node->number.imaginary = pickle_argument(call, 1)->real;
	}
	return node;
}

static bool is_dict_subclass(const struct value *call, const char *type)
{
	if (value_is(call->call.entries, VALUE_LIST))
		return false;
	if (IS_ONE_OF(type, "collections.OrderedDict", "collections.defaultdict",
		      "collections.Counter"))
		return true;
	if (strcmp(type, "flax.core.frozen_dict.FrozenDict") == 0)
		return value_is(pickle_argument(call, 0), VALUE_DICT);
	return call->call.entries && !pickle_argument(call, 0);
}

static struct node *build_call(struct unpickler *unpickler, struct value *call)
{
	const char *type = class_name(unpickler, call);
	struct value *first = pickle_argument(call, 0), *entries = call->call.entries;
	struct storage bytes;

	if (!type)
		return NULL;
	if (is_dict_subclass(call, type))
		return build_dict_subclass(unpickler, call, type);
	if (pickle_bytes(unpickler, call, &bytes))
		return build_bytes(unpickler, call, &bytes);
	if (strcmp(type, "builtins.getattr") == 0 && *value_text(pickle_argument(call, 1)))
		return build_bound_method(unpickler, call);
	if (strcmp(type, "builtins.set") == 0 && (!first || value_is_sequence(first)))
		return build_container(unpickler, NODE_SET, NULL, first);
	if (strcmp(type, "builtins.frozenset") == 0 && (!first || value_is_sequence(first)))
		return build_container(unpickler, NODE_SET, type, first);
	if (strcmp(type, "torch.Size") == 0 && value_is_sequence(first))
		return build_container(unpickler, NODE_TUPLE, type, first);
	if (strcmp(type, "builtins.complex") == 0 && value_is(first, VALUE_FLOAT) &&
	    value_is(pickle_argument(call, 1), VALUE_FLOAT))
		return build_complex(unpickler->scan, call);
	if (call->call.state)
		return build_object(unpickler, call, type);
	/* Python 2 gives a deque its items as an argument. */
	if (strcmp(type, "collections.deque") == 0 && !value_is(entries, VALUE_DICT))
		return build_container(unpickler, NODE_LIST, type,
				       !entries && value_is_sequence(first) ? first : entries);
	if (value_is(entries, VALUE_LIST) && !first)
		return build_container(unpickler, NODE_LIST, type, entries);
	if (call->constructed && !entries)
		return build_container(unpickler, NODE_TUPLE, type, call->call.arguments);
	return build_object(unpickler, call, type);
}

static struct node *build_reference(struct unpickler *unpickler, struct value *value)
{
	struct scan *scan = unpickler->scan;
	struct node *node = NULL;

	if (pickle_torch(unpickler, value, &node) < 0 ||
	    (!node && pickle_numpy(unpickler, value, &node) < 0))
		return NULL;
	if (node)
		return node;
	if (value->kind == VALUE_CALL)
		return build_call(unpickler, value);
	if (value->kind == VALUE_GLOBAL)
		return value_keep(unpickler->pool, value)
			       ? scan_node(scan, NODE_CODE, value->text.bytes)
			       : NULL;
	node = scan_node(scan, NODE_OBJECT, "pickle.persistent_id");
	if (!node || scan_put(scan, node, "id", pickle_tree(unpickler, value->call.arguments)) < 0)
		return NULL;
	return node;
}

static struct node *build(void *context, struct value *value)
{
	switch (value->kind) {
	case VALUE_LIST:
		return build_container(context, NODE_LIST, NULL, value);
	case VALUE_TUPLE:
		return build_container(context, NODE_TUPLE, NULL, value);
	case VALUE_SET:
		return build_container(context, NODE_SET, NULL, value);
	case VALUE_FROZENSET:
		return build_container(context, NODE_SET, "builtins.frozenset", value);
	case VALUE_DICT:
		return build_container(context, NODE_DICT, NULL, value);
	default:
		return build_reference(context, value);
	}
}

struct node *pickle_tree(struct unpickler *unpickler, struct value *value)
{
	return value_expand(unpickler->pool, value, build, unpickler);
}

/* The tree has no place for some of what a pickle can hold, such as the attributes of a tensor. */
static int report_skipped(const struct unpickler *unpickler, const struct value *arrays)
{
	const struct torch_records *records = &unpickler->records;
	size_t count = 0;

	for (uint32_t i = 0; i < arrays->count; i++)
		count += !arrays->items[i]->expanded && !arrays->items[i]->blob;
	for (size_t i = 0; i < records->count; i++)
		count += !records->items[i].blob && records->items[i].size_bytes > 0;
	if (count == 0)
		return 0;
	return scan_unread(unpickler->scan, unpickler->pool->span.file,
			   "it holds arrays in places that are not read, such as the attributes of "
			   "a tensor or of a dict (%zu in all)",
			   count);
}

struct node *pickle_tree_root(struct unpickler *unpickler, const struct pickle *pickle)
{
	const char protocol[] = { (char)('0' + pickle->protocol % 10), '\0' };

	if (scan_version(unpickler->scan, "pickle_protocol", protocol) < 0)
		return NULL;

	struct node *root = pickle_tree(unpickler, pickle->root);
	return root && report_skipped(unpickler, pickle->arrays) == 0 ? root : NULL;
}

/* Decodes a compressed pickle once it is known to be sound, and no further than its end. */
static int unpack(struct scan *scan, struct storage *span, struct buffer *backing,
		  uint64_t *long_bytes)
{
	struct storage decoded = { .file = span->file };
	struct stream in;

	int rc = scan_size(scan, span, &decoded.stored_bytes);
	if (rc < 0)
		return rc;
	stream_open(&in, scan, &decoded);
	in.decoder = decoder_new(scan->files, span);
	rc = in.decoder ? pickle_survey(&in, long_bytes) : error_memory(scan->err);
	decoder_free(in.decoder);
	if (rc < 0)
		return rc;
	if (!buffer_extend(backing, in.position))
		return error_memory(scan->err);
	rc = scan_read(scan, span, 0, backing->data, backing->size);
	*span = storage_in_memory(span->file, backing);
	return rc;
}

struct node *pickle_tree_read(struct scan *scan, const struct storage *from,
			      const struct torch_records *records, uint64_t *size)
{
	struct storage span = *from;
	struct buffer backing = { 0 };
	struct node *root = NULL;
	uint64_t long_bytes = 0;

	if (storage_is_plain(from) || unpack(scan, &span, &backing, &long_bytes) == 0) {
		struct value_pool pool;
		struct unpickler unpickler = { .scan = scan, .pool = &pool };
		struct stream in;
		struct pickle pickle;

		if (records)
			unpickler.records = *records;
		value_pool_open(&pool, scan, &span);
		stream_open(&in, scan, &span);
		if (pickle_run(&pool, &in, &pickle) == 0) {
			/* Arrays are copied out of a decoded pickle, into the reading. */
			scan_grant(scan, long_bytes);
			pool.tree_credit = long_bytes;
			*size = in.position;
			root = pickle_tree_root(&unpickler, &pickle);
		}
		value_pool_close(&pool);
	}
	buffer_free(&backing);
	return root;
}
