/* Nothing is ever read from the reserve, so it is never synced. */
#include "daemon/store/reserve.h"

#include <fcntl.h>

#define RESERVE_NAME "reserve"

uint64_t reserve_bytes(const struct store *store)
{
	struct fs_status status;
	return fs_stat(store->fd, RESERVE_NAME, &status) < 0 ? 0 : status.size_bytes;
}

void reserve_resize(struct store *store, uint64_t size_bytes)
{
	uint64_t held_bytes = reserve_bytes(store);
	if (held_bytes == size_bytes)
		return;
	int fd = fs_open(store->fd, RESERVE_NAME, O_RDWR | O_CREAT);
	if (fd < 0)
		return;
	if (size_bytes < held_bytes)
		fs_truncate(fd, size_bytes);
	else if (fs_allocate(fd, size_bytes) < 0)
		fs_truncate(fd, held_bytes);
	fs_close(fd);
}
