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
	uint64_t trailing_bytes;
	size_t count;
	struct zip_member *members; /* in the directory's order */
};

/* Close it even after a failure. */
int zip_open(struct zip *zip, struct scan *scan, const struct storage *span);
void zip_close(struct zip *zip);

/* Finds a member's data by way of its local header, and lists its CRC. Call it once per member. */
int zip_locate(struct zip *zip, const struct zip_member *member, struct storage *data);

/* Reports the bytes after the archive. For a reader that has taken the archive as its own. */
int zip_check_end(struct zip *zip);

/* Reports the bytes of a member that follow the `used` ones. */
int zip_check_used(struct zip *zip, const struct zip_member *member, uint64_t used);

/* Puts a member that has no meaning to its reader into the tree, as bytes under `key`. */
int zip_add_bytes(struct zip *zip, const struct zip_member *member, const char *key,
		  struct node *root);

/* Whether a file begins as a zip whose first member's name ends so. */
bool zip_begins_with_member(const struct probe *probe, const char *suffix);
