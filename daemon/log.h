/* The daemon's log: one line a message on standard error, in journald's form when it listens. */
#pragma once

#include <syslog.h>

/* Messages less urgent than `level`, one of syslog's, are dropped. */
void log_open(int level);

/* Control characters are escaped, so a user's text cannot forge a line. */
void log_write(int level, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* For the daemon's own invariants, in every build. Never for input. */
#define ASSERT(condition) ((condition) ? (void)0 : log_abort(#condition, __FILE__, __LINE__))

_Noreturn void log_abort(const char *condition, const char *file, int line);
