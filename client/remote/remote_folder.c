/* A folder as a remote, on any filesystem where a renamed file appears whole. An object is written
 * as KEY.NONCE.tmp, synced, and renamed, so a crash leaves at worst such a file. That holds also
 * where a rename is a copy and a removal, as on gcsfuse. */
#include "client/remote/mount.h"
#include "client/remote/remote.h"
#include "client/remote/workers.h"
#include "proto/limits.h"

#include <dirent.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#define PIECE_BYTES (32 * MIB)
#define DRAFT_SUFFIX_BYTES (sizeof(".0123456789abcdef.tmp") - 1)

struct folder {
	struct remote remote;
	char root[PATH_MAX - 2 * REMOTE_KEY_BYTES]; /* absolute, without a '/' at its end */
};

struct path {
	char text[PATH_MAX];
};

static struct path path_of(const struct remote *remote, const char *key)
{
	struct path path;
	snprintf(path.text, sizeof(path.text), "%s/%s", ((const struct folder *)remote)->root, key);
	return path;
}

static struct path path_parent(struct path path)
{
	char *slash = strrchr(path.text, '/');
	slash[slash == path.text] = '\0';
	return path;
}

/* Every refusal is ERROR_DENIED, as on S3. */
static int fail(int code, const char *doing, const char *path, struct error *err)
{
	error_format_errno(err, code, "%s %s", doing, path);
	if (code == -EACCES || code == -EROFS)
		err->code = ERROR_DENIED;
	else if (code == -EDQUOT)
		err->code = ERROR_FULL;
	return error_code(err);
}

/* Only the last name of the root may be missing: more suggests a share that is not mounted. */
static int root_check(const struct remote *remote, struct error *err)
{
	struct path root = path_parent(path_of(remote, "")), parent = path_parent(root);
	struct stat status;
	int rc = stat(root.text, &status) < 0 ? -errno : 0;
	const char *nearest = rc == -ENOENT ? parent.text : root.text;
	if (mount_is_missing(nearest))
		return error_set(err, ERROR_NO_REMOTE,
				 "%s is in fstab, but nothing is mounted there; mount it", nearest);
	if (rc == -ENOENT && lstat(root.text, &status) < 0 && stat(parent.text, &status) == 0)
		return 0;
	if (rc == -ENOENT)
		return error_set(err, ERROR_NO_REMOTE,
				 "there is no folder %s, nor one to hold it; mount or make %s",
				 root.text, parent.text);
	if (rc == -ENOTDIR || (rc == 0 && !S_ISDIR(status.st_mode)))
		return error_set(err, ERROR_NO_REMOTE, "the remote %s is no folder", root.text);
	return rc < 0 ? fail(rc, "reach", root.text, err) : 0;
}

static int folder_sync(const char *path, struct error *err)
{
	int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
	int rc = fd < 0 || fsync(fd) < 0 ? -errno : 0;
	if (fd >= 0)
		close(fd);
	/* Some network filesystems have nothing to sync, and a parent may be closed to reading. */
	if (rc == -EINVAL || rc == -ENOTSUP || rc == -EACCES)
		return 0;
	return rc < 0 ? fail(rc, "sync", path, err) : 0;
}

/* Who may use the files and folders that are made below the root. The umask narrows the mode. */
struct audience {
	mode_t mode;
	gid_t group; /* or -1, to leave them the group that they are made with */
};

/* A checkpoint is private in its store, and stays so unless the root was opened on purpose. The
 * mode 755 shows no purpose, since any mkdir gives it, and neither does that of /tmp. */
static struct audience audience_of(const struct remote *remote)
{
	struct path root = path_of(remote, "");
	struct audience owner = { S_IRWXU, (gid_t)-1 };
	struct stat status;
	if (stat(root.text, &status) < 0 || !(status.st_mode & (S_IRWXG | S_IRWXO)))
		return owner;
	mode_t mode = status.st_mode;
	if (getxattr(root.text, "system.posix_acl_default", NULL, 0) > 0)
		return (struct audience){ ACCESSPERMS, (gid_t)-1 };
	if (mode & S_IWOTH)
		return mode & S_ISVTX ? owner : (struct audience){ ACCESSPERMS, (gid_t)-1 };
	if (mode & (S_ISGID | S_IWGRP) || !(mode & S_IROTH))
		return (struct audience){ S_IRWXU | (mode & S_IRWXG),
					  mode & S_ISGID ? (gid_t)-1 : status.st_gid };
	return owner;
}

