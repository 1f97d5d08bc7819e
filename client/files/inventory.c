/* Walks a folder to make its inventory. The walk goes breadth first, with one folder open at a
 * time, so depth costs neither stack nor descriptors. */
#include "client/files/inventory.h"

#include "proto/limits.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NO_PARENT UINT32_MAX

struct entry {
	struct file file;
	struct stamp stamp;
	uint32_t parent;
};

struct walk {
	struct inventory *inventory;
	struct inventory_options options;
	struct buffer entries; /* struct entry */
	struct buffer above;   /* struct stamp: the folder itself, and those that hold it */
	struct buffer name;
};

struct stamp stamp_of(const struct stat *status)
{
	return (struct stamp){ status->st_dev, status->st_ino, status->st_size, status->st_mtim,
			       status->st_ctim };
}

static bool same_inode(const struct stamp *a, const struct stamp *b)
{
	return a->device == b->device && a->inode == b->inode;
}

static bool same_time(struct timespec a, struct timespec b)
{
	return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

static bool stamp_equal(const struct stamp *a, const struct stamp *b)
{
	return same_inode(a, b) && a->size_bytes == b->size_bytes &&
	       same_time(a->modified, b->modified) && same_time(a->changed, b->changed);
}

struct inventory_path inventory_path(const struct inventory *inventory, const char *name)
{
	struct inventory_path path;
	if (inventory->kind == LAYOUT_FILE || !*name)
		snprintf(path.text, sizeof(path.text), "%s", inventory->path);
	else
		snprintf(path.text, sizeof(path.text), "%s/%s", inventory->path, name);
	return path;
}

static const char *special_kind(mode_t mode)
{
	if (S_ISREG(mode) || S_ISDIR(mode))
		return NULL;
	if (S_ISFIFO(mode))
		return "a FIFO";
	return S_ISSOCK(mode) ? "a socket" : "a device";
}

/* Follows links. Gives ERROR_INVALID for what is neither a file nor a folder. */
static int look_up(int folder_fd, const char *name, const char *shown, struct stat *status,
		   struct error *err)
{
	if (fstatat(folder_fd, name, status, 0) < 0) {
		int code = -errno;
		char target[256];
		ssize_t size = readlinkat(folder_fd, name, target, sizeof(target));
		if (size >= 0 && (code == -ENOENT || code == -ELOOP || code == -ENOTDIR))
			return error_set(err, ERROR_INVALID,
					 "%s is a link to %.*s, which leads to no file; mend or "
					 "remove the link",
					 shown, (int)size, target);
		return error_errno(err, code, "cannot read %s", shown);
	}
	const char *kind = special_kind(status->st_mode);
	if (kind)
		return error_set(err, ERROR_INVALID,
				 "%s is %s; a checkpoint can hold only files and folders", shown,
				 kind);
	return 0;
}

static int entry_add(struct walk *walk, const char *name, const struct stat *status,
		     uint32_t parent, struct error *err)
{
	if (BUFFER_COUNT(&walk->entries, struct entry) == FILES_MAX)
		return error_set(err, -E2BIG, "%s holds more than %u files and folders",
				 walk->inventory->path, FILES_MAX);
	bool folder = S_ISDIR(status->st_mode);
	struct entry entry = {
		.file = { .name = arena_string(&walk->inventory->arena, name),
			  .kind = folder ? FILE_FOLDER : FILE_REGULAR,
			  .mode = status->st_mode & ACCESSPERMS,
			  .size_bytes = folder ? 0 : (uint64_t)status->st_size },
		.stamp = stamp_of(status),
		.parent = parent,
	};
	buffer_put(&walk->entries, &entry, sizeof(entry));
	return entry.file.name && !walk->entries.failed ? 0 : error_memory(err);
}

/* Notes the folders above the one being listed. Otherwise a link to "/" would be found to loop
 * only after a walk of the whole machine. */
static void note_folders_above(struct walk *walk)
{
	struct stamp below = { 0 };
	struct stat status;
	buffer_printf(&walk->name, ".");
	while (fstatat(walk->inventory->fd, buffer_text(&walk->name), &status, 0) == 0) {
		struct stamp stamp = stamp_of(&status);
		if (same_inode(&stamp, &below))
			break;
		buffer_put(&walk->above, &stamp, sizeof(stamp));
		buffer_printf(&walk->name, "/..");
		below = stamp;
	}
}

static bool folder_loops(const struct walk *walk, const struct stamp *folder, uint32_t parent)
{
	const struct entry *entries = BUFFER_ITEMS(&walk->entries, struct entry);
	for (; parent != NO_PARENT; parent = entries[parent].parent)
		if (same_inode(folder, &entries[parent].stamp))
			return true;
	for (size_t i = 0; i < BUFFER_COUNT(&walk->above, struct stamp); i++)
		if (same_inode(folder, &BUFFER_ITEMS(&walk->above, struct stamp)[i]))
			return true;
	return false;
}

static int entry_visit(struct walk *walk, const char *name, uint32_t parent, struct error *err)
{
	struct inventory *inventory = walk->inventory;
	struct inventory_path path = inventory_path(inventory, name);
	if (strlen(name) > FILE_NAME_BYTES_MAX)
		return error_set(err, -ENAMETOOLONG, "a name is longer than %d bytes: %s",
				 FILE_NAME_BYTES_MAX, path.text);
	struct stat status;
	int rc = look_up(inventory->fd, name, path.text, &status, err);
	if (rc < 0)
		return rc;

	struct stamp stamp = stamp_of(&status);
	if (walk->options.left_out && same_inode(&stamp, walk->options.left_out)) {
		inventory->left_out = arena_string(&inventory->arena, name);
		return inventory->left_out ? 0 : error_memory(err);
	}
	if (S_ISDIR(status.st_mode) && folder_loops(walk, &stamp, parent))
		return error_set(err, ERROR_INVALID,
				 "%s is a link to a folder that holds it; remove the link",
				 path.text);
	return entry_add(walk, name, &status, parent, err);
}

static int folder_list(struct walk *walk, const char *name, uint32_t index, struct error *err)
{
	struct dirent **found;
	int count = scandirat(walk->inventory->fd, *name ? name : ".", &found, NULL, NULL);
	if (count < 0)
		return error_errno(err, -errno, "cannot list %s",
				   inventory_path(walk->inventory, name).text);

	int rc = 0;
	for (int i = 0; i < count; i++) {
		const char *leaf = found[i]->d_name;
		if (rc == 0 && strcmp(leaf, ".") != 0 && strcmp(leaf, "..") != 0) {
			walk->name.size = 0;
			buffer_printf(&walk->name, "%s%s%s", name, *name ? "/" : "", leaf);
			const char *child = buffer_text(&walk->name);
			rc = *child ? entry_visit(walk, child, index, err) : error_memory(err);
			if (!walk->options.strict && (rc == ERROR_INVALID || rc == -ENOENT))
				rc = 0;
		}
		free(found[i]);
	}
	free(found);
	return rc;
}

static int folder_walk(struct walk *walk, struct error *err)
{
	struct inventory *inventory = walk->inventory;
	inventory->kind = LAYOUT_FOLDER;
	inventory->fd = open(inventory->path, O_PATH | O_DIRECTORY | O_CLOEXEC);
	if (inventory->fd < 0)
		return error_errno(err, -errno, "cannot open %s", inventory->path);
	note_folders_above(walk);

	int rc = folder_list(walk, "", NO_PARENT, err);
	for (uint32_t i = 0; rc == 0 && i < BUFFER_COUNT(&walk->entries, struct entry); i++) {
		struct file file = BUFFER_ITEMS(&walk->entries, struct entry)[i].file;
		if (file.kind == FILE_FOLDER)
			rc = folder_list(walk, file.name, i, err);
	}
	return rc;
}

static int entry_compare(const void *a, const void *b)
{
	return strcmp(((const struct entry *)a)->file.name, ((const struct entry *)b)->file.name);
}

static int entries_keep(struct walk *walk, struct error *err)
{
	struct inventory *inventory = walk->inventory;
	struct entry *entries = BUFFER_ITEMS(&walk->entries, struct entry);
	inventory->count = (uint32_t)BUFFER_COUNT(&walk->entries, struct entry);
	if (inventory->count == 0)
		return 0;
	inventory->files =
		arena_array(&inventory->arena, inventory->count, sizeof(*inventory->files));
	inventory->stamps =
		arena_array(&inventory->arena, inventory->count, sizeof(*inventory->stamps));
	if (!inventory->files || !inventory->stamps)
		return error_memory(err);
	qsort(entries, inventory->count, sizeof(*entries), entry_compare);
	for (uint32_t i = 0; i < inventory->count; i++) {
		inventory->files[i] = entries[i].file;
		inventory->stamps[i] = entries[i].stamp;
	}
	return 0;
}

int inventory_open(struct inventory *inventory, const char *path, struct inventory_options options,
		   struct error *err)
{
	*inventory = (struct inventory){ .kind = LAYOUT_FILE, .fd = AT_FDCWD };
	struct stat status;
	int rc = look_up(AT_FDCWD, path, path, &status, err);
	if (rc < 0)
		return rc;
	size_t size = strlen(path);
	while (size > 1 && path[size - 1] == '/')
		size--;
	inventory->path = arena_copy(&inventory->arena, path, size);
	if (!inventory->path)
		return error_memory(err);

	struct walk walk = { .inventory = inventory, .options = options };
	if (S_ISDIR(status.st_mode))
		rc = folder_walk(&walk, err);
	else
		rc = entry_add(&walk, basename(inventory->path), &status, NO_PARENT, err);
	if (rc == 0)
		rc = entries_keep(&walk, err);
	buffer_free(&walk.entries);
	buffer_free(&walk.above);
	buffer_free(&walk.name);
	if (rc < 0)
		inventory_close(inventory);
	return rc;
}

void inventory_close(struct inventory *inventory)
{
	if (inventory->kind == LAYOUT_FOLDER && inventory->fd >= 0)
		close(inventory->fd);
	arena_free(&inventory->arena);
	*inventory = (struct inventory){ 0 };
}

int inventory_changed(const struct inventory *inventory, const char *name, const char *how,
		      struct error *err)
{
	return error_set(err, -ESTALE,
			 "%s %s while the checkpoint was being read; try again once its writer has "
			 "finished",
			 inventory_path(inventory, name).text, how);
}

int inventory_open_file(const struct inventory *inventory, uint32_t file, struct error *err)
{
	const char *name = inventory->files[file].name;
	/* O_NONBLOCK, since a FIFO may have taken the file's place. */
	int fd = openat(inventory->fd, inventory->kind == LAYOUT_FILE ? inventory->path : name,
			O_RDONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC);
	if (fd < 0 && errno == ENOENT)
		return inventory_changed(inventory, name, "vanished", err);
	if (fd < 0)
		return error_errno(err, -errno, "cannot open %s",
				   inventory_path(inventory, name).text);

	struct stat status;
	if (fstat(fd, &status) == 0) {
		struct stamp now = stamp_of(&status);
		if (stamp_equal(&now, &inventory->stamps[file]))
			return fd;
	}
	close(fd);
	return inventory_changed(inventory, name, "changed", err);
}

int inventory_check_open(const struct inventory *inventory, uint32_t file, int fd,
			 struct error *err)
{
	const struct stamp *stamp = &inventory->stamps[file];
	struct stat now;
	if (fstat(fd, &now) == 0 && now.st_size == stamp->size_bytes &&
	    same_time(now.st_mtim, stamp->modified))
		return 0;
	return inventory_changed(inventory, inventory->files[file].name, "changed", err);
}

int inventory_confirm(const struct inventory *inventory, struct inventory_options options,
		      struct error *err)
{
	struct inventory again;
	int rc = inventory_open(&again, inventory->path, options, err);
	if (rc < 0)
		return error_prefix(err, "%s changed while it was being read", inventory->path);

	/* Both lists are sorted by name, so the first difference shows what happened. */
	const struct file *old = inventory->files, *new = again.files;
	for (uint32_t i = 0; rc == 0 && (i < inventory->count || i < again.count); i++) {
		int order = i == inventory->count ? 1 : -1;
		if (i < inventory->count && i < again.count)
			order = strcmp(old[i].name, new[i].name);
		if (order < 0)
			rc = inventory_changed(inventory, old[i].name, "vanished", err);
		else if (order > 0)
			rc = inventory_changed(inventory, new[i].name, "appeared", err);
		else if ((old[i].kind != FILE_FOLDER || new[i].kind != FILE_FOLDER) &&
			 !stamp_equal(&inventory->stamps[i], &again.stamps[i]))
			rc = inventory_changed(inventory, old[i].name, "changed", err);
	}
	inventory_close(&again);
	return rc;
}
