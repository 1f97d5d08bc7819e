/* A socket address ends at 107 bytes, so a longer path is reached through its folder. */
#include "proto/address.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

int address_open(struct address *address, const char *path, struct error *err)
{
	*address = (struct address){ .sockaddr.sun_family = AF_UNIX, .folder_fd = -1 };
	char *out = address->sockaddr.sun_path;
	size_t room = sizeof(address->sockaddr.sun_path);
	if ((size_t)snprintf(out, room, "%s", path) < room)
		return 0;

	const char *slash = strrchr(path, '/');
	if (slash) {
		char *folder = strndup(path, (size_t)(slash - path) + 1);
		if (!folder)
			return error_memory(err);
		address->folder_fd = open(folder, O_PATH | O_DIRECTORY | O_CLOEXEC);
		int rc = -errno;
		free(folder);
		if (address->folder_fd < 0)
			return error_errno(err, rc, "open the folder of %s", path);
		if ((size_t)snprintf(out, room, "/proc/self/fd/%d%s", address->folder_fd, slash) <
		    room)
			return 0;
		address_close(address);
	}
	return error_set(err, -ENAMETOOLONG, "the name of the socket %s is too long", path);
}

void address_close(struct address *address)
{
	if (address->folder_fd >= 0)
		close(address->folder_fd);
	address->folder_fd = -1;
}
