/* Makes, syncs and removes the folders of a get. Names are opened one component at a time, so
 * that a symbolic link cannot lead out of the folder. */
#include "client/files/folder.h"

#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define FOLDER_FLAGS (O_PATH | O_DIRECTORY | O_CLOEXEC)

int folder_open(struct folder *folder, const char *path, struct error *err)
{
	*folder = (struct folder){ .fd = -1, .recent_fd = -1 };
	if (!*path)
		return error_set(err, ERROR_INVALID, "the name of the folder to write to is empty");
	size_t size = strlen(path);
	while (size > 1 && path[size - 1] == '/')
		size--;
	folder->path = arena_copy(&folder->arena, path, size);
	if (!folder->path)
		return error_memory(err);
	folder->fd = open(path, FOLDER_FLAGS);
	if (folder->fd < 0 && errno != ENOENT)
		return error_errno(err, -errno, "cannot write into %s", path);
	return 0;
}

static void recent_close(struct folder *folder)
{
	if (folder->recent_fd >= 0)
		close(folder->recent_fd);
	folder->recent_fd = -1;
}

void folder_close(struct folder *folder)
{
	recent_close(folder);
	if (folder->fd >= 0)
		close(folder->fd);
	buffer_free(&folder->paths);
	buffer_free(&folder->made);
	buffer_free(&folder->recent);
	arena_free(&folder->arena);
}

int folder_make(struct folder *folder, struct error *err)
{
	if (folder->fd >= 0)
		return 0;
	const char *end = folder->path;
	do {
		end = strchrnul(end + 1, '/');
		const char *path =
			arena_copy(&folder->arena, folder->path, (size_t)(end - folder->path));
		if (!path)
			return error_memory(err);
		if (mkdir(path, ACCESSPERMS) == 0)
			buffer_put(&folder->paths, &path, sizeof(path));
		else if (errno != EEXIST)
			return error_errno(err, -errno, "cannot make the folder %s", path);
	} while (*end);

	folder->fd = open(folder->path, FOLDER_FLAGS);
	if (folder->fd < 0)
		return error_errno(err, -errno, "cannot write into %s", folder->path);
	return folder->paths.failed ? error_memory(err) : 0;
}

/* Opens the name in `recent`. */
static int recent_open(struct folder *folder, struct error *err)
{
	char *name = (char *)buffer_text(&folder->recent);
	if (folder->recent.failed)
		return error_memory(err);
	int rc = 0;
	for (char *at = name, *end = name; rc == 0 && *end; at = end + 1) {
		end = strchrnul(at, '/');
		char separator = *end;
		*end = '\0';
		int from = folder->recent_fd < 0 ? folder->fd : folder->recent_fd;
		int fd = openat(from, at, FOLDER_FLAGS | O_NOFOLLOW);
		if (fd < 0)
			rc = error_errno(err, -errno, "cannot write into %s/%s", folder->path,
					 name);
		*end = separator;
		recent_close(folder);
		folder->recent_fd = fd;
	}
	return rc < 0 ? rc : folder->recent_fd;
}

int folder_parent(struct folder *folder, const char *name, struct error *err)
{
	if (folder->fd < 0)
		return error_errno(err, -ENOENT, "cannot write into %s", folder->path);
	const char *slash = strrchr(name, '/');
	if (!slash)
		return folder->fd;

	size_t size = (size_t)(slash - name);
	if (folder->recent_fd >= 0 && folder->recent.size == size &&
	    memcmp(folder->recent.data, name, size) == 0)
		return folder->recent_fd;
	recent_close(folder);
	folder->recent.size = 0;
	buffer_put(&folder->recent, name, size);
	return recent_open(folder, err);
}

