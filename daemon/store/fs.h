/* Every system call by which the store reads or changes its files, so that a test can put faults
 * in their place. Each gives a negative errno on failure. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Offsets, sizes and memory of direct I/O are multiples of this. */
#define FS_BLOCK_BYTES ((size_t)4096)

static inline uint64_t fs_round_up(uint64_t bytes)
{
	return (bytes + FS_BLOCK_BYTES - 1) & ~(uint64_t)(FS_BLOCK_BYTES - 1);
}

/* Gives a descriptor. A new file is private to the daemon's user. */
int fs_open(int dir_fd, const char *name, int flags);

int fs_make_folder(int dir_fd, const char *name, mode_t mode);

/* Opens a folder, which it makes if need be. */
int fs_open_folder(int dir_fd, const char *name);

/* Accepts a negative descriptor. */
void fs_close(int fd);

/* Goes past the page cache from now on, if the filesystem can. */
void fs_set_direct(int fd, bool direct);

/* Gives the bytes read, which fall short only at the end of the file. */
ssize_t fs_read(int fd, void *bytes, size_t size, uint64_t offset);
int fs_write(int fd, const void *bytes, size_t size, uint64_t offset);
int fs_truncate(int fd, uint64_t size);
int fs_allocate(int fd, uint64_t size);

/* Never call it again after a failure: a second try can succeed with the data lost. */
int fs_sync(int fd);
int fs_rename(int from_dir_fd, const char *from, int to_dir_fd, const char *to);
int fs_symlink(const char *text, int dir_fd, const char *name);
int fs_unlink(int dir_fd, const char *name);

struct fs_status {
	uint64_t size_bytes;
	int64_t mark;	   /* differs once the file has been written or replaced */
	int64_t written_s; /* since 1970 */
};

/* With the name "", of `dir_fd` itself. */
int fs_stat(int dir_fd, const char *name, struct fs_status *status);

int fs_list(int dir_fd, void (*visit)(const char *name, void *context), void *context);

struct fs_space {
	uint64_t total_bytes;
	uint64_t free_bytes;
	uint64_t withheld_bytes; /* unused, but reserved by the filesystem, as for root */
	bool on_network;
};

int fs_space(int fd, struct fs_space *space);
