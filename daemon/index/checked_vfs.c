/* A layer under SQLite that checksums each page of the database file. SQLite notices a broken
 * B-tree but not a flipped bit in a row, and GC acts on those rows. Pages in the write-ahead log
 * have SQLite's own checksums. It also keeps SQLite from passing over a failed sync of that log. */
#include "daemon/codec/digest.h"
#include "daemon/index/database.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#define CHECKED_BYTES (CHECKED_PAGE_BYTES - CHECKED_RESERVE_BYTES)

static sqlite3_vfs vfs;
static sqlite3_vfs *plain_vfs;

/* Follows the plain VFS's own file structure in memory. */
struct checked_file {
	sqlite3_io_methods methods;
	const sqlite3_io_methods *plain;
	const char *name;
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

	/* While the tables of a new file are made, SQLite asks for pages that it has yet to write.
	 * A file that was cut to one page fails all the same, since no table is all zeros. */
	sqlite3_int64 file_bytes = 0;
	if (rc == SQLITE_IOERR_SHORT_READ &&
	    (plain_methods(file)->xFileSize(file, &file_bytes) != SQLITE_OK ||
	     file_bytes > CHECKED_PAGE_BYTES))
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

static int refuse_write(sqlite3_file *file, const void *bytes, int size, sqlite3_int64 offset)
{
	(void)file, (void)bytes, (void)size, (void)offset;
	return SQLITE_IOERR_WRITE;
}

/* After a failure, what the disk holds of the log is unknown, and could not make good a copy into
 * the main file that is cut short. So neither this daemon nor the next may use the pair again. */
static int sync_log(sqlite3_file *file, int flags)
{
	struct checked_file *checked = (struct checked_file *)file->pMethods;
	if (checked->methods.xWrite == refuse_write)
		return SQLITE_IOERR_FSYNC;
	int rc = checked->plain->xSync(file, flags);
	if (rc != SQLITE_OK) {
		checked->methods.xWrite = refuse_write;
		char main_name[64];
		snprintf(main_name, sizeof(main_name), "%.*s",
			 (int)(strlen(checked->name) - strlen("-wal")), checked->name);
		fs_unlink(AT_FDCWD, main_name);
	}
	return rc;
}

/* SQLite syncs a new log's name too, but goes on if that fails. */
static int sync_name(const char *name)
{
	char folder[64];
	snprintf(folder, sizeof(folder), "%.*s/.", (int)(strrchr(name, '/') - name), name);
	int fd = fs_open(AT_FDCWD, folder, O_RDONLY | O_DIRECTORY);
	int rc = fd < 0 ? fd : fs_sync(fd);
	fs_close(fd);
	return rc;
}

static int checked_open(sqlite3_vfs *self, const char *name, sqlite3_file *file, int flags,
			int *out_flags)
{
	int rc = plain_vfs->xOpen(plain_vfs, name, file, flags, out_flags);
	if (rc != SQLITE_OK || !(flags & (SQLITE_OPEN_MAIN_DB | SQLITE_OPEN_WAL)))
		return rc;
	if (flags & SQLITE_OPEN_WAL && sync_name(name) < 0)
		return SQLITE_IOERR_DIR_FSYNC; /* SQLite closes the file */
	struct checked_file *checked = (void *)((char *)file + self->szOsFile - sizeof(*checked));
	*checked = (struct checked_file){ *file->pMethods, file->pMethods, name };
	if (flags & SQLITE_OPEN_WAL) {
		checked->methods.xSync = sync_log;
	} else {
		checked->methods.xRead = checked_read;
		checked->methods.xWrite = checked_write;
	}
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
