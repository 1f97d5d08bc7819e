/* What each opcode of CPython's pickle module does, over inert values. It does not recurse. */
#include "client/formats/pickle/pickle_machine.h"
#include "client/formats/pickle/pickle_opcodes.h"
#include "client/formats/pickle/pickle_stack.h"
#include "client/formats/pickle/pickle_survey.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct machine {
	struct value_pool *pool;
	struct scan *scan;
	struct stream *in;
	struct pickle *pickle;
	struct pickle_stack stack;
};

/* What an opcode's operation is given. */
struct operands {
	uint64_t number;      /* from the bytes after the opcode */
	struct value **items; /* popped; valid until the next push */
	size_t count;
	enum value_kind kind;
};

struct operation {
	int (*run)(struct machine *machine, const struct operands *operands);
	enum value_kind kind;
};

const char *pickle_global(const struct value *value)
{
	return value_is(value, VALUE_GLOBAL) ? value->text.bytes : "";
}

const char *pickle_callee(const struct value *value)
{
	return value_is(value, VALUE_CALL) ? pickle_global(value->call.callable) : "";
}

struct value *pickle_argument(const struct value *call, uint32_t index)
{
	return value_is(call, VALUE_CALL) ? value_item(call->call.arguments, index) : NULL;
}

struct value *pickle_attribute(const struct value *object, const char *name)
{
	return value_is(object, VALUE_CALL) ? value_field(object->call.state, name) : NULL;
}

static int malformed(struct machine *machine, const char *cause)
{
	return pickle_stack_blame(&machine->stack, cause);
}

static int push(struct machine *machine, struct value *value)
{
	return pickle_stack_push(&machine->stack, value);
}

static int run_nothing(struct machine *machine, const struct operands *operands)
{
	(void)machine, (void)operands;
	return 0;
}

static int run_unsupported(struct machine *machine, const struct operands *operands)
{
	(void)operands;
	return scan_fail(machine->scan, FAULT_UNSUPPORTED,
			 "at byte %ju the pickle refers to a buffer or an extension that is kept "
			 "outside it",
			 machine->stack.place);
}

static int run_protocol(struct machine *machine, const struct operands *operands)
{
	machine->pickle->protocol = (unsigned)operands->number;
	return 0;
}

static int run_mark(struct machine *machine, const struct operands *operands)
{
	(void)operands;
	return pickle_stack_mark(&machine->stack);
}

static int run_duplicate(struct machine *machine, const struct operands *operands)
{
	(void)operands;
	return push(machine, pickle_stack_top(&machine->stack));
}

static int run_new(struct machine *machine, const struct operands *operands)
{
	return push(machine, value_new(machine->pool, operands->kind));
}

static int run_true(struct machine *machine, const struct operands *operands)
{
	return push(machine, value_new_integer(machine->pool, operands->kind, 1));
}

static int push_integer(struct machine *machine, int64_t integer)
{
	return push(machine, value_new_integer(machine->pool, VALUE_INT, integer));
}

static int run_unsigned(struct machine *machine, const struct operands *operands)
{
	return push_integer(machine, (int64_t)operands->number);
}

static int run_signed(struct machine *machine, const struct operands *operands)
{
	return push_integer(machine, bits_to_signed(operands->number, 4));
}

/* Python 2 writes an int beyond 32 bits in decimal, whatever the protocol. */
static int run_decimal(struct machine *machine, const struct operands *operands)
{
	char text[32], *end;

	(void)operands;
	int rc = stream_until(machine->in, '\n', text, sizeof(text));
	if (rc < 0)
		return rc;

	int64_t integer = strtoll(text, &end, 10);
	return *end ? malformed(machine, "has a bad number") : push_integer(machine, integer);
}

static int run_float(struct machine *machine, const struct operands *operands)
{
	double real = bits_to_float(__builtin_bswap64(operands->number), sizeof(real));

	return push(machine, value_new_float(machine->pool, real));
}

static int run_long(struct machine *machine, const struct operands *operands)
{
	if (operands->number > BIGINT_BYTES_MAX)
		return scan_fail(machine->scan, FAULT_TOO_LARGE,
				 "the integer at byte %ju has more than %d bytes",
				 machine->stack.place, BIGINT_BYTES_MAX);

	const uint8_t *bytes = stream_take(machine->in, operands->number);
	return push(machine,
		    bytes ? value_new_wide_integer(machine->pool, bytes, operands->number, true)
			  : NULL);
}

