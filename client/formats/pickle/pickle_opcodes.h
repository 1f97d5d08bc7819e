/* The opcodes that pickles of protocols 2 to 5 use, by the names of Python's pickletools. */
#pragma once

#include "client/formats/stream.h"

#define PICKLE_LINE_BYTES_MAX 1024

enum opcode {
	OP_MARK = '(',
	OP_EMPTY_TUPLE = ')',
	OP_STOP = '.',
	OP_POP = '0',
	OP_POP_MARK = '1',
	OP_DUP = '2',
	OP_BINBYTES = 'B',
	OP_SHORT_BINBYTES = 'C',
	OP_BINFLOAT = 'G',
	OP_INT = 'I',
	OP_BININT = 'J',
	OP_BININT1 = 'K',
	OP_BININT2 = 'M',
	OP_NONE = 'N',
	OP_BINPERSID = 'Q',
	OP_REDUCE = 'R',
	OP_BINSTRING = 'T',
	OP_SHORT_BINSTRING = 'U',
	OP_BINUNICODE = 'X',
	OP_EMPTY_LIST = ']',
	OP_APPEND = 'a',
	OP_BUILD = 'b',
	OP_GLOBAL = 'c',
	OP_APPENDS = 'e',
	OP_BINGET = 'h',
	OP_LONG_BINGET = 'j',
	OP_OBJ = 'o',
	OP_BINPUT = 'q',
	OP_LONG_BINPUT = 'r',
	OP_SETITEM = 's',
	OP_TUPLE = 't',
	OP_SETITEMS = 'u',
	OP_EMPTY_DICT = '}',
	OP_PROTO = 0x80,
	OP_NEWOBJ,
	OP_EXT1,
	OP_EXT2,
	OP_EXT4,
	OP_TUPLE1,
	OP_TUPLE2,
	OP_TUPLE3,
	OP_NEWTRUE,
	OP_NEWFALSE,
	OP_LONG1,
	OP_LONG4,
	OP_SHORT_BINUNICODE,
	OP_BINUNICODE8,
	OP_BINBYTES8,
	OP_EMPTY_SET,
	OP_ADDITEMS,
	OP_FROZENSET,
	OP_NEWOBJ_EX,
	OP_STACK_GLOBAL,
	OP_MEMOIZE,
	OP_FRAME,
	OP_BYTEARRAY8,
	OP_NEXT_BUFFER,
	OP_READONLY_BUFFER,
};

enum opcode_effect {
	EFFECT_INVALID,
	EFFECT_NONE,
	EFFECT_MAKES,	/* pushes a new value */
	EFFECT_RECALLS, /* pushes an old one */
	EFFECT_ADDS,	/* to the container below what it pops */
	EFFECT_ADDS_PAIRS,
	EFFECT_MARKS,
	EFFECT_REMEMBERS,
	EFFECT_ENDS, /* the pickle, or what can be read of it */
};

struct opcode_form {
	enum opcode_effect effect;
	uint8_t pops;	      /* a count, or TO_MARK */
	uint8_t number_bytes; /* after the opcode */
	bool counts_bytes;    /* that number, of those that follow it */
	uint8_t lines;	      /* of text that follow */
};

/* Reads an opcode and its number, and leaves any text unread. */
const struct opcode_form *opcode_read(struct stream *in, uint8_t *opcode, uint64_t *number);
