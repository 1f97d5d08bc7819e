/* The syntax of each opcode, and what it does to the stack. */
#include "client/formats/pickle/pickle_opcodes.h"
#include "client/formats/pickle/pickle_stack.h"

#define MAKES_OF(count)                                                                            \
	{                                                                                          \
		EFFECT_MAKES, .pops = (count)                                                      \
	}
#define NUMBER(size)                                                                               \
	{                                                                                          \
		EFFECT_MAKES, .number_bytes = (size)                                               \
	}
#define COUNTED(size)                                                                              \
	{                                                                                          \
		EFFECT_MAKES, .number_bytes = (size), .counts_bytes = true                         \
	}

static const struct opcode_form forms[UINT8_MAX + 1] = {
	[OP_PROTO] = { EFFECT_NONE, .number_bytes = 1 },
	[OP_FRAME] = { EFFECT_NONE, .number_bytes = 8 },
	[OP_STOP] = { EFFECT_ENDS, .pops = 1 },
	[OP_MARK] = { .effect = EFFECT_MARKS },
	[OP_POP] = { EFFECT_NONE, .pops = 1 },
	[OP_POP_MARK] = { EFFECT_NONE, .pops = TO_MARK },
	[OP_DUP] = { .effect = EFFECT_RECALLS },

	[OP_NONE] = MAKES_OF(0),
	[OP_NEWFALSE] = MAKES_OF(0),
	[OP_NEWTRUE] = MAKES_OF(0),
	[OP_INT] = { EFFECT_MAKES, .lines = 1 },
	[OP_BININT] = NUMBER(4),
	[OP_BININT1] = NUMBER(1),
	[OP_BININT2] = NUMBER(2),
	[OP_LONG1] = COUNTED(1),
	[OP_LONG4] = COUNTED(4),
	[OP_BINFLOAT] = NUMBER(8),

	[OP_SHORT_BINUNICODE] = COUNTED(1),
	[OP_BINUNICODE] = COUNTED(4),
	[OP_BINUNICODE8] = COUNTED(8),
	[OP_SHORT_BINSTRING] = COUNTED(1),
	[OP_BINSTRING] = COUNTED(4),
	[OP_SHORT_BINBYTES] = COUNTED(1),
	[OP_BINBYTES] = COUNTED(4),
	[OP_BINBYTES8] = COUNTED(8),
	[OP_BYTEARRAY8] = COUNTED(8),
	[OP_READONLY_BUFFER] = { .effect = EFFECT_NONE },

	[OP_EMPTY_TUPLE] = MAKES_OF(0),
	[OP_TUPLE1] = MAKES_OF(1),
	[OP_TUPLE2] = MAKES_OF(2),
	[OP_TUPLE3] = MAKES_OF(3),
	[OP_TUPLE] = MAKES_OF(TO_MARK),
	[OP_FROZENSET] = MAKES_OF(TO_MARK),
	[OP_EMPTY_LIST] = MAKES_OF(0),
	[OP_APPEND] = { EFFECT_ADDS, .pops = 1 },
	[OP_APPENDS] = { EFFECT_ADDS, .pops = TO_MARK },
	[OP_EMPTY_DICT] = MAKES_OF(0),
	[OP_SETITEM] = { EFFECT_ADDS_PAIRS, .pops = 2 },
	[OP_SETITEMS] = { EFFECT_ADDS_PAIRS, .pops = TO_MARK },
	[OP_EMPTY_SET] = MAKES_OF(0),
	[OP_ADDITEMS] = { EFFECT_ADDS, .pops = TO_MARK },

	[OP_BINGET] = { EFFECT_RECALLS, .number_bytes = 1 },
	[OP_LONG_BINGET] = { EFFECT_RECALLS, .number_bytes = 4 },
	[OP_BINPUT] = { EFFECT_REMEMBERS, .number_bytes = 1 },
	[OP_LONG_BINPUT] = { EFFECT_REMEMBERS, .number_bytes = 4 },
	[OP_MEMOIZE] = { .effect = EFFECT_REMEMBERS },

	[OP_GLOBAL] = { EFFECT_MAKES, .lines = 2 },
	[OP_STACK_GLOBAL] = MAKES_OF(2),
	[OP_REDUCE] = MAKES_OF(2),
	[OP_NEWOBJ] = MAKES_OF(2),
	[OP_NEWOBJ_EX] = MAKES_OF(3),
	[OP_OBJ] = MAKES_OF(TO_MARK),
	[OP_BUILD] = { EFFECT_NONE, .pops = 1 },
	[OP_BINPERSID] = MAKES_OF(1),

	[OP_EXT1] = { .effect = EFFECT_ENDS },
	[OP_EXT2] = { .effect = EFFECT_ENDS },
	[OP_EXT4] = { .effect = EFFECT_ENDS },
	[OP_NEXT_BUFFER] = { .effect = EFFECT_ENDS },
};

const struct opcode_form *opcode_read(struct stream *in, uint8_t *opcode, uint64_t *number)
{
	const uint8_t *byte = scan_work(in->scan, 1) < 0 ? NULL : stream_take(in, 1);

	if (!byte)
		return NULL;
	*opcode = *byte;

	const struct opcode_form *form = &forms[*opcode];
	if (form->effect == EFFECT_INVALID)
		return scan_refuse(in->scan, FAULT_DAMAGED,
				   "byte %ju, 0x%02x, is no opcode of pickle protocols 2 to 5",
				   stream_place(in) - 1, *opcode);
	*number = 0;
	return form->number_bytes && stream_little(in, form->number_bytes, number) < 0 ? NULL
										       : form;
}
