/* The sockets that the daemon listens on, and its words to a service manager. */
#pragma once

#include "proto/address.h"

#include <stdbool.h>
#include <sys/types.h>

#define LISTENERS_MAX 16

struct listeners {
	size_t count;
	struct listener {
		int fd;
		char *path; /* NULL for one that the service manager owns */
		ino_t inode;
	} all[LISTENERS_MAX];
};

/* Takes the sockets that LISTEN_FDS passes. */
int listeners_inherit(struct listeners *listeners, struct error *err);

/* Replaces a socket that a dead daemon left, and no other file. Does nothing if it already listens
 * there. */
int listeners_add(struct listeners *listeners, const char *path, mode_t mode, struct error *err);

/* May be called twice. */
void listeners_close(struct listeners *listeners);

/* Sends a line to NOTIFY_SOCKET, if it is set. */
void service_manager_notify(const char *state);