int folder_make_below(struct folder *folder, const struct file *file, struct error *err)
{
	int parent = folder_parent(folder, file->name, err);
	if (parent < 0)
		return parent;
	/* A read-only folder must be writable while it is filled. folder_finish sets its real
	 * mode. */
	if (mkdirat(parent, basename(file->name), file->mode | S_IRWXU) == 0)
		buffer_put(&folder->made, file, sizeof(*file));
	else if (errno == EEXIST) /* whoever made it may not have synced it */
		return folder_sync_parent(folder, file->name, err);
	else
		return error_errno(err, -errno, "cannot make the folder %s/%s", folder->path,
				   file->name);
	return folder->made.failed ? error_memory(err) : 0;
}

/* Syncs a folder. It is no failure if the filesystem cannot, or if the folder may be written to
 * but not read. */
static int entries_sync(int at)
{
	int fd = openat(at, ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	if (fd < 0)
		return errno == EACCES ? 0 : -errno;
	int rc = fsync(fd) < 0 && errno != EINVAL && errno != ENOTSUP ? -errno : 0;
	close(fd);
	return rc;
}

int folder_sync_parent(struct folder *folder, const char *name, struct error *err)
{
	int parent = folder_parent(folder, name, err);
	if (parent < 0)
		return parent;
	int rc = entries_sync(parent);
	return rc < 0 ? error_errno(err, rc, "cannot sync the folder of %s/%s", folder->path, name)
		      : 0;
}

static int made_finish(struct folder *folder, const struct file *file, struct error *err)
{
	int parent = folder_parent(folder, file->name, err);
	if (parent < 0)
		return parent;
	int fd = openat(parent, basename(file->name),
			O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
	if (fd < 0)
		return error_errno(err, -errno, "cannot open %s/%s", folder->path, file->name);

	/* The folder keeps the setgid bit that it inherited in a shared project. A filesystem
	 * without modes refuses fchmod, which is no reason to fail. */
	struct stat status;
	if (fstat(fd, &status) == 0)
		fchmod(fd, file->mode | (status.st_mode & S_ISGID));
	close(fd);
	return folder_sync_parent(folder, file->name, err);
}

static int parent_open(int at)
{
	int fd = openat(at, "..", FOLDER_FLAGS);
	return fd < 0 ? -errno : fd;
}

/* Syncs every folder above this one on its filesystem. Any of them may be new and not yet
 * durable, made by the user or by a get that was killed. */
static int ancestors_sync(const struct folder *folder, struct error *err)
{
	struct stat below, above;
	int rc = fstat(folder->fd, &below) < 0 ? -errno : 0;
	int fd = parent_open(folder->fd);
	while (rc == 0 && fd >= 0 && fstat(fd, &above) == 0 && above.st_dev == below.st_dev &&
	       above.st_ino != below.st_ino) {
		rc = entries_sync(fd);
		int next = parent_open(fd);
		close(fd);
		fd = next;
		below = above;
	}
	if (fd >= 0)
		close(fd);
	else if (rc == 0 && fd != -EACCES)
		rc = fd;
	return rc < 0 ? error_errno(err, rc, "cannot sync the folders above %s", folder->path) : 0;
}

int folder_finish(struct folder *folder, struct error *err)
{
	for (size_t i = BUFFER_COUNT(&folder->made, struct file); i-- > 0;) {
		int rc = made_finish(folder, &BUFFER_ITEMS(&folder->made, struct file)[i], err);
		if (rc < 0)
			return rc;
	}
	return ancestors_sync(folder, err);
}

void folder_undo(struct folder *folder)
{
	struct error ignored;
	for (size_t i = BUFFER_COUNT(&folder->made, struct file); i-- > 0;) {
		const char *name = BUFFER_ITEMS(&folder->made, struct file)[i].name;
		int parent = folder_parent(folder, name, &ignored);
		if (parent >= 0)
			unlinkat(parent, basename(name), AT_REMOVEDIR);
	}
	for (size_t i = BUFFER_COUNT(&folder->paths, const char *); i-- > 0;)
		rmdir(BUFFER_ITEMS(&folder->paths, const char *)[i]);
}
