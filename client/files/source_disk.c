/* A file or a folder on disk as a source. */
#include "client/files/inventory_reader.h"
#include "client/files/source_backend.h"

struct disk {
	struct source_backend backend;
	struct inventory inventory;
	struct inventory_reader reader;
};

static struct disk *disk_of(const struct source *source)
{
	return (struct disk *)source;
}

static void disk_close(struct source *source)
{
	inventory_reader_close(&disk_of(source)->reader);
	inventory_close(&disk_of(source)->inventory);
}

static uint64_t disk_bytes_read(const struct source *source)
{
	return disk_of(source)->reader.bytes_read;
}

static int disk_read_file(struct source *source, uint32_t file, uint64_t offset, void *out,
			  size_t size, struct error *err)
{
	return inventory_read(&disk_of(source)->reader, file, offset, out, size, err);
}

static int disk_read_files(struct source *source, const struct file_read *reads, size_t count,
			   struct error *err)
{
	int rc = 0;
	for (const struct file_read *read = reads; rc == 0 && read < reads + count; read++)
		rc = disk_read_file(source, read->file, read->offset, read->out, read->size_bytes,
				    err);
	return rc;
}

static const struct backend_ops disk_ops = {
	.close = disk_close,
	.bytes_read = disk_bytes_read,
	.read_file = disk_read_file,
	.read_files = disk_read_files,
};

int source_open_path(const char *path, struct source **source, struct error *err)
{
	struct disk *disk = source_backend_new(sizeof(*disk), &disk_ops);
	if (!disk)
		return error_memory(err);
	struct source *made = &disk->backend.source;
	int rc = inventory_open(&disk->inventory, path, (struct inventory_options){ 0 }, err);
	if (rc < 0) {
		source_close(made);
		return rc;
	}
	inventory_reader_open(&disk->reader, &disk->inventory);
	made->name = disk->inventory.path;
	made->kind = disk->inventory.kind;
	made->file_count = disk->inventory.count;
	made->files = disk->inventory.files;
	*source = made;
	return 0;
}
