/* The kernel's number for a run, a link or a checkpoint is its inode's number, shifted left. A file
 * of a checkpoint has its index plus one in the low bits, so the mount keeps nothing for each file.
 */
#include "client/mount/requests.h"

#include "client/mount/blocks.h"
#include "client/mount/links.h"
#include "client/mount/patience.h"
#include "client/mount/readers.h"
#include "proto/field.h"
#include "proto/limits.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

#define FILE_BITS 28
#define UNKNOWN_NUMBER 0xffffffff /* in a listing; 0 would hide the entry */
#define FOREVER_S 1e6

/* What the kernel means by a number. */
struct subject {
	struct mount *mount;
	struct inode *inode; /* NULL for the root */
	bool is_file;	     /* or folder, inside a checkpoint */
	uint32_t file;
};

static struct subject request_begin(fuse_req_t request, fuse_ino_t number)
{
	struct mount *mount = fuse_req_userdata(request);
	patience_begin(mount, NULL);
	if (number == FUSE_ROOT_ID)
		return (struct subject){ .mount = mount };
	uint32_t low = number & ((1U << FILE_BITS) - 1);
	return (struct subject){ mount, inode_numbered(mount, number >> FILE_BITS), low > 0,
				 low - 1 };
}

static bool is_in_checkpoint(struct subject subject)
{
	return subject.inode && subject.inode->kind == INODE_CHECKPOINT;
}

/* A missing name and a stale inode are the kernel's business. Anything else becomes EIO, and its
 * cause is reported, once for a run of equal failures. */
static void request_fail(fuse_req_t request, const struct error *err)
{
	struct mount *mount = fuse_req_userdata(request);
	if (err->code == ERROR_NOT_FOUND || err->code == -ESTALE) {
		fuse_reply_err(request, err->code == -ESTALE ? ESTALE : ENOENT);
		return;
	}
	pthread_mutex_lock(&mount->lock);
	bool is_news = strcmp(err->message, mount->last_failure.message) != 0;
	mount->last_failure = *err;
	pthread_mutex_unlock(&mount->lock);
	if (is_news)
		mount->options.warn(mount->options.context, err->message);
	fuse_reply_err(request, EIO);
}

/* `file` is NULL unless the subject is one. */
static struct stat status_of(struct subject subject, const struct file *file)
{
	const struct inode *inode = subject.inode;
	double seconds = inode ? field_number(inode->facts, "time") : subject.mount->started_s;
	seconds = fmin(fmax(seconds, 0), 1e15);
	struct timespec time = { (time_t)seconds, (long)(fmod(seconds, 1) * 1e9) };
	struct stat status = {
		.st_ino = inode ? inode->number << FILE_BITS | (file ? subject.file + 1 : 0)
				: FUSE_ROOT_ID,
		.st_mode = inode && inode->kind == INODE_LINK ? S_IFLNK | 0777 : S_IFDIR | 0755,
		.st_nlink = 1,
		.st_uid = getuid(),
		.st_gid = getgid(),
		.st_blksize = 128 * KIB,
		.st_atim = time,
		.st_mtim = time,
		.st_ctim = time,
	};
	if (file) {
		status.st_mode =
			(file->kind == FILE_FOLDER ? S_IFDIR : S_IFREG) | (file->mode & 0777);
		status.st_size = (off_t)file->size_bytes;
		status.st_blocks = (blkcnt_t)howmany(file->size_bytes, 512);
	}
	return status;
}

/* Writes the subject's path in its checkpoint, as the start of its children's paths. */
static void prefix_write(struct subject subject, const struct contents *contents,
			 struct buffer *out)
{
	if (subject.is_file)
		buffer_printf(out, "%s/", contents->files[subject.file].file.name);
}

static int file_look_up(struct subject parent, const char *name, struct stat *status,
			struct error *err)
{
	struct reader *reader;
	int rc = reader_borrow(parent.mount, parent.inode, &reader, err);
	if (rc < 0)
		return rc;
	const struct contents *contents = &reader->contents;
	struct buffer path = { 0 };
	prefix_write(parent, contents, &path);
	buffer_printf(&path, "%s", name);
	uint32_t file = contents_seek(contents, buffer_text(&path));
	if (path.failed)
		rc = error_memory(err);
	else if (file == contents->count ||
		 strcmp(contents->files[file].file.name, buffer_text(&path)) != 0)
		rc = error_set(err, ERROR_NOT_FOUND, "there is no such file");
	else
		*status = status_of((struct subject){ parent.mount, parent.inode, true, file },
				    &contents->files[file].file);
	buffer_free(&path);
	reader_return(parent.mount, reader);
	return rc;
}

