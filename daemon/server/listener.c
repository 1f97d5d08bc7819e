/* Binds, inherits and removes listening sockets. systemd's two protocols are a few lines each, and
 * documented as stable, so the daemon runs where libsystemd is not installed. */
#include "daemon/server/listener.h"

#include "proto/quantity.h"

#include <fcntl.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define FIRST_INHERITED_FD 3

static int64_t number_in(const char *variable)
{
	struct error ignored;
	int64_t number = 0;
	const char *text = getenv(variable);
	return text && count_parse(text, &number, &ignored) == 0 ? number : 0;
}

static int socket_option(int fd, int option)
{
	int value = -1;
	getsockopt(fd, SOL_SOCKET, option, &value, &(socklen_t){ sizeof(value) });
	return value;
}

int listeners_inherit(struct listeners *listeners, struct error *err)
{
	int64_t count = number_in("LISTEN_PID") == getpid() ? number_in("LISTEN_FDS") : 0;
	for (int fd = FIRST_INHERITED_FD; fd < FIRST_INHERITED_FD + count; fd++) {
		/* Only a Unix socket says who the peer is. */
		if (count > LISTENERS_MAX - 2 || socket_option(fd, SO_DOMAIN) != AF_UNIX ||
		    socket_option(fd, SO_TYPE) != SOCK_STREAM ||
		    socket_option(fd, SO_ACCEPTCONN) != 1)
			return error_set(
				err, ERROR_INVALID,
				"the service manager may pass only a few listening Unix stream "
				"sockets");
		fcntl(fd, F_SETFL, O_NONBLOCK);
		listeners->all[listeners->count++] = (struct listener){ .fd = fd };
	}
	return 0;
}

static int connect_once(const struct address *address, struct ucred *peer)
{
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	int rc = fd < 0 || connect(fd, (const void *)&address->sockaddr,
				   sizeof(address->sockaddr)) < 0
			 ? -errno
			 : getsockopt(fd, SOL_SOCKET, SO_PEERCRED, peer,
				      &(socklen_t){ sizeof(*peer) });
	if (fd >= 0)
		close(fd);
	return rc;
}

static bool is_own(const struct listeners *listeners, const struct stat *file)
{
	for (size_t i = 0; i < listeners->count; i++) {
		const struct listener *listener = &listeners->all[i];
		struct sockaddr_un name = { 0 };
		struct stat own;
		getsockname(listener->fd, (void *)&name, &(socklen_t){ sizeof(name) - 1 });
		if (stat(listener->path ? listener->path : name.sun_path, &own) == 0 &&
		    own.st_ino == file->st_ino && own.st_dev == file->st_dev)
			return true;
	}
	return false;
}

static int clear_path(const struct address *address, const char *path, const struct stat *file,
		      struct error *err)
{
	struct ucred peer = { 0 };
	if (!S_ISSOCK(file->st_mode))
		return error_set(err, -EEXIST, "a file that is no socket is in the way");
	int rc = connect_once(address, &peer);
	if (rc == 0 || rc == -EAGAIN)
		return error_set(err, -EADDRINUSE, "process %d already listens there", peer.pid);
	if (rc != -ECONNREFUSED || unlink(path) < 0)
		return error_errno(err, rc != -ECONNREFUSED ? rc : -errno, "remove the old socket");
	return 0;
}

static int bind_path(struct listener *listener, const struct address *address, mode_t mode,
		     struct error *err)
{
	struct stat file;
	listener->fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
	if (listener->fd < 0 ||
	    bind(listener->fd, (const void *)&address->sockaddr, sizeof(address->sockaddr)) < 0 ||
	    chmod(listener->path, mode) < 0 || stat(listener->path, &file) < 0 ||
	    listen(listener->fd, SOMAXCONN) < 0)
		return errno == ENOENT
			       ? error_set(err, -ENOENT, "its folder does not exist; make it first")
			       : error_set(err, -errno, "%m");
	listener->inode = file.st_ino;
	return 0;
}

int listeners_add(struct listeners *listeners, const char *path, mode_t mode, struct error *err)
{
	struct stat file;
	bool exists = lstat(path, &file) == 0;
	if (exists && is_own(listeners, &file))
		return 0;

	struct address address;
	struct listener *listener = &listeners->all[listeners->count++];
	*listener = (struct listener){ .fd = -1, .path = strdup(path) };
	int rc = listener->path ? address_open(&address, path, err) : error_memory(err);
	if (rc < 0)
		return rc;
	if (exists)
		rc = clear_path(&address, path, &file, err);
	if (rc == 0)
		rc = bind_path(listener, &address, mode, err);
	address_close(&address);
	return rc < 0 ? error_prefix(err, "listen on %s", path) : 0;
}

void listeners_close(struct listeners *listeners)
{
	for (; listeners->count > 0; listeners->count--) {
		struct listener *listener = &listeners->all[listeners->count - 1];
		struct stat file;
		if (listener->path && lstat(listener->path, &file) == 0 &&
		    file.st_ino == listener->inode)
			unlink(listener->path);
		if (listener->fd >= 0)
			close(listener->fd);
		free(listener->path);
	}
}

void service_manager_notify(const char *state)
{
	struct sockaddr_un name = { .sun_family = AF_UNIX };
	const char *path = getenv("NOTIFY_SOCKET");
	size_t size = path ? strlen(path) : 0;
	if (size == 0 || size >= sizeof(name.sun_path))
		return;
	memcpy(name.sun_path, path, size);
	if (path[0] == '@')
		name.sun_path[0] = '\0';

	int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
	if (fd < 0)
		return;
	sendto(fd, state, strlen(state), MSG_NOSIGNAL | MSG_DONTWAIT, (const void *)&name,
	       (socklen_t)(offsetof(struct sockaddr_un, sun_path) + size));
	close(fd);
}
