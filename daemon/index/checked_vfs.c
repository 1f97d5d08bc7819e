/* A layer under SQLite that checksums each page of the database file. SQLite notices a broken
 * B-tree but not a flipped bit in a row, and GC acts on those rows. Pages in the write-ahead log
 * have SQLite's own checksums. */
#include "daemon/codec/digest.h"
#include "daemon/index/database.h"

#include <pthread.h>
#include <string.h>

#define CHECKED_BYTES (CHECKED_PAGE_BYTES - CHECKED_RESERVE_BYTES)

static sqlite3_vfs vfs;
static sqlite3_vfs *plain_vfs;

/* Follows the plain VFS's own file structure in memory. */
struct checked_file {
	sqlite3_io_methods methods;
	const sqlite3_io_methods *plain;
};

static const sqlite3_io_methods *plain_methods(const sqlite3_file *file)
{
	return ((const struct checked_file *)file->pMethods)->plain;
}

/* With its place mixed in, a page that lands in the wrong place fails too. */
static uint64_t page_checksum(const void *page, sqlite3_int64 offset)
{
	return checksum_of(page, CHECKED_BYTES) ^ (uint64_t)offset;
}

static int checked_read(sqlite3_file *file, void *bytes, int size, sqlite3_int64 offset)
{
	int rc = plain_methods(file)->xRead(file, bytes, size, offset);
	if (size != CHECKED_PAGE_BYTES)
		return rc;
	if (rc == SQLITE_IOERR_SHORT_READ && offset > 0)
		return SQLITE_CORRUPT;
	uint64_t checksum = page_checksum(bytes, offset);
	if (rc == SQLITE_OK && memcmp((char *)bytes + CHECKED_BYTES, &checksum, 8) != 0)
		return SQLITE_CORRUPT;
	return rc;
}

static int checked_write(sqlite3_file *file, const void *bytes, int size, sqlite3_int64 offset)
{
	if (size != CHECKED_PAGE_BYTES)
		return SQLITE_CORRUPT;
	uint8_t page[CHECKED_PAGE_BYTES];
	uint64_t checksum = page_checksum(bytes, offset);
	memcpy(page, bytes, CHECKED_BYTES);
	memcpy(page + CHECKED_BYTES, &checksum, 8);
	return plain_methods(file)->xWrite(file, page, size, offset);
}

static int checked_open(sqlite3_vfs *self, const char *name, sqlite3_file *file, int flags,
			int *out_flags)
{
	int rc = plain_vfs->xOpen(plain_vfs, name, file, flags, out_flags);
	if (rc != SQLITE_OK || !(flags & SQLITE_OPEN_MAIN_DB))
		return rc;
	struct checked_file *checked = (void *)((char *)file + self->szOsFile - sizeof(*checked));
	*checked = (struct checked_file){ *file->pMethods, file->pMethods };
	checked->methods.xRead = checked_read;
	checked->methods.xWrite = checked_write;
	file->pMethods = &checked->methods;
	return SQLITE_OK;
}

/* The path goes through the store's descriptor. Resolving it would bring back SQLite's limit on a
 * path's length, and could reach another store that has since taken this one's name. */
static int keep_path(sqlite3_vfs *self, const char *name, int size, char *out)
{
	(void)self;
	sqlite3_snprintf(size, out, "%s", name);
	return SQLITE_OK;
}

static void register_once(void)
{
	plain_vfs = sqlite3_vfs_find("unix");
	if (!plain_vfs)
		return;
	vfs = *plain_vfs;
	vfs.zName = "ckptd-checked";
	vfs.szOsFile = (plain_vfs->szOsFile + 7) / 8 * 8 + (int)sizeof(struct checked_file);
	vfs.xOpen = checked_open;
	vfs.xFullPathname = keep_path;
	sqlite3_vfs_register(&vfs, 0);
}

const char *checked_vfs_register(void)
{
	static pthread_once_t once = PTHREAD_ONCE_INIT;
	pthread_once(&once, register_once);
	return vfs.zName;
}
