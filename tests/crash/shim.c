/* Preloaded into an unchanged ckptd or ckpt, this lies under all their code and under SQLite. It
 * puts the calls that change files below $CRASH_ROOT in one order, appends each to the file
 * $CRASH_TRACE, and fails the one that the file $CRASH_PLAN names. machine.py is its only user, and
 * shares both structures. With $CRASH_LIKE_NFS, there is no O_TMPFILE and no RENAME_NOREPLACE.
 *
 * A copy of a store must look to the daemon like the store itself after a reboot. So files have no
 * inode numbers, and their times are those in the trace. */
#undef _FORTIFY_SOURCE
#include <errno.h>
#include <execinfo.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <time.h>
#include <unistd.h>

#define PROGRAM_BYTES_MAX (64 << 20)
#define CALLERS 6
#define NAME_BYTES 128
#define DISK_BYTES (32 << 20) /* small, so that packs are */

enum kind {
	CREATE,
	MKDIR,
	WRITE,
	RESIZE,
	SYNC,
	RENAME,
	UNLINK,
	LINK,
	NAMELESS,
	REPLY
};

/* The bytes of a write follow it. */
struct event {
	uint16_t kind;
	uint16_t by_sqlite;
	int32_t error;
	uint64_t time_ns, offset, size;
	uint64_t callers[CALLERS]; /* of a sync: return addresses in the program's file */
	char path[NAME_BYTES], target[NAME_BYTES];
};

enum spell {
	ONCE,
	LASTING,
	WRITEBACK,   /* only a wait for a part of a file fails, and the sync after it does not */
	UNTIL_FREED, /* the store's own writes, until a file is emptied and that is synced */
	FREEING,
};

