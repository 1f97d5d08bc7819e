/* Only background threads pay for a system call. */
#include "daemon/io_priority.h"

#include <sys/syscall.h>
#include <unistd.h>

#define WHO_PROCESS 1
#define CLASS_IDLE (3 << 13)

static _Thread_local bool is_idle;
static _Thread_local unsigned raises;

static void apply(bool idle)
{
	syscall(SYS_ioprio_set, WHO_PROCESS, 0, idle ? CLASS_IDLE : 0);
}

void io_priority_set_idle(bool idle)
{
	is_idle = idle;
	apply(idle && raises == 0);
}

void io_priority_raise(void)
{
	if (raises++ == 0 && is_idle)
		apply(false);
}

void io_priority_restore(void)
{
	if (--raises == 0 && is_idle)
		apply(true);
}
