/* Reads with pread, never through a mapping: a file that shrinks is an error, not a SIGBUS. */
#include "client/files/inventory_reader.h"

#include "proto/limits.h"

#include <unistd.h>

/* Large enough that dozens of tiny tensors share a system call, and small enough that reading a
 * header reads little of the tensor after it. */
#define BLOCK_BYTES (16 * KIB)

static void file_close(struct inventory_reader *reader)
{
	if (reader->is_open)
		close(reader->fd);
	reader->is_open = false;
}

static int file_load(void *context, uint32_t file, uint64_t offset, void *out, size_t size,
		     struct error *err)
{
	struct inventory_reader *reader = context;
	if (!reader->is_open || reader->open_file != file) {
		file_close(reader);
		reader->fd = inventory_open_file(reader->inventory, file, err);
		if (reader->fd < 0)
			return reader->fd;
		reader->is_open = true;
		reader->open_file = file;
	}

	const char *name = reader->inventory->files[file].name;
	for (size_t done = 0; done < size;) {
		ssize_t got =
			pread(reader->fd, (char *)out + done, size - done, (off_t)(offset + done));
		if (got == 0)
			return inventory_changed(reader->inventory, name, "changed", err);
		if (got > 0)
			done += (size_t)got;
		else if (errno != EINTR)
			return error_errno(err, -errno, "cannot read %s",
					   inventory_path(reader->inventory, name).text);
	}
	reader->bytes_read += size;
	return inventory_check_open(reader->inventory, file, reader->fd, err);
}

void inventory_reader_open(struct inventory_reader *reader, const struct inventory *inventory)
{
	*reader = (struct inventory_reader){
		.inventory = inventory,
		.cache = { .block_bytes = BLOCK_BYTES, .load = file_load, .context = reader },
	};
}

void inventory_reader_close(struct inventory_reader *reader)
{
	file_close(reader);
	block_cache_free(&reader->cache);
}

int inventory_read(struct inventory_reader *reader, uint32_t file, uint64_t offset, void *out,
		   size_t size, struct error *err)
{
	return block_cache_read(&reader->cache, file, reader->inventory->files[file].size_bytes,
				offset, out, size, err);
}

static int file_set_read(void *context, uint32_t file, uint64_t offset, void *out, size_t size,
			 struct error *err)
{
	return inventory_read(context, file, offset, out, size, err);
}

struct file_set inventory_reader_files(struct inventory_reader *reader)
{
	return (struct file_set){
		.is_folder = reader->inventory->kind == LAYOUT_FOLDER,
		.count = reader->inventory->count,
		.files = reader->inventory->files,
		.read = file_set_read,
		.context = reader,
	};
}
