/* The directory of a zip archive, zip64 too. The archive may be a range of a larger file. */
#pragma once

#include "client/formats/reader.h"

struct zip_member {
	const char *name;
	uint16_t method, flags;
	uint32_t crc;
	uint64_t header_offset, stored_bytes, size_bytes;
};

struct zip {
	struct scan *scan;
	struct storage span;
	struct arena arena;
	uint64_t located_bytes; /* bounds the work that the directory can ask for */
	size_t count;
	struct zip_member *members; /* in the directory's order */
};

/* Close it even after a failure. */
int zip_open(struct zip *zip, struct scan *scan, const struct storage *span);
void zip_close(struct zip *zip);

/* Finds a member's data, by way of its local header, and lists its CRC. Once for each. */
int zip_locate(struct zip *zip, const struct zip_member *member, struct storage *data);

/* Whether a file begins as a zip whose first member's name ends so. */
bool zip_begins_with_member(const struct probe *probe, const char *suffix);
