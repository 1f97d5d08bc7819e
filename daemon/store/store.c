/* Opens a store: makes its folders, checks its format and takes its lock. An existing store opens
 * without a free byte on its disk. */
#include "daemon/log.h"
#include "daemon/store/section.h"
#include "daemon/store/stamp.h"
#include "proto/address.h"
#include "proto/deadline.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#define FORMAT_MAGIC "CKPTSTOR"
#define LOCK_NAME "lock"
#define PID_NAME "pid" /* a symbolic link, which needs no block of the disk */

/* As mkdir -p. */
static int make_path(char *path, mode_t mode)
{
	int rc = fs_make_folder(AT_FDCWD, path, mode);
	char *slash = strrchr(path, '/');
	if (rc == -ENOENT && slash && slash != path) {
		*slash = '\0';
		rc = make_path(path, slash[1] ? 0777 : mode);
		*slash = '/';
		if (rc == 0)
			rc = fs_make_folder(AT_FDCWD, path, mode);
	}
	return rc == -EEXIST ? 0 : rc;
}

/* Syncs every folder above the store, since any may have just been made, by a user or by a daemon
 * that died before syncing it. Skips those that this user cannot read or that cannot be synced. */
static int sync_parents(const struct store *store, struct error *err)
{
	char *path = strdup(store->path);
	int rc = path ? 0 : -ENOMEM;
	for (char *slash; rc == 0 && (slash = strrchr(path, '/'));) {
		*slash = '\0';
		int fd = fs_open(AT_FDCWD, path[0] ? path : "/", O_RDONLY | O_DIRECTORY);
		rc = fd < 0 ? fd : fs_sync(fd);
		fs_close(fd);
		if (rc == -EACCES || rc == -EINVAL || rc == -EROFS || rc == -ENOTSUP)
			rc = 0;
	}
	free(path);
	return rc < 0 ? error_errno(err, rc, "sync the folders above it") : 0;
}

static int open_folder(struct store *store, const char *path, bool allow_network, struct error *err)
{
	char *copy = strdup(path);
	int rc = copy ? make_path(copy, 0700) : -ENOMEM;
	free(copy);
	if (rc < 0)
		return error_set(err, rc,
				 "cannot make its folder: %s. Name one on a local disk that you "
				 "may write to: export CKPT_STORE=/FOLDER/ckptd",
				 strerror(-rc));
	store->path = realpath(path, NULL);
	store->fd = store->path ? fs_open(AT_FDCWD, store->path, O_RDONLY | O_DIRECTORY) : -errno;
	if (store->fd < 0)
		return error_errno(err, store->fd, "open its folder");

	struct fs_space space;
	if (!allow_network && fs_space(store->fd, &space) == 0 && space.on_network)
		return error_set(
			err, ERROR_UNSUPPORTED,
			"it is on a network filesystem, or on FUSE, virtiofs or 9p, where "
			"locks and syncs cannot be trusted. Keep the store on a local disk "
			"(set CKPT_STORE) and use the share as a remote. If no other "
			"machine or mount will ever open it, add the line "
			"\"allow_network_store = yes\" to %s/ckptd.conf, or to the file "
			"that --config names",
			store->path);
	return 0;
}

/* The daemon replaces files of these names without asking, so in a folder that is no store yet they
 * must not be someone's own. */
static int check_names_are_free(struct store *store, struct error *err)
{
	static const char *const names[] = { "index.db", "reserve" };
	struct fs_status status;
	for (size_t i = 0; i < sizeof(names) / sizeof(*names); i++)
		if (fs_stat(store->fd, names[i], &status) == 0 &&
		    fs_stat(store->fd, section_folder(SECTION_COMMITS), &status) < 0)
			return error_set(
				err, ERROR_INVALID,
				"it holds a file \"%s\" that is not ckptd's; use another folder",
				names[i]);
	return 0;
}

/* 1 if the file is sound, 0 if it needs writing. */
static int read_format(struct store *store, struct error *err)
{
	uint8_t bytes[STAMP_BYTES];
	int fd = fs_open(store->fd, STORE_FORMAT_NAME, O_RDONLY);
	ssize_t size = fd < 0 ? fd : fs_read(fd, bytes, sizeof(bytes), 0);
	fs_close(fd);
	if (size == -ENOENT || size == 0)
		return check_names_are_free(store, err);
	if (size < 0)
		return error_errno(err, (int)size, "read " STORE_FORMAT_NAME);

	struct cursor in = cursor_over(bytes, (size_t)size);
	int rc = stamp_check(&in, FORMAT_MAGIC, err);
	if (rc != ERROR_DAMAGED)
		return rc < 0 ? rc : 1;

	/* Every other file has a stamp too, so a store can do without this one. */
	struct fs_status status;
	if (fs_stat(store->fd, section_folder(SECTION_COMMITS), &status) == 0)
		return 0;
	return error_set(err, ERROR_INVALID,
			 "it holds a file \"" STORE_FORMAT_NAME
			 "\" that is not ckptd's; use another folder");
}

