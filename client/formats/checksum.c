/* Checks the CRCs that files state for their array data. That costs a pass over the data, so the
 * readers only list the CRCs, and checksum_verify checks one when asked. */
#include "client/formats/archive/members.h"
#include "client/formats/orbax/crc32c.h"

#include <stdlib.h>
#include <sys/param.h>
#include <zlib.h>

/* A store decodes whole chunks for each read, so a step spans several. */
#define STEP_BYTES_MIN (64 * KIB)
#define STEP_BYTES_MAX (8 * MIB)

int scan_checksum(struct scan *scan, struct checksum checksum)
{
	if (scan_expect(scan, 0) < 0)
		return scan_failure(scan);
	checksum.name = scan_printf(scan, "%.200s", checksum.name);
	checksum.file = scan_name(
		scan, members_origin(scan->members, checksum.storage.file, &(uint64_t){ 0 }));
	if (!checksum.name)
		return scan_failure(scan);
	buffer_put(&scan->checksums, &checksum, sizeof(checksum));
	return scan->checksums.failed ? error_memory(scan->err) : 0;
}

static const char *key_within(const struct reading *reading, const struct storage *range)
{
	for (uint32_t i = 0; i < reading->blob_count; i++) {
		const struct storage *storage = &reading->storages[i];

		if (storage->file == range->file && storage->memory == range->memory &&
		    storage->offset - range->offset < range->stored_bytes)
			return reading->blobs[i].key;
	}
	return "";
}

int checksum_verify(const struct file_set *files, const struct reading *reading,
		    const struct checksum *checksum, const char **key, struct error *err)
{
	uint32_t crc = 0;
	struct decoder *decoder =
		decoder_new(members_files(reading->members, files), &checksum->storage);
	size_t step = MIN(checksum->storage.stored_bytes + STEP_BYTES_MIN, STEP_BYTES_MAX);
	uint8_t *block = malloc(step);
	size_t got = step;
	int rc = decoder && block ? 0 : error_memory(err);

	for (uint64_t at = 0; rc == 0 && got == step; at += got) {
		rc = decoder_read(decoder, at, block, step, &got, err);
		if (rc == 0)
			crc = checksum->is_crc32c ? crc32c(crc, block, got)
						  : (uint32_t)crc32_z(crc, block, got);
	}
	decoder_free(decoder);
	free(block);

	if (rc == 0 && crc != checksum->crc)
		rc = error_set(err, ERROR_DAMAGED, "its bytes are not those that were saved");
	if (rc != ERROR_DAMAGED)
		return rc;
	*key = key_within(reading, &checksum->storage);
	return error_prefix(err, "%s \"%s\" fails its CRC",
			    checksum->is_crc32c ? "chunk" : "member", checksum->name);
}
