/* Reads blobs through their storages. It keeps the decoders of unfinished blobs, because the rows
 * of a tensor that is chunked by column come from several blobs in turn. */
#include "client/formats/archive/members.h"

#include <stdlib.h>

#define DECODERS_MAX 64

/* For all but the decoder in use. One zstd frame may ask for a window as large as this. */
#define IDLE_DECODER_BYTES_MAX (128 * MIB)

struct slot {
	struct decoder *decoder;
	uint32_t blob;
	uint64_t last_use; /* 0 while empty */
};

struct storage_reader {
	const struct file_set *files;
	const struct reading *reading;
	uint64_t uses;
	struct slot slots[DECODERS_MAX];
};

struct storage_reader *storage_reader_new(const struct file_set *files,
					  const struct reading *reading)
{
	struct storage_reader *reader = calloc(1, sizeof(*reader));

	if (reader) {
		reader->files = members_files(reading->members, files);
		reader->reading = reading;
	}
	return reader;
}

static void slot_clear(struct slot *slot)
{
	decoder_free(slot->decoder);
	*slot = (struct slot){ 0 };
}

void storage_reader_free(struct storage_reader *reader)
{
	if (!reader)
		return;
	for (size_t i = 0; i < DECODERS_MAX; i++)
		slot_clear(&reader->slots[i]);
	free(reader);
}

/* Frees the least recently used decoders until the rest fit in IDLE_DECODER_BYTES_MAX. */
static void slots_trim(struct storage_reader *reader)
{
	for (;;) {
		struct slot *oldest = NULL;
		size_t bytes = 0;

		for (struct slot *slot = reader->slots; slot < reader->slots + DECODERS_MAX;
		     slot++) {
			if (!slot->decoder || slot->last_use == reader->uses)
				continue;
			bytes += decoder_memory_bytes(slot->decoder);
			if (!oldest || slot->last_use < oldest->last_use)
				oldest = slot;
		}
		if (bytes <= IDLE_DECODER_BYTES_MAX)
			return;
		slot_clear(oldest);
	}
}

static struct slot *slot_for(struct storage_reader *reader, uint32_t blob)
{
	struct slot *oldest = reader->slots;

	for (struct slot *slot = reader->slots; slot < reader->slots + DECODERS_MAX; slot++) {
		if (slot->decoder && slot->blob == blob)
			return slot;
		if (slot->last_use < oldest->last_use)
			oldest = slot;
	}
	slot_clear(oldest);
	oldest->blob = blob;
	oldest->decoder = decoder_new(reader->files, &reader->reading->storages[blob]);
	return oldest->decoder ? oldest : NULL;
}

static int read_encoded(struct storage_reader *reader, uint32_t index, uint64_t offset, void *out,
			size_t size, struct error *err)
{
	const struct blob *blob = &reader->reading->blobs[index];
	struct slot *slot = slot_for(reader, index);

	if (!slot)
		return error_memory(err);

	bool switched = slot->last_use != reader->uses;
	slot->last_use = ++reader->uses;
	if (switched)
		slots_trim(reader);

	/* Data beyond the end of the blob was written for another shape or dtype. */
	size_t got, surplus = 0;
	uint8_t byte;
	int rc = decoder_read(slot->decoder, offset, out, size, &got, err);
	if (rc == 0 && got == size && offset + size == blob->size_bytes)
		rc = decoder_read(slot->decoder, blob->size_bytes, &byte, 1, &surplus, err);
	if (rc == 0 && (got < size || surplus > 0))
		rc = error_set(err, ERROR_DAMAGED,
			       "its data is %s than the %ju bytes that its shape and dtype need",
			       surplus ? "longer" : "shorter", (uintmax_t)blob->size_bytes);
	if (rc < 0 || offset + size == blob->size_bytes)
		slot_clear(slot);
	if (rc < 0)
		return error_prefix(
			err, "tensor \"%s\" in %s", blob->key,
			reader->files->files[reader->reading->storages[index].file].name);
	return 0;
}

int storage_read(struct storage_reader *reader, uint32_t blob, uint64_t offset, void *out,
		 size_t size, struct error *err)
{
	const struct reading *reading = reader->reading;

	if (blob >= reading->blob_count ||
	    !range_fits(offset, size, reading->blobs[blob].size_bytes))
		return error_set(err, ERROR_INVALID, "a read reaches outside blob %u", blob);
	if (size == 0 || storage_is_plain(&reading->storages[blob]))
		return storage_fetch(reader->files, &reading->storages[blob], offset, out, size,
				     err);
	return read_encoded(reader, blob, offset, out, size, err);
}
