/* Sizes windows within the staging budget, and maps the memory that a client sends for them. */
#include "daemon/core/window.h"

#include "daemon/core/kept.h"
#include "proto/quantity.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <sys/vfs.h>

uint64_t windows_bytes(struct service *service, uid_t uid)
{
	uint64_t total = 0;
	const struct window *window;
	service_lock(service);
	LIST_FOREACH(window, &service->windows, link)
		if (!window->is_spare && (uid == UID_ANY || window->uid == uid))
			total += window->size_bytes;
	service_unlock(service);
	return total;
}

static uint64_t left_of(uint64_t budget, uint64_t used)
{
	return budget > used ? budget - used : 0;
}

static uint64_t available_bytes(struct service *service, uid_t uid, uint64_t own_bytes)
{
	const struct config *config = service->config;
	uint64_t share = config->user_staging_bytes;
	if (share == 0)
		share = config->staging_bytes / (uid == service->self.uid ? 1 : 2);
	uint64_t of_node =
		left_of(config->staging_bytes + own_bytes, windows_bytes(service, UID_ANY));
	uint64_t of_user = left_of(share + own_bytes, windows_bytes(service, uid));
	return MIN(of_node, of_user);
}

/* The size that the window should have, or 0 if a whole one cannot be had. */
static uint64_t choose_size(struct service *service, uid_t uid, struct window_wish wish,
			    uint64_t own_bytes)
{
	uint64_t least = wish.transfer_bytes ? MIN(wish.transfer_bytes, WINDOW_BYTES_MIN) : 1;
	uint64_t wanted = MAX(least, MIN(wish.transfer_bytes, wish.most_bytes));
	uint64_t size = MAX(least, MIN(wanted, available_bytes(service, uid, own_bytes)));

	/* First touching a page costs as much as several copies, so a ring is not replaced for a
	 * small gain. */
	bool is_ring = size < wish.transfer_bytes;
	if (own_bytes >= size || (is_ring && own_bytes >= MAX(least, size - size / 4)))
		size = own_bytes;
	return wish.whole && size < wish.transfer_bytes ? 0 : size;
}

int window_grant(struct service *service, uid_t uid, struct window_wish wish,
		 struct window **window, struct error *err)
{
	struct window *old = *window, *made = NULL;
	uint64_t own_bytes = old ? old->size_bytes : 0;
	service_lock(service);
	uint64_t size = choose_size(service, uid, wish, own_bytes);
	if (size > own_bytes && (made = calloc(1, sizeof(*made)))) {
		*made = (struct window){
			.service = service, .references = 1, .uid = uid, .size_bytes = size
		};
		LIST_INSERT_HEAD(&service->windows, made, link);
		kept_fit_budget(service);
	}
	service_unlock(service);

	if (size == 0)
		return error_set(err, -EAGAIN, "the staging budget has no room for another %s",
				 size_text(wish.transfer_bytes).text);
	if (size == own_bytes)
		return 0;
	if (!made)
		return error_memory(err);
	window_release(old);
	*window = made;
	return 0;
}

/* A mapping of a file that can shrink, or of huge pages that can run out, could kill the daemon
 * with SIGBUS. */
static bool is_safe_to_map(int fd, uint64_t size_bytes)
{
	struct stat file;
	struct statfs filesystem;
	int seals = fcntl(fd, F_GET_SEALS);
	return seals >= 0 && seals & F_SEAL_SHRINK && fstat(fd, &file) == 0 &&
	       (uint64_t)file.st_size >= size_bytes && fstatfs(fd, &filesystem) == 0 &&
	       filesystem.f_type == TMPFS_MAGIC;
}

int window_attach(struct window *window, int fd, struct error *err)
{
	if (window->bytes)
		return error_set(err, ERROR_INVALID, "the window is already attached");
	if (fd >= 0 && !is_safe_to_map(fd, window->size_bytes))
		return error_set(err, ERROR_INVALID,
				 "a window must be a memfd of the granted size, sealed against "
				 "shrinking, and not of hugetlb pages");
	int flags = fd >= 0 ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
	void *bytes = mmap(NULL, window->size_bytes, PROT_READ | PROT_WRITE, flags, fd, 0);
	if (bytes == MAP_FAILED)
		return error_errno(err, -errno, "map a window of %s",
				   size_text(window->size_bytes).text);

	/* Tensors are the client's, and have no place in the daemon's core dump. */
	madvise(bytes, window->size_bytes, MADV_DONTDUMP);
	window->bytes = bytes;
	window->shared = fd >= 0;
	return 0;
}

struct window *window_keep(struct window *window)
{
	window->references++;
	return window;
}

void window_release(struct window *window)
{
	if (!window || --window->references > 0)
		return;
	service_lock(window->service);
	bool is_kept = kept_begin(window);
	if (!is_kept)
		LIST_REMOVE(window, link);
	service_unlock(window->service);
	if (is_kept)
		return;
	kept_free(window->kept);
	if (window->bytes)
		munmap(window->bytes, window->size_bytes);
	free(window);
}

uint8_t *window_at(const struct window *window, uint64_t offset, size_t size, size_t *run_bytes)
{
	uint64_t at = offset % window->size_bytes;
	*run_bytes = MIN(size, window->size_bytes - at);
	return window->bytes + at;
}

void window_read(const struct window *window, uint64_t offset, uint8_t *out, size_t size)
{
	size_t first;
	const uint8_t *at = window_at(window, offset, size, &first);
	memcpy(out, at, first);
	memcpy(out + first, window->bytes, size - first);
}

void window_write(const struct window *window, uint64_t offset, const uint8_t *bytes, size_t size)
{
	size_t first;
	uint8_t *at = window_at(window, offset, size, &first);
	memcpy(at, bytes, first);
	memcpy(window->bytes, bytes + first, size - first);
}
