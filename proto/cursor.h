/* Bounded little-endian reads of untrusted bytes. A read past the end sets `overrun` and gives
 * zero or NULL, so a decoder checks once, before it acts on what it read. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct cursor {
	const uint8_t *at;
	size_t left;
	bool overrun;
};

static inline struct cursor cursor_over(const void *bytes, size_t size)
{
	return (struct cursor){ .at = bytes, .left = size };
}

const uint8_t *cursor_take(struct cursor *in, size_t size);
void cursor_copy(struct cursor *in, void *out, size_t size);
uint8_t cursor_u8(struct cursor *in);
uint16_t cursor_u16(struct cursor *in);
uint32_t cursor_u32(struct cursor *in);
uint64_t cursor_u64(struct cursor *in);
double cursor_f64(struct cursor *in);
uint64_t cursor_varint(struct cursor *in);
int64_t cursor_signed(struct cursor *in);

/* A varint length, then that many bytes, as a cursor of their own. */
struct cursor cursor_sized(struct cursor *in);
