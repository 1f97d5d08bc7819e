/* A growing run of bytes, written in little-endian order. A zeroed buffer is empty. Running out
 * of memory sets `failed` and drops later writes, so a writer checks once, at its end. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct buffer {
	uint8_t *data;
	size_t size;
	size_t capacity;
	bool failed;
};

void buffer_free(struct buffer *buffer);

/* Adds `size` uninitialised bytes and returns them, or NULL. */
void *buffer_extend(struct buffer *buffer, size_t size);

void buffer_put(struct buffer *buffer, const void *bytes, size_t size);
void buffer_u8(struct buffer *buffer, uint8_t value);
void buffer_u32(struct buffer *buffer, uint32_t value);
void buffer_u64(struct buffer *buffer, uint64_t value);
void buffer_f64(struct buffer *buffer, double value);
void buffer_varint(struct buffer *buffer, uint64_t value);		  /* LEB128 */
void buffer_signed(struct buffer *buffer, int64_t value);		  /* zigzag, then LEB128 */
void buffer_sized(struct buffer *buffer, const void *bytes, size_t size); /* varint, bytes */
void buffer_printf(struct buffer *buffer, const char *format, ...)
	__attribute__((format(printf, 2, 3)));

/* The contents as a C string, valid until the next write; "" after a failure. */
const char *buffer_text(struct buffer *buffer);

/* Whether an array of u64, which may be NULL, has the value. */
bool buffer_has_u64(const struct buffer *buffer, uint64_t value);

/* A buffer doubles as an array of one type: BUFFER_COUNT(&list, struct item). */
#define BUFFER_COUNT(buffer, type) ((buffer)->size / sizeof(type))
#define BUFFER_ITEMS(buffer, type) ((type *)(void *)(buffer)->data)
