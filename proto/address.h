/* Where daemons listen, and socket addresses for paths of any length. */
#pragma once

#include "proto/error.h"

#include <sys/un.h>

#define SYSTEM_SOCKET_PATH "/run/ckptd/socket"
#define STORE_SOCKET_NAME "socket" /* every daemon listens here, inside its store */
#define STORE_FORMAT_NAME "format" /* a folder with this file is a store */
#define STORE_CONFIG_NAME "ckptd.conf"
#define STORE_LOG_NAME "daemon.log"

/* Of the socket of a daemon that a client has started. Every other daemon's is open to all. */
#define ON_DEMAND_SOCKET_MODE 0600

/* A second daemon for one store exits with this status. */
#define EXIT_STORE_LOCKED 75

struct address {
	struct sockaddr_un sockaddr;
	int folder_fd; /* holds a long path's folder open, which sockaddr names through /proc */
};

int address_open(struct address *address, const char *path, struct error *err);
void address_close(struct address *address);
