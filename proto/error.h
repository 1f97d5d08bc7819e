/* Errors: a function returns 0 or a negative errno, and describes a failure in `err`. */
#pragma once

#include <errno.h>

/* The codes that carry a meaning across the socket and out of libckpt. */
#define ERROR_NOT_FOUND (-ESRCH) /* no such run, checkpoint or key; a missing file is -ENOENT */
#define ERROR_INVALID (-EINVAL)
#define ERROR_UNSUPPORTED (-ENOTSUP)
#define ERROR_FULL (-ENOSPC)
#define ERROR_DAMAGED (-EBADMSG)
#define ERROR_BUSY (-EBUSY)
#define ERROR_TIMEOUT (-ETIMEDOUT)
#define ERROR_DENIED (-EPERM)
#define ERROR_CONFLICT (-EEXIST) /* with another history of the run */
#define ERROR_PART_MISSING (-ENODATA)
#define ERROR_NO_REMOTE (-ENXIO)
#define ERROR_UNREACHABLE (-EHOSTUNREACH)
#define ERROR_DISCONNECTED (-ECONNRESET) /* the daemon went away or is stopping */

struct error {
	int code;
	char message[1024];
};

void error_format(struct error *err, int code, const char *format, ...)
	__attribute__((format(printf, 3, 4)));
void error_format_errno(struct error *err, int code, const char *format, ...)
	__attribute__((format(printf, 3, 4)));
void error_format_prefix(struct error *err, const char *format, ...)
	__attribute__((format(printf, 2, 3)));

/* Tells the compiler and the analyser that a failure is negative. */
#define error_code(err) ((err)->code < 0 ? (err)->code : (__builtin_unreachable(), -EIO))

/* Each yields the code. error_errno appends its strerror text, and counts a filesystem's quota as
 * ERROR_FULL; error_prefix puts "text: " in front of the message that is already there. */
#define error_set(err, code, ...) (error_format(err, code, __VA_ARGS__), error_code(err))
#define error_errno(err, code, ...) (error_format_errno(err, code, __VA_ARGS__), error_code(err))
#define error_prefix(err, ...) (error_format_prefix(err, __VA_ARGS__), error_code(err))
#define error_memory(err) error_set(err, -ENOMEM, "out of memory")
