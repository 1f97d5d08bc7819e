/* Drafts use O_TMPFILE and RENAME_NOREPLACE. NFS and FUSE may lack both, so there are fallbacks. */
#include "client/files/draft.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define OWN_DESCRIPTORS "/proc/self/fd"

struct short_name {
	char text[48];
};

/* The hidden name does not contain the file's name, which may already be as long as a name can
 * be. */
static struct short_name hidden_name(const struct draft *draft)
{
	struct short_name name;
	snprintf(name.text, sizeof(name.text), ".ckpt-partial-%016" PRIx64, draft->token);
	return name;
}

static int draft_error(const struct draft *draft, const struct folder *folder, int code,
		       struct error *err)
{
	return error_errno(err, code, "cannot write %s/%s", folder->path, draft->file->name);
}

int draft_collision(const struct folder *folder, const char *name, struct error *err)
{
	return error_set(err, -EEXIST,
			 "%s/%s already exists; write somewhere else, or overwrite it with --force",
			 folder->path, name);
}

int draft_create(struct draft *draft, struct folder *folder, mode_t mode, bool nameless,
		 struct error *err)
{
	int parent = folder_parent(folder, draft->file->name, err);
	if (parent < 0)
		return parent;
	draft->fd = -1;
	if (nameless && access(OWN_DESCRIPTORS, X_OK) == 0)
		draft->fd = openat(parent, ".", O_TMPFILE | O_WRONLY | O_CLOEXEC, mode);
	if (draft->fd < 0) {
		draft->fd = openat(parent, hidden_name(draft).text,
				   O_CREAT | O_EXCL | O_WRONLY | O_CLOEXEC, mode);
		if (draft->fd < 0)
			return draft_error(draft, folder, -errno, err);
		draft->hidden = true;
	}
	draft->is_open = true;
	return 0;
}

int draft_write(struct draft *draft, const struct folder *folder, uint64_t offset,
		const uint8_t *bytes, size_t size, struct error *err)
{
	for (size_t done = 0; done < size;) {
		ssize_t wrote =
			pwrite(draft->fd, bytes + done, size - done, (off_t)(offset + done));
		if (wrote >= 0)
			done += (size_t)wrote;
		else if (errno != EINTR)
			return draft_error(draft, folder, -errno, err);
	}
	/* Starts the writeback now, to shorten the final fsync, which reports any failure. */
	sync_file_range(draft->fd, (off_t)offset, (off_t)size, SYNC_FILE_RANGE_WRITE);
	return 0;
}

int draft_rest(struct draft *draft, const struct folder *folder, struct error *err)
{
	if (!draft->hidden)
		return 0;
	draft->is_open = false;
	return close(draft->fd) < 0 ? draft_error(draft, folder, -errno, err) : 0;
}

int draft_sync(struct draft *draft, struct folder *folder, bool set_mode, struct error *err)
{
	if (!draft->is_open) {
		int parent = folder_parent(folder, draft->file->name, err);
		if (parent < 0)
			return parent;
		draft->fd = openat(parent, hidden_name(draft).text,
				   O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
		if (draft->fd < 0)
			return draft_error(draft, folder, -errno, err);
		draft->is_open = true;
	}
	/* A filesystem without modes refuses, which is no reason to fail. */
	if (set_mode)
		fchmod(draft->fd, draft->file->mode);
	if (fsync(draft->fd) < 0)
		return draft_error(draft, folder, -errno, err);
	return draft_rest(draft, folder, err);
}

static int nameless_link(const struct draft *draft, int parent, const char *name)
{
	struct short_name self;
	snprintf(self.text, sizeof(self.text), OWN_DESCRIPTORS "/%d", draft->fd);
	return linkat(AT_FDCWD, self.text, parent, name, AT_SYMLINK_FOLLOW) < 0 ? -errno : 0;
}

static int rename_if_free(int parent, const char *from, const char *to)
{
	if (renameat2(parent, from, parent, to, RENAME_NOREPLACE) == 0)
		return 0;
	if (errno != EINVAL && errno != ENOSYS)
		return -errno;
	if (linkat(parent, from, parent, to, 0) == 0) {
		unlinkat(parent, from, 0);
		return 0;
	}
	/* The filesystem has neither call, so the best that can be done is to look first. */
	struct stat status;
	if (errno == EEXIST || fstatat(parent, to, &status, AT_SYMLINK_NOFOLLOW) == 0)
		return -EEXIST;
	return renameat(parent, from, parent, to) < 0 ? -errno : 0;
}

int draft_publish(struct draft *draft, struct folder *folder, bool overwrite, struct error *err)
{
	int parent = folder_parent(folder, draft->file->name, err);
	if (parent < 0)
		return parent;
	const char *leaf = basename(draft->file->name);
	int rc = draft->hidden ? rename_if_free(parent, hidden_name(draft).text, leaf)
			       : nameless_link(draft, parent, leaf);
	draft->published = rc == 0;
	if (rc == -EEXIST && !overwrite)
		return draft_collision(folder, draft->file->name, err);
	if (rc == -EEXIST) {
		/* Only a rename can replace a file, and for that the draft needs a name. */
		rc = draft->hidden ? 0 : nameless_link(draft, parent, hidden_name(draft).text);
		draft->hidden = rc == 0;
		if (rc == 0 && renameat(parent, hidden_name(draft).text, parent, leaf) < 0)
			rc = -errno;
	}
	if (rc < 0)
		return draft_error(draft, folder, rc, err);
	draft->hidden = false;
	return 0;
}

void draft_close(struct draft *draft, struct folder *folder, bool undo)
{
	if (draft->is_open)
		close(draft->fd);
	if (!draft->hidden && !(undo && draft->published))
		return;
	struct error ignored;
	int parent = folder_parent(folder, draft->file->name, &ignored);
	if (parent >= 0 && draft->hidden)
		unlinkat(parent, hidden_name(draft).text, 0);
	else if (parent >= 0)
		unlinkat(parent, basename(draft->file->name), 0);
}