/* Without setgid, a new file has its maker's group, which is not the one that the root is open to.
 * A filesystem without owners refuses both calls, which is no reason to fail. */
static void audience_admit(struct audience audience, const char *path, mode_t private_mode)
{
	if (audience.mode & S_IRWXG && audience.group != (gid_t)-1 &&
	    lchown(path, (uid_t)-1, audience.group) < 0)
		fchmodat(AT_FDCWD, path, private_mode, AT_SYMLINK_NOFOLLOW);
}

/* Syncs also what exists, whose maker may not have got that far. */
static int folders_make(const struct remote *remote, const char *key, struct audience audience,
			struct error *err)
{
	struct path path = path_of(remote, key);
	int rc = root_check(remote, err);
	for (char *slash = path.text + strlen(path.text) - strlen(key) - 1; rc == 0 && slash;
	     slash = strchr(slash + 1, '/')) {
		if (slash == path.text)
			continue;
		*slash = '\0';
		if (mkdir(path.text, audience.mode) == 0)
			audience_admit(audience, path.text, S_IRWXU);
		else if (errno != EEXIST)
			rc = fail(-errno, "make", path.text, err);
		if (rc == 0)
			rc = folder_sync(path_parent(path).text, err);
		*slash = '/';
	}
	return rc;
}

static int entry_add(DIR *folder, const char *name, enum listing_of kind, json_t *entries)
{
	struct stat status;
	if (fstatat(dirfd(folder), name, &status, 0) < 0)
		return errno == ENOENT || errno == ESTALE ? 0 : -errno;
	size_t length = strlen(name);
	bool is_draft = length > DRAFT_SUFFIX_BYTES && strcmp(name + length - 4, ".tmp") == 0;
	enum listing_of own = S_ISDIR(status.st_mode) ? LIST_FOLDERS
			      : is_draft	      ? LIST_UNFINISHED
						      : LIST_OBJECTS;
	if (own != kind)
		return 0;
	json_t *value = kind == LIST_UNFINISHED
				? json_stringn_nocheck(name, length - DRAFT_SUFFIX_BYTES)
				: json_integer(kind == LIST_OBJECTS ? status.st_size : 0);
	return json_object_set_new_nocheck(entries, name, value) < 0 ? -ENOMEM : 0;
}

static int folder_list(struct remote *remote, enum listing_of kind, const char *key,
		       const char *prefix, json_t *entries, struct error *err)
{
	struct path path = path_of(remote, key);
	if (!*key && root_check(remote, err) < 0)
		return error_code(err);
	DIR *folder = opendir(path.text);
	if (!folder)
		return errno == ENOENT || errno == ENOTDIR ? root_check(remote, err)
							   : fail(-errno, "list", path.text, err);
	int rc = 0;
	while (rc == 0) {
		errno = 0;
		const struct dirent *entry = readdir(folder);
		if (!entry) {
			rc = -errno;
			break;
		}
		if (entry->d_name[0] != '.' && strncmp(entry->d_name, prefix, strlen(prefix)) == 0)
			rc = entry_add(folder, entry->d_name, kind, entries);
	}
	closedir(folder);
	return rc < 0 ? fail(rc, "list", path.text, err) : 0;
}

static int file_read(const char *path, struct download *download)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
	int rc = fd < 0 ? -errno : 0;
	download->size_bytes = 0;
	for (ssize_t got = 1; rc == 0 && got && download->size_bytes < download->most_bytes;) {
		size_t done = download->size_bytes;
		got = pread(fd, download->out + done, download->most_bytes - done,
			    (off_t)(download->offset + done));
		if (got >= 0)
			download->size_bytes += (size_t)got;
		else if (errno != EINTR)
			rc = -errno;
	}
	if (fd >= 0)
		close(fd);
	return rc;
}

