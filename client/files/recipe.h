/* A file's recipe is the list of extents, ranges of blobs, from which the file can be put
 * together again. Each tensor that lies uncompressed in a file becomes one typed blob, so that
 * it is the same chunks in any format. All the other bytes of the file become one plain blob,
 * after its typed ones. Every byte of every file is in exactly one extent, whatever the parsers
 * claim. */
#pragma once

#include "client/formats/formats.h"

/* A range of a file that is a range of the stream. */
struct segment {
	uint32_t file;
	uint64_t file_offset;
	uint64_t stream_offset;
	uint64_t size_bytes;
};

struct recipes {
	struct layout layout;	/* placed */
	struct buffer segments; /* struct segment: the stream, in order */
};

/* Fills zeroed recipes, which refer to nothing in `reading` and to the names in `files`. */
int recipes_make(const struct file_set *files, const struct reading *reading,
		 struct recipes *recipes, struct error *err);
void recipes_free(struct recipes *recipes);

/* Reads a range of the stream out of the files. */
int recipes_read(const struct recipes *recipes, const struct file_set *files, uint64_t offset,
		 uint8_t *out, uint64_t size, struct error *err);