static void serve_lookup(fuse_req_t request, fuse_ino_t number, const char *name)
{
	struct subject parent = request_begin(request, number), child = parent;
	struct fuse_entry_param entry = { .attr_timeout = FOREVER_S };
	struct error err;
	int rc;
	if (is_in_checkpoint(parent)) {
		entry.entry_timeout = FOREVER_S;
		if ((rc = file_look_up(parent, name, &entry.attr, &err)) == 0)
			inode_keep(parent.mount, parent.inode);
	} else if ((rc = folder_look_up(parent.mount, parent.inode, name, &child.inode, &err)) ==
		   0) {
		entry.attr = status_of(child, NULL);
	}
	entry.ino = entry.attr.st_ino;
	if (rc < 0)
		request_fail(request, &err);
	else if (fuse_reply_entry(request, &entry) < 0)
		inode_release(child.mount, child.inode, 1);
}

static void serve_forget(fuse_req_t request, fuse_ino_t number, uint64_t lookups)
{
	struct subject subject = request_begin(request, number);
	if (subject.inode)
		inode_release(subject.mount, subject.inode, lookups);
	fuse_reply_none(request);
}

static int status_get(struct subject subject, struct stat *status, struct error *err)
{
	struct reader *reader = NULL;
	int rc = subject.is_file ? reader_borrow(subject.mount, subject.inode, &reader, err) : 0;
	if (rc < 0)
		return rc;
	*status = status_of(subject, reader ? &reader->contents.files[subject.file].file : NULL);
	if (reader)
		reader_return(subject.mount, reader);
	return 0;
}

static void serve_getattr(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *info)
{
	(void)info;
	struct stat status;
	struct error err;
	if (status_get(request_begin(request, number), &status, &err) < 0)
		request_fail(request, &err);
	else
		fuse_reply_attr(request, &status, FOREVER_S);
}

static void serve_readlink(fuse_req_t request, fuse_ino_t number)
{
	struct subject link = request_begin(request, number);
	struct entry_name target;
	struct error err;
	if (link_follow(link.mount, link.inode, process_of(fuse_req_ctx(request)->pid), &target,
			&err) < 0)
		request_fail(request, &err);
	else
		fuse_reply_readlink(request, target.text);
}

/* ---- Handles. The kernel never releases those that are open when the mount ends. ---- */

struct handle {
	LIST_ENTRY(handle) link;
	struct open_file file; /* of a file */
	struct buffer listing; /* of a folder */
};

static struct handle *handle_new(struct mount *mount)
{
	struct handle *handle = calloc(1, sizeof(*handle));
	pthread_mutex_lock(&mount->lock);
	if (handle)
		LIST_INSERT_HEAD(&mount->handles, handle, link);
	pthread_mutex_unlock(&mount->lock);
	return handle;
}

static void handle_free(struct mount *mount, struct handle *handle)
{
	pthread_mutex_lock(&mount->lock);
	LIST_REMOVE(handle, link);
	pthread_mutex_unlock(&mount->lock);
	buffer_free(&handle->listing);
	free(handle);
}

void handles_free(struct mount *mount)
{
	for (struct handle *each = LIST_FIRST(&mount->handles), *next; each; each = next) {
		next = LIST_NEXT(each, link);
		handle_free(mount, each);
	}
}

static struct handle *handle_of(const struct fuse_file_info *info)
{
	return (void *)(uintptr_t)
		info->fh; // NOLINT(performance-no-int-to-ptr): FUSE keeps a number
}

/* ---- Listings. Each is made whole when the folder is opened, in the kernel's format. ---- */

static void listing_add(fuse_req_t request, struct buffer *listing, const char *name, mode_t type)
{
	struct stat status = { .st_ino = UNKNOWN_NUMBER, .st_mode = type };
	size_t size = fuse_add_direntry(request, NULL, 0, name, NULL, 0);
	char *room = buffer_extend(listing, size);
	if (room)
		fuse_add_direntry(request, room, size, name, &status, (off_t)listing->size);
}

static int files_list(fuse_req_t request, struct subject folder, struct buffer *listing,
		      struct error *err)
{
	struct reader *reader;
	int rc = reader_borrow(folder.mount, folder.inode, &reader, err);
	if (rc < 0)
		return rc;
	const struct contents *contents = &reader->contents;
	struct buffer prefix = { 0 };
	prefix_write(folder, contents, &prefix);
	const char *text = buffer_text(&prefix);
	size_t size = strlen(text);
	for (uint32_t i = contents_seek(contents, text); i < contents->count; i++) {
		const struct file *file = &contents->files[i].file;
		if (strncmp(file->name, text, size) != 0)
			break;
		if (!strchr(file->name + size, '/'))
			listing_add(request, listing, file->name + size,
				    file->kind == FILE_FOLDER ? S_IFDIR : S_IFREG);
	}
	listing->failed |= prefix.failed;
	buffer_free(&prefix);
	reader_return(folder.mount, reader);
	return 0;
}