struct plan {
	int32_t error; /* 0 for none */
	int32_t spell;
	int64_t calls_before;
	uint64_t skipped_caller; /* a sync that is made from here does nothing */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static const char *root;
static struct plan *plan;
static int trace_fd;
static bool like_nfs;

__attribute__((constructor)) static void attach(void)
{
	const char *trace_path = getenv("CRASH_TRACE"), *plan_path = getenv("CRASH_PLAN");
	if (!(root = getenv("CRASH_ROOT")) || !trace_path || !plan_path)
		abort();
	like_nfs = getenv("CRASH_LIKE_NFS");
	trace_fd = open(trace_path, O_WRONLY | O_APPEND);
	plan = mmap(NULL, sizeof(*plan), PROT_READ | PROT_WRITE, MAP_SHARED,
		    open(plan_path, O_RDWR), 0);
	if (trace_fd < 0 || plan == MAP_FAILED)
		abort();
}

/* Gives the path within the root, if it is there and has not lost its name. A file that was made
 * without one goes by the kernel's FOLDER/#INODE. */
static bool locate(int fd, const char *name, char *out)
{
	char link[PATH_MAX], path[PATH_MAX];
	const char *slash = strrchr(name, '/');
	snprintf(path, sizeof(path), "%.*s.", slash ? (int)(slash - name + 1) : 0, name);
	int base = name[0] ? (int)syscall(SYS_openat, fd, path, O_PATH) : dup(fd);
	snprintf(link, sizeof(link), "/proc/self/fd/%d", base);
	ssize_t size = readlink(link, path, sizeof(path) - 1);
	close(base);
	path[size < 0 ? 0 : size] = '\0';
	char *deleted = strstr(path, " (deleted)");
	if (strncmp(path, root, strlen(root)) != 0 || (deleted && !strstr(path, "/#")))
		return false;
	if (deleted)
		*deleted = '\0';
	snprintf(out, NAME_BYTES, ".%s%s%s", path + strlen(root), name[0] ? "/" : "",
		 slash ? slash + 1 : name);
	return true;
}

static int planned_error(const struct event *event)
{
	bool frees = event->kind == UNLINK || (event->kind == RESIZE && event->size == 0);
	if (plan->spell >= UNTIL_FREED) {
		if (!event->by_sqlite && event->kind == RESIZE && frees)
			plan->spell = FREEING;
		if (!event->by_sqlite && event->kind == SYNC && plan->spell == FREEING)
			plan->error = 0;
		return !event->by_sqlite && event->kind == WRITE ? plan->error : 0;
	}
	if (!plan->error || plan->spell == WRITEBACK || plan->calls_before-- > 0)
		return 0;
	if (plan->calls_before == -1)
		return plan->error;

	/* A disk that stays full still deletes and syncs. */
	bool spared = plan->error == ENOSPC && (frees || event->kind == SYNC);
	return plan->spell == LASTING && !spared ? plan->error : 0;
}

/* Its place in the program's file, or 0 if it is in a library. */
static uint64_t program_offset(const void *address)
{
	uint64_t offset = (uintptr_t)address - (getauxval(AT_PHDR) & ~4095UL);
	return offset < PROGRAM_BYTES_MAX ? offset : 0;
}

/* Takes the lock, and decides whether the call fails. */
static void begin(struct event *event, const void *caller)
{
	event->by_sqlite = !program_offset(caller);
	pthread_mutex_lock(&lock);
	event->error = event->kind == REPLY ? 0 : planned_error(event);
	struct timespec now;
	clock_gettime(CLOCK_REALTIME, &now);
	event->time_ns = (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

static void stamp(const struct event *event, const char *name, bool its_folder)
{
	char path[PATH_MAX];
	snprintf(path, sizeof(path), "%s/%s", root, name);
	if (its_folder)
		*strrchr(path, '/') = '\0';
	struct timespec time = { (time_t)(event->time_ns / 1000000000),
				 (long)(event->time_ns % 1000000000) };
	utimensat(AT_FDCWD, path, (struct timespec[]){ time, time }, 0);
}

/* Records the call, unless it failed by itself, and gives its result. */
static long end(struct event *event, long result, const void *bytes)
{
	int cause = event->error ? event->error : errno;
	if (result >= 0 && (!event->error || (event->kind == WRITE && event->size > 0))) {
		if (event->kind <= RESIZE)
			stamp(event, event->path, false);
		if (event->kind <= MKDIR || event->kind == RENAME || event->kind == UNLINK)
			stamp(event, event->path, true);
		if (event->kind == RENAME || event->kind == LINK)
			stamp(event, event->target, true);
	}
	struct iovec parts[] = { { event, sizeof(*event) },
				 { (void *)bytes, bytes ? event->size : 0 } };
	if (result >= 0 && writev(trace_fd, parts, 2) < 0)
		abort();
	pthread_mutex_unlock(&lock);
	errno = cause;
	return event->error ? -1 : result;
}

#define BEGIN(event) begin(event, __builtin_return_address(0))
#define UNLESS_FAILED(event, ...) ((event).error ? 0 : syscall(__VA_ARGS__))

/* Each of these is inlined into the functions that are exported, to see who called those. */
#define SHARED static inline __attribute__((always_inline))

/* Its mode, or 0 if there is none. */
static mode_t mode_of(int dir_fd, const char *name)
{
	struct stat file;
	return syscall(SYS_newfstatat, dir_fd, name, &file, AT_SYMLINK_NOFOLLOW) ? 0 : file.st_mode;
}

static int refuse(int cause)
{
	errno = cause;
	return -1;
}

SHARED int open_nameless(int dir_fd, const char *name, int flags, mode_t mode)
{
	struct event event = { .kind = NAMELESS };
	int fd =
		like_nfs ? refuse(EOPNOTSUPP) : (int)syscall(SYS_openat, dir_fd, name, flags, mode);
	if (fd < 0 || !locate(fd, "", event.path))
		return fd;
	BEGIN(&event);
	if (event.error)
		close(fd);
	return (int)end(&event, fd, NULL);
}

SHARED int open_file(int dir_fd, const char *name, int flags, mode_t mode)
{
	struct event event = { .kind = CREATE };
	if ((flags & O_TMPFILE) == O_TMPFILE)
		return open_nameless(dir_fd, name, flags, mode);
	if (!(flags & O_CREAT) || mode_of(dir_fd, name) || !locate(dir_fd, name, event.path))
		return (int)syscall(SYS_openat, dir_fd, name, flags, mode);
	BEGIN(&event);
	return (int)end(&event, UNLESS_FAILED(event, SYS_openat, dir_fd, name, flags, mode), NULL);
}

int openat(int dir_fd, const char *name, int flags, ...)
{
	va_list rest;
	va_start(rest, flags);
	mode_t mode = va_arg(rest, mode_t);
	va_end(rest);
	return open_file(dir_fd, name, flags, mode);
}

int open(const char *name, int flags, ...)
{
	va_list rest;
	va_start(rest, flags);
	mode_t mode = va_arg(rest, mode_t);
	va_end(rest);
	return open_file(AT_FDCWD, name, flags, mode);
}

SHARED int make_folder(int dir_fd, const char *name, mode_t mode)
{
	struct event event = { .kind = MKDIR };
	if (mode_of(dir_fd, name) || !locate(dir_fd, name, event.path))
		return (int)syscall(SYS_mkdirat, dir_fd, name, mode);
	BEGIN(&event);
	return (int)end(&event, UNLESS_FAILED(event, SYS_mkdirat, dir_fd, name, mode), NULL);
}

int mkdirat(int dir_fd, const char *name, mode_t mode)
{
	return make_folder(dir_fd, name, mode);
}

int mkdir(const char *name, mode_t mode)
{
	return make_folder(AT_FDCWD, name, mode);
}

/* A write that fails has done half its work, or on a full disk the whole blocks of that. */
ssize_t pwrite(int fd, const void *bytes, size_t size, off_t offset)
{
	struct event event = { .kind = WRITE, .offset = (uint64_t)offset };
	if (!locate(fd, "", event.path))
		return syscall(SYS_pwrite64, fd, bytes, size, offset);
	BEGIN(&event);
	event.size = event.error ? size / 2 : size;
	if (event.error == ENOSPC)
		event.size -= event.size % 4096;
	fcntl(fd, F_SETFL, 0); /* half may be too little for direct I/O */
	return end(&event, syscall(SYS_pwrite64, fd, bytes, event.size, offset), bytes);
}

SHARED int resize(int fd, off_t size)
{
	struct event event = { .kind = RESIZE, .size = (uint64_t)size };
	if (!locate(fd, "", event.path))
		return (int)syscall(SYS_ftruncate, fd, size);
	BEGIN(&event);
	return (int)end(&event, UNLESS_FAILED(event, SYS_ftruncate, fd, size), NULL);
}

int ftruncate(int fd, off_t size)
{
	return resize(fd, size);
}

int posix_fallocate(int fd, off_t offset, off_t size)
{
	return resize(fd, offset + size) < 0 ? errno : 0;
}

/* False if the sync is to be left out. */
static bool note_callers(struct event *event)
{
	void *frames[2 + CALLERS];
	bool wanted = true;
	for (int i = 0, noted = 0, count = backtrace(frames, 2 + CALLERS); i < count; i++) {
		if (noted == CALLERS || !(event->callers[noted] = program_offset(frames[i])))
			continue;
		wanted &= event->callers[noted++] != plan->skipped_caller;
	}
	return wanted;
}

/* What is durable is for the reader of the trace to work out, so nothing waits for a disk. */
int fsync(int fd)
{
	struct event event = { .kind = SYNC };
	if (!locate(fd, "", event.path) || !note_callers(&event))
		return 0;
	BEGIN(&event);
	return (int)end(&event, 0, NULL);
}

int sync_file_range(int fd, off_t offset, off_t size, unsigned int flags)
{
	(void)offset, (void)size;
	struct event event = { .kind = SYNC };
	if (plan->spell != WRITEBACK || !(flags & SYNC_FILE_RANGE_WAIT_AFTER) ||
	    !locate(fd, "", event.path))
		return 0;
	BEGIN(&event);
	event.error = plan->error;
	return (int)end(&event, 0, NULL);
}

SHARED int move(int from_fd, const char *from, int to_fd, const char *to)
{
	struct event event = { .kind = RENAME };
	if (!locate(from_fd, from, event.path) || !locate(to_fd, to, event.target))
		abort();
	BEGIN(&event);
	return (int)end(&event, UNLESS_FAILED(event, SYS_renameat2, from_fd, from, to_fd, to, 0),
			NULL);
}

int renameat(int from_fd, const char *from, int to_fd, const char *to)
{
	return move(from_fd, from, to_fd, to);
}

int rename(const char *from, const char *to)
{
	return move(AT_FDCWD, from, AT_FDCWD, to);
}

int renameat2(int from_fd, const char *from, int to_fd, const char *to, unsigned int flags)
{
	if (like_nfs || flags != RENAME_NOREPLACE)
		return refuse(EINVAL);
	return mode_of(to_fd, to) ? refuse(EEXIST) : move(from_fd, from, to_fd, to);
}

SHARED int add_name(int from_fd, const char *from, int to_fd, const char *to, int flags)
{
	struct event event = { .kind = LINK };
	if (mode_of(to_fd, to))
		return refuse(EEXIST);
	int fd = (int)syscall(SYS_openat, from_fd, from, O_PATH);
	if (!locate(fd, "", event.path) || !locate(to_fd, to, event.target))
		abort();
	close(fd);
	BEGIN(&event);
	return (int)end(&event, UNLESS_FAILED(event, SYS_linkat, from_fd, from, to_fd, to, flags),
			NULL);
}

int linkat(int from_fd, const char *from, int to_fd, const char *to, int flags)
{
	return add_name(from_fd, from, to_fd, to, flags);
}

int link(const char *from, const char *to)
{
	return add_name(AT_FDCWD, from, AT_FDCWD, to, 0);
}

/* The socket and the link to the process id are no part of the trace. */
SHARED int remove_file(int dir_fd, const char *name, int flags)
{
	struct event event = { .kind = UNLINK };
	mode_t mode = mode_of(dir_fd, name);
	if (!(S_ISREG(mode) || S_ISDIR(mode)) || !locate(dir_fd, name, event.path))
		return (int)syscall(SYS_unlinkat, dir_fd, name, flags);
	BEGIN(&event);
	return (int)end(&event, UNLESS_FAILED(event, SYS_unlinkat, dir_fd, name, flags), NULL);
}

int unlinkat(int dir_fd, const char *name, int flags)
{
	return remove_file(dir_fd, name, flags);
}

int unlink(const char *name)
{
	return remove_file(AT_FDCWD, name, 0);
}

int rmdir(const char *name)
{
	return remove_file(AT_FDCWD, name, AT_REMOVEDIR);
}

/* Noted first, so that the trace has it by the time the client hears. */
ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
	struct event event = { .kind = REPLY };
	BEGIN(&event);
	end(&event, 0, NULL);
	return syscall(SYS_sendmsg, fd, message, flags);
}

int fstatat(int dir_fd, const char *name, struct stat *file, int flags)
{
	pthread_mutex_lock(&lock);
	int rc = (int)syscall(SYS_newfstatat, dir_fd, name, file, flags);
	pthread_mutex_unlock(&lock);
	file->st_ino = 0;
	if (rc == 0 && S_ISDIR(file->st_mode))
		file->st_size = 0;
	return rc;
}

int fstatfs(int fd, struct statfs *disk)
{
	char path[NAME_BYTES];
	if (!locate(fd, "", path))
		return (int)syscall(SYS_fstatfs, fd, disk);
	*disk = (struct statfs){ .f_frsize = 1, .f_blocks = DISK_BYTES, .f_bavail = DISK_BYTES };
	return 0;
}

/* The names by which SQLite calls them. */
int open64(const char *name, int flags, ...) __attribute__((alias("open")));
ssize_t pwrite64(int fd, const void *bytes, size_t size, off_t offset)
	__attribute__((alias("pwrite")));
int ftruncate64(int fd, off_t size) __attribute__((alias("ftruncate")));
int fdatasync(int fd) __attribute__((alias("fsync")));
