/* Who is asking: the peer of a connection, or the daemon itself. */
#pragma once

#include "daemon/index/index.h"
#include "proto/release.h"

struct caller {
	uid_t uid;
	pid_t pid;
	bool is_operator;
	bool is_restoring;		 /* root or the daemon's user, who acts as `uid` */
	char release[RELEASE_BYTES_MAX]; /* of the peer's library, or "" */
	atomic_bool gone; /* the connection has closed, or the daemon is stopping: give up */
};

/* The owner whose runs the caller sees, or UID_ANY. */
static inline uid_t caller_scope(const struct caller *caller)
{
	return caller->is_operator ? UID_ANY : caller->uid;
}

int caller_check_present(const struct caller *caller, struct error *err);

struct user_name {
	char text[64];
};

/* The number, if the user has no name. */
struct user_name user_name(uid_t uid);

/* By name or by number. */
int user_find(const char *name, uid_t *uid, struct error *err);
