/* The old daemon is asked as any client would ask it, so every release understands. Its clients see
 * a restart, which they are made to outlast. */
#include "daemon/server/handover.h"

#include "proto/address.h"
#include "proto/buffer.h"
#include "proto/field.h"
#include "proto/frame.h"
#include "proto/release.h"

#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#define REPLY_BYTES_MAX 16384

/* A daemon that is slower to greet is recovering or suspended, and the client asks again later. */
static const struct timeval greeting_patience = { 1, 0 }, no_limit = { 0, 0 };

/* Gives the reply, or NULL. */
static json_t *call(int fd, const char *request, const struct timeval *patience)
{
	uint8_t bytes[REPLY_BYTES_MAX];
	struct frame_header header = { (uint32_t)strlen(request), 0 };
	struct error ignored;
	frame_header_encode(header, bytes);
	setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, patience, sizeof(*patience));
	if (send(fd, bytes, FRAME_HEADER_BYTES, MSG_NOSIGNAL) < 0 ||
	    send(fd, request, header.json_bytes, MSG_NOSIGNAL) < 0 ||
	    recv(fd, bytes, FRAME_HEADER_BYTES, MSG_WAITALL) != FRAME_HEADER_BYTES ||
	    frame_header_decode(bytes, sizeof(bytes), &header, &ignored) < 0 ||
	    recv(fd, bytes, header.json_bytes, MSG_WAITALL) != (ssize_t)header.json_bytes)
		return NULL;
	return json_loadb((const char *)bytes, header.json_bytes, 0, NULL);
}

/* A daemon that was started by hand or by a supervisor has options that a new one would lack. Only
 * one that was started on demand closes its socket to other users. */
static int connect_if_on_demand(const char *path)
{
	struct stat file;
	struct address address;
	struct error ignored;
	if (stat(path, &file) < 0 || file.st_uid != geteuid() ||
	    (file.st_mode & ACCESSPERMS) != ON_DEMAND_SOCKET_MODE ||
	    address_open(&address, path, &ignored) < 0)
		return -1;
	int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
	if (fd >= 0 && connect(fd, (const void *)&address.sockaddr, sizeof(address.sockaddr)) < 0) {
		close(fd);
		fd = -1;
	}
	address_close(&address);
	return fd;
}

bool handover_request(const char *store)
{
	struct buffer path = { 0 };
	buffer_printf(&path, "%s/" STORE_SOCKET_NAME, store);
	int fd = connect_if_on_demand(buffer_text(&path));
	buffer_free(&path);
	if (fd < 0)
		return false;

	json_t *greeting = call(fd, "{\"op\":\"hello\",\"version\":1}", &greeting_patience);
	json_t *reply = release_is_older(field_text(greeting, "daemon"), PACKAGE_VERSION)
				? call(fd, "{\"op\":\"stop\"}", &no_limit)
				: NULL;
	bool has_stopped = reply && !field_present(reply, "error");
	json_decref(greeting);
	json_decref(reply);
	close(fd);
	return has_stopped;
}