static int run_text(struct machine *machine, const struct operands *operands)
{
	return push(machine,
		    value_read_text(machine->pool, operands->kind, machine->in, operands->number));
}

static int run_unicode(struct machine *machine, const struct operands *operands)
{
	struct value *text =
		value_read_text(machine->pool, VALUE_STRING, machine->in, operands->number);

	if (text)
		text->unicode = true;
	return push(machine, text);
}

static struct value *new_fixed(struct machine *machine, enum value_kind kind, struct value **items,
			       size_t count)
{
	struct value *value = value_new(machine->pool, kind);

	if (!value || count == 0)
		return value;
	value->items = value_pool_array(machine->pool, count, sizeof(void *));
	if (!value->items)
		return NULL;
	memcpy((void *)value->items, (void *)items, count * sizeof(void *));
	value->count = (uint32_t)count;
	return value;
}

static int run_fixed(struct machine *machine, const struct operands *operands)
{
	return push(machine, new_fixed(machine, operands->kind, operands->items, operands->count));
}

/* A subclass of dict or list is a call, which then has entries added to it. */
static int run_add(struct machine *machine, const struct operands *operands)
{
	struct value *target = pickle_stack_top(&machine->stack);

	if (value_is(target, VALUE_CALL)) {
		if (!target->call.entries)
			target->call.entries = value_new(machine->pool, operands->kind);
		target = target->call.entries;
	}
	if (!target)
		return scan_failure(machine->scan);
	if (target->kind != operands->kind || (target->kind == VALUE_DICT && operands->count % 2))
		return malformed(machine, "adds to something that cannot take it");

	int rc = 0;
	for (size_t i = 0; rc == 0 && i < operands->count; i++)
		rc = value_push(machine->pool, target, operands->items[i]);
	return rc;
}

static int run_get(struct machine *machine, const struct operands *operands)
{
	return pickle_stack_recall(&machine->stack, operands->number);
}

static int run_put(struct machine *machine, const struct operands *operands)
{
	/* Writers count up, and each entry costs them at least a byte. */
	if (operands->number > machine->in->position + UINT8_MAX)
		return malformed(machine, "stores a value under an impossible number");
	return pickle_stack_remember(&machine->stack, operands->number);
}

static int run_memoize(struct machine *machine, const struct operands *operands)
{
	(void)operands;
	return pickle_stack_remember(&machine->stack, MEMO_NEXT);
}

/* Protocol 2 uses the names of Python 2. */
static int push_global(struct machine *machine, const char *module, const char *name)
{
	char text[2 * PICKLE_LINE_BYTES_MAX];

	if (!*module || !*name)
		return malformed(machine, "names no class or function");
	if (strcmp(module, "__builtin__") == 0)
		module = "builtins";
	else if (strcmp(module, "copy_reg") == 0)
		module = "copyreg";
	else if (name_ends_with(module, "joblib.numpy_pickle") && strcmp(name, JOBLIB_CLASS) != 0)
		return scan_fail(machine->scan, FAULT_UNSUPPORTED,
				 "this is a file of joblib before 0.10, which no reader opens");
	(void)snprintf(text, sizeof(text), "%s.%s", module, name);
	return push(machine, value_new_text(machine->pool, VALUE_GLOBAL, text));
}

static int run_global(struct machine *machine, const struct operands *operands)
{
	char module[PICKLE_LINE_BYTES_MAX], name[PICKLE_LINE_BYTES_MAX];

	(void)operands;
	int rc = stream_until(machine->in, '\n', module, sizeof(module));
	if (rc == 0)
		rc = stream_until(machine->in, '\n', name, sizeof(name));
	return rc != 0 ? rc : push_global(machine, module, name);
}

static int run_stack_global(struct machine *machine, const struct operands *operands)
{
	return push_global(machine, value_text(operands->items[0]), value_text(operands->items[1]));
}

static bool makes_array(const char *function)
{
	return name_ends_with(function, "core.multiarray._reconstruct") ||
	       name_ends_with(function, "core.numeric._frombuffer") ||
	       strcmp(function, "jax._src.array._reconstruct_array") == 0 ||
	       strcmp(function, "torch.storage._load_from_bytes") == 0;
}

