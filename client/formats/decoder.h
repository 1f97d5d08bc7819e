/* Gives the plain bytes of one storage, whatever its encoding, in bounded memory. Reading
 * forwards costs one pass; reading backwards in an encoded storage starts it over. */
#pragma once

#include "client/formats/formats.h"

struct decoder;

/* NULL when memory runs out. */
struct decoder *decoder_new(const struct file_set *files, const struct storage *storage);
void decoder_free(struct decoder *decoder);

/* Lets a decoder of deflate or gzip go back without starting over, for up to 20 MiB. False when
 * memory runs out. */
bool decoder_keep_marks(struct decoder *decoder);

/* Reads up to `size` bytes; `*got` is less only at the end of the storage. */
int decoder_read(struct decoder *decoder, uint64_t offset, void *out, size_t size, size_t *got,
		 struct error *err);

/* The decoder's memory, which for zstd is mostly the window that the data asks for. */
size_t decoder_memory_bytes(const struct decoder *decoder);

/* Whether a failed read was the fault of the bytes, and not of reading them. */
bool decoder_met_damage(const struct decoder *decoder);

/* Whether that fault is a gzip stream that stops before its trailer. */
bool decoder_met_early_end(const struct decoder *decoder);

/* The bytes that it has taken in and given out so far, those that it passed over too. */
uint64_t decoder_work_bytes(const struct decoder *decoder);

/* Reads stored bytes as they are. The range lies inside the storage. */
int storage_fetch(const struct file_set *files, const struct storage *storage, uint64_t offset,
		  void *out, size_t size, struct error *err);

static inline bool storage_is_plain(const struct storage *storage)
{
	return storage->encoding == STORAGE_RAW || storage->encoding == STORAGE_MEMORY;
}

/* The storage of a range of the stored bytes, which must lie inside `whole`. */
static inline struct storage storage_slice(const struct storage *whole, uint64_t offset,
					   uint64_t size)
{
	struct storage slice = *whole;

	if (slice.memory)
		slice.memory += offset;
	else
		slice.offset += offset;
	slice.stored_bytes = size;
	return slice;
}

/* A storage for bytes that were decoded from `file` and are now held in a buffer. */
static inline struct storage storage_in_memory(uint32_t file, const struct buffer *bytes)
{
	return (struct storage){ STORAGE_MEMORY, file, .stored_bytes = bytes->size,
				 .memory = bytes->data };
}

/* The same stored bytes, to be decoded as `encoding`. */
static inline struct storage storage_encoded(struct storage storage, enum storage_encoding encoding)
{
	if (encoding != STORAGE_RAW)
		storage.encoding = encoding;
	return storage;
}
