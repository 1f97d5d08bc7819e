/* Reads numbers and byte strings from untrusted bytes, and never past their end. */
#include "proto/cursor.h"

#include <string.h>

const uint8_t *cursor_take(struct cursor *in, size_t size)
{
	if (in->overrun || size > in->left) {
		in->overrun = true;
		in->left = 0;
		return NULL;
	}
	const uint8_t *bytes = in->at;
	if (size)
		in->at += size;
	in->left -= size;
	return bytes;
}

void cursor_copy(struct cursor *in, void *out, size_t size)
{
	const uint8_t *bytes = cursor_take(in, size);
	if (bytes)
		memcpy(out, bytes, size);
	else
		memset(out, 0, size);
}

static uint64_t take_integer(struct cursor *in, size_t size)
{
	uint64_t value = 0;
	cursor_copy(in, &value, size);
	return value;
}

uint8_t cursor_u8(struct cursor *in)
{
	return (uint8_t)take_integer(in, 1);
}

uint16_t cursor_u16(struct cursor *in)
{
	return (uint16_t)take_integer(in, 2);
}

uint32_t cursor_u32(struct cursor *in)
{
	return (uint32_t)take_integer(in, 4);
}

uint64_t cursor_u64(struct cursor *in)
{
	return take_integer(in, 8);
}

double cursor_f64(struct cursor *in)
{
	double value;
	cursor_copy(in, &value, sizeof(value));
	return value;
}

uint64_t cursor_varint(struct cursor *in)
{
	uint64_t value = 0;
	for (unsigned shift = 0; shift < 64; shift += 7) {
		uint8_t byte = cursor_u8(in);
		if (shift == 63 && byte > 1)
			break;
		value |= (uint64_t)(byte & 0x7f) << shift;
		if (byte < 0x80)
			return in->overrun ? 0 : value;
	}
	in->overrun = true;
	return 0;
}

int64_t cursor_signed(struct cursor *in)
{
	uint64_t value = cursor_varint(in);
	return (int64_t)((value >> 1) ^ (0 - (value & 1)));
}

struct cursor cursor_sized(struct cursor *in)
{
	size_t size = cursor_varint(in);
	const uint8_t *bytes = cursor_take(in, size);
	return in->overrun ? (struct cursor){ .overrun = true } : cursor_over(bytes, size);
}