static int push_call(struct machine *machine, struct value *callable, struct value *arguments,
		     bool constructed)
{
	if (!arguments)
		return scan_failure(machine->scan);
	if (arguments->kind != VALUE_TUPLE)
		return malformed(machine, "makes a call without a tuple of arguments");

	struct value *call = value_new(machine->pool, VALUE_CALL);
	if (call) {
		call->call.callable = callable;
		call->call.arguments = arguments;
		call->constructed = constructed;
	}
	if (makes_array(pickle_global(callable)) &&
	    value_push(machine->pool, machine->pickle->arrays, call) < 0)
		return scan_failure(machine->scan);
	return push(machine, call);
}

static int run_reduce(struct machine *machine, const struct operands *operands)
{
	struct value *callable = operands->items[0], *arguments = operands->items[1];
	const char *outer = pickle_global(value_item(arguments, 0));

	/* Before protocol 4, this is how a nested class is named. */
	if (*outer && strcmp(pickle_global(callable), "builtins.getattr") == 0)
		return push_global(machine, outer, value_text(value_item(arguments, 1)));
	return push_call(machine, callable, arguments, false);
}

static int run_construct(struct machine *machine, const struct operands *operands)
{
	return push_call(machine, operands->items[0], operands->items[1], true);
}

/* Keyword arguments become one more argument. */
static int run_construct_keywords(struct machine *machine, const struct operands *operands)
{
	struct value *arguments = new_fixed(machine, VALUE_TUPLE, operands->items + 1, 2);

	return push_call(machine, operands->items[0], arguments, false);
}

static int run_old_instance(struct machine *machine, const struct operands *operands)
{
	if (operands->count == 0)
		return malformed(machine, "names no class");
	return push_call(machine, operands->items[0],
			 new_fixed(machine, VALUE_TUPLE, operands->items + 1, operands->count - 1),
			 false);
}

static int run_build(struct machine *machine, const struct operands *operands)
{
	struct value *object = pickle_stack_top(&machine->stack);

	if (!object)
		return scan_failure(machine->scan);
	if (object->kind != VALUE_CALL)
		return malformed(machine, "sets the state of something that is no object");
	object->call.state = operands->items[0];
	if (!name_ends_with(pickle_callee(object), "joblib.numpy_pickle." JOBLIB_CLASS))
		return 0;
	object->call.entries = pickle_joblib_elements(machine->pool, machine->in, object);
	return value_push(machine->pool, machine->pickle->arrays,
			  object->call.entries ? object : NULL);
}

static int run_persistent(struct machine *machine, const struct operands *operands)
{
	struct value *id = operands->items[0];

	/* PyTorch's legacy format keeps a module's source beside its class. */
	if (value_equals(value_item(id, 0), "module") && value_item(id, 1))
		return push(machine, value_item(id, 1));

	struct value *value = value_new(machine->pool, VALUE_PERSISTENT);
	if (value)
		value->call.arguments = id;

	int rc = value_push(machine->pool, machine->pickle->persistent_ids, value);
	return rc < 0 ? rc : push(machine, value);
}

static int run_stop(struct machine *machine, const struct operands *operands)
{
	machine->pickle->root = operands->items[0];
	return 0;
}

