/* What ckptd uses of glibc after 2.28. Where the machine's is older than 2.35, as on RHEL 8 and for
 * the wheel, configure has every file compiled with this header. A program built that way may run
 * on a newer kernel and glibc, and should then lose nothing by it. */
#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <spawn.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#ifndef MADV_POPULATE_WRITE
#define MADV_POPULATE_WRITE 23 /* Linux 5.14 */
#endif
#ifndef SYS_pidfd_open
#define SYS_pidfd_open 434 /* Linux 5.3 */
#endif
#ifndef SYS_close_range
#define SYS_close_range 436 /* Linux 5.9 */
#endif

#if !__GLIBC_PREREQ(2, 34)
static inline int close_range(unsigned first, unsigned last, int flags)
{
	return (int)syscall(SYS_close_range, first, last, flags);
}

static inline void closefrom(int first)
{
	if (close_range((unsigned)first, ~0U, 0) == 0)
		return;
	for (long fd = first, end = sysconf(_SC_OPEN_MAX); fd < end && fd < 1 << 20; fd++)
		close((int)fd);
}
#endif

/* An older fchmodat always fails when it is told not to follow a link. */
#if !__GLIBC_PREREQ(2, 32)
static inline int old_fchmodat(int dir_fd, const char *path, mode_t mode, int flags)
{
	int fd = openat(dir_fd, path, O_PATH | O_CLOEXEC | (flags ? O_NOFOLLOW : 0));
	if (fd < 0)
		return -1;
	char opened[32];
	snprintf(opened, sizeof(opened), "/proc/self/fd/%d", fd);
	int rc = chmod(opened, mode);
	close(fd);
	return rc;
}
#define fchmodat old_fchmodat
#endif

#if !__GLIBC_PREREQ(2, 30)
static inline pid_t gettid(void)
{
	return (pid_t)syscall(SYS_gettid);
}

extern int pthread_cond_clockwait(pthread_cond_t *cond, pthread_mutex_t *mutex, clockid_t clock,
				  const struct timespec *at) __attribute__((weak));

/* Without the real one the wait is by the wall clock, and setting that back lengthens it. */
static inline int old_cond_clockwait(pthread_cond_t *cond, pthread_mutex_t *mutex, clockid_t clock,
				     const struct timespec *at)
{
	if (pthread_cond_clockwait)
		return pthread_cond_clockwait(cond, mutex, clock, at);
	struct timespec now, wall;
	clock_gettime(clock, &now);
	clock_gettime(CLOCK_REALTIME, &wall);
	const long second_ns = 1000000000;
	long ns = (wall.tv_sec + at->tv_sec - now.tv_sec) * second_ns + wall.tv_nsec + at->tv_nsec -
		  now.tv_nsec;
	return pthread_cond_timedwait(cond, mutex,
				      &(struct timespec){ ns / second_ns, ns % second_ns });
}
#define pthread_cond_clockwait old_cond_clockwait
#endif

/* An older glibc leaves a descriptor close-on-exec if it is copied onto itself. It gets there by
 * way of the next number, which the child loses. */
#if !__GLIBC_PREREQ(2, 29)
static inline int old_adddup2(posix_spawn_file_actions_t *actions, int from, int to)
{
	if (from != to)
		return posix_spawn_file_actions_adddup2(actions, from, to);
	int rc = posix_spawn_file_actions_adddup2(actions, from, to + 1);
	if (rc == 0)
		rc = posix_spawn_file_actions_adddup2(actions, to + 1, to);
	return rc ? rc : posix_spawn_file_actions_addclose(actions, to + 1);
}
#define posix_spawn_file_actions_adddup2 old_adddup2
#endif
