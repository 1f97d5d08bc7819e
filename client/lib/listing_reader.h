/* Reads the files of a listing, with one of them open at a time. */
#pragma once

#include "client/formats/formats.h"
#include "client/lib/block_cache.h"
#include "client/lib/listing.h"

struct listing_reader {
	const struct listing *listing;
	struct block_cache cache;
	bool is_open;
	uint32_t open_file;
	int fd;
	uint64_t bytes_read;
};

/* The reader must not move afterwards. */
void listing_reader_open(struct listing_reader *reader, const struct listing *listing);

/* Accepts a zeroed reader. */
void listing_reader_close(struct listing_reader *reader);

/* The range lies inside the file. Small reads are cheap. */
int listing_read(struct listing_reader *reader, uint32_t file, uint64_t offset, void *out,
		 size_t size, struct error *err);

struct file_set listing_reader_files(struct listing_reader *reader);
