/* Reads with pread, never through a mapping: a file that shrinks is an error, not a SIGBUS. */
#include "client/lib/listing_reader.h"

#include "proto/limits.h"

#include <unistd.h>

/* Dozens of tiny tensors share a system call, and a header drags in little of a large one. */
#define BLOCK_BYTES (16 * KIB)

static void file_close(struct listing_reader *reader)
{
	if (reader->is_open)
		close(reader->fd);
	reader->is_open = false;
}

static int file_load(void *context, uint32_t file, uint64_t offset, void *out, size_t size,
		     struct error *err)
{
	struct listing_reader *reader = context;
	if (!reader->is_open || reader->open_file != file) {
		file_close(reader);
		reader->fd = listing_open_file(reader->listing, file, err);
		if (reader->fd < 0)
			return reader->fd;
		reader->is_open = true;
		reader->open_file = file;
	}

	const char *name = reader->listing->files[file].name;
	for (size_t done = 0; done < size;) {
		ssize_t got =
			pread(reader->fd, (char *)out + done, size - done, (off_t)(offset + done));
		if (got == 0)
			return listing_changed(reader->listing, name, "changed", err);
		if (got > 0)
			done += (size_t)got;
		else if (errno != EINTR)
			return error_errno(err, -errno, "cannot read %s",
					   listing_path(reader->listing, name).text);
	}
	reader->bytes_read += size;
	return 0;
}

void listing_reader_open(struct listing_reader *reader, const struct listing *listing)
{
	*reader = (struct listing_reader){
		.listing = listing,
		.cache = { .block_bytes = BLOCK_BYTES, .load = file_load, .context = reader },
	};
}

void listing_reader_close(struct listing_reader *reader)
{
	file_close(reader);
	block_cache_free(&reader->cache);
}

int listing_read(struct listing_reader *reader, uint32_t file, uint64_t offset, void *out,
		 size_t size, struct error *err)
{
	return block_cache_read(&reader->cache, file, reader->listing->files[file].size_bytes,
				offset, out, size, err);
}

static int file_set_read(void *context, uint32_t file, uint64_t offset, void *out, size_t size,
			 struct error *err)
{
	return listing_read(context, file, offset, out, size, err);
}

struct file_set listing_reader_files(struct listing_reader *reader)
{
	return (struct file_set){
		.is_folder = reader->listing->kind == LAYOUT_FOLDER,
		.count = reader->listing->count,
		.files = reader->listing->files,
		.read = file_set_read,
		.context = reader,
	};
}
