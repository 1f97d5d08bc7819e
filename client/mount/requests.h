/* Answers the kernel's requests. The session's user data is the struct mount. */
#pragma once

#define FUSE_USE_VERSION 31
#include <fuse_lowlevel.h>

extern const struct fuse_lowlevel_ops mount_requests;
