/* Growing byte buffers. */
#include "proto/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

void buffer_free(struct buffer *buffer)
{
	free(buffer->data);
	*buffer = (struct buffer){ 0 };
}

static bool grow(struct buffer *buffer, size_t more)
{
	if (more > SIZE_MAX / 4 - buffer->size)
		return false;
	size_t capacity = buffer->capacity < 64 ? 64 : 2 * buffer->capacity;
	if (capacity < buffer->size + more)
		capacity = buffer->size + more;
	uint8_t *data = realloc(buffer->data, capacity);
	if (!data)
		return false;
	buffer->data = data;
	buffer->capacity = capacity;
	return true;
}

void *buffer_extend(struct buffer *buffer, size_t size)
{
	if (!buffer->failed && (!buffer->data || size > buffer->capacity - buffer->size))
		buffer->failed = !grow(buffer, size);
	if (buffer->failed)
		return NULL;
	buffer->size += size;
	return buffer->data + buffer->size - size;
}

void buffer_put(struct buffer *buffer, const void *bytes, size_t size)
{
	void *to = buffer_extend(buffer, size);
	if (to && size)
		memcpy(to, bytes, size);
}

void buffer_u8(struct buffer *buffer, uint8_t value)
{
	buffer_put(buffer, &value, sizeof(value));
}

void buffer_u32(struct buffer *buffer, uint32_t value)
{
	buffer_put(buffer, &value, sizeof(value));
}

void buffer_u64(struct buffer *buffer, uint64_t value)
{
	buffer_put(buffer, &value, sizeof(value));
}

void buffer_f64(struct buffer *buffer, double value)
{
	buffer_put(buffer, &value, sizeof(value));
}

void buffer_varint(struct buffer *buffer, uint64_t value)
{
	for (; value >= 0x80; value >>= 7)
		buffer_u8(buffer, (uint8_t)(value | 0x80));
	buffer_u8(buffer, (uint8_t)value);
}

void buffer_signed(struct buffer *buffer, int64_t value)
{
	buffer_varint(buffer, ((uint64_t)value << 1) ^ (value < 0 ? UINT64_MAX : 0));
}

void buffer_sized(struct buffer *buffer, const void *bytes, size_t size)
{
	buffer_varint(buffer, size);
	buffer_put(buffer, bytes, size);
}

void buffer_printf(struct buffer *buffer, const char *format, ...)
{
	va_list args;
	va_start(args, format);
	int size = vsnprintf(NULL, 0, format, args);
	va_end(args);

	buffer->failed |= size < 0;
	char *to = buffer_extend(buffer, (size_t)size + 1);
	if (!to)
		return;
	va_start(args, format);
	vsnprintf(to, (size_t)size + 1, format, args);
	va_end(args);
	buffer->size--;
}

const char *buffer_text(struct buffer *buffer)
{
	buffer_u8(buffer, 0);
	if (buffer->failed)
		return "";
	buffer->size--;
	return (const char *)buffer->data;
}

bool buffer_has_u64(const struct buffer *buffer, uint64_t value)
{
	for (size_t i = 0; buffer && i < BUFFER_COUNT(buffer, uint64_t); i++)
		if (BUFFER_ITEMS(buffer, uint64_t)[i] == value)
			return true;
	return false;
}
