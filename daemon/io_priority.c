/* Only background threads, and those that wait for one, pay for a lock and a system call. */
#include "daemon/io_priority.h"

#include <sys/queue.h>
#include <sys/syscall.h>
#include <unistd.h>

#define WHO_PROCESS 1
#define CLASS_IDLE (3 << 13)

struct idler {
	LIST_ENTRY(idler) link;
	pid_t thread; /* 0 unless it is a background thread */
	bool raised;
};

static _Thread_local struct idler self;
static _Thread_local unsigned raises;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, idler) idlers;
static unsigned waiters;

static void apply(const struct idler *idler)
{
	syscall(SYS_ioprio_set, WHO_PROCESS, idler->thread,
		idler->raised || waiters > 0 ? 0 : CLASS_IDLE);
}

static void set_raised(bool raised)
{
	if (!self.thread)
		return;
	pthread_mutex_lock(&lock);
	self.raised = raised;
	apply(&self);
	pthread_mutex_unlock(&lock);
}

void io_priority_set_idle(bool idle)
{
	if (idle == (self.thread != 0))
		return;
	pthread_mutex_lock(&lock);
	self.thread = idle ? gettid() : 0;
	self.raised = !idle || raises > 0;
	if (idle)
		LIST_INSERT_HEAD(&idlers, &self, link);
	else
		LIST_REMOVE(&self, link);
	apply(&self);
	pthread_mutex_unlock(&lock);
}

void io_priority_raise(void)
{
	if (raises++ == 0)
		set_raised(true);
}

void io_priority_restore(void)
{
	if (--raises == 0)
		set_raised(false);
}

static void count_waiter(int change)
{
	const struct idler *idler;
	pthread_mutex_lock(&lock);
	waiters += change;
	LIST_FOREACH(idler, &idlers, link)
		apply(idler);
	pthread_mutex_unlock(&lock);
}

void io_priority_lock(pthread_mutex_t *mutex)
{
	if (self.thread) {
		pthread_mutex_lock(mutex);
	} else if (pthread_mutex_trylock(mutex) != 0) {
		count_waiter(1);
		pthread_mutex_lock(mutex);
		count_waiter(-1);
	}
}