static int folder_get(struct remote *remote, const char *key, struct download *download,
		      struct error *err)
{
	if (deadline_passed(remote->deadline))
		return remote_timeout(remote, err);
	struct path path = path_of(remote, key);
	int rc = file_read(path.text, download);

	/* NFS and gcsfuse say ESTALE of a file that another node has replaced or removed. */
	if (rc == -ESTALE)
		rc = file_read(path.text, download);
	if ((rc == -ENOENT || rc == -ENOTDIR) && root_check(remote, err) < 0)
		return error_code(err);
	return rc < 0 ? fail(rc == -ESTALE ? -ENOENT : rc, "read", path.text, err) : 0;
}

struct draft {
	struct remote *remote;
	const struct upload *upload;
	struct path path;
	int fd;
};

/* A copy is seldom read on this node. Left in the page cache, it would push out a trainer's data,
 * and its deletion would take a core for longer than a save does. */
static int piece_evict(const struct draft *draft, off_t at, struct error *err)
{
	unsigned int wait =
		SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE | SYNC_FILE_RANGE_WAIT_AFTER;

	/* A failed write is reported once, so the last sync would not tell of this one. */
	if (sync_file_range(draft->fd, at, PIECE_BYTES, wait) < 0 && errno != ENOSYS &&
	    errno != EPERM && errno != EINVAL && errno != ENOTSUP)
		return fail(-errno, "write", draft->path.text, err);
	posix_fadvise(draft->fd, at, PIECE_BYTES, POSIX_FADV_DONTNEED);
	return 0;
}

static int piece_write(void *context, uint32_t thread, size_t index, struct error *err)
{
	struct draft *draft = context;
	const struct upload *upload = draft->upload;
	uint64_t at = index * PIECE_BYTES, end = MIN(at + PIECE_BYTES, upload->size_bytes);
	while (at < end) {
		if (deadline_passed(draft->remote->deadline))
			return remote_timeout(draft->remote, err);
		struct span span;
		int rc = upload->view(upload->context, thread, at,
				      MIN(end - at, upload->step_bytes), &span, err);
		if (rc < 0)
			return rc;
		ssize_t put = pwrite(draft->fd, span.bytes, span.size, (off_t)at);
		if (put < 0)
			return fail(-errno, "write", draft->path.text, err);

		/* The disk works while later bytes are fetched, and the last sync is short. */
		sync_file_range(draft->fd, (off_t)at, put, SYNC_FILE_RANGE_WRITE);
		at += (uint64_t)put;
		if (upload->sent)
			upload->sent(upload->context, (uint64_t)put);
	}
	return upload->size_bytes > PIECE_BYTES
		       ? piece_evict(draft, (off_t)(index * PIECE_BYTES), err)
		       : 0;
}

/* NFS has no RENAME_NOREPLACE, and some filesystems have no links either. */
static int name_give(const char *from, const char *to, bool exclusive)
{
	if (exclusive && renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_NOREPLACE) == 0)
		return 0;
	if (exclusive && link(from, to) == 0) {
		unlink(from);
		return 0;
	}
	if (exclusive && access(to, F_OK) == 0)
		return ERROR_CONFLICT;
	if (rename(from, to) == 0)
		return 0;
	return errno == ENOENT ? -ESTALE : -errno;
}

/* Mountpoint takes a file's bytes only in order, cannot rename, and by default cannot remove the
 * draft that would be left. */
static int writing_check(const struct remote *remote, struct error *err)
{
	struct path root = path_parent(path_of(remote, ""));
	if (!mount_is_mountpoint_s3(access(root.text, F_OK) == 0 ? root.text
								 : path_parent(root).text))
		return 0;
	return error_set(err, ERROR_UNSUPPORTED,
			 "%s is on Mountpoint for Amazon S3, which cannot rename files; name the "
			 "bucket itself, as s3://BUCKET/PREFIX",
			 root.text);
}