static const struct operation operations[UINT8_MAX + 1] = {
	[OP_PROTO] = { .run = run_protocol },
	[OP_FRAME] = { .run = run_nothing },
	[OP_STOP] = { .run = run_stop },
	[OP_MARK] = { .run = run_mark },
	[OP_POP] = { .run = run_nothing },
	[OP_POP_MARK] = { .run = run_nothing },
	[OP_DUP] = { .run = run_duplicate },

	[OP_NONE] = { run_new, VALUE_NONE },
	[OP_NEWFALSE] = { run_new, VALUE_BOOL },
	[OP_NEWTRUE] = { run_true, VALUE_BOOL },
	[OP_INT] = { .run = run_decimal },
	[OP_BININT] = { .run = run_signed },
	[OP_BININT1] = { .run = run_unsigned },
	[OP_BININT2] = { .run = run_unsigned },
	[OP_LONG1] = { .run = run_long },
	[OP_LONG4] = { .run = run_long },
	[OP_BINFLOAT] = { .run = run_float },

	[OP_SHORT_BINUNICODE] = { .run = run_unicode },
	[OP_BINUNICODE] = { .run = run_unicode },
	[OP_BINUNICODE8] = { .run = run_unicode },
	[OP_SHORT_BINSTRING] = { run_text, VALUE_STRING },
	[OP_BINSTRING] = { run_text, VALUE_STRING },
	[OP_SHORT_BINBYTES] = { run_text, VALUE_BYTES },
	[OP_BINBYTES] = { run_text, VALUE_BYTES },
	[OP_BINBYTES8] = { run_text, VALUE_BYTES },
	[OP_BYTEARRAY8] = { run_text, VALUE_BYTES },
	[OP_READONLY_BUFFER] = { .run = run_nothing },

	[OP_EMPTY_TUPLE] = { run_new, VALUE_TUPLE },
	[OP_TUPLE1] = { run_fixed, VALUE_TUPLE },
	[OP_TUPLE2] = { run_fixed, VALUE_TUPLE },
	[OP_TUPLE3] = { run_fixed, VALUE_TUPLE },
	[OP_TUPLE] = { run_fixed, VALUE_TUPLE },
	[OP_FROZENSET] = { run_fixed, VALUE_FROZENSET },
	[OP_EMPTY_LIST] = { run_new, VALUE_LIST },
	[OP_APPEND] = { run_add, VALUE_LIST },
	[OP_APPENDS] = { run_add, VALUE_LIST },
	[OP_EMPTY_DICT] = { run_new, VALUE_DICT },
	[OP_SETITEM] = { run_add, VALUE_DICT },
	[OP_SETITEMS] = { run_add, VALUE_DICT },
	[OP_EMPTY_SET] = { run_new, VALUE_SET },
	[OP_ADDITEMS] = { run_add, VALUE_SET },

	[OP_BINGET] = { .run = run_get },
	[OP_LONG_BINGET] = { .run = run_get },
	[OP_BINPUT] = { .run = run_put },
	[OP_LONG_BINPUT] = { .run = run_put },
	[OP_MEMOIZE] = { .run = run_memoize },

	[OP_GLOBAL] = { .run = run_global },
	[OP_STACK_GLOBAL] = { .run = run_stack_global },
	[OP_REDUCE] = { .run = run_reduce },
	[OP_NEWOBJ] = { .run = run_construct },
	[OP_NEWOBJ_EX] = { .run = run_construct_keywords },
	[OP_OBJ] = { .run = run_old_instance },
	[OP_BUILD] = { .run = run_build },
	[OP_BINPERSID] = { .run = run_persistent },

	[OP_EXT1] = { .run = run_unsupported },
	[OP_EXT2] = { .run = run_unsupported },
	[OP_EXT4] = { .run = run_unsupported },
	[OP_NEXT_BUFFER] = { .run = run_unsupported },
};

static int step(struct machine *machine)
{
	struct operands operands = { 0 };
	uint8_t opcode;

	machine->stack.place = stream_place(machine->in);

	const struct opcode_form *form = opcode_read(machine->in, &opcode, &operands.number);
	if (!form)
		return scan_failure(machine->scan);
	operands.kind = operations[opcode].kind;

	int rc = pickle_stack_pop(&machine->stack, form->pops, &operands.items, &operands.count);
	return rc < 0 ? rc : operations[opcode].run(machine, &operands);
}

/* Runs pickle_survey. Bad syntax is left for the machine to report, since it knows more causes. */
static int survey_from(const struct stream *in, uint64_t start)
{
	struct stream again;
	uint64_t long_bytes;

	stream_open(&again, in->scan, &in->span);
	again.position = start;

	int rc = pickle_survey(&again, &long_bytes);
	if (rc == 0 || in->scan->fault != FAULT_DAMAGED)
		return rc;
	in->scan->fault = FAULT_NONE;
	return 0;
}

int pickle_run(struct value_pool *pool, struct stream *in, struct pickle *pickle)
{
	struct machine machine = { pool, pool->scan, in, pickle, { .scan = pool->scan } };
	uint64_t start = in->position, count = 0;

	*pickle = (struct pickle){ .persistent_ids = value_new(pool, VALUE_LIST),
				   .arrays = value_new(pool, VALUE_LIST) };
	int rc = pickle->persistent_ids && pickle->arrays ? 0 : scan_failure(pool->scan);
	while (rc == 0 && !pickle->root) {
		rc = step(&machine);
		if (rc == 0 && ++count == UNCOUNTED_VALUES_MAX)
			rc = survey_from(in, start);
	}
	pool->opcode_count += count;
	pickle_stack_free(&machine.stack);
	return rc;
}
