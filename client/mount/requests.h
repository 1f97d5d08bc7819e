/* Answers the kernel's requests. The session's user data is the struct mount. */
#pragma once

#define FUSE_USE_VERSION 31
#include <fuse_lowlevel.h>

extern const struct fuse_lowlevel_ops mount_requests;

/* Once the session has ended, frees what the files and folders that are still open hold. */
struct mount;
void handles_free(struct mount *mount);
