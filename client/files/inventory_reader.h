/* Reads the files of an inventory, with one of them open at a time. */
#pragma once

#include "client/files/inventory.h"
#include "client/formats/block_cache.h"
#include "client/formats/formats.h"

struct inventory_reader {
	const struct inventory *inventory;
	struct block_cache cache;
	bool is_open;
	uint32_t open_file;
	int fd;
	uint64_t bytes_read;
};

/* The reader must not move afterwards. */
void inventory_reader_open(struct inventory_reader *reader, const struct inventory *inventory);

/* Accepts a zeroed reader. */
void inventory_reader_close(struct inventory_reader *reader);

/* The range lies inside the file. Small reads are cheap. */
int inventory_read(struct inventory_reader *reader, uint32_t file, uint64_t offset, void *out,
		   size_t size, struct error *err);

struct file_set inventory_reader_files(struct inventory_reader *reader);