static void serve_opendir(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *info)
{
	struct subject folder = request_begin(request, number);
	struct handle *handle = handle_new(folder.mount);
	json_t *names = NULL, *is_link;
	struct error err;
	if (!handle) {
		fuse_reply_err(request, ENOMEM);
		return;
	}
	struct buffer *listing = &handle->listing;
	listing_add(request, listing, ".", S_IFDIR);
	listing_add(request, listing, "..", S_IFDIR);
	int rc = is_in_checkpoint(folder) ? files_list(request, folder, listing, &err)
					  : folder_list(folder.mount, folder.inode, &names, &err);
	const char *name;
	json_object_foreach(names, name, is_link)
		listing_add(request, listing, name, json_is_true(is_link) ? S_IFLNK : S_IFDIR);
	json_decref(names);
	if (rc == 0 && listing->failed)
		rc = error_memory(&err);
	info->fh = (uintptr_t)handle;
	if (rc < 0)
		request_fail(request, &err);
	if (rc < 0 || fuse_reply_open(request, info) < 0)
		handle_free(folder.mount, handle);
}

/* The kernel drops an entry that is cut short at the end, and asks for it again. */
static void serve_readdir(fuse_req_t request, fuse_ino_t number, size_t size, off_t offset,
			  struct fuse_file_info *info)
{
	(void)number;
	const struct buffer *listing = &handle_of(info)->listing;
	size_t start = MIN((size_t)offset, listing->size);
	/* A copy, since the folder may be released on another thread before the reply returns. */
	struct buffer piece = { 0 };
	buffer_put(&piece, listing->data + start, MIN(size, listing->size - start));
	if (piece.failed)
		fuse_reply_err(request, ENOMEM);
	else
		fuse_reply_buf(request, (char *)piece.data, piece.size);
	buffer_free(&piece);
}

static void serve_releasedir(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *info)
{
	(void)number;
	handle_free(fuse_req_userdata(request), handle_of(info));
	fuse_reply_err(request, 0);
}

/* ---- Files ---- */

static void file_close(struct mount *mount, struct handle *handle)
{
	inode_unpin(mount, handle->file.inode);
	handle_free(mount, handle);
}

static void serve_open(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *info)
{
	struct subject subject = request_begin(request, number);
	struct mount *mount = subject.mount;
	pid_t process = process_of(fuse_req_ctx(request)->pid);
	struct handle *handle = handle_new(mount);
	struct stat status;
	struct error err;
	if ((!handle && error_memory(&err) < 0) ||
	    visits_note_open(mount, subject.inode, subject.file, process, &err) < 0 ||
	    status_get(subject, &status, &err) < 0 || inode_pin(mount, subject.inode, &err) < 0) {
		if (handle)
			handle_free(mount, handle);
		request_fail(request, &err);
		return;
	}
	handle->file = (struct open_file){ subject.inode, subject.file, (uint64_t)status.st_size,
					   process };
	info->fh = (uintptr_t)handle;
	info->keep_cache = true;
	if (fuse_reply_open(request, info) < 0)
		file_close(mount, handle);
}

static void serve_read(fuse_req_t request, fuse_ino_t number, size_t size, off_t offset,
		       struct fuse_file_info *info)
{
	struct mount *mount = request_begin(request, number).mount;
	struct open_file file = handle_of(info)->file;
	uint64_t start = MIN((uint64_t)offset, file.size_bytes);
	size = MIN(size, file.size_bytes - start);
	uint8_t *bytes = malloc(size + 1);
	struct error err;
	int rc = bytes ? blocks_read(mount, &file, start, bytes, size, &err) : error_memory(&err);
	visits_note_use(mount, file.inode, file.file, file.process, false);

	/* Once the kernel has its reply, it may close the file and forget the inode. */
	inode_keep(mount, file.inode);
	if (rc < 0) {
		err.code = -EIO;
		request_fail(request, &err);
	} else {
		fuse_reply_buf(request, (char *)bytes, size);
		blocks_read_ahead(mount, &file, start);
	}
	inode_release(mount, file.inode, 1);
	free(bytes);
}

/* Comes with each close(2), whereas a release waits for the file to be unmapped. A child that
 * closes what it has inherited says nothing of its parent. */
static void serve_flush(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *info)
{
	const struct open_file *file = &handle_of(info)->file;
	visits_note_use(request_begin(request, number).mount, file->inode, file->file,
			process_of(fuse_req_ctx(request)->pid), true);
	fuse_reply_err(request, 0);
}

static void serve_release(fuse_req_t request, fuse_ino_t number, struct fuse_file_info *info)
{
	(void)number;
	file_close(fuse_req_userdata(request), handle_of(info));
	fuse_reply_err(request, 0);
}

const struct fuse_lowlevel_ops mount_requests = {
	.lookup = serve_lookup,
	.forget = serve_forget,
	.getattr = serve_getattr,
	.readlink = serve_readlink,
	.opendir = serve_opendir,
	.readdir = serve_readdir,
	.releasedir = serve_releasedir,
	.open = serve_open,
	.read = serve_read,
	.flush = serve_flush,
	.release = serve_release,
};