/* The kernel drops the lock with the process, so no restart ever needs an unlock. */
static int take_lock(struct store *store, int64_t patience_ms, struct error *err)
{
	int fd = fs_open(store->fd, LOCK_NAME, O_RDWR | O_CREAT);
	if (fd < 0)
		return error_errno(err, fd, "open its lock");

	char pid[24] = "";
	for (struct deadline until = deadline_in(patience_ms); flock(fd, LOCK_EX | LOCK_NB) < 0;) {
		int rc = -errno;
		if (rc == -EWOULDBLOCK && !deadline_passed(until)) {
			usleep(10000);
			continue;
		}
		fs_close(fd);
		if (rc != -EWOULDBLOCK)
			return error_errno(err, rc, "take its lock");
		bool known = readlinkat(store->fd, PID_NAME, pid, sizeof(pid) - 1) > 0;
		return error_set(
			err, ERROR_BUSY,
			"another ckptd (process %s) is already serving it; `ckpt stop` ends "
			"that one",
			known ? pid : "unknown");
	}
	store->lock_fd = fd;

	if (readlinkat(store->fd, PID_NAME, pid, sizeof(pid)) > 0)
		fs_unlink(store->fd, PID_NAME);
	snprintf(pid, sizeof(pid), "%d", getpid());
	if (fs_symlink(pid, store->fd, PID_NAME) < 0)
		log_write(LOG_WARNING, "cannot note the daemon's process id: %m");
	return 0;
}

static int open_sections(struct store *store, struct error *err)
{
	for (enum section section = 0; section < SECTIONS; section++) {
		int fd = store->sections[section] =
			fs_open_folder(store->fd, section_folder(section));
		if (fd < 0)
			return error_errno(err, fd, "open the folder %s", section_folder(section));
	}
	int rc = fs_sync(store->fd);
	return rc < 0 ? error_errno(err, rc, "sync its folder") : 0;
}

/* A stamp that reads well is synced too, since the daemon that wrote it may not have lived to. */
static int settle_format(struct store *store, bool sound, struct error *err)
{
	struct buffer stamp = { 0 };
	stamp_put(&stamp, FORMAT_MAGIC);
	int flags = sound ? O_RDONLY : O_WRONLY | O_CREAT;
	int fd = stamp.failed ? -ENOMEM : fs_open(store->fd, STORE_FORMAT_NAME, flags);
	int rc = fd < 0 ? fd : sound ? 0 : fs_write(fd, stamp.data, stamp.size, 0);
	if (rc == 0)
		rc = fs_sync(fd);

	/* Empty the file, or the next start would read it from the cache and take it for
	 * durable. */
	if (rc < 0 && fd >= 0 && !sound)
		fs_truncate(fd, 0);
	fs_close(fd);
	buffer_free(&stamp);
	return rc < 0 ? error_errno(err, rc, "write " STORE_FORMAT_NAME) : 0;
}

static int remove_drafts(struct store *store, struct error *err)
{
	int rc = store_list(store, SECTION_DRAFTS, &store->strays, err);
	return rc < 0 ? rc : store_remove_strays(store, err);
}

static int open_store(struct store *store, const char *path, struct store_options options,
		      struct error *err)
{
	int rc = open_folder(store, path, options.allow_network, err);
	if (rc < 0)
		return rc;

	/* Before the lock, so that nothing in a newer store is touched. */
	int sound = read_format(store, err);
	if (sound < 0)
		return sound;
	if ((rc = take_lock(store, options.lock_patience_ms, err)) < 0)
		return rc;

	/* The stamp comes last. If it is whole, the folders are durable; if it is torn, the
	 * sections show that it is ckptd's. */
	if ((rc = open_sections(store, err)) == 0 &&
	    (sound || (rc = sync_parents(store, err)) == 0))
		rc = settle_format(store, sound, err);
	return rc < 0 ? rc : remove_drafts(store, err);
}

int store_open(struct store *store, const char *path, struct store_options options,
	       struct error *err)
{
	*store =
		(struct store){ .fd = -1, .lock_fd = -1, .strays_lock = PTHREAD_MUTEX_INITIALIZER };
	for (enum section section = 0; section < SECTIONS; section++)
		store->sections[section] = -1;

	/* Starting from the clock keeps the numbers of deleted files from coming back. */
	store->last_number = (uint64_t)(clock_wall_s() * 1e6);

	if (open_store(store, path, options, err) == 0)
		return 0;
	store_close(store);
	return error_prefix(err, "store %s", path);
}

void store_close(struct store *store)
{
	for (enum section section = 0; section < SECTIONS; section++)
		fs_close(store->sections[section]);
	fs_close(store->lock_fd);
	fs_close(store->fd);
	free(store->path);
	free(store->halt_reason);
	buffer_free(&store->strays);
}

bool store_exists(const struct store *store)
{
	struct stat lock;
	return fstat(store->lock_fd, &lock) < 0 || lock.st_nlink > 0;
}

uint64_t store_next_number(struct store *store)
{
	return ++store->last_number;
}

void store_pass_number(struct store *store, uint64_t number)
{
	uint_fast64_t last = store->last_number;
	while (last < number && !atomic_compare_exchange_weak(&store->last_number, &last, number))
		continue;
}

void store_halt(struct store *store, const struct error *cause)
{
	char *none = NULL, *reason = strdup(cause->message);
	ASSERT(reason);
	if (atomic_compare_exchange_strong(&store->halt_reason, &none, reason))
		log_write(LOG_ERR, "writes and GC are stopped: %s", reason);
	else
		free(reason);
}

int store_check_writable(const struct store *store, struct error *err)
{
	const char *reason = store->halt_reason;
	if (reason)
		return error_set(err, -EROFS, "the store is read-only until ckptd restarts: %s",
				 reason);
	return 0;
}
