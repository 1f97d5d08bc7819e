/* The first touch of a page costs several times as much as a copy into it. So window_open touches
 * every page, and callers keep a window for as long as they can. */
#include "client/lib/core/window.h"

#include "client/lib/core/process.h"
#include "client/tensor/parallel.h"
#include "proto/limits.h"
#include "proto/quantity.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* Linux 5.14 */
#endif

#define FAULT_SLICE_BYTES (8 * MIB)
#define PAGE_BYTES_MIN (4 * KIB)

struct faulting {
	const struct window *window;
	atomic_bool failed;
};

/* Gives -1 if no memfd can be made, in which case the window is private memory. */
static int memfd_open(uint64_t size_bytes)
{
	/* A memfd counts as a file, and one past the limit raises SIGXFSZ. */
	struct rlimit limit;
	if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && size_bytes > limit.rlim_cur)
		return -1;

	process_lock();
	int fd = process_keep(memfd_create("ckpt-window", MFD_CLOEXEC | MFD_ALLOW_SEALING));
	process_unlock();
	if (fd >= 0 && ftruncate(fd, (off_t)size_bytes) == 0 &&
	    fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
		return fd;
	process_close(fd);
	return -1;
}

static int map(struct window *window)
{
	int flags = window->fd >= 0 ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
	process_lock();
	void *bytes = mmap(NULL, window->size_bytes, PROT_READ | PROT_WRITE, flags, window->fd, 0);
	int rc = bytes == MAP_FAILED ? -errno : 0;
	if (rc == 0) {
		window->bytes = bytes;
		madvise(bytes, window->size_bytes, MADV_DONTFORK);
		madvise(bytes, window->size_bytes, MADV_DONTDUMP);
		madvise(bytes, window->size_bytes, MADV_HUGEPAGE);
	}
	process_unlock();
	return rc;
}

static void fault_slice(void *context, size_t index)
{
	struct faulting *faulting = context;
	uint64_t offset = index * FAULT_SLICE_BYTES;
	uint64_t size = MIN(FAULT_SLICE_BYTES, faulting->window->size_bytes - offset);
	uint8_t *slice = faulting->window->bytes + offset;
	if (faulting->failed || madvise(slice, size, MADV_POPULATE_WRITE) == 0)
		return;
	if (errno == ENOMEM || errno == EFAULT) {
		faulting->failed = true; /* touching it would be SIGBUS */
		return;
	}

	/* An older kernel lacks that advice, so each page is touched by hand. */
	for (uint64_t at = 0; at < size; at += PAGE_BYTES_MIN)
		((volatile uint8_t *)slice)[at] = 0;
}

int window_open(struct window *window, uint64_t size_bytes, bool inline_frames, struct error *err)
{
	struct window made = {
		.size_bytes = size_bytes,
		.fd = -1,
		.generation = process_generation(),
	};
	if (size_bytes == 0) {
		*window = made;
		return 0;
	}
	if (!inline_frames)
		made.fd = memfd_open(size_bytes);

	int rc = map(&made);
	if (rc < 0) {
		process_close(made.fd);
	} else {
		struct faulting faulting = { .window = &made };
		parallel_for(parallel_default_threads(), howmany(size_bytes, FAULT_SLICE_BYTES),
			     fault_slice, &faulting);
		rc = faulting.failed ? -ENOMEM : 0;
	}
	if (rc < 0) {
		window_close(&made);
		return error_errno(err, rc, "get %s of staging memory (CKPT_STAGING sets a limit)",
				   size_text(size_bytes).text);
	}
	*window = made;
	return 0;
}

void window_close(struct window *window)
{
	/* In a child, the address and the descriptor may be someone else's by now. */
	if (window->bytes && window->generation == process_generation()) {
		cuda_unpin(&window->pin);
		munmap(window->bytes, window->size_bytes);
		process_close(window->fd);
	}
	*window = (struct window){ .fd = -1 };
}

void window_pin(struct window *window, const void *device_pointer)
{
	if (window->bytes && device_pointer)
		cuda_pin(&window->pin, window->bytes, window->size_bytes, device_pointer);
}
