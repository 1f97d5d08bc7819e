/* The real system calls behind fs.h. */
#include "daemon/store/fs.h"

#include "proto/filesystem.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

static int result(int rc)
{
	return rc < 0 ? -errno : rc;
}

int fs_open(int dir_fd, const char *name, int flags)
{
	return result(openat(dir_fd, name, flags | O_CLOEXEC | O_NOFOLLOW, 0600));
}

int fs_make_folder(int dir_fd, const char *name, mode_t mode)
{
	return result(mkdirat(dir_fd, name, mode));
}

int fs_open_folder(int dir_fd, const char *name)
{
	int fd = fs_open(dir_fd, name, O_RDONLY | O_DIRECTORY);
	if (fd != -ENOENT)
		return fd;
	int rc = fs_make_folder(dir_fd, name, 0700);
	return rc < 0 ? rc : fs_open(dir_fd, name, O_RDONLY | O_DIRECTORY);
}

void fs_close(int fd)
{
	if (fd >= 0)
		close(fd);
}

void fs_set_direct(int fd, bool direct)
{
	fcntl(fd, F_SETFL, direct ? O_DIRECT : 0);
}

/* Some filesystems accept O_DIRECT and then refuse the transfer. */
static bool should_retry(int fd)
{
	int cause = errno;
	if (cause == EINVAL && fcntl(fd, F_GETFL) & O_DIRECT)
		return fcntl(fd, F_SETFL, 0) == 0;
	errno = cause;
	return cause == EINTR;
}

ssize_t fs_read(int fd, void *bytes, size_t size, uint64_t offset)
{
	size_t done = 0;
	while (done < size) {
		ssize_t got = pread(fd, (char *)bytes + done, size - done, (off_t)(offset + done));
		if (got == 0)
			break;
		if (got < 0 && !should_retry(fd))
			return -errno;
		done += got < 0 ? 0 : (size_t)got;
	}
	return (ssize_t)done;
}

int fs_write(int fd, const void *bytes, size_t size, uint64_t offset)
{
	for (size_t done = 0; done < size;) {
		ssize_t put =
			pwrite(fd, (const char *)bytes + done, size - done, (off_t)(offset + done));
		if (put < 0 && !should_retry(fd))
			return -errno;
		done += put < 0 ? 0 : (size_t)put;
	}
	return 0;
}

int fs_truncate(int fd, uint64_t size)
{
	return result(ftruncate(fd, (off_t)size));
}

int fs_allocate(int fd, uint64_t size)
{
	return -posix_fallocate(fd, 0, (off_t)size);
}

int fs_sync(int fd)
{
	return result(fsync(fd));
}

int fs_rename(int from_dir_fd, const char *from, int to_dir_fd, const char *to)
{
	return result(renameat(from_dir_fd, from, to_dir_fd, to));
}

int fs_symlink(const char *text, int dir_fd, const char *name)
{
	return result(symlinkat(text, dir_fd, name));
}

int fs_unlink(int dir_fd, const char *name)
{
	return result(unlinkat(dir_fd, name, 0));
}

int fs_stat(int dir_fd, const char *name, struct fs_status *status)
{
	struct stat file;
	if (fstatat(dir_fd, name, &file, AT_EMPTY_PATH | AT_SYMLINK_NOFOLLOW) < 0)
		return -errno;
	uint64_t written_ns = (uint64_t)file.st_mtim.tv_sec * 1000000000 + file.st_mtim.tv_nsec;
	status->size_bytes = (uint64_t)file.st_size;
	status->written_s = file.st_mtim.tv_sec;
	status->mark = (int64_t)(written_ns ^ file.st_ino * 0x9e3779b97f4a7c15 ^
				 status->size_bytes * 0xbf58476d1ce4e5b9);
	return 0;
}

int fs_list(int dir_fd, void (*visit)(const char *name, void *context), void *context)
{
	int fd = fs_open(dir_fd, ".", O_RDONLY | O_DIRECTORY);
	if (fd < 0)
		return fd;
	DIR *folder = fdopendir(fd);
	if (!folder) {
		close(fd);
		return -ENOMEM;
	}
	struct dirent *entry;
	while (errno = 0, (entry = readdir(folder)))
		visit(entry->d_name, context);
	int rc = -errno;
	closedir(folder);
	return rc;
}

int fs_space(int fd, struct fs_space *space)
{
	struct statfs info;
	if (fstatfs(fd, &info) < 0)
		return -errno;
	/* A filesystem without a size, such as ramfs, reports no blocks at all. */
	uint64_t unit = (uint64_t)info.f_frsize;
	space->total_bytes = info.f_blocks ? info.f_blocks * unit : INT64_MAX;
	space->free_bytes = info.f_blocks ? info.f_bavail * unit : INT64_MAX;
	space->withheld_bytes =
		info.f_bfree > info.f_bavail ? (info.f_bfree - info.f_bavail) * unit : 0;
	space->on_network = filesystem_is_shared(fd, (uint32_t)info.f_type);
	return 0;
}