static int folder_put(struct remote *remote, const char *key, const struct upload *upload,
		      struct error *err)
{
	uint64_t nonce;
	int rc;
	struct audience audience = audience_of(remote);
	if ((rc = writing_check(remote, err)) < 0 || (rc = remote_nonce(&nonce, err)) < 0 ||
	    (rc = folders_make(remote, key, audience, err)) < 0)
		return rc;
	struct path path = path_of(remote, key);
	struct draft draft = { .remote = remote, .upload = upload };
	snprintf(draft.path.text, PATH_MAX, "%s.%016" PRIx64 ".tmp", path.text, nonce);
	draft.fd = open(draft.path.text, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
			audience.mode & DEFFILEMODE);
	if (draft.fd < 0)
		return fail(-errno, "create", draft.path.text, err);
	audience_admit(audience, draft.path.text, S_IRUSR | S_IWUSR);

	/* When root tags or mends a user's checkpoint, that user must still be able to read it. */
	struct stat parent;
	if (geteuid() == 0 && stat(path_parent(path).text, &parent) == 0 && parent.st_uid != 0)
		(void)!fchown(draft.fd, parent.st_uid, (gid_t)-1);

	rc = workers_run(REMOTE_THREADS, howmany(upload->size_bytes, PIECE_BYTES), piece_write,
			 &draft, remote->deadline, err);
	if (rc == 0 && fsync(draft.fd) < 0)
		rc = fail(-errno, "sync", draft.path.text, err);
	if (close(draft.fd) < 0 && rc == 0)
		rc = fail(-errno, "write", draft.path.text, err);
	if (rc == 0 && (rc = name_give(draft.path.text, path.text, upload->exclusive)) < 0)
		rc = fail(rc, "rename to", path.text, err);
	if (rc < 0)
		unlink(draft.path.text);
	return rc < 0 ? rc : folder_sync(path_parent(path).text, err);
}

static int path_remove(struct path path, struct error *err)
{
	if (unlink(path.text) < 0 && errno != ENOENT)
		return fail(-errno, "remove", path.text, err);
	return folder_sync(path_parent(path).text, err);
}

static int folder_remove(struct remote *remote, const char *key, struct error *err)
{
	return path_remove(path_of(remote, key), err);
}

static int folder_abandon(struct remote *remote, const char *key, const char *token,
			  struct error *err)
{
	struct path path;
	snprintf(path.text, PATH_MAX, "%s/%s", path_parent(path_of(remote, key)).text, token);
	return path_remove(path, err);
}

static int folder_settle(struct remote *remote, const char *key, struct error *err)
{
	return folder_sync(path_of(remote, key).text, err);
}

static bool folder_is_missing(const struct remote *remote)
{
	return access(path_of(remote, "").text, F_OK) < 0 && errno == ENOENT;
}

static void folder_close(struct remote *remote)
{
	free(remote);
}

static const struct remote_ops folder_ops = {
	.list = folder_list,
	.get = folder_get,
	.put = folder_put,
	.remove = folder_remove,
	.abandon = folder_abandon,
	.settle = folder_settle,
	.is_missing = folder_is_missing,
	.close = folder_close,
};

int remote_folder_new(const char *path, struct remote **remote, struct error *err)
{
	struct path here = { "" };
	if (path[0] != '/' && !getcwd(here.text, sizeof(here.text)))
		return error_errno(err, -errno, "find the current folder");
	struct folder *made = calloc(1, sizeof(*made));
	if (!made)
		return error_memory(err);
	size_t length = (size_t)snprintf(made->root, sizeof(made->root), "%s%s%s", here.text,
					 path[0] == '/' ? "" : "/", path);
	if (length >= sizeof(made->root)) {
		free(made);
		return error_set(err, ERROR_INVALID, "the remote's path is too long");
	}
	while (length > 0 && made->root[length - 1] == '/')
		made->root[--length] = '\0';
	made->remote.ops = &folder_ops;
	*remote = &made->remote;
	return 0;
}
